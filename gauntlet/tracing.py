"""Stage 2 with traces. The plain proof shows which sequences a miner saw; these, what it did with them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from gauntlet.evidence import Earlier, LossScore, Measurement, Trace, Tracing
from gauntlet.loss_score import MeasurementError, Model, Sample, Samples, U, baseline, capped, common_norm
from gauntlet.policies.base import TraceMethod


class TracedModel(Model[U], Protocol[U]):
    def spans(self, sample: Sample) -> tuple[ArrayLike, ArrayLike]:
        """Each sequence's loss; and the loss on each one's first quarter, followed by each one's last."""

    def part_slopes(self, sample: Sample, parts: int) -> Callable[[U], list[float]]:
        """For each part of the model, the sample's gradient dotted with that part's unit update."""


@dataclass(frozen=True, kw_only=True)
class Recalled:
    """A sample of the data that a miner had in an earlier window."""

    window: int
    data_seed: str
    slices: int
    sample: Sample

    def measured(self, before: tuple[float, ...], after: tuple[float, ...]) -> Earlier:
        return Earlier(
            window=self.window, data_seed=self.data_seed, slices=self.slices, before=before, after=after
        )


def measure(
    model: TracedModel[U],
    drawn: Sequence[str],
    updates: Mapping[str, U],
    samples: Samples,
    recalled: Mapping[str, Recalled],
    step: float,
    method: TraceMethod,
    gathered: Sequence[U] = (),
    in_time: Callable[[], bool] = lambda: True,
) -> Measurement:
    """As `scoring.measure`, and with the same losses."""
    if not all([samples.control, *samples.assigned.values()]):
        raise MeasurementError("a scoring sample is empty")
    served = {hotkey: updates[hotkey] for hotkey in drawn if hotkey in updates}
    norm = common_norm(gathered, list(served.values()))
    random_before, random_ends = map(baseline, model.spans(samples.control))
    random_slopes = _slopes(model, samples.control, method.parts, served)

    def score(hotkey: str) -> LossScore:
        update, assigned, past = served[hotkey], samples.assigned[hotkey], recalled.get(hotkey)
        before = [*map(baseline, model.spans(assigned)), baseline(model.losses(past.sample)) if past else ()]
        slopes = _slopes(model, assigned[: method.sample], method.parts, {hotkey: update})[hotkey]
        with model.moved(update, step * norm / update.norm if update.norm else 0.0):
            control = [*map(capped, model.spans(samples.control))]
            after = [*map(capped, model.spans(assigned)), capped(model.losses(past.sample)) if past else ()]
        trace = Trace(
            random_after=control[1],
            assigned_before=before[1],
            assigned_after=after[1],
            parts=tuple(np.subtract(slopes, random_slopes[hotkey]).astype(np.float32).tolist()),
            earlier=past.measured(before[2], after[2]) if past else None,
        )
        return LossScore(
            hotkey=hotkey,
            norm=update.norm,
            random_after=control[0],
            assigned_before=before[0],
            assigned_after=after[0],
            trace=trace,
        )

    scores, no_shows = [], []
    for hotkey in drawn:
        if not in_time():
            break
        if hotkey in served:
            scores.append(score(hotkey))
        else:
            no_shows.append(hotkey)
    return Measurement(
        step=step,
        norm=norm,
        random_before=random_before,
        scores=tuple(scores),
        no_shows=tuple(no_shows),
        tracing=Tracing(**vars(method), random_before=random_ends),
    )


def _slopes(
    model: TracedModel[U], sample: Sample, parts: int, updates: Mapping[str, U]
) -> dict[str, list[float]]:
    """All at once, so that only one gradient is held at a time."""
    slopes_of = model.part_slopes(sample, parts)
    slopes = {hotkey: slopes_of(update) for hotkey, update in updates.items()}
    if not all(math.isfinite(slope) for each in slopes.values() for slope in each):
        raise MeasurementError("the model's gradient is not finite")
    return slopes
