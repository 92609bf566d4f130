"""Each factor of `hardened` v3, under which stored records replay, on evidence made to order."""

import numpy as np
import pytest

from gauntlet import fast_checks, loss_score
from gauntlet.evidence import Code
from gauntlet.fast_checks import ScaleLimits
from gauntlet.payout import settle
from gauntlet.policies import VERSIONS
from gauntlet.policies.base import NotRecorded
from tests.gauntlet.fields import HONEST, absent, evidence, miner, play, undrawn

RULE = VERSIONS["hardened v3"]


def pay(payouts, hotkey, against=HONEST):
    def total(name):
        return sum(payout.weights.get(name, 0) for payout in payouts)

    return total(hotkey) / np.mean([total(name) for name in against])


@pytest.mark.parametrize(
    ("cheat", "factor", "most"),
    [
        (miner(covers=0.5), "coverage", 0.5),
        (miner(covers=0.2), "coverage", 0.02),
        (miner(ends=(1, 0.3)), "coverage", 0.3),
        (miner(ends=(0.3, 1)), "coverage", 0.3),
        (miner(parts=0.75), "breadth", 0.7),
        (miner(memory=0), "memory", 0.75),
        (miner(norm=3.0), "size", 0.51),
        (miner(gain=-0.05), "clear", 0.0),
        (miner(gain=0.01), "standing", 0.3),
    ],
)
def test_each_cheat_is_held_back_by_its_factor_and_costs_the_honest_nothing(cheat, factor, most):
    payouts = play(RULE, [HONEST | {"cheat": cheat}] * 60)[30:]
    assert pay(payouts, "cheat") <= most
    assert [pay(payouts, hotkey) for hotkey in HONEST] == pytest.approx([1] * 4, abs=0.06)
    factors = payouts[-1].peer_scores["cheat"].factors
    assert factor in [penalty.factor for penalty in RULE.penalties(factors, {})]


def test_honest_windows_do_not_vouch_for_a_large_false_claim():
    fields = [HONEST | {"cheat": miner(covers=0.25, slices=4) if w % 5 == 0 else miner()} for w in range(60)]
    assert pay(play(RULE, fields)[30:], "cheat") < 1


def test_outsize_proofs_cannot_take_the_honests_pay():
    field = {f"honest{i}": miner() for i in range(12)} | dict.fromkeys("ab", miner(slices=64))
    assert play(RULE, [field] * 30)[-1].peer_scores["honest0"].factors["coverage"] > 0.7


def test_a_miner_that_is_always_a_little_behind_keeps_its_pay():
    last = play(RULE, [HONEST | {"behind": miner(gain=0.07)}] * 60)[-1].peer_scores["behind"]
    assert (last.factors["standing"], last.factors["rating"] < 0) == (1, True)


def test_nothing_earns_more_than_honest_work():
    payouts = play(RULE, [HONEST | {"best": miner(gain=0.5, memory=2.0)}] * 30)
    assert max(peer_score.points for payout in payouts for peer_score in payout.peer_scores.values()) == 1


@pytest.mark.parametrize("crowd", [miner(covers=0, gain=0, norm=0.01), miner(memory=0, gain=0.3, norm=0.2)])
def test_a_crowd_of_cheats_does_not_take_the_honests_pay(crowd):
    payouts = play(RULE, [HONEST | {f"cheat{i}": crowd for i in range(12)}] * 40)[20:]
    assert np.mean([payout.peer_scores[hotkey].points for payout in payouts for hotkey in HONEST]) > 0.9


def test_a_trusted_miner_that_turns_loses_its_pay_at_once_and_can_earn_it_back():
    turned = HONEST | {"honest0": miner(covers=0, gain=0)}
    payouts = play(RULE, [HONEST] * 20 + [turned] * 5 + [HONEST] * 30)
    assert [payout.peer_scores["honest0"].factors["clear"] for payout in payouts[19:28]] == [1, *[0] * 7, 1]
    assert RULE.suspends(payouts[20].standings["honest0", 0])
    assert payouts[-1].peer_scores["honest0"].points > 0.9


def test_an_uphill_slope_in_the_screen_is_a_strike_even_for_a_miner_that_is_not_drawn():
    def field(others):
        return {hotkey: miner(slope=others) for hotkey in HONEST} | {"honest0": undrawn(slope=-1.0)}

    assert "honest0" not in play(RULE, [HONEST] * 5 + [field(1.0)])[-1].weights
    assert "honest0" in play(RULE, [HONEST] * 5 + [field(-1.0)])[-1].weights  # then it is the model's turn


def test_a_missed_window_costs_that_window_and_hiding_costs_more():
    def after(how):
        return play(RULE, [HONEST] * 10 + [HONEST | {"honest0": how}] * 3 + [HONEST])

    missed, hid = after(absent()), after(absent(Code.UNSERVED, no_shows=True))
    assert missed[12].standings["honest0", 0] == missed[9].standings["honest0", 0]
    assert (pay(missed[-1:], "honest0"), pay(hid[-1:], "honest0")) == (pytest.approx(1, abs=0.06), 0)


def test_a_field_in_which_nobody_works_burns_its_pay():
    payouts = play(RULE, [{f"idle{i}": miner(covers=0, gain=0) for i in range(6)}] * 60)
    assert np.mean([payout.burned for payout in payouts]) > 0.97


def test_a_newcomer_among_64_of_whom_8_are_drawn_is_soon_paid_in_full():
    old, fields = [f"old{i}" for i in range(63)], []
    for window in range(95):
        registered = dict.fromkeys(old, 0) | ({"new": 80} if window >= 80 else {})
        drawn = loss_score.order(registered, max(window - RULE.newcomer_windows, 1), str(window))[:8]
        fields.append(
            {h: (miner if h in drawn else undrawn)(registered_at=at) for h, at in registered.items()}
        )
    assert pay(play(RULE, fields)[-3:], "new", old) > 0.8


def test_standings_carry_over_from_v1():
    standings = play(VERSIONS["hardened v1"], [HONEST | {"half": miner(covers=0.5)}] * 20)[-1].standings
    field = {hotkey: undrawn() for hotkey in (*HONEST, "half")} | {"honest0": miner()}
    payout = settle(RULE, standings, evidence(field, np.random.default_rng(0), RULE.trace_method))
    assert (
        payout.peer_scores["honest1"].factors["coverage"]
        > 0.85
        > 0.7
        > payout.peer_scores["half"].factors["coverage"]
        > 0
    )


def test_a_policy_takes_the_measurement_that_suits_it_or_says_what_is_missing():
    rng, v1 = np.random.default_rng(0), VERSIONS["hardened v1"]
    plain, traced = evidence(HONEST, rng), evidence(HONEST, rng, RULE.trace_method)
    rule = RULE.model_copy(update={"step": v1.step})
    assert v1.evidence_for(traced) is traced
    assert (
        rule.evidence_for(plain.model_copy(update={"others": (traced.measurement,)})).measurement
        is traced.measurement
    )
    for policy, held, missing in [
        (rule, plain, "traces"),
        (RULE, traced, "step=0.2"),
        (rule.model_copy(update={"sample": 8}), traced, "sample=8"),
        (rule.model_copy(update={"parts": 3}), traced, "parts=3"),
    ]:
        with pytest.raises(NotRecorded, match=missing):
            policy.evidence_for(held)


def test_one_tensor_may_not_dwarf_the_rest():
    def check(**sizes):
        return fast_checks.check_scale(1.0, sizes, ScaleLimits(tensor_ratio=16))

    assert check(a=1.0, b=2.0, c=30.0).ok and check().ok
    assert check(a=1.0, b=2.0, c=33.0).reason.startswith("c is 16.5 times")
