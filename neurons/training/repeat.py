"""Doing a miner's window again."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

import sparseloco
from gauntlet.audit import AuditRules
from gauntlet.evidence import MAX_ERROR, Errors
from neurons.training import fading
from neurons.training.comparison import Comparison, bounded, momentum_kind
from neurons.training.model import Params
from neurons.training.rounded_state import StateCodec
from neurons.training.trainer import PSEUDO_GRADIENT, Trainer
from sparseloco import Payload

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
    yield from window.train(batches, rules.tolerance)
    if window.loss_error > rules.tolerance:
        return Errors(loss=window.loss_error)
    try:
        ours = Payload(
            trainer.compress(trainer.pseudo_gradient(theta), claimed.payload.k), trainer.shards.layout
        )
    except sparseloco.NonFiniteError:
        return Errors(loss=MAX_ERROR)
    trainer.keep_result()
    try:
        errors = yield from window.compare(ours)
        if rules.fault(errors) and not rules.scaled(NEAR_MISS).fault(errors):
            yield from window.allow_for_rounding(NEAR_MISS * rules.tolerance)
            errors = yield from window.compare(ours)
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
        self.batches: list[Tensor] = []
        self.gradient_shares: list[Tensor] = []  # of each step
        self.loss_error = 0.0

    def begin(self) -> Iterator[None]:
        self.trainer.reset()
        if self.claimed.start:
            yield from self.codec.load(self.claimed.start)
        self.trainer.begin(self.theta)

    def train(self, batches: Iterable[Tensor], tolerance: float) -> Iterator[None]:
        """Take the inner steps, and stop at the first whose loss is not the one that the miner listed."""
        yield from self.begin()
        for batch, lr, listed in zip(batches, self.rates, self.claimed.losses, strict=True):
            loss = self.trainer.step(batch, lr, bf16=self.claimed.bf16)
            self.batches.append(batch)
            self.gradient_shares.append(fading.gradient_shares(self.trainer))
            self.trainer.drop_gradient()
            self.loss_error = max(self.loss_error, bounded(abs(loss - listed)))
            if self.loss_error > tolerance:
                return
            yield

    def compare(self, ours: Payload) -> Pieces:
        """Run the window without data, and then compare the miner's result with the one that we kept."""
        yield from self.begin()
        orders = fading.two_orders(self.batches)
        at_theta = fading.order_effects(self.trainer, orders)
        for lr in self.rates:
            self.trainer.step_without_data(lr)
            yield
        factor = fading.factor(self.gradient_shares, at_theta, fading.order_effects(self.trainer, orders))
        self.trainer.pseudo_gradient(self.theta)
        claimed, codec = self.claimed, self.codec
        comparison = Comparison(self.trainer, claimed.payload, ours)
        for number in range(len(codec.sizes)):
            starts = dict(codec.decode(number, claimed.start(number))) if claimed.start else {}
            for name, theirs in codec.decode(number, claimed.end(number)):
                comparison.add(name, starts.get(name), theirs)
            yield
        return comparison.errors(self.loss_error, factor)

    def allow_for_rounding(self, farthest: float) -> Iterator[None]:
        """Training that is near instability magnifies rounding, but mostly along one direction.

        A run in the other precision shows that direction, and each tensor of the kept result moves along it
        to where it is nearest the miner's. One number for each tensor is far too little to hide missing work.
        A tensor moves by at most `farthest` times its own norm, since a huge one would hide a false payload.
        """
        trainer = self.trainer
        yield from self.begin()
        for batch, lr in zip(self.batches, self.rates, strict=True):
            trainer.step(batch, lr, bf16=not self.claimed.bf16)
            trainer.drop_gradient()
            yield
        trainer.pseudo_gradient(self.theta)
        for number in range(len(self.codec.sizes)):
            for name, theirs in self.codec.decode(number, self.claimed.end(number)):
                if (kind := momentum_kind(trainer.roles(name))) in theirs:
                    trainer.move_result(name, self._distance(name, kind, theirs[kind], farthest))
            yield

    def _distance(self, name: str, kind: str, theirs: Tensor, farthest: float) -> float:
        """How far to move the kept result, where 1 is all the way to the other precision's."""
        kept = {each: tensor.double() for each, tensor in self.trainer.get_result(name).items()}
        other = self.trainer.get_state(name) | {PSEUDO_GRADIENT: self.trainer.get_pseudo_gradient(name)}
        direction = other[kind] - kept[kind]
        distance = direction.dot(theirs - kept[kind]) / direction.dot(direction)
        for each in kind, PSEUDO_GRADIENT:
            most = farthest * kept[each].norm() / (other[each] - kept[each]).norm()
            distance = distance.clamp(-most, most)
        return float(distance) if distance.isfinite() else 0.0
