"""The first version of the rule that pays for proved work: slices × coverage² × standing.

Every factor has a cap, because whatever is paid without one gets gamed. docs/incentives.md has the formulas.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from statistics import median
from typing import Annotated, ClassVar, Literal

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field

from gauntlet import ratings
from gauntlet.evidence import Evidence
from gauntlet.policies.base import (
    Lag,
    Lifts,
    NormRange,
    PeerScore,
    ProbeStep,
    RatingBeta,
    Rules,
    Share,
    Standing,
)
from gauntlet.ratings import Rating

Positive = Annotated[float, Field(gt=0, le=1)]


class HardenedV1(Rules):
    name: Literal["hardened"] = "hardened"
    version: Literal[1] = 1
    full_pay_points: ClassVar[float] = 1.0  # one slice of fully proved work

    step: ProbeStep = 0.25
    max_lag: Lag = 0
    screen: Share | None = 0.1
    norm_range: NormRange | None = (0.02, 10.0)
    rating_beta: RatingBeta = 4.0

    decay: Share = 0.9  # of old lifts, each time that a miner is drawn
    doubt: Annotated[float, Field(ge=0, le=10)] = 2.0  # standard errors taken off the mean lift
    claim_power: Share = 0.3  # more data leaves less trace on each sequence
    best_quantile: Share = 0.8
    best_share: Positive = 0.92  # of the field's best proof, which counts as full coverage
    proof_floor: Positive = 0.3  # full coverage never takes less

    losing_chance: Annotated[float, Field(ge=0, le=0.2)] = 0.1  # standing is 0 at this chance of winning
    sound_chance: Annotated[float, Field(gt=0.2, le=0.5)] = 0.3  # and 1 from this one on
    bonus: Share = 0.05

    def update(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Standing]:
        measurement, (after, sizes) = evidence.measurement, self.match_by_size(standings, evidence)
        for score in measurement.scores:
            assigned, control = measurement.gains(score)
            scale = sizes[score.hotkey] ** self.claim_power
            variance = scale * scale * chance_variance(len(assigned), len(control))
            after[score.hotkey] = self._add(after[score.hotkey], scale * lift(assigned, control), variance)
        for hotkey in measurement.no_shows:
            # No better than nothing, and no better than its record: hiding never mends a bad one.
            lifts = after[hotkey].lifts
            nothing = min(0.0, lifts.total / lifts.count) if lifts.count else 0.0
            after[hotkey] = self._add(after[hotkey], nothing, chance_variance(self.sample, self.sample))
        return after

    def peer_scores(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, PeerScore]:
        proofs = {hotkey: self.proof(standing.lifts) for hotkey, standing in standings.items()}
        # Only those that work set the bar, so a crowd of idle hotkeys cannot lower it.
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
            standing = self.standing(rating, typical_mu.get(entry.slices, rating.mu))
            peer_scores[entry.hotkey] = PeerScore(
                slices * coverage * coverage * standing,
                {"slices": slices, "coverage": coverage, "standing": standing, "rating": rating.ordinal},
            )
        return peer_scores

    def proof(self, lifts: Lifts) -> float:
        """The mean lift, less what luck could explain."""
        if not lifts.count:
            return 0.0
        return max((lifts.total - self.doubt * math.sqrt(lifts.variance)) / lifts.count, 0.0)

    def standing(self, rating: Rating, typical_mu: float) -> float:
        chance = ratings.win_chance(rating, typical_mu, self.rating_beta)
        sound = (chance - self.losing_chance) / (self.sound_chance - self.losing_chance)
        return min(max(sound, 0.0), 1.0) + self.bonus * max(2 * chance - 1, 0.0)

    def _add(self, standing: Standing, lift: float, variance: float) -> Standing:
        old, keep = standing.lifts, self.decay
        lifts = Lifts(keep * old.total + lift, keep * old.count + 1, keep * keep * old.variance + variance)
        return replace(standing, lifts=lifts)


def lift(assigned: ArrayLike, control: ArrayLike) -> float:
    """How much more often an assigned sequence gains more than a control one than less: 2·AUC − 1."""
    signs = np.sign(np.subtract.outer(assigned, control)).astype(np.int64)
    return int(signs.sum()) / signs.size


def chance_variance(assigned: int, control: int) -> float:
    """The variance of `lift` when both samples are alike (Mann-Whitney)."""
    return (assigned + control + 1) / (3 * assigned * control)
