"""Muon: momentum whose singular values are all set near 1, for a model's hidden matrices.

The step is that of `torch.optim.Muon` with `match_rms_adamw`. That class takes no stack of experts and no
shard, and always works in bf16, which many CPUs only emulate.
"""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from neurons.training.devices import DeviceConfig
from neurons.training.model import blocks
from sparseloco.collectives import all_to_all
from sparseloco.sharded import Shards

MOMENTUM = "momentum"
QUINTIC = 3.4445, -4.7750, 2.0315
ITERATIONS = 5
LEAST_NORM = 1e-7
ADAMW_RMS = 0.2  # of a usual AdamW step, in learning rates; so one rate and one weight decay serve both
SCRATCH_COPIES = 5  # of a matrix, while it is orthogonalized
TIMED_CPU_SIDE = 512  # A real step of a large model takes minutes on a CPU, so smaller matrices are timed.


def hidden_matrices(model: nn.Module) -> dict[str, nn.Parameter]:
    """The weights of the layers' linear maps, and their stacks of experts.

    Shape alone cannot tell: embeddings, the head, and some norms and biases have two dimensions too.
    """

    def is_matrix(module: nn.Module, param: nn.Parameter) -> bool:
        linear = param.ndim == 2 and isinstance(module, nn.Linear | Conv1D)
        experts = param.ndim == 3 and not isinstance(module, nn.Conv1d)
        return (linear or experts) and min(param.shape[-2:]) > 1

    modules = (module for block in blocks(model) for module in block.modules())
    hidden = {id(p) for module in modules for p in module.parameters(recurse=False) if is_matrix(module, p)}
    return {name: param for name, param in model.named_parameters() if id(param) in hidden}


def nesterov(gradient: Tensor, average: Tensor, momentum: float) -> Tensor:
    """Take the gradient into its moving average, and return Nesterov's direction."""
    return gradient.lerp(average.lerp_(gradient, 1 - momentum), momentum)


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


def time_step(shapes: Iterable[Sequence[int]], device_config: DeviceConfig) -> float:
    """Seconds for a step on parameters of these shapes. Unlike AdamW's, it can rival the passes."""
    counts = Counter[tuple[int, ...]]()
    for shape in shapes:
        counts[tuple(shape[-2:])] += math.prod(shape[:-2])

    def seconds(matrix: Tensor) -> float:
        began = time.perf_counter()
        orthogonalized(matrix, device_config).sum().item()  # This waits for a GPU.
        return time.perf_counter() - began

    total = 0.0
    for shape, count in counts.items():
        shrink = max(min(shape) // TIMED_CPU_SIDE, 1) if device_config.device == "cpu" else 1
        matrix = torch.ones([side // shrink for side in shape], device=device_config.device)
        # The first of each shape is slower. The work grows with the cube of the sides.
        total += count * min(seconds(matrix), seconds(matrix)) * shrink**3
    return total


class Muon(torch.optim.Optimizer):
    """Each rank keeps the momentum of its own rows, and orthogonalizes its share of the matrices.

    A step is collective, so the same parameters must have a gradient on every rank, if only an empty one.
    """

    def __init__(
        self,
        params: Mapping[str, Tensor],
        momentum: float,
        weight_decay: float,
        device_config: DeviceConfig,
        shards: Shards,
    ) -> None:
        super().__init__(params.values(), {"lr": 0.0, "momentum": momentum, "weight_decay": weight_decay})
        self.params = params
        self.device_config = device_config
        self.shards = shards

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for name, update in self._updates():
            param = self.params[name]
            param.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.view_as(param), alpha=group["lr"])

    def _updates(self) -> Iterator[tuple[str, Tensor]]:
        shapes = self.shards.layout.shapes
        ranks = self.shards.size
        split = []
        for name, param in self.params.items():
            if param.grad is None:
                continue
            # A stack of experts is cut between its matrices, so those stay whole.
            if ranks > 1 and param.ndim == 2:
                split.append(name)
            elif param.numel():
                yield name, orthogonalized(self._direction(name), self.device_config)
        split.sort(key=lambda name: math.prod(shapes[name]))  # So the ranks of one round have similar work.
        for first in range(0, len(split), ranks):
            names = split[first : first + ranks]
            yield from zip(names, self._orthogonalize_across_ranks(names), strict=True)

    def _direction(self, name: str) -> Tensor:
        param = self.params[name]
        assert param.grad is not None
        state = self.state[param]
        if not state:
            state[MOMENTUM] = torch.zeros_like(param)
        return nesterov(param.grad, state[MOMENTUM], self.defaults["momentum"])

    def _orthogonalize_across_ranks(self, names: list[str]) -> list[Tensor]:
        """Rank r gets all rows of the rth matrix, and sends each rank its rows of the result."""
        shards = self.shards
        ours = names[shards.rank] if shards.rank < len(names) else None
        sizes = [len(shards.range(ours, rank)) for rank in range(shards.size)] if ours else []
        rows = self._all_to_all([self._direction(name).flatten() for name in names], sizes)
        if ours:
            whole = orthogonalized(torch.cat(rows).view(shards.layout.shapes[ours]), self.device_config)
            rows = list(whole.flatten().split(sizes))
        return self._all_to_all(rows, [self.params[name].numel() for name in names])

    def _all_to_all(self, sent: list[Tensor], sizes: list[int]) -> list[Tensor]:
        """One tensor goes to each of the first ranks, and one of each size comes from the first ranks."""
        ranks = range(self.shards.size)
        outgoing = [sent[rank : rank + 1] for rank in ranks]
        incoming = [sizes[rank : rank + 1] for rank in ranks]
        received = all_to_all(outgoing, incoming, self.shards.group, self.shards.device)
        return [tensor for tensors in received for tensor in tensors]
