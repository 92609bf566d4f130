"""The published rule, kept for comparison: PeerScore = μ × rating. It pays some cheats well."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from gauntlet.evidence import Code, Evidence, mean
from gauntlet.policies import base
from gauntlet.policies.base import Factors, PeerScore, Penalty, Rules, Standing, loss_scores
from gauntlet.schema import Share

# For each factor: what to call it, and how to raise it.
ADVICE = {
    "own_work": (
        "own-work score",
        "Train on the assigned data, and pass every check: each failure cuts this score, "
        "and it grows back only when the miner is scored.",
    ),
    "rating": ("rating", base.USE_THE_RECIPE),
}


@dataclass(frozen=True)
class PaperState:
    # The paper's μ: how often its update did better on assigned than on random data.
    own_work: Annotated[float, Field(ge=-1, le=1)] = 0.0
    policy: Literal["paper"] = "paper"


class PaperV1(Rules):
    name: Literal["paper"] = "paper"
    version: Literal[1] = 1

    step: base.StepSize = 0.2
    max_lag: base.Lag = 3
    screen: Share | None = None
    norm_range: base.NormRange | None = None
    rating_beta: base.RatingBeta = 7.0

    decay: Share = 0.95  # of μ, each time that a miner is scored
    penalty: Share = 0.75  # what a failed fast check multiplies μ by
    power: Annotated[float, Field(ge=1, le=8)] = 2.0

    def update(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Standing]:
        after = {**standings, **self.rate(standings, loss_scores(evidence.measurement))}
        for score in evidence.measurement.scores:
            assigned, random = map(mean, evidence.measurement.gains(score))
            sign = (assigned > random) - (assigned < random)
            own_work = self.decay * _own_work(after[score.hotkey]) + (1 - self.decay) * sign
            after[score.hotkey] = after[score.hotkey].with_state(PaperState(own_work))
        for entry in evidence.entries:
            # The paper multiplies any μ, which would raise a negative one.
            if not entry.verdict.ok and (own_work := _own_work(after[entry.hotkey])) > 0:
                after[entry.hotkey] = after[entry.hotkey].with_state(PaperState(self.penalty * own_work))
        return after

    def peer_scores(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, PeerScore]:
        # Each factor stops at 0, or two negatives would make a good score.
        scores = {h: max(_own_work(s), 0.0) * max(s.rating.ordinal, 0.0) for h, s in standings.items()}
        # The owner and the validators are registered too, but are not the lowest miner.
        miners = [
            entry.hotkey
            for entry in evidence.entries
            if entry.verdict.code is not Code.MISSED or _own_work(standings[entry.hotkey])
        ]
        lowest = min((scores[hotkey] for hotkey in miners), default=0.0)
        return {
            hotkey: PeerScore(
                max(scores[hotkey] - lowest, 0.0) ** self.power,
                {"own_work": _own_work(standing), "rating": standing.rating.ordinal},
            )
            for hotkey, standing in standings.items()
        }

    def explain(self, factors: Factors) -> str:
        return f"own-work score {factors['own_work']:.2f}, rating {factors['rating']:.1f}"

    def penalties(self, factors: Factors, best: Factors) -> list[Penalty]:
        """This rule has no full mark, so it names the factors that are 0, or else those below the best."""
        found = []
        if factors["own_work"] <= 0:
            found.append(Penalty("own_work", 0.0, base.NO_PROOF, base.FINISH_TRAINING))
        if factors["rating"] <= 0:
            found.append(Penalty("rating", 0.0, base.RANKS_LOW, base.USE_THE_RECIPE))
        if found:
            return found
        for name, (label, remedy) in ADVICE.items():
            if factors[name] < best.get(name, 0.0):
                finding = (
                    f"its {label} is {factors[name]:.3g}, against the best-paid miner's {best[name]:.3g}"
                )
                found.append(Penalty(name, factors[name] / best[name], finding, remedy))
        return sorted(found, key=lambda penalty: penalty.value)


def _own_work(standing: Standing) -> float:
    return standing.state(PaperState).own_work
