"""What the `hardened` rule remembers about a miner."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Annotated, Literal

from pydantic import Field

from gauntlet.schema import Count

SPANS = 4  # whole sequences, their first quarters, their middles, and their last quarters
MAX_PARTS = 64
LEAST_SHARPNESS = 0.25

Unsigned = Annotated[float, Field(ge=0)]
# Two decayed sums: of a miner's values, and of the reference level in the same windows.
EmaRatio = tuple[float, float]


def ratio(sums: EmaRatio) -> float:
    return sums[0] / sums[1] if sums[1] > 0 else 0.0


@dataclass(frozen=True)
class Lifts:
    """Decayed sums over the windows in which a miner was drawn."""

    total: float = 0.0
    count: Unsigned = 0.0
    variance: Unsigned = 0.0  # of `total`, for a miner that does no work

    def added(self, lift: float, variance: float, decay: float) -> "Lifts":
        return Lifts(
            decay * self.total + lift, decay * self.count + 1, decay * decay * self.variance + variance
        )

    @property
    def no_show_lift(self) -> float:
        """It is no better than nothing, and no better than the miner's record, so hiding never helps."""
        return min(0.0, self.total / self.count) if self.count else 0.0


@dataclass(frozen=True)
class LiftState:
    """Version 1 keeps only `lifts`."""

    lifts: Lifts = Lifts()  # on whole sequences
    spans: tuple[EmaRatio, ...] = ()  # lifts on each span
    parts: Annotated[
        tuple[EmaRatio, ...], Field(max_length=MAX_PARTS)
    ] = ()  # slopes in each part of the model
    memory: EmaRatio = 0.0, 0.0  # lifts on an earlier window's data
    gain: EmaRatio = 0.0, 0.0  # LossScores, against the median
    excess: Annotated[float, Field(ge=1)] = 1.0  # its last update's norm, over the reference norm
    strikes: Count = 0  # windows without proof of work that it has not made good
    policy: Literal["hardened"] = "hardened"

    def __post_init__(self) -> None:
        if len(self.spans) not in (0, SPANS):
            raise ValueError(f"there are {SPANS} spans, or none")
        if self.memory[1] and not self.spans:
            raise ValueError("there is a memory without spans")

    # These are cached, since most miners' states stay the same from one window to the next.

    @cached_property
    def span_ratios(self) -> tuple[float, ...]:
        return tuple(map(ratio, self.spans))

    @cached_property
    def part_ratios(self) -> tuple[float, ...]:
        return tuple(map(ratio, self.parts))

    @cached_property
    def retention(self) -> float:
        """What is left of old data in its updates, against how sharply they show the new.

        Error feedback that is dropped or fades lowers the first and raises the second. Less work lowers both.
        """
        sharpness = median([ratio(part) for part in self.parts if part[1] > 0] or [1.0])
        return ratio(self.memory) / max(sharpness, LEAST_SHARPNESS)
