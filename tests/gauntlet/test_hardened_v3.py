"""What v3 adds to v2, on evidence made to order. tests/nodes/test_line.py has the real nodes."""

import pytest

from gauntlet import fast_checks, selection
from gauntlet.policies import VERSIONS
from tests.gauntlet.fields import HONEST, absent, miner, play, undrawn

RULE = VERSIONS["hardened v3"]
CHEATS = {"forgets": miner(memory=0), "skimps": miner(covers=0.2)}


def setbacks(payout, incentives=None, rule=RULE):
    paid = incentives or {}
    return {
        hotkey: rule.setback(standing, payout.peer_scores[hotkey], paid.get(hotkey, 0.0))
        for (hotkey, _), standing in payout.standings.items()
    }


def test_it_pays_as_v2_does():
    fields = [HONEST | CHEATS] * 12
    assert play(RULE, fields) == play(VERSIONS["hardened v2"], fields)


def test_the_chains_favourites_go_behind_the_honest_once_their_proof_is_weak():
    incentives = dict(zip([*HONEST, *CHEATS], range(1, 7), strict=True))
    line = selection.by_incentive(
        incentives, "seed", setbacks(play(RULE, [HONEST | CHEATS] * 30)[-1], incentives)
    )
    assert line == [*reversed(HONEST), "forgets", "skimps"]


@pytest.mark.parametrize("other", ["hardened v1", "hardened v2", "paper v1"])
def test_earlier_policies_go_by_incentive_alone(other):
    rule = VERSIONS[other]
    last = play(rule, [HONEST | CHEATS | {"unseen": undrawn()}] * 12)[-1]
    assert set(setbacks(last, rule=rule).values()) == {0}


@pytest.mark.parametrize("other", ["hardened v1", "paper v1"])
def test_an_amendment_from_another_policy_leaves_honest_miners_their_places(other):
    last = play(VERSIONS[other], [HONEST] * 12)[-1]
    assert set(setbacks(last, dict.fromkeys(HONEST, 0.25)).values()) == {0}


def test_a_missed_window_or_a_large_claim_moves_nobody():
    field = HONEST | {"double": miner(slices=2), "overclaims": miner(covers=0.25, slices=4)}
    behind = setbacks(play(RULE, [field] * 30 + [field | {"honest0": absent()}])[-1])
    assert {hotkey for hotkey, setback in behind.items() if setback} == {"overclaims"}


def test_a_stranger_passes_nobody_with_a_proof_unless_the_chain_pays_it():
    last = play(RULE, [HONEST | CHEATS | {"stranger": undrawn(), "paid": undrawn()}] * 30)[-1]
    behind = setbacks(last, {"paid": 0.1})
    assert behind["paid"] == 0 < behind["forgets"] < behind["stranger"]
    assert RULE.setback(None, last.peer_scores["honest0"], 0.0) == 1  # it has registered again


def test_a_tensor_may_dwarf_the_rest_only_as_far_as_error_feedback_can_take_it():
    sizes = {"a": 1.0, "b": 2.0, "c": 50.0}
    assert fast_checks.check_shape(sizes, 16, drift=50).ok
    assert fast_checks.check_shape(sizes, 16, drift=49).reason.startswith("c is 25 times")
    assert fast_checks.check_shape(sizes, 25, drift=1).ok
