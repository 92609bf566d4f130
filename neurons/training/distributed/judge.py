"""A validator's measurements on shards."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

import torch
from torch import Tensor

from neurons.training.dataset import Dataset
from neurons.training.distributed.calls import Crew, together
from neurons.training.distributed.network import Network
from neurons.training.evaluator import Dots, LossEvaluator
from neurons.training.model import Params
from sparseloco import Payload


class ShardedJudge(LossEvaluator):
    """Only rank 0 has the data. The others get the tokens with each call."""

    def __init__(self, crew: Crew, network: Network, data: Dataset, outer_lr: float) -> None:
        super().__init__(network.module, data, outer_lr, network.micro_batch, network.device_config)
        self.crew, self.network, self._probe = crew, network, ExitStack()
        self._gradients: dict[int, Params] = {}
        self._numbers, self._unused = count(), list[int]()

    @contextmanager
    def with_update(self, update: Payload, scale: float) -> Iterator[None]:
        self._move(update, scale)
        try:
            yield
        finally:
            self._move_back()

    def dots(self, tokens: Tensor) -> Dots:
        number = next(self._numbers)
        self._take_gradient(tokens, number, [self._unused.pop() for _ in range(len(self._unused))])

        def dots(update: Payload) -> dict[str, float]:
            return self._dots(number, update)

        weakref.finalize(dots, self._unused.append, number)
        return dots

    @together
    def token_losses(self, tokens: Tensor) -> Tensor:
        return self.network.token_losses(tokens)

    @together
    def _move(self, update: Payload, scale: float) -> None:
        self._probe.enter_context(super().with_update(update, scale))

    @together
    def _move_back(self) -> None:
        self._probe.close()

    @together
    def _take_gradient(self, tokens: Tensor, number: int, unused: list[int]) -> None:
        self._gradients = {held: grads for held, grads in self._gradients.items() if held not in unused}
        self.network.backward(tokens)
        self._gradients[number] = self.network.grads()
        self.model.zero_grad()

    @together
    def _dots(self, number: int, update: Payload) -> dict[str, float]:
        ours = self._dot(self._gradients[number], update)
        sums = self.network.summed(torch.tensor(list(ours.values()), dtype=torch.float64))
        return dict(zip(ours, sums.tolist(), strict=True))

    def _parameters(self) -> Params:
        return self.network.params

    def _sparse(self, update: Payload, name: str) -> tuple[Tensor, Tensor]:
        return self.network.shards.sparse(update, name)
