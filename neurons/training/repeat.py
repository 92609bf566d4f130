"""Doing a miner's window again."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

import sparseloco
from gauntlet.audit import AuditRules
from gauntlet.evidence import MAX_ERROR, Errors
from neurons.training.comparison import Comparison, bounded, momentum_kind
from neurons.training.model import Params
from neurons.training.rounded_state import StateCodec
from neurons.training.trainer import Trainer
from sparseloco import Payload

FADED = 0.5  # A gradient counts as faded once it falls below this share of the first step's.
NEAR_MISS = 4  # Errors within this many times the tolerances may be due to rounding.

ReadPart = Callable[[int], bytes]  # by its number; it may raise an Outage
Pieces = Generator[None, None, Errors]
Result = TypeVar("Result")


@dataclass(frozen=True, kw_only=True)
class ClaimedWindow:
    """What a miner committed to."""

    start: ReadPart | None  # None is a fresh start
    end: ReadPart
    losses: Sequence[float]
    payload: Payload
    bf16: bool = False  # Small steps are lost in bf16 weights, so a window is repeated in its own precision.


def repeat(
    trainer: Trainer,
    theta: Params,
    batches: Iterable[Tensor],
    rates: Sequence[float],
    claimed: ClaimedWindow,
    rules: AuditRules,
) -> Pieces:
    """It yields after each short piece of work, so that its caller can attend to a deadline."""
    window = _Window(trainer, theta, rates[: len(claimed.losses)], claimed)
    yield from window.begin()
    loss_error, gradients, seen = 0.0, [], []
    for batch, lr, listed in zip(batches, window.rates, claimed.losses, strict=True):
        loss = trainer.step_in_precision(batch, lr, claimed.bf16)
        loss_error = max(loss_error, bounded(abs(loss - listed)))
        gradients.append(trainer.gradient_shares())
        seen.append(batch)
        trainer.drop_gradient()
        if loss_error > rules.loss_tolerance:
            return Errors(loss=loss_error)
        yield
    try:
        ours = Payload(
            trainer.compress(trainer.pseudo_gradient(theta), claimed.payload.k), trainer.shards.layout
        )
    except sparseloco.NonFiniteError:
        return Errors(loss=MAX_ERROR)
    trainer.keep_result()

    fading = _fading(gradients)
    try:
        errors = yield from window.compare(ours, loss_error, fading)
        if rules.fault(errors) and not rules.scaled(NEAR_MISS).fault(errors):
            yield from window.allow_for_rounding(seen)
            errors = yield from window.compare(ours, loss_error, fading)
        return errors
    finally:
        trainer.drop_result()


def finish(pieces: Generator[None, None, Result]) -> Result:
    """Do all pieces at once, for a caller that has no deadline."""
    try:
        while True:
            next(pieces)
    except StopIteration as end:
        result: Result = end.value
        return result


class _Window:
    def __init__(
        self, trainer: Trainer, theta: Params, rates: Sequence[float], claimed: ClaimedWindow
    ) -> None:
        self.trainer = trainer
        self.theta = theta
        self.rates = rates
        self.claimed = claimed
        self.codec = StateCodec(trainer)

    def begin(self) -> Iterator[None]:
        self.trainer.reset()
        if self.claimed.start:
            yield from self.codec.load(self.claimed.start)
        self.trainer.begin(self.theta)

    def compare(self, ours: Payload, loss_error: float, fading: float) -> Pieces:
        """Run the window without data, and then compare the miner's result with the one that we kept."""
        yield from self.begin()
        for lr in self.rates:
            self.trainer.step_without_data(lr)
            yield
        self.trainer.pseudo_gradient(self.theta)
        claimed, codec = self.claimed, self.codec
        comparison = Comparison(self.trainer, claimed.payload, ours)
        for number in range(len(codec.sizes)):
            starts = dict(codec.decode(number, claimed.start(number))) if claimed.start else {}
            for name, theirs in codec.decode(number, claimed.end(number)):
                comparison.add(name, starts.get(name), theirs)
            yield
        return comparison.errors(loss_error, fading)

    def allow_for_rounding(self, batches: Sequence[Tensor]) -> Iterator[None]:
        """Training that is near instability magnifies rounding, but mostly along one direction.

        A run in the other precision shows that direction, and each tensor of the kept result moves along it
        to where it is nearest the miner's. One number for each tensor is far too little to hide missing work.
        """
        trainer = self.trainer
        yield from self.begin()
        for batch, lr in zip(batches, self.rates, strict=True):
            trainer.step_in_precision(batch, lr, not self.claimed.bf16)
            trainer.drop_gradient()
            yield
        trainer.pseudo_gradient(self.theta)
        for number in range(len(self.codec.sizes)):
            for name, theirs in self.codec.decode(number, self.claimed.end(number)):
                if (kind := momentum_kind(trainer.roles(name))) in theirs:
                    kept = trainer.get_result(name)[kind].double()
                    direction = trainer.get_state(name)[kind] - kept
                    distance = direction.dot(theirs[kind] - kept) / direction.dot(direction)
                    if distance.isfinite():
                        trainer.move_result(name, float(distance))
            yield


def _fading(gradients: Sequence[Tensor]) -> float:
    """A factor on the errors, of at least 1, which grows as the gradient fades in most tensors.

    It does that when a start state steers the model to ignore its input, so that token counts give the
    gradient. No miner chooses the first step's gradient, and any one step may be a spike.
    """
    left = torch.stack([(shares / gradients[0]).nanmedian() for shares in gradients]).nan_to_num()
    return float((FADED / left.sort().values[:2].max()).clamp(1, MAX_ERROR))
