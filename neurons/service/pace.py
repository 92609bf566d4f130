"""How much of a window's data this machine can train on."""

import time

import torch
from torch import nn

from neurons.protocol.manifest import Manifest
from neurons.training.devices import Compute
from neurons.training.model import backward

# Claiming more than is trained costs pay, and applying the last step takes some of the phase too.
FILLED = 0.75
MEASURING_S = 1.0


def measure(network: nn.Module, manifest: Manifest, micro_batch: int, compute: Compute) -> float:
    """Seconds for one sequence, forward and back. The parameters do not change."""
    rows = min(micro_batch, manifest.inner.batch * manifest.data.max_slices)
    tokens = torch.arange(rows * manifest.data.sequence_length).view(rows, -1) % 2
    backward(network, tokens, rows, compute)  # the first pass is slower
    began, passes = time.monotonic(), 0
    while not passes or time.monotonic() - began < MEASURING_S:
        backward(network, tokens, rows, compute)
        passes += 1
    network.zero_grad()
    return (time.monotonic() - began) / (passes * rows)


def training_s(manifest: Manifest, block_time_s: float) -> float:
    return max(manifest.timing.training_blocks, 1) * block_time_s


def slices(manifest: Manifest, block_time_s: float, sequence_s: float) -> int:
    fit = FILLED * training_s(manifest, block_time_s) / (manifest.inner.slice_sequences * sequence_s)
    return min(max(int(fit), 1), manifest.data.max_slices)
