"""How fast this machine works on a run's model, and how much of a window's data it can train on."""

import time
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor, nn

from neurons.protocol.manifest import Manifest
from neurons.training.devices import DeviceConfig
from neurons.training.evaluator import LossEvaluator
from neurons.training.muon import hidden_matrices, orthogonalized
from neurons.training.trainer import Trainer

# Claiming more than is trained costs pay, and applying the last step takes some of the phase too.
FILLED = 0.75
MEASURING_S = 1.0
# On a CPU, a real pass or a real Muon step of a large model takes minutes, so smaller ones are timed.
FIRST_TOKENS, GROWTH = 128, 4
MUON_SIDE = 512

Pass = Callable[[Tensor], object]  # over a batch of tokens; it returns once the device is done


def of_trainer(trainer: Trainer, ranks: int = 1) -> float:
    """Seconds for one sequence of a slice. The parameters and the optimizer do not change."""
    manifest, device_config = trainer.manifest, trainer.device_config
    rows = min(trainer.micro_batch * ranks, manifest.inner.batch * manifest.data.max_slices)
    seconds = measure(trainer.backward, rows, manifest.data.sequence_length, device_config, ranks)
    trainer.drop_gradient()
    return seconds + of_muon(trainer.model, manifest, device_config) / ranks


def of_evaluator(evaluator: LossEvaluator, manifest: Manifest, ranks: int = 1) -> float:
    """Seconds for the gradient of one sequence."""
    rows = min(evaluator.micro_batch * ranks, manifest.policy.sample)
    return measure(evaluator.dots, rows, manifest.data.sequence_length, evaluator.device_config, ranks)


def measure(run: Pass, rows: int, length: int, device_config: DeviceConfig, ranks: int = 1) -> float:
    """Seconds for each sequence of a batch of this size."""
    whole = rows * length
    # A GPU is slow on small batches, and a compiled model would be compiled again for them.
    shrinks = device_config.device == "cpu" and not device_config.compiled
    count = min(FIRST_TOKENS * ranks, whole) if shrinks else whole
    run(_batch(count, length, min(rows, ranks)))  # the first pass is slower
    while True:
        batch = _batch(count, length, min(rows, ranks))
        passes, seconds = 1, _seconds(run, batch)
        if count == whole or seconds > MEASURING_S / 2:
            break
        count = min(count * GROWTH, whole)
    while seconds < MEASURING_S / 2:
        passes, seconds = passes + 1, seconds + _seconds(run, batch)
    return seconds / passes / batch.numel() * length


def of_muon(network: nn.Module, manifest: Manifest, device_config: DeviceConfig) -> float:
    """Seconds that its steps add to each sequence of one slice. Unlike AdamW's, they can rival the passes."""
    if manifest.inner.optimizer != "muon":
        return 0.0
    counts = Counter[tuple[int, ...]]()
    for param in hidden_matrices(network).values():
        counts[tuple(param.shape[-2:])] += param.shape[:-2].numel()

    def step(matrix: Tensor) -> float:
        return orthogonalized(matrix, device_config).sum().item()  # which waits for a GPU

    def seconds(shape: tuple[int, ...]) -> float:
        shrink = max(min(shape) // MUON_SIDE, 1) if device_config.device == "cpu" else 1
        matrix = torch.ones([side // shrink for side in shape], device=device_config.device)
        # The first of each shape is slower. The work grows with the cube of the sides.
        return min(_seconds(step, matrix), _seconds(step, matrix)) * shrink**3

    return sum(count * seconds(shape) for shape, count in counts.items()) / manifest.inner.batch


def training_s(manifest: Manifest, block_time_s: float) -> float:
    return max(manifest.timing.training_blocks, 1) * block_time_s


def slices(manifest: Manifest, block_time_s: float, sequence_s: float) -> int:
    fit = FILLED * training_s(manifest, block_time_s) / (manifest.inner.slice_sequences * sequence_s)
    return min(max(int(fit), 1), manifest.data.max_slices)


def made_up_tokens(rows: int, length: int) -> Tensor:
    return torch.arange(rows * length).view(rows, length) % 2


def _batch(count: int, length: int, least_rows: int) -> Tensor:
    """About `count` tokens: whole sequences if there are enough, and otherwise shorter ones."""
    rows = max(count // length, least_rows)
    return made_up_tokens(rows, min(count // rows, length))


def _seconds(run: Pass, batch: Tensor) -> float:
    began = time.perf_counter()
    run(batch)
    return time.perf_counter() - began
