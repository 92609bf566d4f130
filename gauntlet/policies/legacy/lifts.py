"""One window's measurement, as the statistics that the `hardened` rule keeps.

A lift is the rank-biserial correlation, 2·AUC − 1, between a sequence being assigned to a miner and how far
the miner's update lowers its loss. It is near 0 for a miner that did not train on its data.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from gauntlet.evidence import LossScore, Measurement, mean

# More data leaves less trace on each sequence. A small lift falls as 1/√slices.
FAINT_POWER = 0.5
MEMORY_POWER = 0.7  # as measured: an old trace falls faster
MAX_LIFT = 1.2  # once scaled; or a large claim with a strong proof would set the level for everyone


def lift(assigned: ArrayLike, random: ArrayLike) -> float:
    """How much more often an assigned sequence gains more than a random one than less."""
    signs = np.sign(np.subtract.outer(assigned, random)).astype(np.int64)
    return int(signs.sum()) / signs.size


def chance_variance(assigned: int, random: int) -> float:
    """The variance of `lift` when both samples are alike (Mann-Whitney)."""
    return (assigned + random + 1) / (3 * assigned * random)


@dataclass(frozen=True, kw_only=True)
class WindowStats:
    """One update's statistics. They are scaled for the slices claimed, so that miners of any size compare."""

    spans: tuple[float, ...]  # lifts on whole sequences, their first quarters, their middles, and their last
    variance: float  # of the first, for a miner that does no work
    parts: tuple[float, ...]
    memory: float | None  # the lift on an earlier window's data
    gain: float  # the paper's LossScore
    spread: float  # of that gain, between sequences
    norm: float


def window_stats(measurement: Measurement, score: LossScore, slices: int, claim_power: float) -> WindowStats:
    # Each span has the gains on the assigned sequences, and those on the random ones.
    assigned_gains, random_gains = measurement.gains(score)
    whole = first = last = [np.array(assigned_gains), np.array(random_gains)]
    parts: tuple[float, ...] = ()
    memory = None
    trace, tracing = score.trace, measurement.tracing
    if trace and tracing:  # A record that lacks them is judged on whole sequences.
        assigned_ends = np.subtract(trace.assigned_before, trace.assigned_after).reshape(2, -1)
        random_ends = np.subtract(tracing.random_before, trace.random_after).reshape(2, -1)
        first = [assigned_ends[0], random_ends[0]]
        last = [assigned_ends[1], random_ends[1]]
        parts = tuple(slices**FAINT_POWER * part for part in trace.parts)
        if past := trace.earlier:
            earlier_gains = np.subtract(past.before, past.after)
            memory = _bounded(past.slices**MEMORY_POWER * lift(earlier_gains, random_gains))
    middle = [2 * both - (start + end) / 2 for both, start, end in zip(whole, first, last, strict=True)]
    scale = slices**claim_power
    faint = [_bounded(slices**FAINT_POWER * lift(*span)) for span in (first, middle, last)]
    gain = mean(random_gains)
    return WindowStats(
        spans=(_bounded(scale * lift(*whole)), *faint),
        variance=scale * scale * chance_variance(len(assigned_gains), len(random_gains)),
        parts=parts,
        memory=memory,
        gain=gain,
        spread=math.sqrt(mean([(each - gain) * (each - gain) for each in random_gains])),
        norm=score.norm,
    )


def _bounded(lift: float) -> float:
    return min(max(lift, -MAX_LIFT), MAX_LIFT)


def level(values: Sequence[float]) -> float:
    """The mean of the better half. Lifts swing together from window to window, and this cancels that."""
    return mean(sorted(values)[len(values) // 2 :]) if values else 0.0


def near_best(values: Sequence[float], share: float) -> float:
    """The value that this share of the others exceed. Of three or more, it is never the highest."""
    ranked = sorted(values, reverse=True)
    if len(ranked) < 3:  # The second of two would be the worst.
        return max(ranked, default=0.0)
    return ranked[min(max(int(share * len(ranked)), 1), len(ranked) - 1)]
