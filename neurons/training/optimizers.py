"""The inner optimizers that a manifest may name.

To add one, write an `InnerOptimizer` and enter it in `OPTIMIZERS`. Then, in `protocol/manifest.py`, add it to
`OptimizerName` and `OPTIMIZER_TITLES`, and any settings to `InnerSpec`. Training,
the saved state and the estimates of memory and speed all follow from the entry.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from enum import Enum, auto
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from neurons.protocol.manifest import InnerSpec
from neurons.training import muon
from neurons.training.devices import DeviceConfig
from neurons.training.distributed.rank_group import RankGroup
from sparseloco.sharded import Shards

Shape = tuple[int, ...]


class Role(Enum):
    """What a tensor of a miner's state is. That decides how it is rounded, and how an audit compares it."""

    ERROR = auto()  # the error feedback
    MOMENTUM = auto()  # a moving average of gradients
    SQUARES = auto()  # one of their squares
    COUNT = auto()  # a single number


class InnerOptimizer(ABC):
    roles: ClassVar[dict[str, Role]]  # of the fp32 tensors that it keeps in `Optimizer.state` for a parameter

    def takes(self, model: nn.Module) -> Collection[str]:
        """The names of the parameters that it steps. AdamW steps the rest."""
        return [name for name, _ in model.named_parameters()]

    @abstractmethod
    def build(
        self, params: Mapping[str, Tensor], inner: InnerSpec, device_config: DeviceConfig, shards: Shards
    ) -> Optimizer:
        """`params` are this rank's shards, which may be empty. The trainer sets `lr` before each step."""

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {kind: () if role is Role.COUNT else shape for kind, role in self.roles.items()}

    def bound(self, state: Mapping[str, Tensor], inner: InnerSpec, group: RankGroup) -> None:
        """Bring a parameter's state on those ranks within what clipped gradients can give, in place.

        It leaves an honest state alone. A made-up one then cannot drown a window's data, or wreck the model.
        """
        for kind, role in self.roles.items():
            if role is Role.MOMENTUM:
                norm = float(group.all_reduce(state[kind].double().norm().square()).sqrt())
                if norm > inner.max_grad_norm:
                    state[kind].mul_(inner.max_grad_norm / norm)

    def scratch_values(self, shapes: Collection[Shape]) -> int:
        """How many fp32 values a step holds besides the state, for parameters of these shapes."""
        return 0

    def step_s(self, shapes: Collection[Shape], device_config: DeviceConfig) -> float:
        """How long a step takes, if that is not small beside the forward and backward passes."""
        return 0.0


class AdamW(InnerOptimizer):
    roles: ClassVar = {"step": Role.COUNT, "exp_avg": Role.MOMENTUM, "exp_avg_sq": Role.SQUARES}

    def build(
        self, params: Mapping[str, Tensor], inner: InnerSpec, device_config: DeviceConfig, shards: Shards
    ) -> Optimizer:
        held = [param for param in params.values() if param.numel()]
        groups = [
            {"params": [param for param in held if param.ndim > 1], "weight_decay": inner.weight_decay},
            {"params": [param for param in held if param.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, betas=inner.betas, eps=inner.eps, fused=True)

    def bound(self, state: Mapping[str, Tensor], inner: InnerSpec, group: RankGroup) -> None:
        """By Cauchy-Schwarz, |m| is at most a multiple of √v that depends on the count of steps."""
        super().bound(state, inner, group)
        beta1, beta2 = inner.betas
        if beta1**2 < beta2:
            ratio = beta1**2 / beta2
            series = (1 - ratio ** max(float(state["step"]), 0.0)) / (1 - ratio)
            most = state["exp_avg_sq"].sqrt().mul_((1 - beta1) * math.sqrt(series / (1 - beta2)))
            state["exp_avg"].clamp_(-most, most)


class Muon(InnerOptimizer):
    roles: ClassVar = {muon.MOMENTUM: Role.MOMENTUM}

    def takes(self, model: nn.Module) -> Collection[str]:
        return muon.hidden_matrices(model).keys()

    def build(
        self, params: Mapping[str, Tensor], inner: InnerSpec, device_config: DeviceConfig, shards: Shards
    ) -> Optimizer:
        return muon.Muon(params, inner.momentum, inner.weight_decay, device_config, shards)

    def scratch_values(self, shapes: Collection[Shape]) -> int:
        return muon.SCRATCH_COPIES * max((torch.Size(shape).numel() for shape in shapes), default=0)

    def step_s(self, shapes: Collection[Shape], device_config: DeviceConfig) -> float:
        return muon.time_step(shapes, device_config)


OPTIMIZERS: dict[str, InnerOptimizer] = {"adamw": AdamW(), "muon": Muon()}


def assign_parameters(model: nn.Module, optimizer: str) -> dict[InnerOptimizer, dict[str, Shape]]:
    """The optimizers that step this model, each with its parameters' whole shapes. The named one is last."""
    chosen = OPTIMIZERS[optimizer]
    taken = set(chosen.takes(model))
    assigned: dict[InnerOptimizer, dict[str, Shape]] = {OPTIMIZERS["adamw"]: {}, chosen: {}}
    for name, param in model.named_parameters():
        assigned[chosen if name in taken else OPTIMIZERS["adamw"]][name] = tuple(param.shape)
    return {kind: shapes for kind, shapes in assigned.items() if shapes}
