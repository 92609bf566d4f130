"""The validator's model, as Gauntlet's scoring sees it. No update is ever made dense."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gauntlet.evidence import mean
from gauntlet.scoring import MeasurementError, Sample
from neurons.training.devices import CPU, Compute
from neurons.training.model import backward, parameters, sequence_losses
from neurons.training.shards import Dataset
from sparseloco import Payload


class Judge:
    def __init__(
        self, model: nn.Module, data: Dataset, outer_lr: float, micro_batch: int, compute: Compute = CPU
    ) -> None:
        self.model = model.eval()
        self.data = data
        self.outer_lr = outer_lr
        self.micro_batch = micro_batch
        self.compute = compute

    def losses(self, sample: Sample) -> list[float]:
        return self._losses(self.data.batch(sample))

    def held_out_loss(self) -> float:
        losses = self._losses(self.data.held_out())
        if not all(map(math.isfinite, losses)):
            raise MeasurementError("the held-out loss is not finite")
        return mean(losses)

    @contextmanager
    def moved(self, update: Payload, scale: float) -> Iterator[None]:
        # Put back the very values that were there: adding the step again would round.
        touched = []
        try:
            for name, param in parameters(self.model).items():
                flat = param.view(-1)
                index, value = (part.to(flat.device) for part in update.sparse(name))
                touched.append((flat, index, flat[index]))
                flat[index] -= (value.double() * (scale * self.outer_lr)).float()
            yield
        finally:
            for flat, index, original in touched:
                flat[index] = original

    def gradient(self, sample: Sample) -> Callable[[Payload], float]:
        backward(self.model, self.data.batch(sample), self.micro_batch, self.compute)
        grads = {name: p.grad.reshape(-1) for name, p in self.model.named_parameters() if p.grad is not None}
        self.model.zero_grad()

        def dot(update: Payload) -> float:
            parts = ((grad, *update.sparse(name)) for name, grad in grads.items())
            return math.fsum(float(g[i.to(g.device)].cpu().double() @ v.double()) for g, i, v in parts)

        return dot

    @torch.no_grad()
    def _losses(self, tokens: Tensor) -> list[float]:
        return torch.cat(
            [sequence_losses(self.model, part, self.compute) for part in tokens.split(self.micro_batch)]
        ).tolist()
