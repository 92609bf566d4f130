"""A run over time, in bounded memory: all of it in bins that widen, and its last windows one by one."""

import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gauntlet.evidence import Code
from neurons.report.frames import Frame, Row

MAX_BINS = 256
LATEST = 120  # windows

CODES = list(Code)
# A miner's sums in a bin: these, and then its count of each verdict.
GATHERED, PAY, RATING, SEALS, MARGIN, VERDICTS = range(6)
_ONE_HOT = {code: tuple(float(code is other) for other in CODES) for code in CODES}


@dataclass(frozen=True, kw_only=True)
class Bin:
    """Sums over some windows."""

    records: int
    steps: int
    loss: float
    burned: float
    sent_bytes: int
    gathered_bytes: int
    least_margin: float
    seats: NDArray[np.int64]  # the careers in it, ascending
    cells: NDArray[np.float64]  # a row for each

    @classmethod
    def of(cls, frame: Frame, seats: Sequence[int]) -> "Bin":
        rows, order = frame.rows, np.argsort(seats)
        return cls(
            records=1,
            steps=frame.stepped,
            loss=frame.loss,
            burned=frame.burned,
            sent_bytes=sum(row.size for row in rows if row.ok),
            gathered_bytes=sum(row.size for row in rows if row.gathered),
            least_margin=min((row.margin for row in rows if row.margin is not None), default=math.inf),
            seats=np.array(seats, np.int64)[order],
            cells=np.array([_cell(row) for row in rows], np.float64).reshape(-1, VERDICTS + len(CODES))[
                order
            ],
        )

    def __add__(self, other: "Bin") -> "Bin":
        seats = np.union1d(self.seats, other.seats)
        cells = np.zeros((len(seats), self.cells.shape[1]))
        for part in self, other:
            cells[np.searchsorted(seats, part.seats)] += part.cells
        return Bin(
            records=self.records + other.records,
            steps=self.steps + other.steps,
            loss=self.loss + other.loss,
            burned=self.burned + other.burned,
            sent_bytes=self.sent_bytes + other.sent_bytes,
            gathered_bytes=self.gathered_bytes + other.gathered_bytes,
            least_margin=min(self.least_margin, other.least_margin),
            seats=seats,
            cells=cells,
        )


def _cell(row: Row) -> tuple[float, ...]:
    return row.gathered, row.pay, row.rating, row.margin is not None, row.margin or 0, *_ONE_HOT[row.code]


@dataclass(frozen=True)
class Strip:
    """Bin i starts at window `first + i × width`. One without a record is None."""

    first: int
    last: int
    width: int
    bins: list[Bin | None]


class Timeline:
    def __init__(self) -> None:
        self.first = self.last = 0
        self._width = 1
        self._bins: dict[int, Bin] = {}
        self._latest: deque[tuple[int, Bin]] = deque(maxlen=LATEST)

    def add(self, frame: Frame, seats: Sequence[int]) -> None:
        if not self._bins:
            self.first = frame.window
        self.last, one = frame.window, Bin.of(frame, seats)
        self._latest.append((frame.window, one))
        while (place := (self.last - self.first) // self._width) >= MAX_BINS:
            self._widen()
        self._put(place, one)

    def strips(self) -> list[Strip]:
        """The whole run, and if it is long also its last windows."""
        if not self._bins:
            return []
        bins = [self._bins.get(place) for place in range(max(self._bins) + 1)]
        whole, start = Strip(self.first, self.last, self._width, bins), self.last - LATEST + 1
        if start <= self.first:
            return [whole]
        latest = dict(self._latest)
        return [whole, Strip(start, self.last, 1, [latest.get(w) for w in range(start, self.last + 1)])]

    def _put(self, place: int, more: Bin) -> None:
        self._bins[place] = self._bins[place] + more if place in self._bins else more

    def _widen(self) -> None:
        narrow, self._bins, self._width = self._bins, {}, 2 * self._width
        for place, part in narrow.items():
            self._put(place // 2, part)
