"""One window's probe, as the figures that `hardened` v2 keeps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gauntlet.evidence import LossScore, Measurement, mean
from gauntlet.policies.hardened import chance_variance, lift

# More data leaves less trace on each sequence. A faint trace, far from its ceiling, falls as the root.
FAINT_POWER = 0.5
MEMORY_POWER = 0.7  # as measured: an old trace falls faster
MAX_LIFT = 1.2  # once scaled; or a large claim with a strong proof would set the level for everyone


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Scaled for the slices claimed, so that miners of any size compare."""

    spans: tuple[float, ...]  # lifts on whole sequences, their first quarters, their middles, and their last
    variance: float  # of the first, for a miner that does no work
    parts: tuple[float, ...]
    memory: float | None  # the lift on an earlier window's data
    gain: float  # on the control sample: the paper's LossScore
    spread: float  # of that gain, between sequences
    norm: float


def read(measurement: Measurement, slices: Mapping[str, int], claim_power: float) -> dict[str, Reading]:
    return {s.hotkey: _reading(measurement, s, slices[s.hotkey], claim_power) for s in measurement.scores}


def _reading(measurement: Measurement, score: LossScore, slices: int, claim_power: float) -> Reading:
    trace, tracing = score.trace, measurement.tracing
    whole = [np.array(gains) for gains in measurement.gains(score)]
    first, last, parts, memory = whole, whole, tuple[float, ...](), None
    if trace and tracing:  # a record that lacks them is judged on whole sequences
        assigned_ends = np.subtract(trace.assigned_before, trace.assigned_after).reshape(2, -1)
        random_ends = np.subtract(tracing.random_before, trace.random_after).reshape(2, -1)
        first, last = ([assigned_ends[end], random_ends[end]] for end in (0, 1))
        parts = tuple(slices**FAINT_POWER * part for part in trace.parts)
        if past := trace.earlier:
            gains = np.subtract(past.before, past.after)
            memory = _bounded(past.slices**MEMORY_POWER * lift(gains, whole[1]))
    middle = [2 * both - (a + b) / 2 for both, a, b in zip(whole, first, last, strict=True)]
    scale, faint = slices**claim_power, slices**FAINT_POWER
    scaled = (scale, whole), (faint, first), (faint, middle), (faint, last)
    control = whole[1].tolist()
    gain = mean(control)
    return Reading(
        spans=tuple(_bounded(by * lift(own, others)) for by, (own, others) in scaled),
        variance=scale * scale * chance_variance(len(whole[0]), len(control)),
        parts=parts,
        memory=memory,
        gain=gain,
        spread=math.sqrt(mean([(each - gain) * (each - gain) for each in control])),
        norm=score.norm,
    )


def _bounded(lift: float) -> float:
    return min(max(lift, -MAX_LIFT), MAX_LIFT)


def level(values: Sequence[float]) -> float:
    """The mean of the better half. Lifts swing together from window to window, and this cancels that."""
    return mean(sorted(values)[len(values) // 2 :]) if values else 0.0


def near_best(values: Sequence[float], share: float) -> float:
    """The value that this share of the others exceed. Given three, one does, so no one miner sets it."""
    ranked = sorted(values, reverse=True)
    if len(ranked) < 3:  # the second of two is the worst
        return max(ranked, default=0.0)
    return ranked[min(max(int(share * len(ranked)), 1), len(ranked) - 1)]
