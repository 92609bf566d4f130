import csv

import pytest

from gauntlet import draws
from gauntlet.evidence import Verdict
from gauntlet.payout import settle
from gauntlet.policies.hardened import Hardened
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from gauntlet.policies.paper import PaperV1
from neurons.arena.player import Player
from neurons.common.errors import UserError
from neurons.replay.ranges import Ranges
from neurons.replay.rules import rules
from tests.nodes.harness import Net
from tests.replay.conftest import PAPER, V4
from tests.replay.tools import LAST, Run, changed, shares


def by_hand(net, policy, windows=range(LAST + 1), miners="abc"):
    standings, settled, paid = {}, 0, dict.fromkeys(map(net.hotkey, miners), 0.0)
    for window in range(LAST + 1):
        record = net.record(window)
        burn = net.run.manifests.revisions[record.proposed.revision].burn
        payout = settle(policy, standings, policy.evidence_for(record.evidence), burn)
        standings = payout.standings
        settled += window in windows and bool(payout.weights or payout.burned)
        for hotkey, weight in payout.weights.items():
            paid[hotkey] += weight * (window in windows)
    assert any(paid.values())
    return pytest.approx({hotkey: weight / settled for hotkey, weight in paid.items()})


def test_another_policy_gives_its_pay_beside_the_recorded_one(v2, replay):
    result = replay.json(v2.buckets, "--policy", "paper")
    assert result["matches"]
    assert shares(result) == by_hand(v2, PAPER)
    assert shares(result, "pay_share_before") == shares(replay.json(v2.buckets)) != shares(result)
    printed = replay(v2.buckets, "--policy", "paper")
    assert all(words in printed for words in ("before", "after", "gather sets stay as recorded", "max_lag"))


@pytest.mark.parametrize(
    ("name", "unshown"), [("hardened@2", []), ("hardened@3", ["max_drift, gather_share."])]
)
def test_the_runs_own_policy_keeps_its_parameters_also_as_v3(v2, replay, name, unshown):
    result = replay.json(v2.buckets, "--policy", name)
    assert shares(result) == shares(result, "pay_share_before")
    assert [note.partition(": ")[2] for note in result["variants"][0]["notes"]] == unshown


def test_version_2_can_be_tried_on_a_run_that_set_parameters_of_version_3(v2):
    manifest = changed(v2.run.manifest, policy=HardenedV3(max_drift=2.0, decay=0.5))
    (rule,) = rules("hardened@2", [])
    assert rule.under(manifest).policy == HardenedV3(version=2, decay=0.5)


def test_a_parameter_of_a_later_version_is_not_taken_for_a_misspelling(v2, replay):
    assert "v3 has it" in replay(v2.buckets, "--set", "gather_share=0.5", code=2)


def test_a_second_measurement_serves_its_policy(amended, replay):
    assert shares(replay.json(amended.buckets, "--policy", "paper")) == by_hand(amended, PAPER)


def test_lists_give_their_product_in_one_pass(v2, replay):
    options = "--policy", "paper", "--set", "power=1,3", "--set", "burn=0,.5"
    result = replay.json(v2.buckets, *options)
    one, halved, three, _ = result["variants"]
    assert [v["set"] for v in result["variants"]] == [
        {"power": p, "burn": b} for p in (1, 3) for b in (0, 0.5)
    ]
    assert shares(result) == shares(one) == by_hand(v2, changed(PAPER, power=1.0))
    assert shares(three) == by_hand(v2, changed(PAPER, power=3.0))
    assert shares(halved) == pytest.approx({hotkey: share / 2 for hotkey, share in shares(one).items()})
    assert "#4: paper power=3 burn=0.5" in replay(v2.buckets, *options)


def test_values_may_be_lists_or_none_themselves():
    found = [rule.changes for rule in rules(None, ["norm_range=[0.1, 5], none"])]
    assert found == [{"norm_range": [0.1, 5]}, {"norm_range": None}]


def test_an_older_version_can_be_named_in_two_ways(v2, replay):
    named = replay.json(v2.buckets, "--policy", "hardened@1", "--set", "step=0.2")
    assert shares(named) == shares(replay.json(v2.buckets, "--set", "version=1", "--set", "step=0.2"))
    assert "bonus" in replay(v2.buckets, "--set", "bonus=0", code=2)
    replay(v2.buckets, "--set", "version=1", "--set", "step=0.2", "--set", "bonus=0")


def test_a_change_applies_on_top_of_each_revision(amended, replay):
    result = replay.json(amended.buckets, "--set", f"penalty={PaperV1().penalty}")
    assert shares(result) == shares(result, "pay_share_before")
    assert result["variants"][0]["notes"] == ["The windows under hardened v4 have no penalty to change."]
    result = replay.json(amended.buckets, "--set", "burn=0", "--from-window", 2)
    assert shares(result, "pay_share_before") == pytest.approx(
        {h: 0.75 * s for h, s in shares(result).items()}
    )
    assert any(shares(result).values())


def test_a_range_limits_the_sum_but_not_the_fold(v2, replay):
    result = replay.json(v2.buckets, "--policy", "paper", "--from-window", 2, "--to-window", 3)
    assert (result["windows"], result["summed_windows"]) == (LAST + 1, [[2, 3]])
    assert shares(result) == by_hand(v2, PAPER, range(2, 4))


def test_records_that_do_not_hold_fail_a_what_if_and_its_export(v2, copy, replay, tmp_path):
    run, out = copy(v2), tmp_path / "out" / "pay.csv"
    (run.folder / "records" / "00000003.json").unlink()
    out.parent.mkdir()
    out.write_text("old")
    options = "--policy", "paper", "--to-window", 1, "--csv", out, "--csv-windows", out.with_name("w.csv")
    assert replay.json(run.folder, *options, code=1)["matches"] is False
    assert (list(out.parent.iterdir()), out.read_text()) == ([out], "old")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--set step=0.7", "not recorded in window 0: losses at step=0.7"),
        ("--set sample=9", "Add --recompute"),
        ("--set parts=7", "traces with parts=7"),
        ("--policy hardened", "recorded under hardened v2, which makes no audits"),
        ("--set version=4 --recompute", "--recompute cannot add them"),
        ("--set scored=1", "while a run goes on"),
        ("--set screen=0.77", "while a run goes on"),
        ("--set norm_range=[0.3,2]", "while a run goes on"),
        ("--set decai=1", "did you mean decay?"),
        ("--set decay=0.5,7", "decay is 7"),
        ("--set decay=NaN", "decay"),
        ("--set decay=1,,2", "empty value"),
        ("--set decay", "KEY=VALUE"),
        ("--set burn=2", "burn is 2"),
        ("--set burn=0 --set burn=1", "twice"),
        ("--set version=9", "no policy 'hardened@9'"),
        ("--set burn=" + ",".join(["0"] * 65), "65 combinations"),
        ("--policy fair", "choose from hardened, paper"),
        ("--from-window 99", f"the last is of window {LAST}"),
        ("--from-window 3 --to-window 2", "is before"),
        ("--device cpu", "is for --recompute"),
        ("--recompute --device tpu", "choose auto"),
        ("--recompute --tolerance nan", "choose 0 to 1"),
        ("--run 12", "16 hex digits"),
        ("--run " + "0" * 16, "no records of run"),
        ("--csv .", "is not a file"),
        ("--csv a.csv --csv-windows a.csv", "one file"),
    ],
)
def test_bad_input_is_one_message(v2, replay, options, words):
    printed = replay(v2.buckets, *options.split(), code=2)
    assert words in printed
    assert printed.count("\n") == 1


def test_a_file_that_cannot_be_written_is_one_message(v2, replay):
    assert "cannot write" in replay(v2.buckets, "--csv", Run(v2).folder / "tip.json" / "pay.csv", code=2)


def rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_the_exports_agree_with_the_json(v2, replay, tmp_path):
    totals, windows = tmp_path / "totals.csv", tmp_path / "windows.csv"
    options = "--policy", "paper", "--set", "power=1,3", "--csv", totals, "--csv-windows", windows
    result = replay.json(v2.buckets, *options)
    expected = {
        "": shares(result),
        "_before": shares(result, "pay_share_before"),
        " paper power=3": shares(result["variants"][1]),
    }
    for column, paid in expected.items():
        assert {row["hotkey"]: float(row[f"pay_share{column}"]) for row in rows(totals)} == paid
        for hotkey, share in paid.items():
            weights = [float(row[f"weight{column}"]) for row in rows(windows) if row["hotkey"] == hotkey]
            assert sum(weights) / (LAST + 1) == pytest.approx(share)
    faults = [(row["window"], row["hotkey"]) for row in rows(windows) if row["verdict"] == "unserved"]
    assert faults == [("2", v2.hotkey("c"))]


@pytest.mark.parametrize("reason", ['=HYPERLINK("x","y")', " +1", "-1", "@SUM(A1)"])
def test_a_reason_cannot_become_a_formula(v2, copy, replay, tmp_path, reason):
    def quote(record):
        entries = tuple(
            changed(e, verdict=Verdict.against(e.verdict.code, reason)) for e in record.evidence.entries
        )
        return changed(record, evidence=changed(record.evidence, entries=entries))

    run = copy(v2)
    run.forge(0, quote)
    replay(run.folder, "--csv-windows", tmp_path / "w.csv")
    assert rows(tmp_path / "w.csv")[0]["reason"] == f"'{reason}"


def test_many_windows_are_named_briefly():
    ranges = Ranges()
    for window in [*range(5000), *range(6000, 6100, 2)]:
        ranges.add(window)
    assert str(ranges).startswith("windows 0-4999, 6000, 6002")
    assert str(ranges).endswith("6020 and 39 more")


# Audited pay


def test_the_papers_rule_can_be_tried_on_an_audited_run(v4, replay):
    result = replay.json(v4.buckets, "--policy", "paper")
    assert shares(result) == by_hand(v4, PAPER, miners="abcd")
    assert result["held_windows"] == 0
    assert not any("tolerance" in note for note in result["variants"][0]["notes"])


@pytest.mark.parametrize(("key", "value"), [("rating_floor", 0.0), ("seats", 2)])
def test_another_rule_of_pay_folds_the_recorded_audits(v4, replay, key, value):
    result = replay.json(v4.buckets, "--set", f"{key}={value}")
    assert shares(result) == by_hand(v4, changed(V4, **{key: value}), miners="abcd")
    assert shares(result) != shares(result, "pay_share_before")
    assert shares(result)[v4.hotkey("c")] == result["variants"][0]["audits_never_made"] == 0


def test_a_lower_rate_of_audits_pays_only_from_a_miners_first_draw(v4, replay):
    chances = {h: draws.number(v4.record(0).reveal_hash, "audit", h) / 2**64 for h in map(v4.hotkey, "ab")}
    rate = sum(chances.values()) / 2  # So one of the two is drawn in the first window.
    result = replay.json(v4.buckets, "--set", f"audit_rate={rate}", "--to-window", 2)
    assert result["variants"][0]["audits_never_made"] == 0
    drawn, undrawn = sorted(chances, key=chances.get)
    assert shares(result)[drawn] > shares(result)[undrawn]


def test_an_audit_that_was_never_made_is_named_and_holds_up_no_pay(tmp_path, replay):
    net = Net(tmp_path, policy=changed(V4, seats=1, applicant_audits=1)).finish(2)
    result = replay.json(net.buckets, "--set", "seats=3")
    assert result["variants"][0]["audits_never_made"] > 0
    assert result["held_windows"] == pytest.approx(1)
    assert sum(share > 0 for share in shares(result).values()) > 1
    assert "The run never made" in replay(net.buckets, "--set", "seats=3")


@pytest.mark.parametrize("key", ["tolerance", "tile_tolerance", "audit_windows"])
def test_what_decides_an_audit_cannot_be_tried_afterwards(v4, replay, key):
    assert "while a run goes on" in replay(v4.buckets, "--set", f"{key}=1", "--recompute", code=2)


def test_a_higher_rate_of_audits_than_the_runs_is_refused(v4):
    manifest = changed(v4.run.manifest, policy=Hardened(audit_rate=0.5))
    same, higher = rules(None, ["audit_rate=0.5,0.6"])
    assert same.check([manifest]) == []
    with pytest.raises(UserError, match=r"over the run's 0\.5"):
        higher.check([manifest])


def test_audited_pay_can_be_tried_on_the_windows_after_a_run_took_it_up(tmp_path, replay):
    net = Net(tmp_path, miners="ab", policy=PAPER)
    net.amend(policy="hardened", parameters={"sample": 8}, window=2).finish(3)
    assert "window 0 was recorded under paper v1" in replay(net.buckets, "--policy", "hardened", code=2)
    result = replay.json(net.buckets, "--policy", "hardened", "--from-window", 2)
    assert shares(result) == shares(result, "pay_share_before")
    assert all(shares(result).values())


def test_the_totals_add_up_although_pay_lags(v4, replay, tmp_path):
    totals, windows = tmp_path / "totals.csv", tmp_path / "windows.csv"
    result = replay.json(v4.buckets, "--csv", totals, "--csv-windows", windows)
    assert sum(shares(result).values()) + result["burned_share"] == pytest.approx(1)
    assert result["held_windows"] == pytest.approx(2)
    assert {row["hotkey"]: float(row["pay_share"]) for row in rows(totals)} == shares(result)
    assert {row["hotkey"] for row in rows(windows)} == set(map(v4.hotkey, "abcd"))
    own = [row for row in rows(windows) if row["hotkey"] == v4.hotkey("a")]
    assert [row["paid_window"] for row in own] == ["", "", "0", "1", "2"]
    assert sum(float(row["weight"]) for row in own) / 3 == pytest.approx(shares(result)[v4.hotkey("a")])
    why = shares(result, "why")
    assert (why[v4.hotkey("a")], why[v4.hotkey("c")]) == (
        "passed its audit of window 3",
        "did not pass its audit of window 3",
    )


class Leaving(Player):
    def train(self, window):
        return super().train(window) if window.number < 2 else None


def test_a_miner_that_has_left_is_listed_with_the_pay_that_was_held_for_it(tmp_path, replay):
    net = Net(tmp_path / "buckets", miners="a", policy=V4)
    net.add("b", Leaving)
    net.finish(2)
    result = replay.json(net.buckets, "--from-window", 2, "--csv-windows", tmp_path / "w.csv")
    assert shares(result)[net.hotkey("b")] > 0
    assert sum(shares(result).values()) + result["burned_share"] == pytest.approx(1)
    assert [row["verdict"] for row in rows(tmp_path / "w.csv")] == ["ok", "missed"]
