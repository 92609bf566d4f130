"""The ranking for the gather set under `hardened` v3, as replay checks it, on evidence made to order."""

import pytest

from gauntlet import fast_checks, selection
from gauntlet.evidence import PASSED, Entry
from gauntlet.fast_checks import ScaleLimits
from gauntlet.policies import VERSIONS
from gauntlet.policies.legacy.hardened_v3 import HardenedV3
from tests.gauntlet.fields import HONEST, absent, miner, play, undrawn

RULE = VERSIONS["hardened v3"]
CHEATS = {"forgets": miner(memory=0), "skimps": miner(covers=0.2)}


def rank_penalties(payout, incentives=None, rule=RULE):
    paid = incentives or {}
    return {
        hotkey: rule.rank_penalty(standing, payout.peer_scores[hotkey], paid.get(hotkey, 0.0))
        for (hotkey, _), standing in payout.standings.items()
    }


def candidates(incentives):
    return [
        Entry(hotkey=hotkey, uid=uid, registered_at=0, incentive=incentive, verdict=PASSED)
        for uid, (hotkey, incentive) in enumerate(incentives.items())
    ]


def test_the_chains_favourites_go_behind_the_honest_once_their_proof_is_weak():
    field = HONEST | {"forgets": miner(memory=0), "skimps": miner(covers=0.6)}
    incentives = {hotkey: number / 10 for number, hotkey in enumerate(field, 1)}
    ranking = selection.rank(candidates(incentives), RULE, play(RULE, [field] * 30)[-1], "seed")
    assert ranking == [*reversed(HONEST), "forgets", "skimps"]


def test_a_miner_with_a_strike_is_not_ranked_unless_all_have_one():
    last = play(RULE, [HONEST | {"idle": miner(covers=0, gain=0)}] * 5)[-1]
    assert selection.rank(candidates({"idle": 0.9, "honest0": 0.1}), RULE, last, "seed") == ["honest0"]
    assert selection.rank(candidates({"idle": 0.9}), RULE, last, "seed") == ["idle"]


def test_version_2_refuses_the_settings_of_version_3():
    with pytest.raises(ValueError, match="gather_share is not a setting of hardened v2"):
        HardenedV3(version=2, gather_share=0.5)


@pytest.mark.parametrize("other", ["hardened v1", "hardened v2", "paper v1"])
def test_earlier_policies_go_by_incentive_alone(other):
    rule = VERSIONS[other]
    last = play(rule, [HONEST | CHEATS | {"unseen": undrawn()}] * 12)[-1]
    assert set(rank_penalties(last, rule=rule).values()) == {0}


@pytest.mark.parametrize("other", ["hardened v1", "paper v1"])
def test_an_amendment_from_another_policy_leaves_honest_miners_their_places(other):
    last = play(VERSIONS[other], [HONEST] * 12)[-1]
    assert set(rank_penalties(last, dict.fromkeys(HONEST, 0.25)).values()) == {0}


def test_a_missed_window_or_a_large_claim_moves_nobody():
    field = HONEST | {"double": miner(slices=2), "overclaims": miner(covers=0.25, slices=4)}
    behind = rank_penalties(play(RULE, [field] * 30 + [field | {"honest0": absent()}])[-1])
    assert {hotkey for hotkey, penalty in behind.items() if penalty} == {"overclaims"}


def test_a_stranger_passes_nobody_with_a_proof_unless_the_chain_pays_it():
    last = play(RULE, [HONEST | CHEATS | {"stranger": undrawn(), "paid": undrawn()}] * 30)[-1]
    behind = rank_penalties(last, {"paid": 0.1})
    assert behind["paid"] == 0 < behind["forgets"] < behind["stranger"]
    assert RULE.rank_penalty(None, last.peer_scores["honest0"], 0.0) == 1  # it has registered again


def test_a_tensor_may_dwarf_the_rest_only_as_far_as_error_feedback_can_take_it():
    sizes = {"a": 1.0, "b": 2.0, "c": 50.0}

    def check(ratio, drift):
        return fast_checks.check_scale(1.0, sizes, ScaleLimits(tensor_ratio=ratio, drift=drift))

    assert check(16, drift=50).ok
    assert check(16, drift=49).reason.startswith("c is 25 times")
    assert check(25, drift=1).ok
