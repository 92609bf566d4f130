"""The published rule, kept for comparison. It pays some cheats well: see docs/incentives.md."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from gauntlet.evidence import Code, Evidence, mean
from gauntlet.policies.base import (
    Lag,
    NormRange,
    PeerScore,
    ProbeStep,
    RatingBeta,
    Rules,
    Share,
    Standing,
    loss_scores,
)


class PaperV1(Rules):
    name: Literal["paper"] = "paper"
    version: Literal[1] = 1

    step: ProbeStep = 0.2
    max_lag: Lag = 3
    screen: Share | None = None
    norm_range: NormRange | None = None
    rating_beta: RatingBeta = 7.0

    decay: Share = 0.95
    penalty: Share = 0.75
    power: Annotated[float, Field(ge=1, le=8)] = 2.0

    def update(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, Standing]:
        after = {**standings, **self.match(standings, loss_scores(evidence.measurement))}
        for score in evidence.measurement.scores:
            assigned, control = map(mean, evidence.measurement.gains(score))
            sign = (assigned > control) - (assigned < control)
            own_work = self.decay * after[score.hotkey].own_work + (1 - self.decay) * sign
            after[score.hotkey] = replace(after[score.hotkey], own_work=own_work)
        for entry in evidence.entries:
            # The paper multiplies any μ, which would raise a negative one.
            if not entry.verdict.ok and (own_work := after[entry.hotkey].own_work) > 0:
                after[entry.hotkey] = replace(after[entry.hotkey], own_work=self.penalty * own_work)
        return after

    def peer_scores(self, standings: Mapping[str, Standing], evidence: Evidence) -> dict[str, PeerScore]:
        # Each factor stops at 0, or two negatives would make a good score.
        scores = {h: max(s.own_work, 0.0) * max(s.rating.ordinal, 0.0) for h, s in standings.items()}
        # The owner and the validators are registered too, but are not the lowest miner.
        miners = [
            e.hotkey
            for e in evidence.entries
            if e.verdict.code is not Code.MISSED or standings[e.hotkey].own_work
        ]
        lowest = min((scores[hotkey] for hotkey in miners), default=0.0)
        return {
            hotkey: PeerScore(
                max(scores[hotkey] - lowest, 0.0) ** self.power,
                {"own_work": standing.own_work, "rating": standing.rating.ordinal},
            )
            for hotkey, standing in standings.items()
        }
