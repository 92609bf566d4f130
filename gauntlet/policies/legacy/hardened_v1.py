"""Version 1 of `hardened`: a miner's points are slices × coverage² × standing."""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from gauntlet import ratings
from gauntlet.evidence import Evidence
from gauntlet.policies import base
from gauntlet.policies.base import Factors, PeerScore, Penalty, PositiveShare, Rules, Standing
from gauntlet.policies.legacy import hardened_advice
from gauntlet.policies.legacy.hardened_state import LiftState
from gauntlet.policies.legacy.lifts import chance_variance, lift
from gauntlet.ratings import Rating
from gauntlet.schema import Share


class HardenedV1(Rules):
    name: Literal["hardened"] = "hardened"
    version: Literal[1] = 1
    full_pay_points: ClassVar[float] = 1.0  # one slice of fully proved work
    is_retired: ClassVar[bool] = True

    step: base.StepSize = 0.25
    max_lag: base.Lag = 0
    screen: Share | None = 0.1
    norm_range: base.NormRange | None = (0.02, 10.0)
    rating_beta: base.RatingBeta = 4.0

    decay: Share = 0.9  # of old lifts, each time that a miner is drawn
    doubt: Annotated[float, Field(ge=0, le=10)] = 2.0  # standard errors taken off the mean lift
    claim_power: Share = 0.3  # more data leaves less trace on each sequence
    best_quantile: Share = 0.8
    best_share: PositiveShare = 0.92  # of the best proof, which counts as full coverage
    proof_floor: PositiveShare = 0.3  # full coverage never takes less

    losing_chance: Annotated[float, Field(ge=0, le=0.2)] = 0.1  # standing is 0 at this chance of winning
    sound_chance: Annotated[float, Field(gt=0.2, le=0.5)] = 0.3  # and 1 from this one on
    bonus: Share = 0.05

    def update(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Standing]:
        after, sizes = self.rate_by_size(standings, evidence)
        for score in evidence.measurement.scores:
            assigned, random = evidence.measurement.gains(score)
            scale = sizes[score.hotkey] ** self.claim_power
            variance = scale * scale * chance_variance(len(assigned), len(random))
            after[score.hotkey] = self._add(after[score.hotkey], scale * lift(assigned, random), variance)
        for hotkey in evidence.measurement.no_shows:
            nothing = after[hotkey].state(LiftState).lifts.no_show_lift
            after[hotkey] = self._add(after[hotkey], nothing, chance_variance(self.sample, self.sample))
        return after

    def peer_scores(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, PeerScore]:
        proofs = {hotkey: self._proof(standing) for hotkey, standing in standings.items()}
        # Only those that work set the reference, so a crowd of idle hotkeys cannot lower it.
        workers = [e for e in evidence.entries if e.verdict.ok and proofs[e.hotkey] >= self.proof_floor]
        best = float(np.quantile([proofs[e.hotkey] for e in workers] or [0.0], self.best_quantile))
        full = max(self.best_share * best, self.proof_floor)
        typical_mu = {
            size: median(standings[e.hotkey].rating.mu for e in workers if e.slices == size)
            for size in {e.slices for e in workers}
        }
        peer_scores = {}
        for entry in evidence.entries:
            rating = standings[entry.hotkey].rating
            slices = entry.slices if entry.verdict.ok else 0
            coverage = min(proofs[entry.hotkey] / full, 1.0)
            standing = self._rating_factor(rating, typical_mu.get(entry.slices, rating.mu))
            peer_scores[entry.hotkey] = PeerScore(
                slices * coverage * coverage * standing,
                {"slices": slices, "coverage": coverage, "standing": standing, "rating": rating.ordinal},
            )
        return peer_scores

    def explain(self, factors: Factors) -> str:
        return hardened_advice.explain(factors)

    def penalties(self, factors: Factors, best: Factors) -> list[Penalty]:
        return hardened_advice.penalties(factors)

    def _proof(self, standing: Standing) -> float:
        """The mean lift, less what luck could explain."""
        lifts = standing.state(LiftState).lifts
        if not lifts.count:
            return 0.0
        return max((lifts.total - self.doubt * math.sqrt(lifts.variance)) / lifts.count, 0.0)

    def _rating_factor(self, rating: Rating, typical_mu: float) -> float:
        chance = ratings.win_chance(rating, typical_mu, self.rating_beta)
        sound = (chance - self.losing_chance) / (self.sound_chance - self.losing_chance)
        return min(max(sound, 0.0), 1.0) + self.bonus * max(2 * chance - 1, 0.0)

    def _add(self, standing: Standing, lift: float, variance: float) -> Standing:
        state = standing.state(LiftState)
        return standing.with_state(replace(state, lifts=state.lifts.added(lift, variance, self.decay)))
