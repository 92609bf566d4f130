"""A strip of the timeline as the page reads it. assets/data.js is the other half of this format."""

import base64
import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from gauntlet.evidence import Code
from neurons.report.timeline import CODES, GATHERED, MARGIN, PAY, RATING, SEALS, VERDICTS, Bin, Strip

OK = CODES.index(Code.OK)
LARGEST_HALF = 65504.0

SERIES: dict[str, Callable[[Bin], float]] = {
    "loss": lambda b: b.loss / b.records,
    "burned": lambda b: b.burned / b.records,
    "sent": lambda b: b.sent_bytes / b.records,
    "gatheredBytes": lambda b: b.gathered_bytes / b.records,
    "gathered": lambda b: b.cells[:, GATHERED].sum() / b.records,
    "margin": lambda b: b.cells[:, MARGIN].sum() / (b.cells[:, SEALS].sum() or math.nan),
    "leastMargin": lambda b: b.least_margin,
}


def short(value: float | None, digits: int = 4) -> float | None:
    """JSON has no NaN, and most of a float's digits would only fill the page."""
    return float(f"{value:.{digits}g}") if value is not None and math.isfinite(value) else None


def pack(strip: Strip, seats: list[int]) -> dict[str, object]:
    """`tracks` has one entry for each of `seats`: null if it is not in this strip."""
    counter = np.dtype("u1" if strip.width < 256 else "<u4")
    tracks = _tracks(strip, counter)
    return {
        "first": strip.first,
        "last": strip.last,
        "width": strip.width,
        "countBytes": counter.itemsize,
        "records": [b.records if b else 0 for b in strip.bins],
        "steps": [int(b.steps) if b else 0 for b in strip.bins],
        "series": {name: [b and short(of(b), 5) for b in strip.bins] for name, of in SERIES.items()},
        "tracks": [tracks.get(seat) for seat in seats],
    }


def _tracks(strip: Strip, counter: np.dtype[np.generic]) -> dict[int, tuple[int, str, str]]:
    """Each career covers only its own bins, so that those who come and go add little."""
    held = [(place, b) for place, b in enumerate(strip.bins) if b]
    seats = np.concatenate([b.seats for _, b in held])
    places = np.concatenate([np.full(len(b.seats), place) for place, b in held])
    cells = np.concatenate([b.cells for _, b in held])
    order = np.argsort(seats, kind="stable")
    owners, starts = np.unique(seats[order], return_index=True)
    tracks = {}
    for seat, own in zip(owners.tolist(), np.split(order, starts)[1:], strict=True):
        start = int(places[own[0]])
        span = np.zeros((places[own[-1]] - start + 1, cells.shape[1]))
        span[places[own] - start] = cells[own]
        tracks[seat] = start, _text(_counts(span).astype(counter)), _text(_means(span).astype("<f2"))
    return tracks


def _counts(span: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each bin: windows, those passed, the commonest fault, and those gathered."""
    verdicts = span[:, VERDICTS:]
    faults = np.where(np.arange(len(CODES)) == OK, 0, verdicts)
    return np.stack([verdicts.sum(1), verdicts[:, OK], faults.argmax(1), span[:, GATHERED]], axis=1)


def _means(span: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each bin: pay, rating and margin; NaN where there is none."""
    windows = span[:, VERDICTS:].sum(1)
    with np.errstate(invalid="ignore"):
        means = span[:, [PAY, RATING, MARGIN]] / np.stack([windows, windows, span[:, SEALS]], axis=1)
    return means.clip(-LARGEST_HALF, LARGEST_HALF)


def _text(values: NDArray[np.generic]) -> str:
    return base64.b64encode(values.tobytes()).decode()
