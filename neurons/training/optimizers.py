"""The inner optimizers that a manifest may name.

To add one, write an `InnerOptimizer` and enter it in `OPTIMIZERS`. Then, in `protocol/manifest.py`, add it to
`OptimizerName` and `OPTIMIZER_TITLES`, and any settings to `InnerSpec`. Training,
the saved state and the estimates of memory and speed all follow from the entry.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from neurons.protocol.manifest import InnerSpec
from neurons.training import muon
from neurons.training.devices import DeviceConfig
from sparseloco.sharded import Shards

Shape = tuple[int, ...]


class InnerOptimizer(ABC):
    def takes(self, model: nn.Module) -> Collection[str]:
        """The names of the parameters that it steps. AdamW steps the rest."""
        return [name for name, _ in model.named_parameters()]

    @abstractmethod
    def build(
        self, params: Mapping[str, Tensor], inner: InnerSpec, device_config: DeviceConfig, shards: Shards
    ) -> Optimizer:
        """`params` are this rank's shards, which may be empty. The trainer sets `lr` before each step."""

    @abstractmethod
    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        """The fp32 tensors that it keeps in `Optimizer.state` for a parameter of this shape."""

    def scratch_values(self, shapes: Collection[Shape]) -> int:
        """How many fp32 values a step holds besides the state, for parameters of these shapes."""
        return 0

    def step_s(self, shapes: Collection[Shape], device_config: DeviceConfig) -> float:
        """How long a step takes, if that is not small beside the forward and backward passes."""
        return 0.0


class AdamW(InnerOptimizer):
    def build(
        self, params: Mapping[str, Tensor], inner: InnerSpec, device_config: DeviceConfig, shards: Shards
    ) -> Optimizer:
        held = [param for param in params.values() if param.numel()]
        groups = [
            {"params": [param for param in held if param.ndim > 1], "weight_decay": inner.weight_decay},
            {"params": [param for param in held if param.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, betas=inner.betas, eps=inner.eps, fused=True)

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {"step": (), "exp_avg": shape, "exp_avg_sq": shape}


class Muon(InnerOptimizer):
    def takes(self, model: nn.Module) -> Collection[str]:
        return muon.hidden_matrices(model).keys()

    def build(
        self, params: Mapping[str, Tensor], inner: InnerSpec, device_config: DeviceConfig, shards: Shards
    ) -> Optimizer:
        return muon.Muon(params, inner.momentum, inner.weight_decay, device_config, shards)

    def state_shapes(self, shape: Shape) -> dict[str, Shape]:
        return {muon.MOMENTUM: shape}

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
