"""The validator's model, as Gauntlet's scoring sees it. No update is ever made dense."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from gauntlet.evidence import mean
from gauntlet.scoring import MeasurementError, Sample
from neurons.training.devices import CPU, Compute
from neurons.training.model import Params, backward, parameters, sequence_losses, token_losses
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

    @torch.no_grad()
    def spans(self, sample: Sample) -> tuple[list[float], list[float]]:
        parts = self.data.batch(sample).split(self.micro_batch)
        losses_BT = torch.cat([token_losses(self.model, part, self.compute) for part in parts])
        quarter = -(-losses_BT.shape[1] // 4)
        ends = torch.cat([losses_BT[:, :quarter], losses_BT[:, -quarter:]])
        return losses_BT.mean(dim=1).tolist(), ends.mean(dim=1).tolist()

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
        return partial(_dot, self._grads(sample))

    def part_slopes(self, sample: Sample, parts: int) -> Callable[[Payload], list[float]]:
        grads, groups = self._grads(sample), _groups(parameters(self.model), parts)

        def slope(update: Payload, names: list[str]) -> float:
            norm = math.hypot(*(update.norms[name] for name in names))
            return (
                _dot({name: grads[name] for name in names if name in grads}, update) / norm if norm else 0.0
            )

        return lambda update: [slope(update, names) for names in groups]

    def _grads(self, sample: Sample) -> Params:
        backward(self.model, self.data.batch(sample), self.micro_batch, self.compute)
        grads = {name: p.grad.reshape(-1) for name, p in self.model.named_parameters() if p.grad is not None}
        self.model.zero_grad()
        return grads

    @torch.no_grad()
    def _losses(self, tokens: Tensor) -> list[float]:
        return torch.cat(
            [sequence_losses(self.model, part, self.compute) for part in tokens.split(self.micro_batch)]
        ).tolist()


def _dot(grads: Params, update: Payload) -> float:
    parts = ((grad, *update.sparse(name)) for name, grad in grads.items())
    return math.fsum(float(g[i.to(g.device)].cpu().double() @ v.double()) for g, i, v in parts)


def _groups(params: Params, count: int) -> list[list[str]]:
    """The tensors by kind and then by depth, cut into parts of about equal size.

    So a miner that leaves out a kind of tensor, or a stretch of layers, leaves out whole parts.
    """
    groups, total, before = [list[str]() for _ in range(count)], sum(p.numel() for p in params.values()), 0
    for name, param in sorted(params.items(), key=lambda item: re.sub("[0-9]+", "", item[0])):
        groups[min((2 * before + param.numel()) * count // (2 * total), count - 1)].append(name)
        before += param.numel()
    return groups
