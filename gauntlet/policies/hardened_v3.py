"""The default rule. It pays as v2 does, and differs in which updates pass and which are gathered."""

import math
from typing import Annotated, Literal

from pydantic import Field

from gauntlet.policies.base import PeerScore, Share, Standing
from gauntlet.policies.hardened_v2 import HardenedV2

QUALITIES = "worth", "breadth", "memory", "size", "standing", "clear"


class HardenedV3(HardenedV2):
    version: Literal[3] = 3  # type: ignore[assignment]

    # Of the most that error feedback can hold. Over 1 for weight decay, and for rounding to two bits.
    max_drift: Annotated[float, Field(ge=0)] = 1.25
    gather_share: Share = 0.75  # of full pay for its slices, from which a miner keeps its place in line

    @property
    def tensor_drift(self) -> float:
        return self.max_drift

    def setback(self, standing: Standing | None, peer_score: PeerScore | None, incentive: float) -> float:
        if not (standing and peer_score and standing.lifts.count):
            return 0.0 if incentive else 1.0  # only the other validators can vouch for it
        # Just after an amendment, the merit is another policy's and lacks these.
        proved = math.prod(peer_score.factors.get(name, 1.0) for name in QUALITIES)
        return 0.0 if proved >= self.gather_share else 1 - proved
