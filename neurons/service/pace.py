"""How much of a window's data this machine can train on."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

from neurons.protocol.manifest import Manifest
from neurons.training.devices import Compute
from neurons.training.inner import Trainer
from neurons.training.model import backward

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
    return seconds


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
