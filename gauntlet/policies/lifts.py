"""One window's probe, as the figures that `hardened` v2 keeps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gauntlet.evidence import Probe, Score, mean
from gauntlet.policies.hardened import chance_variance, lift


@dataclass(frozen=True, kw_only=True)
class Reading:
    """Scaled for the slices claimed, so that miners of any size compare."""

    spans: tuple[float, float, float]  # lifts on whole sequences, their first halves, and their second
    variance: float  # of the first, for a miner that does no work
    parts: tuple[float, ...]
    memory: float | None  # the lift on an earlier window's data
    gain: float  # on the control sample: the paper's LossScore
    spread: float  # of that gain, between sequences
    norm: float


def read(probe: Probe, slices: Mapping[str, int], claim_power: float) -> dict[str, Reading]:
    return {s.hotkey: _reading(probe, s, max(slices[s.hotkey], 1), claim_power) for s in probe.scores}


def _reading(probe: Probe, score: Score, slices: int, claim_power: float) -> Reading:
    trace, tracing = score.trace, probe.tracing
    whole = [np.array(gains) for gains in probe.gains(score)]
    second, parts, memory = whole, tuple[float, ...](), None
    if trace and tracing:  # a record that lacks them is judged on whole sequences
        second = [
            np.subtract(trace.assigned_before, trace.assigned_after),
            np.subtract(tracing.control_before, trace.control_after),
        ]
        # These two are far from their ceilings, where a trace falls as the root of the data.
        parts = tuple(math.sqrt(slices) * part for part in trace.parts)
        if past := trace.earlier:
            gains = np.subtract(past.before, past.after).tolist()
            memory = math.sqrt(past.slices) * lift(gains, whole[1].tolist())
    first, scale = [2 * both - half for both, half in zip(whole, second, strict=True)], slices**claim_power
    pairs = whole, first, second
    a, b, c = (scale * lift(assigned.tolist(), control.tolist()) for assigned, control in pairs)
    control = whole[1].tolist()
    gain = mean(control)
    return Reading(
        spans=(a, b, c),
        variance=scale * scale * chance_variance(len(whole[0]), len(control)),
        parts=parts,
        memory=memory,
        gain=gain,
        spread=math.sqrt(mean([(each - gain) * (each - gain) for each in control])),
        norm=score.norm,
    )


def level(values: Sequence[float]) -> float:
    """The mean of the better half. Lifts swing together from one window to the next, and this cancels that."""
    return mean(sorted(values)[len(values) // 2 :]) if values else 0.0


def near_best(values: Sequence[float], share: float) -> float:
    """The value that this share of the others exceed, and at least one does, so that no one miner sets it."""
    ranked = sorted(values, reverse=True)
    return ranked[min(max(int(share * len(ranked)), 1), len(ranked) - 1)] if ranked else 0.0
