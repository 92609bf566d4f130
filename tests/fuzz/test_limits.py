"""Real use stays below each limit on a document, and what is past a limit is refused."""

import base64
import json
import struct
import tomllib
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gauntlet.evidence import Code, Verdict
from gauntlet.policies.hardened import Hardened
from gauntlet.policies.hardened_state import MAX_HELD, AuditState, Claim, Draw
from gauntlet.policies.legacy.hardened_state import LiftState
from gauntlet.policies.paper import PaperState
from neurons.common.errors import FormatError
from neurons.owner.config import PRESETS, preset_text
from neurons.protocol import json_limits
from neurons.protocol.amendments import Amendments, ManifestHistory
from neurons.protocol.documents import canonical, read_signed, sign
from neurons.protocol.manifest import MAX_INNER_STEPS, InnerSpec, Manifest, ModelSpec, OuterSpec
from neurons.protocol.pointers import Catalog
from neurons.protocol.records import Record, Tip
from neurons.protocol.snapshots import Row, Snapshot, rows
from neurons.protocol.states import MAX_PARTS, StateIndex
from scripts.fuzz.audited_run import audited_run
from scripts.fuzz.documents import (
    AMENDED,
    HOTKEYS,
    RUNS,
    VOTERS,
    body_of,
    history_of,
    manifest_of,
    records_of,
)

RECORD, MANIFEST = records_of(RUNS[-1])[-1], RUNS[-1] / "manifest.json"


def measured(value):
    """Its depth, and how many values and containers a count of commas and brackets finds."""
    if not isinstance(value, dict | list):
        return 0, 0, 0
    inner = [measured(each) for each in (value.values() if isinstance(value, dict) else value)]
    depths, values, containers = zip((0, 0, 0), *inner, strict=True)
    return 1 + max(depths), max(len(value), 1) + sum(values), 1 + sum(containers)


TRICKY = st.text('"\\[]{},#0\u2200\u5b22a')
JSON = st.recursive(
    TRICKY | st.integers(), lambda each: st.lists(each) | st.dictionaries(TRICKY, each), max_leaves=12
)


@settings(max_examples=40)
@given(JSON, st.integers(1, 9))
def test_the_scan_counts_what_a_parser_finds(value, chunk):
    data = json.dumps([value], ensure_ascii=False).encode()
    depth, values, containers = measured([value])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "CHUNK_BYTES", chunk)
        patch.setattr(json_limits, "MAX_DEPTH", depth)
        assert json_limits.excess(data, values, containers) is None
        assert "values" in json_limits.excess(data, values - 1, containers)
        assert "lists and objects" in json_limits.excess(data, values, containers - 1)
        patch.setattr(json_limits, "MAX_DEPTH", depth - 1)
        assert "nested" in json_limits.excess(data, values, containers)


def test_only_numbers_are_held_to_a_hundred_digits():
    assert json_limits.excess(b'["%b",%b]' % (b"7" * 500, b"7" * 100), 9, 9) is None
    assert "digits" in json_limits.excess(b"[%b]" % (b"7" * 101), 9, 9)


BOMBS = {
    "nested more than 32": lambda: b"[" * (Record.MAX_BYTES - 99),
    "more than 100 digits": lambda: b"[%b]" % b",".join([b"9" * 4000] * 4000),
    "more than 524288 values": lambda: b"{%b}" % b",".join(b'"%d":0' % n for n in range(10**6)),
    "more than 65536 lists and objects": lambda: b"[%b{}]" % (b"{}," * 5_000_000),
}


@pytest.mark.parametrize("cause", BOMBS)
def test_a_bomb_is_refused_before_it_is_parsed(cause):
    data = b'{"body":{"evidence":%b},"signature":""}' % BOMBS[cause]()
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=cause):
            read_signed(Record, data)
        assert tracemalloc.get_traced_memory()[1] < 3 * Record.MAX_BYTES
    finally:
        tracemalloc.stop()


def edited(path, changes):
    body = body_of(path)
    for place, value in changes.items():
        *way, last = (int(part) if part.isdigit() else part for part in place.split("/"))
        holder = body
        for part in way:
            holder = holder[part]
        holder[last] = value(holder[last]) if callable(value) else value
    return body


def doubled(array):
    return base64.b64encode(base64.b64decode(array) * 2).decode()


def strangers(entries, count):
    return entries + [entries[0] | {"hotkey": f"{number:048}"} for number in range(count - len(entries))]


SCORE = "evidence/probe/scores/0"
ASSIGNED = [f"{SCORE}/{of}assigned_{when}" for of in ("", "trace/") for when in ("before", "after")]
PARTS = base64.b64encode(struct.pack("<65f", *[1] * 65)).decode()
PAST = [
    (Record, {"evidence/entries": [{}] * 1000}, "not valid in 5000 places"),
    (Record, {"evidence/entries": lambda entries: strangers(entries, 8193)}, "more than 8192 entries"),
    (Record, {"evidence/others": lambda measurements: measurements * 9}, "more than 8 measurements"),
    (Record, {"policy/scored": 1}, "scores more miners"),
    (Record, {"policy/sample": lambda sample: sample - 1}, "a sample has more"),
    (Record, dict.fromkeys(ASSIGNED, doubled), "a sample has more"),
    (Record, {f"{SCORE}/trace/earlier/{when}": PARTS for when in ("before", "after")}, "a sample has more"),
    (Record, {"evidence/probe/scores": [], "evidence/probe/tracing/parts": 65}, "more than 64 parts"),
    (Record, {"version": True}, "format True is unknown"),
    (Manifest, {"inner/steps": 2**16 + 1}, "inner.steps"),
    (Manifest, {"inner/batch": 2**40}, "steps x batch"),
    (Manifest, {"inner/lr": 1e308}, "inner.lr"),
    (Manifest, {"outer/lr": 2.0**41}, "outer.lr"),
    (Manifest, {"data/shards/0/sequences": 2**62}, "sequences"),
    (Manifest, {"data/shards": [{}] * 5000}, "data.shards.0"),
    (Manifest, {"version": 4, "agreement": {"voters": {f"{n:048}": 1 for n in range(257)}}}, "voters"),
    (Manifest, {"model/config/num_hidden_layers": 10**9}, "num_hidden_layers is over"),
    (Manifest, {"model/config/text_config": {"n_routed_experts": 10**9}}, "n_routed_experts is over"),
    (Amendments, {"changes/0/inner_steps": 2**16 + 1}, "inner_steps"),
    (Catalog, {"checkpoints": [{}] * 5000}, "checkpoints.0"),
]


@pytest.mark.parametrize(("kind", "changes", "cause"), PAST, ids=[cause for *_, cause in PAST])
def test_a_number_past_its_limit_is_refused(kind, changes, cause):
    path = {Record: RECORD, Manifest: MANIFEST}.get(kind, AMENDED / f"{kind.KIND}.json")
    with pytest.raises(FormatError, match=cause):
        kind.decode(canonical(edited(path, changes)))


def resigned(kind, body):
    doc = kind.from_body(body)
    return read_signed(kind, sign(doc, HOTKEYS[doc.signer]).data)


def test_an_amendment_cannot_raise_a_slice_past_its_limit():
    plenty = {"data/shards/0/sequences": 2**31, "inner/batch": 64}
    manifest = resigned(Manifest, edited(VOTERS / "manifest.json", plenty))
    changes = edited(VOTERS / "amendments.json", {"run": manifest.digest, "changes/0/inner_steps": 2**16})
    with pytest.raises(FormatError, match="steps x batch"):
        ManifestHistory(manifest, resigned(Amendments, changes))


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_is_within_the_limits(preset):
    table = tomllib.loads(preset_text(preset))
    for kind, part in (InnerSpec, "inner"), (OuterSpec, "outer"), (ModelSpec, "model"):
        kind.model_validate_json(json.dumps(table[part]))


def test_the_counts_allow_as_many_shards_as_a_manifests_bytes_do():
    body = body_of(MANIFEST)
    shard = canonical({"digest": "0" * 64, "sequences": 1})
    _, values, containers = measured(body)
    shards = Manifest.MAX_BYTES // (len(shard) + 1)
    assert values + 3 * shards < Manifest.MAX_VALUES and containers + shards < Manifest.MAX_CONTAINERS


def test_a_record_of_4096_uids_that_are_all_scored_opens():
    body = edited(RECORD, {"policy/scored": 4096, "missed": list(range(100_000))})
    evidence, verdict = body["evidence"], Verdict.against(Code.MALFORMED, "x" * 300).model_dump(mode="json")
    evidence["entries"] = [entry | {"verdict": verdict} for entry in strangers(evidence["entries"], 4096)]
    hotkeys = [entry["hotkey"] for entry in evidence["entries"]]
    for measurement in evidence["probe"], *evidence["others"]:
        measurement |= {
            "scores": [measurement["scores"][0] | {"hotkey": hotkey} for hotkey in hotkeys],
            "forfeits": [],
        }
    body["weights"] = dict.fromkeys(hotkeys, 1 / 4096)
    assert len(resigned(Record, body).doc.evidence.measurement.scores) == 4096


def test_the_counts_allow_a_snapshot_of_4096_uids_with_64_parts():
    state = LiftState(spans=((0.5, 0.5),) * 4, parts=((0.5, 0.5),) * 64)
    row = Row(hotkey="5" * 48, registered_at=0, rating=(25.0, 8.0), states=(state, PaperState(0.5)))
    _, values, containers = measured(row.model_dump(mode="json"))
    assert 4096 * (values + 1) < Snapshot.MAX_VALUES / 2 and 4096 * containers < Snapshot.MAX_CONTAINERS / 2


def test_a_record_of_4096_uids_that_are_all_audited_opens():
    body = body_of(records_of(audited_run())[1])
    evidence = body["evidence"]
    passed = next(result for result in evidence["audits"]["results"] if result["outcome"] == "passed")
    evidence["entries"] = strangers(evidence["entries"], 4096)
    evidence["audits"]["results"] = [passed | {"hotkey": entry["hotkey"]} for entry in evidence["entries"]]
    assert len(resigned(Record, body).doc.evidence.audits.results) == 4096


def test_the_largest_index_of_a_state_opens_and_a_larger_one_is_refused():
    index = StateIndex(parts=("0" * 64,) * MAX_PARTS, losses=(1.0,) * MAX_INNER_STEPS)
    assert StateIndex.decode(index.encode()) == index
    for field in "parts", "losses":
        values = getattr(index, field)
        with pytest.raises(FormatError, match=field):
            StateIndex.decode(index.model_copy(update={field: values + values[:1]}).encode())


def test_the_counts_allow_a_snapshot_of_4096_seats_whose_audits_are_all_about_to_expire():
    windows = range(Hardened().expiry_windows + 1)
    state = AuditState(draws=tuple(map(Draw, windows)), held=tuple(Claim(w, 1.0, 0.5) for w in windows))
    row = Row(hotkey="5" * 48, registered_at=0, rating=(25.0, 8.0), states=(state,))
    _, values, containers = measured(row.model_dump(mode="json"))
    assert 4096 * (values + 1) < Snapshot.MAX_VALUES / 2 and 4096 * containers < Snapshot.MAX_CONTAINERS / 2


def audit_state(**fields):
    return {"states": [{"policy": "hardened v4", **fields}]}


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rating": [1e308, 1.0]}, "rating"),
        ({"rating": [25.0, 1e200]}, "rating"),
        ({"states": [{"policy": "hardened", "spans": [], "memory": [1.0, 1.0]}]}, "without spans"),
        (audit_state(paid=2.0), "paid"),
        (audit_state(surplus=1e308), "surplus"),
        (audit_state(held=[{"window": 0, "work": -1.0, "share": 0.5}]), "work"),
        (audit_state(draws=[{"window": 0}] * (MAX_HELD + 1)), "draws"),
    ],
)
def test_a_standing_that_no_fold_could_give_is_refused(changes, cause):
    row = rows(history_of(RUNS[-1])[-1][0].payout.standings)[0]
    stored = row.model_dump(mode="json")
    assert Row.model_validate_json(json.dumps(stored)) == row
    with pytest.raises(ValueError, match=cause):
        Row.model_validate_json(json.dumps(stored | changes))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-32-be"])
def test_a_document_is_utf8_alone(encoding):
    text = (AMENDED / "tip.json").read_text("ascii")
    for utf8 in "utf-8", "utf-8-sig":
        assert read_signed(Tip, text.encode(utf8)).doc.run == manifest_of(AMENDED).digest
    with pytest.raises(FormatError, match="not valid JSON"):
        read_signed(Tip, text.encode(encoding))
