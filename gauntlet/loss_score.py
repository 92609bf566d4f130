"""Stage 2: who is scored, and the loss before and after each one's update."""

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
from gauntlet.evidence import LossScore, Measurement

MAX_LOSS = 100.0  # nats a token; an update that makes the loss NaN scores this

Sample = Sequence[int]  # sequences, by their numbers in the run's data


class Update(Protocol):
    @property
    def norm(self) -> float: ...


U = TypeVar("U", bound=Update, contravariant=True)


class Model(Protocol[U]):
    """The model from which the window's updates were trained."""

    def losses(self, sample: Sample) -> ArrayLike:
        """One for each sequence."""

    def moved(self, update: U, scale: float) -> AbstractContextManager[None]:
        """Inside, θ is θ − scale·α·update, where α is the outer rate. Afterwards it is exactly θ again."""

    def gradient(self, sample: Sample) -> Callable[[U], float]:
        """The dot product of the sample's mean gradient with an update."""


class MeasurementError(Exception):
    """The validator could not measure. That is no miner's fault."""


@dataclass(frozen=True)
class Samples:
    control: Sample  # assigned to nobody
    assigned: Mapping[str, Sample]


def order(registered_at: Mapping[str, int], new_since: int, seed: str) -> list[str]:
    """The order of scoring. Every other place goes to a new registration, while there are any."""
    everyone = draws.shuffled(registered_at, seed, "score")
    new = [hotkey for hotkey in everyone if registered_at[hotkey] >= new_since]
    turns = (hotkey for pair in zip_longest(everyone, new) for hotkey in pair if hotkey is not None)
    return list(dict.fromkeys(turns))


def draw(order: Iterable[str], present: Callable[[str], bool], places: int) -> list[str]:
    """The start of the order. An absent miner is drawn too, but takes no place, since it takes no time."""
    drawn = []
    for hotkey in order:
        if places == 0:
            break
        drawn.append(hotkey)
        places -= present(hotkey)
    return drawn


def slope(dot: Callable[[U], float], update: U) -> float:
    """How steeply the loss falls along the update, whatever its size."""
    value = dot(update) / update.norm if update.norm else 0.0
    if not math.isfinite(value):
        raise MeasurementError("the model's gradient is not finite")
    return value


def measure(
    model: Model[U],
    drawn: Sequence[str],
    updates: Mapping[str, U],
    samples: Samples,
    step: float,
    gathered: Sequence[U] = (),
    in_time: Callable[[], bool] = lambda: True,
) -> Measurement:
    """Score the drawn miners in order, while there is time. One that has no update forfeits."""
    norm = common_norm(gathered, [updates[hotkey] for hotkey in drawn if hotkey in updates])
    random_before = _before(model, samples.control)
    scores, no_shows = [], []
    for hotkey in drawn:
        if not in_time():
            break
        if hotkey not in updates:
            no_shows.append(hotkey)
            continue
        update, assigned = updates[hotkey], samples.assigned[hotkey]
        assigned_before = _before(model, assigned)
        with model.moved(update, step * norm / update.norm if update.norm else 0.0):
            random_after, assigned_after = (
                capped(model.losses(samples.control)),
                capped(model.losses(assigned)),
            )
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


def common_norm(gathered: Sequence[Update], drawn: Sequence[Update]) -> float:
    """Every update is probed at one norm, so that scaling it up buys nothing. The gathered ones set it
    if they can: a crowd of new hotkeys could fill the draw, and pick a norm at which nobody proves work.
    """
    trusted, everyone = ([update.norm for update in field if update.norm] for field in (gathered, drawn))
    return median_low(trusted or everyone or [0.0])


def _before(model: Model[U], sample: Sample) -> tuple[float, ...]:
    if not sample:
        raise MeasurementError("a scoring sample is empty")
    return baseline(model.losses(sample))


def baseline(losses: ArrayLike) -> tuple[float, ...]:
    if not np.isfinite(losses).all():
        raise MeasurementError("the model's own loss is not finite")
    return capped(losses)


def capped(losses: ArrayLike) -> tuple[float, ...]:
    """Rounded to float32, as a record stores them, so that replay folds the very same numbers."""
    values = np.asarray(losses, np.float64)
    return tuple(
        np.where(np.isfinite(values), values.clip(0, MAX_LOSS), MAX_LOSS).astype(np.float32).tolist()
    )
