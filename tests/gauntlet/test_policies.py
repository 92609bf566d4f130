import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import TypeAdapter, ValidationError

from gauntlet import ratings
from gauntlet.evidence import Code
from gauntlet.payout import settle
from gauntlet.policies import DEFAULT, LATEST, VERSIONS, Policy
from gauntlet.policies.base import Standing
from gauntlet.policies.legacy.hardened_v1 import chance_variance
from gauntlet.policies.legacy.lifts import lift
from gauntlet.policies.paper import PaperState
from gauntlet.ratings import Rating
from tests.gauntlet.fields import HONEST, absent, evidence, miner, play, undrawn, with_audits

HARDENED, PAPER = VERSIONS["hardened v1"], VERSIONS["paper v1"]
every = pytest.mark.parametrize("policy", VERSIONS.values(), ids=VERSIONS)


def test_a_policy_is_pinned_by_name_version_and_every_parameter():
    adapter = TypeAdapter(Policy)
    pinned = LATEST[DEFAULT].model_dump()
    assert (pinned["name"], pinned["version"]) == ("hardened", 4)
    assert pinned.keys() == type(LATEST[DEFAULT]).model_fields.keys()
    assert all(adapter.validate_python(policy.model_dump()) == policy for policy in VERSIONS.values())
    assert adapter.validate_python({"name": "hardened"}) == HARDENED
    for change in [
        *({"version": n} for n in (1, 3, 5)),
        {"name": "generous"},
        {"audit_rate": 1.5},
        {"audit_rat": 0.5},
    ]:
        with pytest.raises(ValidationError):
            adapter.validate_python(pinned | change)
    for change in [{"version": 1}, {"version": 4}, {"version": 2, "max_drift": 2.0}, {"decay": 1.5}]:
        with pytest.raises(ValidationError):
            adapter.validate_python(VERSIONS["hardened v3"].model_dump() | change)


def test_lift_is_twice_the_auc_less_one():
    assert lift([3, 4], [1, 2]) == 1
    assert lift([1, 3], [2, 3]) == (-1 - 1 + 1 + 0) / 4
    draws = np.random.default_rng(0).random((4000, 2, 16))
    assert np.var([lift(*pair) for pair in draws]) == pytest.approx(chance_variance(16, 16), rel=0.1)


def test_hardened_pays_equals_equally_and_cheats_almost_nothing():
    field = HONEST | {
        "fifth": miner(covers=0.2, gain=0.05),
        "wrong": miner(covers=0),
        "noise": miner(0, gain=0),
    }
    weights = play(HARDENED, [field] * 20)[-1].weights
    assert [weights[hotkey] for hotkey in HONEST] == pytest.approx([0.25] * 4, abs=0.02)
    assert sum(weights.get(hotkey, 0) for hotkey in ("fifth", "wrong", "noise")) < 0.005


def test_hardened_pays_half_the_work_about_a_quarter():
    weights = play(HARDENED, [HONEST | {"half": miner(covers=0.5)}] * 30)[-1].weights
    assert 0.1 < weights["half"] / weights["honest0"] < 0.4


def test_hardened_pays_by_the_slice_and_stronger_miners_do_not_push_the_rest_down():
    field = HONEST | {f"strong{i}": miner(covers=0.85, gain=0.2, slices=2) for i in range(6)}
    weights = play(HARDENED, [field] * 30)[-1].weights
    assert weights["strong0"] / weights["honest0"] == pytest.approx(2, rel=0.2)


def test_hardened_caps_the_reward_for_rank_and_stops_paying_a_steady_loser():
    field = HONEST | {"best": miner(gain=0.2), "worst": miner(gain=0.01)}
    peer_scores = play(HARDENED, [field] * 60)[-1].peer_scores
    assert 1 < peer_scores["best"].points <= 1 + HARDENED.bonus
    assert peer_scores["worst"].factors["coverage"] > 0.9
    assert peer_scores["worst"].points == 0


def test_under_hardened_a_missed_window_costs_that_window_and_no_standing():
    payouts = play(HARDENED, [HONEST] * 10 + [HONEST | {"honest0": absent()}, HONEST])
    assert "honest0" not in payouts[10].weights
    assert payouts[10].standings["honest0", 0] == payouts[9].standings["honest0", 0]
    assert payouts[11].weights["honest0"] == pytest.approx(0.25, abs=0.02)


def test_hiding_when_drawn_is_worse_than_missing_the_window():
    hid, missed = (
        play(HARDENED, [HONEST] * 10 + [HONEST | {"honest0": how}] * 3 + [HONEST])[-1].weights["honest0"]
        for how in (absent(Code.UNSERVED, no_shows=True), absent())
    )
    assert hid < 0.75 * missed


def test_a_field_in_which_nobody_works_burns_its_pay():
    payouts = play(HARDENED, [{f"idle{i}": miner(covers=0, gain=0) for i in range(6)}] * 30)
    assert np.mean([payout.burned for payout in payouts]) > 0.97


def test_paper_follows_the_published_formulas():
    field = {"good": miner(gain=0.2), "fair": miner(gain=0.1), "poor": miner(gain=0.0), "idle": absent()}
    payouts = play(PAPER, [field] * 10 + [field | {"good": absent(Code.LATE)}])
    standings = {hotkey: standing for (hotkey, _), standing in payouts[9].standings.items()}
    assert standings["good"].state(PaperState).own_work == pytest.approx(1 - 0.95**10)
    assert payouts[10].standings["good", 0].state(PaperState).own_work == pytest.approx(0.75 * (1 - 0.95**10))
    good, fair, poor = (
        standings[h].state(PaperState).own_work * max(standings[h].rating.ordinal, 0) for h in list(field)[:3]
    )
    assert good > fair > poor
    assert payouts[9].weights["good"] / payouts[9].weights["fair"] == pytest.approx(
        ((good - poor) / (fair - poor)) ** 2
    )
    assert "poor" not in payouts[9].weights


def test_under_paper_a_penalty_never_raises_a_score_and_two_negatives_earn_nothing():
    bad = Standing(rating=Rating(mu=5.0), states={"paper": PaperState(-0.8)})
    field = {"bad": absent(Code.LATE), "new": absent(Code.LATE)}
    payout = settle(PAPER, {("bad", 0): bad}, evidence(field, np.random.default_rng(0)))
    assert payout.standings["bad", 0] == bad
    assert (payout.weights, payout.burned) == ({}, 1.0)


@every
def test_a_new_registration_inherits_nothing_and_those_who_left_are_forgotten(policy):
    rest = {hotkey: spec for hotkey, spec in HONEST.items() if hotkey != "honest1"}
    last = play(policy, [HONEST] * 5 + [rest | {"honest0": absent(registered_at=900)}])[-1]
    assert last.standings.keys() == {("honest0", 900), ("honest2", 0), ("honest3", 0)}
    assert last.standings["honest0", 900] == Standing()


@pytest.mark.parametrize("earlier", ["hardened v1", "hardened v3", "paper v1"])
def test_ratings_carry_over_to_the_default_rule_and_earlier_proofs_earn_nothing(earlier):
    before = play(VERSIONS[earlier], [HONEST] * 5)[-1].standings
    field, rule = dict.fromkeys(HONEST, undrawn()), LATEST[DEFAULT]
    payout = settle(
        rule, before, with_audits(evidence(field, np.random.default_rng(0)), field, rule, before, 5)
    )
    assert all(payout.standings[each].rating == before[each].rating != Rating() for each in before)
    assert not payout.weights and not any(score.factors["backed"] for score in payout.peer_scores.values())


specs = st.one_of(
    st.builds(miner, slices=st.integers(1, 3)),
    st.builds(miner, st.floats(0, 1), st.floats(-5, 4), slices=st.integers(1, 3)),
    st.builds(absent, st.sampled_from([code for code in Code if code is not Code.OK]), st.booleans()),
)


@every
@given(st.lists(st.dictionaries(st.sampled_from("abcde"), specs), min_size=1, max_size=6), st.floats(0, 1))
def test_weights_are_always_valid(policy, fields, burn):
    for payout in play(policy, fields, burn):
        assert all(0 < weight <= 1 for weight in payout.weights.values())
        if not payout.weights and not payout.burned:  # Only a wait for audits settles nothing.
            assert any(policy.pending_audits(standing) for standing in payout.standings.values())
            continue
        assert math.fsum(payout.weights.values()) + payout.burned == pytest.approx(1, abs=1e-8)
        assert payout.burned >= burn - 1e-9


@given(
    st.dictionaries(
        st.sampled_from("abcd"),
        st.tuples(
            st.builds(Rating, st.floats(-50, 100), st.floats(0.5, 9)),
            st.sampled_from([ratings.NO_SHOW, 0.0, 1.0]),
        ),
    )
)
def test_a_forfeit_never_raises_a_rating(players):
    before = {name: rating for name, (rating, _) in players.items()}
    after = ratings.play(before, {name: gain for name, (_, gain) in players.items()}, beta=7.0, tau=0.1)
    for name, (rating, gain) in players.items():
        assert gain != ratings.NO_SHOW or (
            after[name].mu <= rating.mu and after[name].ordinal <= rating.ordinal
        )
