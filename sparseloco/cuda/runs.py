"""How segments are grouped into launches, so that scratch memory stays small."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from sparseloco.layout import Ints, Segment, kept

LEAST_BUDGET = 2**22


def budget(values: int) -> int:
    """The bytes that a kind of scratch may take: 1% of an fp32 model."""
    return max(LEAST_BUDGET, 4 * values // 100)


@dataclass(frozen=True)
class Run:
    """Consecutive segments of one tensor. All but the last have as many tiles as the first."""

    segments: Sequence[Segment]

    @property
    def cols(self) -> int:
        return self.segments[0].cols

    @property
    def segment_tiles(self) -> int:
        return len(self.segments[0].tiles.size)

    @cached_property
    def sizes(self) -> Ints:
        return np.array([segment.size for segment in self.segments], np.int64)

    @cached_property
    def tile_sizes(self) -> Ints:
        return np.concatenate([segment.tiles.size for segment in self.segments])

    def slots(self, k: int) -> int:
        """The most values that a tile may send. No tile is larger than the first."""
        return kept(k, int(self.segments[0].tiles.size[0]))

    @property
    def whole(self) -> Segment:
        """All of the run, as one band."""
        first = self.segments[0]
        return Segment(first.name, first.start, int(self.sizes.sum()), first.cols)


def split(segments: Sequence[Segment], ks: Sequence[int], slots: int) -> Iterator[Run]:
    """Runs that need at most `slots` for payloads with these `ks`, unless one segment needs more."""
    for _, group in groupby(segments, lambda segment: segment.name):
        tensor = list(group)
        first = Run(tensor[:1])
        length = max(1, slots // (first.segment_tiles * sum(first.slots(k) for k in ks)))
        for start in range(0, len(tensor), length):
            yield Run(tensor[start : start + length])
