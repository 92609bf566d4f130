"""A validator's restart is short and exact, and it gets over bad reads, kills and the loss of its bucket."""

import json
import random
import shutil
from dataclasses import fields, replace

import pytest

from gauntlet.policies.base import Standing
from gauntlet.policies.hardened import Hardened
from gauntlet.policies.hardened_state import AuditState, Claim, Draw
from gauntlet.policies.legacy.hardened_state import Lifts, LiftState
from gauntlet.policies.paper import PaperState
from gauntlet.ratings import Rating
from neurons import cli
from neurons.common.errors import FormatError, Outage, UserError
from neurons.protocol.amendments import Amendment, Amendments
from neurons.protocol.documents import read_signed, sign
from neurons.protocol.records import Tip
from neurons.protocol.snapshots import Origin, Snapshot, rows
from neurons.records.backfill import AT_A_TIME
from neurons.records.choice import RecordQuery
from neurons.records.reader import BATCH, RecordReader
from neurons.records.verifier import Mismatch
from neurons.replay.replay import replay
from neurons.report.follower import Follower
from neurons.storage import StoreError
from neurons.storage.folder import FolderStore
from neurons.validator import Validator
from tests.nodes.harness import Failing, Net, Through
from tests.nodes.journals import KEYS, RECALL, RUN, LogProcess, key
from tests.replay.tools import Command, changed, shares

WINDOWS = [w for w in range(45) if w not in (3, 20, 21, 37)]  # the last snapshot is made after window 39
NEXT = 45
POLICY = Hardened(sample=8)


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def first_process(tmp_path_factory):
    root = tmp_path_factory.mktemp("records")
    process = LogProcess(root, disk=True)
    process.store.keep(KEYS.manifest, RUN.signed.data)
    return root, process.work(WINDOWS)


@pytest.fixture
def calm(first_process):
    return first_process[1]


@pytest.fixture
def root(first_process, tmp_path):
    return shutil.copytree(first_process[0], tmp_path / "root")


def place(root, key, name="v"):
    return root / name / key


def rewrite(path, kind, signer="v", **changes):
    path.write_bytes(sign(changed(read_signed(kind, path.read_bytes()).doc, **changes), key(signer)).data)


def flaky(seed, cut):
    """Six reads in ten fail or are cut off."""
    rng = random.Random(seed)

    def read(real, *args, **options):
        data, luck = real(*args, **options), rng.random()
        if luck < 0.2:
            raise StoreError("injected")
        return data[: cut(rng, len(data))] if data and luck < 0.6 else data

    return read


CUTS = pytest.mark.parametrize("cut", [lambda rng, n: rng.randrange(n), lambda rng, n: n // 2])


def halved(real, *args, **options):
    data = real(*args, **options)
    return data and data[: len(data) // 2]


# Snapshots


def test_a_restart_reads_as_little_after_many_windows_as_after_few(tmp_path):
    first, reads = LogProcess(tmp_path), []
    for start, end in (0, 19), (19, 67):
        first.work(range(start, end))
        second = LogProcess(tmp_path)
        second.load(end)
        assert second.state == first.state
        assert second.held == list(range(end - 3 - RECALL, end))
        reads.append(len(second.reads))
    assert reads == [2 + RECALL + 3] * 2
    assert first.writes[-6 - 3 : -6] == [KEYS.record(63), KEYS.tip, KEYS.snapshot]


def test_a_restarted_validator_writes_the_same_across_an_amendment_and_a_gap(tmp_path, log):
    def run(folder, restarts):
        net = Net(folder, "ab", policy=POLICY)
        weights = []

        def boot():
            hooks = {"write": Failing(lambda key, data: key == net.run.paths.record(2))}
            net.boot("v", Validator, store=hooks).records.snapshot_windows = 2

        boot()
        net.amend(window=4, parameters={"rating_floor": 0.5}, terms={"burn": 0.1})
        for window in range(7):
            net.finish(window)
            weights.append(net.chain.weights())
            if window in restarts:
                snapshot = read_signed(Snapshot, net.path("v", net.run.paths.snapshot).read_bytes()).doc
                assert snapshot.next_window == window + 1
                boot()
        return net, [net.record(w) for w in (0, 1, 3, 4, 5, 6)], weights

    net, *restarted = run(tmp_path / "a", (3, 5))
    assert not [line for line in log if "Folding every record" in line]
    _, *calm = run(tmp_path / "b", ())
    assert restarted == calm
    last = net.record(6)
    assert last.proposed.revision == 1 and last.weights and last.evidence.audits.results


def test_every_figure_of_a_standing_comes_back_bit_for_bit_and_the_largest_subnet_fits():
    long = -1.2345678901234567e-100
    lifts = Lifts(long, 1.7976931348623157e308, 1 / 3)
    sums = long, long
    hardened = LiftState(lifts, (sums,) * 4, (sums,) * 64, (long, 2 / 3), (1e23, long), 1 + 2**-52, 3)
    paper = PaperState(-0.0)
    claim = Claim(2**40, 1 / 3, 0.1 + 0.2)
    audited = AuditState(
        seat=True,
        draws=(Draw(2**40, 2 / 3), Draw(2**40 + 1)),
        held=(claim,) * 8,
        failures=3,
        surplus=5e-324,
        active_in=2**40,
        end="f" * 64,
        restarted=True,
        ok_in=2**40,
        settled=claim,
        paid=1 / 7,
    )
    odd = Standing(Rating(0.1 + 0.2, 5e-324)).with_state(hardened).with_state(paper).with_state(audited)
    for part in odd, odd.rating, lifts, hardened, paper, audited:  # So a new field cannot be forgotten.
        names = [field.name for field in fields(part) if field.name != "policy"]
        assert all(repr(getattr(part, name)) != repr(getattr(type(part)(), name)) for name in names)
    standings = {("5" * 48, 2**62): odd}
    origin = Origin(
        run=RUN.id,
        validator=key("v").ss58_address,
        first_window=0,
        rows=rows(standings),
        source="5",
        last=None,
    )
    data = sign(origin, key("v")).data
    assert repr(read_signed(Origin, data).doc.standings) == repr(standings)
    assert 4096 * len(data) + 100 * 2**16 < Snapshot.MAX_BYTES  # with the most links


def newer(path):
    path.write_bytes(path.read_bytes().replace(b'"version":%d' % Snapshot.VERSION, b'"version":99'))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        newer,
        lambda path: rewrite(path, Snapshot, "w", validator=key("w").ss58_address),
        lambda path: rewrite(path, Snapshot, run="00" * 32),
        lambda path: rewrite(path, Snapshot, first_window=1),
        lambda path: rewrite(path, Snapshot, records=20),
        lambda path: rewrite(path, Snapshot, rows=()),
        lambda path: rewrite(path, Snapshot, next_window=NEXT),
        lambda path: rewrite(
            path,
            Snapshot,
            recent=tuple(
                changed(link, digest="00" * 32) if link.window == 36 else link
                for link in read_signed(Snapshot, path.read_bytes()).doc.recent
            ),
        ),
    ],
)
def test_a_useless_snapshot_costs_one_full_fold(root, calm, spoil):
    spoil(place(root, KEYS.snapshot))
    process = LogProcess(root)
    process.load(NEXT)
    assert (process.state, process.held) == (calm.state, WINDOWS)
    process.work([NEXT])
    assert LogProcess(root).load(NEXT + 1).held == [*WINDOWS, NEXT][-RECALL:]


def test_a_snapshot_that_cannot_be_written_costs_nothing_else(tmp_path):
    fault = Failing(lambda key, data: key == KEYS.snapshot, times=3)
    process = LogProcess(tmp_path, write=fault).work(WINDOWS[:12])
    assert fault.fired == 3
    assert process.state == LogProcess(tmp_path / "calm").work(WINDOWS[:12]).state
    assert place(tmp_path, KEYS.snapshot).exists()


def test_a_long_gap_is_read_in_parallel_and_once(root, calm):
    batches = []
    process = LogProcess(root, map=lambda real, work, items: batches.append(len(items)) or real(work, items))
    for window in range(1000, 1004):
        process.load(window).records.forget_all_but(RECALL)
    assert len(set(process.reads)) == len(process.reads) and KEYS.record(1002) in process.reads
    assert max(batches) == BATCH and len(batches) < 1000 / BATCH + 5
    again = LogProcess(root)
    again.load(1004)
    assert again.state == calm.state and len(again.reads) == 2 + RECALL + 3


def test_a_chain_that_is_behind_our_records_overwrites_none(root):
    process = LogProcess(root)
    with pytest.raises(Outage, match="chain is behind"):
        process.work([NEXT - 1])
    assert not process.writes


# Bad reads and writes


def test_only_bytes_that_stay_bad_are_damage(root):
    store = FolderStore(root, "v")
    whole = place(root, KEYS.tip).read_bytes()

    def read(hook, kind=Tip):
        return RecordReader(Through(store, read=hook), store.address, RUN.id).document(kind)

    def cutting(*lengths):
        left = list(lengths)
        return lambda real, *args, **options: real(*args, **options)[: left.pop(0) if left else None]

    assert read(halved, Origin) is None
    assert read(cutting(0, 0, 0)).data == whole
    for never_whole in cutting(*[3] * 20), cutting(5, *[0] * 20), Failing(lambda *_: True):
        with pytest.raises(Outage):
            read(never_whole)
    store.write(KEYS.tip, whole[:4])
    with pytest.raises(FormatError):
        read(cutting(1, 2))


@CUTS
def test_cut_off_reads_cause_no_mismatch_fresh_start_or_full_fold(root, calm, cut):
    outages = 0
    for seed in range(10):
        process = LogProcess(root, read=flaky(seed, cut))
        outages += process.load_despite_outages(NEXT)
        assert (process.state, len(process.held), process.writes) == (calm.state, RECALL + 5, [])
    assert outages


def test_an_outage_undoes_no_progress(root, calm):
    place(root, KEYS.snapshot).unlink()
    process = LogProcess(root, read=Failing(lambda address, key: key == KEYS.record(30), times=12))
    assert process.load_despite_outages(NEXT) and (process.state, process.held) == (calm.state, WINDOWS)
    assert [key for key in process.reads if process.reads.count(key) > 1] == [KEYS.record(30)] * 13


@pytest.mark.parametrize("name", [KEYS.tip, KEYS.record(36), KEYS.record(43)])
def test_real_damage_is_a_mismatch(root, name):
    place(root, name).write_bytes(place(root, name).read_bytes()[:-9])
    with pytest.raises(Mismatch, match="damaged"):
        LogProcess(root).load(NEXT)


def test_a_cut_off_read_does_not_shorten_the_amendments(root):
    def amendments(count):
        changes = (Amendment.restating(RUN.manifest, 100),) * count
        return sign(Amendments(run=RUN.id, owner=RUN.manifest.owner, changes=changes), key("owner"))

    def read(real, address, key, **options):
        return (
            halved(real, address, key, **options) if key == KEYS.amendments else real(address, key, **options)
        )

    place(root, KEYS.amendments).write_bytes(amendments(2).data)
    process = LogProcess(root, run=replace(RUN, amendments=amendments(1)), read=read)
    with pytest.raises(Outage, match="cut off"):
        process.load(NEXT)
    assert not process.writes


@pytest.mark.parametrize(("error", "lands"), [(StoreError, True), (StoreError, False), (Killed, False)])
@pytest.mark.parametrize("name", ["v", "heir"])
def test_any_write_may_fail_or_be_the_last(root, tmp_path, name, lands, error):
    start, options = (NEXT, {"source": "v"}) if name == "heir" else (0, {})
    home = root if options else tmp_path
    for doomed in range(9):
        shutil.rmtree(home / name, ignore_errors=True)
        count = iter(range(99))

        def write(real, key, data, count=count, doomed=doomed):
            fails = next(count) == doomed
            if lands or not fails:
                real(key, data)
            if fails:
                raise error

        process, faults = LogProcess(home, name, every=2, write=write, **options), 0
        for window in range(start, start + 4):
            try:
                process.work([window])
            except Outage:
                faults += 1
            except Killed:
                process, faults = LogProcess(home, name, every=2, **options), faults + 1
        assert faults or process.writes[doomed] == KEYS.snapshot
        again, result = LogProcess(home, name), replay(process.folder)
        for each in process, again:
            each.load(start + 4)
        assert (
            result.mismatch is None and result.windows >= 3 and bool(result.verifier.origin) == bool(options)
        )
        assert again.state == process.state and process.verifier.payout == result.verifier.payout


# The copy on disk


def test_bad_bytes_neither_replace_a_copy_nor_become_one(root):
    process = LogProcess(root, disk=True, read=halved)
    place(root, KEYS.record(1), "disk").unlink()
    for name in KEYS.record(0), KEYS.record(1), KEYS.tip:
        assert process.store.read(process.store.address, name, limit=2**20, timeout_s=1)
    assert not place(root, KEYS.record(1), "disk").exists()
    for name in KEYS.record(0), KEYS.tip:
        assert place(root, name, "disk").read_bytes() == place(root, name).read_bytes()


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.json")}


def test_the_copy_is_mended_a_few_records_at_a_time(root):
    shutil.rmtree(root / "disk")
    process = LogProcess(root, disk=True).work([NEXT])
    place(root, KEYS.record(7), "disk").write_bytes(b"{")
    place(root, KEYS.record(8), "disk").write_bytes(place(root, KEYS.record(9)).read_bytes())
    for _ in range(3):
        assert files(process.disk) != files(process.folder)
        process.reads.clear()
        process.backfill.step()
        assert sum("/records/" in key for key in process.reads) <= AT_A_TIME
    assert files(process.disk) == files(process.folder)
    process.reads.clear()
    process.backfill.step()
    assert not process.reads


def test_the_copy_is_mended_after_a_spell_without_a_disk(root):
    process = LogProcess(root, disk=True).work([NEXT])
    process.backfill.step()
    aside = (root / "disk").rename(root / "aside")
    (root / "disk").touch()
    for window in range(NEXT + 1, NEXT + 6):
        process.work([window]).backfill.step()
    (root / "disk").unlink()
    aside.rename(root / "disk")
    for _ in range(2):
        process.backfill.step()
    assert files(process.disk) == files(process.folder)


def test_a_record_that_is_lost_in_both_places_does_not_keep_earlier_ones_from_the_copy(root, log):
    shutil.rmtree(root / "disk")
    place(root, KEYS.record(22)).unlink()
    process = LogProcess(root, disk=True).work([NEXT])
    for _ in range(3):
        process.backfill.step()
    assert files(process.disk) == files(process.folder) and "00000022.json is missing" in "".join(log)


@pytest.mark.parametrize("also_lost", [[], [KEYS.tip], [KEYS.tip, KEYS.snapshot]])
def test_a_lost_bucket_is_restored_from_the_copy(root, calm, also_lost):
    shutil.rmtree(root / "v")
    for name in also_lost:
        place(root, name, "disk").unlink()
    process = LogProcess(
        root, disk=True, source="miner", write=Failing(lambda key, _: key == KEYS.record(30), 2)
    )
    assert process.load_despite_outages(NEXT) == 2 and process.state == calm.state
    assert (
        process.writes.index(KEYS.tip) == len(process.writes) - 1
        and process.writes.count(KEYS.record(0)) == 1
    )
    assert files(process.folder / "records") == files(calm.folder / "records")
    assert replay(process.folder).mismatch is None


def test_another_hotkeys_copy_is_not_restored(root):
    assert LogProcess(root, "w", disk=True).work([NEXT]).verifier.count == 1


# Another validator's standings


@pytest.mark.parametrize("snapshot", [True, False])
def test_an_heir_pays_as_its_source_does(root, snapshot):
    if not snapshot:
        place(root, KEYS.snapshot).unlink()
    source, heir = LogProcess(root), LogProcess(root, "heir", source="v")
    heir.load(NEXT + 1)
    assert heir.writes == [KEYS.manifest, KEYS.origin, KEYS.tip] and (len(heir.reads) < 15) == snapshot
    # The source records a window while the next one runs, and may be first to record that one too.
    source.work([NEXT, NEXT + 1])
    heir.work([NEXT + 1])
    assert heir.verifier.payout == source.verifier.payout
    assert heir.verifier.last.weights != LogProcess(root, "stranger").work([NEXT + 1]).verifier.last.weights
    assert (heir.verifier.origin.last.window, heir.held) == (NEXT, [NEXT + 1])

    later = LogProcess(root, "heir", source="miner").work(
        [NEXT + 2]
    )  # with records, it does not look at that
    assert later.verifier.payout == source.work([NEXT + 2]).verifier.payout


def test_an_origin_is_restored_with_the_records_and_not_used_after_a_fresh_start(root):
    shutil.rmtree(root / "disk")
    heir = LogProcess(root, "heir", source="v", disk=True).work([NEXT])
    shutil.rmtree(root / "heir")
    assert LogProcess(root, "heir", disk=True).work([NEXT + 1]).verifier.origin == heir.verifier.origin
    shutil.rmtree(heir.folder / "records")
    (heir.folder / "tip.json").unlink()
    assert LogProcess(root, "heir").work([NEXT + 2]).verifier.origin is None
    assert replay(heir.folder).mismatch is None


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("nobody", "not registered"),
        ("silent", "names no bucket"),
        ("miner", "a miner"),
        ("heir", "own hotkey"),
    ],
)
def test_a_wrong_source_is_one_message(tmp_path, source, words):
    with pytest.raises(UserError, match=words):
        LogProcess(tmp_path, "heir", source=source).load(NEXT)
    assert not place(tmp_path, KEYS.tip, "heir").exists()


def absurd(root):
    path = place(root, KEYS.snapshot)
    held = read_signed(Snapshot, path.read_bytes()).doc.rows
    rewrite(path, Snapshot, rows=tuple(changed(row, rating=(1e300, 1.0)) for row in held))


def test_a_sources_absurd_snapshot_is_passed_over_for_its_records(root):
    absurd(root)
    heir = LogProcess(root, "heir", source="v").work([NEXT])
    assert heir.verifier.payout == LogProcess(root).work([NEXT]).verifier.payout


@pytest.mark.parametrize(
    "spoil",
    [
        lambda root: place(root, KEYS.record(44)).unlink(),
        lambda root: shutil.copytree(
            LogProcess(root, "w").work([1]).folder, LogProcess(root).folder, dirs_exist_ok=True
        ),
    ],
)
def test_a_source_whose_records_do_not_hold_up_is_refused(root, spoil):
    spoil(root)
    with pytest.raises(UserError, match="do not hold up"):
        LogProcess(root, "heir", source="v").load(NEXT)


@CUTS
def test_a_source_that_cannot_be_read_is_waited_for(root, calm, cut):
    down = Failing(lambda address, key: address == "folder:v")
    for heir in (
        LogProcess(root, "heir", source="v", read=down),
        LogProcess(root / "empty", "heir", source="v"),
    ):
        with pytest.raises(Outage):
            heir.load(NEXT)
        assert KEYS.tip not in heir.writes
    heir = LogProcess(root, "heir", source="v", read=flaky(1, cut))
    heir.load_despite_outages(NEXT)
    assert heir.verifier.payout.standings == calm.verifier.payout.standings


def test_a_new_validator_pays_nobody_less_and_every_audit_starts_from_its_origin(
    tmp_path, capsys, monkeypatch
):
    net = Net(tmp_path / "buckets", "ab", policy=POLICY)
    net.register("w", 10)
    net.finish(3)
    disk = tmp_path / "disk"
    node = net.boot("w", Validator, resources={"state_dir": disk}, standings_from=net.hotkey("v"))
    net.finish(6)  # It takes the voters' results of the audits that were open when it began.
    assert [(net.record(w, "w").weights, net.record(w, "w").burned) for w in (4, 5)] == [({}, 0)] * 2
    assert net.record(4).weights and net.record(6, "w").weights == net.record(4).weights
    (disk / net.run.paths.record(4)).unlink()
    node.maintain()

    run, folder = Command(capsys, monkeypatch), net.path("w", net.run.paths.tip).parent
    assert f"began from the standings of {net.hotkey('v')} after window 3" in run(disk)
    result = run.json(folder, "--recompute", "--set", f"rating_floor={POLICY.rating_floor}")
    assert (result["origin"]["validator"], result["origin"]["window"]) == (net.hotkey("v"), 3)
    assert result["recompute"]["windows"] == 3 and shares(result) == shares(result, "pay_share_before")
    monkeypatch.setattr("sys.argv", ["gauntlet", "explain", net.hotkey("a"), str(folder), "--json"])
    with pytest.raises(SystemExit):
        cli.main()
    assert json.loads(capsys.readouterr().out)["matches"]
    follower = Follower(RecordQuery(str(folder)))
    assert (list(follower.read()), follower.mismatch) == ([4, 5, 6], None)
    (folder / "origin.json").unlink()
    assert "weights are not those" in run(folder, code=1)
