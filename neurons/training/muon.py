"""Muon: momentum whose singular values are all set near 1, for a model's hidden matrices.

The step is that of `torch.optim.Muon` with `match_rms_adamw`. That class takes no stack of experts and no
shard, and always works in bf16, which many CPUs only emulate.
"""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from neurons.training.devices import DeviceConfig
from neurons.training.model import blocks

MOMENTUM = "momentum"
QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS = 5
LEAST_NORM = 1e-7
ADAMW_RMS = 0.2  # of a usual AdamW step, in learning rates; so one rate and one weight decay serve both


def hidden_matrices(network: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of the layers' linear maps, and their stacks of experts.

    Shape alone cannot tell: embeddings, the head, and some norms and biases have two dimensions too.
    """

    def is_matrix(module: nn.Module, param: nn.Parameter) -> bool:
        linear = param.ndim == 2 and isinstance(module, nn.Linear | Conv1D)
        experts = param.ndim == 3 and not isinstance(module, nn.Conv1d)
        return (linear or experts) and min(param.shape[-2:]) > 1

    modules = (module for block in blocks(network) for module in block.modules())
    hidden = {id(p) for module in modules for p in module.parameters(recurse=False) if is_matrix(module, p)}
    return {name: param for name, param in network.named_parameters() if id(param) in hidden}


def orthogonalized(matrices: Tensor, device_config: DeviceConfig) -> Tensor:
    """By Newton-Schulz, each matrix of the last two dimensions, at the size of an AdamW step."""
    rows, columns = matrices.shape[-2:]
    stack = matrices.reshape(-1, rows, columns)
    wide_ERC = stack.mT if rows > columns else stack  # E matrices of R rows, and C >= R columns
    wide_ERC = wide_ERC / wide_ERC.norm(dim=(1, 2), keepdim=True).clamp(min=LEAST_NORM)
    if device_config.bf16 and not matrices.is_cpu:
        wide_ERC = wide_ERC.bfloat16()
    a, b, c = QUINTIC
    for _ in range(ITERATIONS):
        gram_ERR = wide_ERC @ wide_ERC.mT
        gram_ERR = torch.baddbmm(gram_ERR, gram_ERR, gram_ERR, beta=b, alpha=c)
        wide_ERC = torch.baddbmm(wide_ERC, gram_ERR, wide_ERC, beta=a)
    stack = wide_ERC.mT if rows > columns else wide_ERC
    return stack.float().mul_(ADAMW_RMS * math.sqrt(max(rows, columns))).reshape(matrices.shape)


class Muon(torch.optim.Optimizer):
    def __init__(
        self, params: Iterable[Tensor], momentum: float, weight_decay: float, device_config: DeviceConfig
    ) -> None:
        super().__init__(params, {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})
        self.device_config = device_config

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for param, update in self._updates([p for p in group["params"] if p.grad is not None]):
            param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])

    def _updates(self, params: list[Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
        for param in params:
            yield param, orthogonalized(self._advance(param), self.device_config)

    def _advance(self, param: Tensor) -> Tensor:
        """Take the gradient into the momentum, and return Nesterov's direction."""
        assert param.grad is not None
        state, momentum = self.state[param], self.defaults["momentum"]
        if not state:
            state[MOMENTUM] = torch.zeros_like(param)
        return param.grad.lerp(state[MOMENTUM].lerp_(param.grad, 1 - momentum), momentum)
