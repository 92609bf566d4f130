"""LossScore (the paper's "primary evaluation"): who is scored, and the loss before and after their updates.

Each update is measured on random data, which ranks it, and on its miner's assigned data, which shows whether
the miner trained on that.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median_low
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gauntlet import draws
from gauntlet.evidence import Code, Entry, LossScore, Measurement

MAX_LOSS = 100.0  # nats a token; an update that makes the loss NaN scores this

Sample = Sequence[int]  # sequences, by their numbers in the run's data
Floats = tuple[float, ...]


class Update(Protocol):
    @property
    def norm(self) -> float: ...


U = TypeVar("U", bound=Update, contravariant=True)


class Model(Protocol[U]):
    """The model from which the window's updates were trained."""

    def losses(self, sample: Sample) -> ArrayLike:
        """The loss on each sequence."""

    def with_update(self, update: U, scale: float) -> AbstractContextManager[None]:
        """Inside, θ is θ − scale·α·update, where α is the outer rate. Afterwards it is exactly θ again."""

    def gradient(self, sample: Sample) -> Callable[[U], float]:
        """The dot product of the sample's mean gradient with an update."""


class MeasurementError(Exception):
    """The validator could not measure. That is no miner's fault."""


@dataclass(frozen=True)
class Samples:
    random: Sample  # assigned to nobody
    assigned: Mapping[str, Sample]


def order(registered_at: Mapping[str, int], new_since: int, seed: str) -> list[str]:
    """The order of scoring. Every other place goes to a new registration, while there are any."""
    everyone = draws.shuffled(registered_at, seed, "score")
    new = [hotkey for hotkey in everyone if registered_at[hotkey] >= new_since]
    turns = (hotkey for pair in zip_longest(everyone, new) for hotkey in pair if hotkey is not None)
    return list(dict.fromkeys(turns))


def draw(entries: Iterable[Entry], scored: int, new_since: int, seed: str) -> list[str]:
    """The miners to score, in order. `scored` of them have a valid header."""
    # The chain decides who committed, so every validator has the same order.
    committed = {entry.hotkey: entry for entry in entries if entry.committed}
    registered_at = {hotkey: entry.registered_at for hotkey, entry in committed.items()}
    drawn = []
    for hotkey in order(registered_at, new_since, seed):
        if scored == 0:
            break
        entry = committed[hotkey]
        # An entry has slices only if its header passed. A header that fails was committed before the draw,
        # so its miner is not hiding and sits out. One that serves none is drawn, but takes no time or place.
        if entry.slices:
            scored -= 1
        if entry.slices or entry.verdict.code is Code.UNSERVED:
            drawn.append(hotkey)
    return drawn


def draw_fault(
    entries: Iterable[Entry], measurement: Measurement, drawn: list[str]
) -> tuple[str, str] | None:
    """A miner whom the measurement treats otherwise than the draw demands, and how.

    A validator may run out of time before the end of the draw, but may not skip anyone.
    """
    covered = {*(score.hotkey for score in measurement.scores), *measurement.no_shows}
    if undrawn := covered.difference(drawn):
        return min(undrawn), "was scored or is a no-show, but was not drawn"
    passed = {entry.hotkey for entry in entries if entry.verdict.ok}
    for hotkey in drawn[: len(covered)]:
        if hotkey not in covered:
            return hotkey, "was drawn, but left out"
        if hotkey in passed and hotkey in measurement.no_shows:
            return hotkey, "is a no-show, although its update passed"
        if hotkey not in passed and hotkey not in measurement.no_shows:
            return hotkey, "was scored, although its update failed"
    return None


def slope(dot: Callable[[U], float], update: U) -> float:
    """How steeply the loss falls along the update, whatever its size."""
    value = dot(update) / update.norm if update.norm else 0.0
    if not math.isfinite(value):
        raise MeasurementError("the model's gradient is not finite")
    return value


def common_norm(gathered: Sequence[Update], drawn: Sequence[Update]) -> float:
    """Every update is measured at one norm, so that scaling it up buys nothing.

    The gathered ones set it if they can: a crowd of new hotkeys could fill the draw, and pick a norm at which
    nobody shows any work.
    """
    for updates in gathered, drawn:
        if norms := [update.norm for update in updates if update.norm]:
            return median_low(norms)
    return 0.0


def measure(
    model: Model[U],
    drawn: Sequence[str],
    updates: Mapping[str, U],
    samples: Samples,
    step: float,
    norm: float,
    in_time: Callable[[], bool] = lambda: True,
) -> Measurement:
    """L(θ) and L(θ − step·α·Δ) for each drawn miner, in order, while there is time.

    Each update Δ is first scaled to `norm`. A miner that has none is a no-show.
    """
    random_before = _before(model, samples.random)
    scores, no_shows = [], []
    for hotkey in drawn:
        if not in_time():
            break
        if hotkey not in updates:
            no_shows.append(hotkey)
            continue
        update, assigned = updates[hotkey], samples.assigned[hotkey]
        assigned_before = _before(model, assigned)
        with model.with_update(update, scale(update, step, norm)):
            random_after = capped(model.losses(samples.random))
            assigned_after = capped(model.losses(assigned))
        scores.append(
            LossScore(
                hotkey=hotkey,
                norm=update.norm,
                random_after=random_after,
                assigned_before=assigned_before,
                assigned_after=assigned_after,
            )
        )
    return Measurement(
        step=step, norm=norm, random_before=random_before, scores=tuple(scores), no_shows=tuple(no_shows)
    )


def scale(update: Update, step: float, norm: float) -> float:
    """The multiple of the update that is this share of an outer step, at the common norm."""
    return step * norm / update.norm if update.norm else 0.0


def capped(losses: ArrayLike) -> Floats:
    """They are rounded to float32, as a record stores them, so that replay folds the very same numbers."""
    values = np.asarray(losses, np.float64)
    bounded = np.where(np.isfinite(values), values.clip(0, MAX_LOSS), MAX_LOSS)
    return tuple(bounded.astype(np.float32).tolist())


def _before(model: Model[U], sample: Sample) -> Floats:
    if not sample:
        raise MeasurementError("a scoring sample is empty")
    losses = model.losses(sample)
    if not np.isfinite(losses).all():
        raise MeasurementError("the model's own loss is not finite")
    return capped(losses)
