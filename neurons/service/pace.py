"""How much of a window's data this machine can train on."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from neurons.protocol.manifest import Manifest
from neurons.training.devices import Compute
from neurons.training.inner import Trainer
from neurons.training.model import backward
from neurons.training.muon import hidden_matrices, orthogonalized

# Claiming more than is trained costs pay, and applying the last step takes some of the phase too.
FILLED = 0.75
MEASURING_S = 1.0


def measure(network: nn.Module, manifest: Manifest, micro_batch: int, compute: Compute) -> float:
    """Seconds for one sequence, forward and back. The parameters do not change."""
    seconds = _timed(lambda tokens: backward(network, tokens, micro_batch, compute), manifest, micro_batch)
    network.zero_grad()
    return seconds


def of_trainer(trainer: Trainer, ranks: int = 1) -> float:
    seconds = _timed(trainer.backward, trainer.manifest, trainer.micro_batch * ranks)
    trainer.drop_gradient()
    return seconds + of_muon(trainer.model, trainer.manifest, trainer.compute) / ranks


def of_muon(network: nn.Module, manifest: Manifest, compute: Compute) -> float:
    """Seconds that its steps add to each sequence of one slice. Unlike AdamW's, they can rival the passes."""
    if manifest.inner.optimizer != "muon":
        return 0.0
    counts = Counter[tuple[int, ...]]()
    for param in hidden_matrices(network).values():
        counts[tuple(param.shape[-2:])] += param.shape[:-2].numel()

    def seconds(shape: tuple[int, ...]) -> float:
        matrix, began = torch.ones(shape, device=compute.device), time.monotonic()
        orthogonalized(matrix, compute).sum().item()  # which waits for a GPU
        return time.monotonic() - began

    # The first of each shape is slower.
    step_s = sum(count * min(seconds(shape), seconds(shape)) for shape, count in counts.items())
    return step_s / manifest.inner.batch


def _timed(run: Callable[[Tensor], float], manifest: Manifest, most_rows: int) -> float:
    rows = min(most_rows, manifest.inner.batch * manifest.data.max_slices)
    tokens = torch.arange(rows * manifest.data.sequence_length).view(rows, -1) % 2
    run(tokens)  # the first pass is slower
    began, passes = time.monotonic(), 0
    while not passes or time.monotonic() - began < MEASURING_S:
        run(tokens)
        passes += 1
    return (time.monotonic() - began) / (passes * rows)


def training_s(manifest: Manifest, block_time_s: float) -> float:
    return max(manifest.timing.training_blocks, 1) * block_time_s


def slices(manifest: Manifest, block_time_s: float, sequence_s: float) -> int:
    fit = FILLED * training_s(manifest, block_time_s) / (manifest.inner.slice_sequences * sequence_s)
    return min(max(int(fit), 1), manifest.data.max_slices)
