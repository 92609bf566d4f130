"""The charts' data, in bounded memory: the whole run in bins that widen, and its last windows one by one.

assets/data.js unpacks what `Timeline.pack` gives.
"""

import base64
import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from gauntlet.evidence import Code
from neurons.report.summary import WindowSummary

MAX_BINS = 256
LATEST_WINDOWS = 120
LARGEST_FLOAT16 = 65504.0

CODES = list(Code)
OK = CODES.index(Code.OK)
# These are the columns of a miner's sums in a bin. From VERDICTS on, each counts one of CODES.
GATHERED, PAY, RATING, COMMITS, MARGIN, VERDICTS = range(6)


@dataclass(frozen=True, kw_only=True)
class Bin:
    """Sums over consecutive windows."""

    records: int
    steps: int
    loss: float
    burned: float
    sent_bytes: int
    gathered_bytes: int
    least_margin: float
    miners: NDArray[np.int64]  # their numbers, ascending
    sums: NDArray[np.float64]  # a row for each of them

    @classmethod
    def of(cls, window: WindowSummary, miners: Sequence[int]) -> Self:
        rows = window.rows
        sums = np.zeros((len(rows), VERDICTS + len(CODES)))
        for own, row in zip(sums, rows, strict=True):
            own[:VERDICTS] = row.gathered, row.pay, row.rating, row.margin is not None, row.margin or 0
            own[VERDICTS + CODES.index(row.code)] = 1
        return cls(
            records=1,
            steps=int(window.stepped),
            loss=window.loss,
            burned=window.burned,
            sent_bytes=sum(row.size for row in rows if row.ok),
            gathered_bytes=sum(row.size for row in rows if row.gathered),
            least_margin=min((row.margin for row in rows if row.margin is not None), default=math.inf),
            miners=np.array(sorted(miners), np.int64),
            sums=sums[np.argsort(miners)],
        )

    def __add__(self, other: "Bin") -> "Bin":
        miners = np.union1d(self.miners, other.miners)
        sums = np.zeros((len(miners), self.sums.shape[1]))
        for part in self, other:
            sums[np.searchsorted(miners, part.miners)] += part.sums
        return Bin(
            records=self.records + other.records,
            steps=self.steps + other.steps,
            loss=self.loss + other.loss,
            burned=self.burned + other.burned,
            sent_bytes=self.sent_bytes + other.sent_bytes,
            gathered_bytes=self.gathered_bytes + other.gathered_bytes,
            least_margin=min(self.least_margin, other.least_margin),
            miners=miners,
            sums=sums,
        )


SERIES: dict[str, Callable[[Bin], float]] = {
    "loss": lambda b: b.loss / b.records,
    "burned": lambda b: b.burned / b.records,
    "sent": lambda b: b.sent_bytes / b.records,
    "gatheredBytes": lambda b: b.gathered_bytes / b.records,
    "gathered": lambda b: b.sums[:, GATHERED].sum() / b.records,
    "margin": lambda b: b.sums[:, MARGIN].sum() / (b.sums[:, COMMITS].sum() or math.nan),
    "leastMargin": lambda b: b.least_margin,
}


class Timeline:
    def __init__(self) -> None:
        self._first = self._last = 0
        self._width = 1  # windows a bin
        self._bins: dict[int, Bin] = {}
        self._latest: deque[tuple[int, Bin]] = deque(maxlen=LATEST_WINDOWS)

    def add(self, window: WindowSummary, miners: Sequence[int]) -> None:
        """`miners` has the number of each row's miner."""
        if not self._bins:
            self._first = window.window
        self._last = window.window
        single = Bin.of(window, miners)
        self._latest.append((window.window, single))
        while self._last - self._first >= MAX_BINS * self._width:
            self._double_width()
        self._put((self._last - self._first) // self._width, single)

    def pack(self, miners: Sequence[int]) -> list[dict[str, object]]:
        """The ranges that the page can show: the whole run, and if that is long, its last windows too."""
        bins = [self._bins.get(index) for index in range(max(self._bins) + 1)]
        ranges = [self._pack_range(self._first, self._width, bins, miners)]
        start = self._last - LATEST_WINDOWS + 1
        if start > self._first:
            latest = dict(self._latest)
            bins = [latest.get(window) for window in range(start, self._last + 1)]
            ranges.append(self._pack_range(start, 1, bins, miners))
        return ranges

    def _pack_range(
        self, first: int, width: int, bins: list[Bin | None], miners: Sequence[int]
    ) -> dict[str, object]:
        """Bin i starts at window `first + i × width`, and is None if it has no record."""
        count_type = np.dtype("u1" if width < 256 else "<u4")
        tracks = _tracks(bins, count_type)
        return {
            "first": first,
            "last": self._last,
            "width": width,
            "countBytes": count_type.itemsize,
            "records": [b.records if b else 0 for b in bins],
            "steps": [b.steps if b else 0 for b in bins],
            "series": {name: [b and rounded(of(b), 5) for b in bins] for name, of in SERIES.items()},
            "tracks": [tracks.get(miner) for miner in miners],
        }

    def _put(self, index: int, more: Bin) -> None:
        self._bins[index] = self._bins[index] + more if index in self._bins else more

    def _double_width(self) -> None:
        narrow = self._bins
        self._bins = {}
        self._width *= 2
        for index, part in narrow.items():
            self._put(index // 2, part)


def rounded(value: float | None, digits: int = 4) -> float | None:
    """JSON has no NaN, and most of a float's digits would only fill the page."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def _tracks(bins: list[Bin | None], count_type: np.dtype[np.generic]) -> dict[int, tuple[int, str, str]]:
    """Each miner's first bin, counts and means. A track spans only the bins in which it was registered."""
    filled = {index: b for index, b in enumerate(bins) if b}
    miners = np.concatenate([b.miners for b in filled.values()])
    indices = np.concatenate([np.full(len(b.miners), index) for index, b in filled.items()])
    sums = np.concatenate([b.sums for b in filled.values()])
    tracks = {}
    for miner in np.unique(miners).tolist():
        own = np.flatnonzero(miners == miner)
        start = int(indices[own[0]])
        track = np.zeros((indices[own[-1]] - start + 1, sums.shape[1]))
        track[indices[own] - start] = sums[own]
        tracks[miner] = (
            start,
            _base64(_counts(track).astype(count_type)),
            _base64(_means(track).astype("<f2")),
        )
    return tracks


def _counts(track: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each bin: its windows, those passed, the commonest fault, and the windows gathered."""
    verdicts = track[:, VERDICTS:]
    faults = np.where(np.arange(len(CODES)) == OK, 0, verdicts)
    return np.stack([verdicts.sum(1), verdicts[:, OK], faults.argmax(1), track[:, GATHERED]], axis=1)


def _means(track: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each bin: pay, rating and margin, with NaN where there is none."""
    windows = track[:, VERDICTS:].sum(1)
    with np.errstate(invalid="ignore"):
        means = track[:, [PAY, RATING, MARGIN]] / np.stack([windows, windows, track[:, COMMITS]], axis=1)
    return means.clip(-LARGEST_FLOAT16, LARGEST_FLOAT16)


def _base64(values: NDArray[np.generic]) -> str:
    return base64.b64encode(values.tobytes()).decode()
