"""The validator's model, as Gauntlet's scoring sees it. No update is ever made dense."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from gauntlet.evidence import mean
from gauntlet.loss_score import Losses, MeasurementError, Sample
from neurons.training.dataset import Dataset
from neurons.training.devices import CPU, DeviceConfig, forbid_tf32
from neurons.training.model import Params, backward, parameters, token_losses
from sparseloco import Payload

Dots = Callable[[Payload], dict[str, float]]  # a gradient's dot product with each tensor of an update


class LossEvaluator:
    def __init__(
        self,
        model: nn.Module,
        data: Dataset,
        outer_lr: float,
        micro_batch: int,
        device_config: DeviceConfig = CPU,
    ) -> None:
        self.model = model.eval()
        # Before every pass, since the switches are global, and any library may set them at any time.
        model.register_forward_pre_hook(lambda *_: forbid_tf32())
        self.data = data
        self.outer_lr = outer_lr
        self.micro_batch = micro_batch
        self.device_config = device_config

    def losses(self, sample: Sample) -> Losses:
        losses_BT = self.token_losses(self.data.batch(sample))
        quarter = math.ceil(losses_BT.shape[1] / 4)
        ends = torch.cat([losses_BT[:, :quarter], losses_BT[:, -quarter:]])
        return Losses(losses_BT.mean(dim=1).tolist(), ends.mean(dim=1).tolist())

    def held_out_loss(self, final: bool = False) -> float:
        losses = self._losses(self.data.final_held_out() if final else self.data.held_out())
        if not all(map(math.isfinite, losses)):
            raise MeasurementError("the held-out loss is not finite")
        return mean(losses)

    @contextmanager
    def with_update(self, update: Payload, scale: float) -> Iterator[None]:
        # Put back the very values that were there: adding the step again would round.
        touched = []
        try:
            for name, param in self._parameters().items():
                flat = param.view(-1)
                index, value = (part.to(flat.device) for part in self._sparse(update, name))
                original = flat[index]
                # In 64 bits, the indices would be two thirds of what a probe holds.
                touched.append((flat, index.int() if len(flat) <= 2**31 else index, original))
                flat[index] = original - value.double().mul_(scale * self.outer_lr).float()
            yield
        finally:
            for flat, index, original in touched:
                flat[index] = original

    def gradient(self, sample: Sample) -> Callable[[Payload], float]:
        dots = self.dots(self.data.batch(sample))
        return lambda update: math.fsum(dots(update).values())

    def part_slopes(self, sample: Sample, parts: int) -> Callable[[Payload], list[float]]:
        dots, groups = self.dots(self.data.batch(sample)), _groups(parameters(self.model), parts)

        def slope(update: Payload, found: dict[str, float], names: list[str]) -> float:
            norm = math.hypot(*(update.norms[name] for name in names))
            return math.fsum(found[name] for name in names if name in found) / norm if norm else 0.0

        def slopes(update: Payload) -> list[float]:
            found = dots(update)
            return [slope(update, found, names) for names in groups]

        return slopes

    def dots(self, tokens: Tensor) -> Dots:
        backward(self.model, tokens, self.micro_batch, self.device_config)
        grads = {name: p.grad for name, p in self.model.named_parameters() if p.grad is not None}
        self.model.zero_grad()
        return partial(self._dot, grads)

    @torch.no_grad()
    def token_losses(self, tokens: Tensor) -> Tensor:
        return torch.cat(
            [token_losses(self.model, part, self.device_config) for part in tokens.split(self.micro_batch)]
        )

    def _losses(self, tokens: Tensor) -> list[float]:
        return self.token_losses(tokens).mean(dim=1).tolist()

    def _dot(self, grads: Params, update: Payload) -> dict[str, float]:
        parts = ((name, grad.reshape(-1), *self._sparse(update, name)) for name, grad in grads.items())
        return {name: float(g[i.to(g.device)].cpu().double() @ v.double()) for name, g, i, v in parts}

    def _parameters(self) -> Params:
        return parameters(self.model)

    def _sparse(self, update: Payload, name: str) -> tuple[Tensor, Tensor]:
        return update.sparse(name)


def _groups(params: Params, count: int) -> list[list[str]]:
    """The tensors by kind and then by depth, cut into parts of about equal size.

    So a miner that leaves out a kind of tensor, or a stretch of layers, leaves out whole parts.
    """
    groups, total, before = [list[str]() for _ in range(count)], sum(p.numel() for p in params.values()), 0
    for name, param in sorted(params.items(), key=lambda item: re.sub("[0-9]+", "", item[0])):
        groups[min((2 * before + param.numel()) * count // (2 * total), count - 1)].append(name)
        before += param.numel()
    return groups
