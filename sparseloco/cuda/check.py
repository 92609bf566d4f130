"""A small, hard case that runs every compiled form of the kernels against the reference on the CPU."""

import numpy as np
import torch
from torch import Tensor

from sparseloco import cuda, reference, wire
from sparseloco.layout import Layout

LAYOUT = Layout({"aligned": (64, 80), "ragged": (67, 61)})
K, BETA, LR = 150, 0.95, 0.7


class MismatchError(RuntimeError):
    """The kernels ran, but not to the reference's bits."""


def check(device: torch.device) -> None:
    expected = _hard(0)
    error, frames = _on(device, expected), []
    for seed, dtype in enumerate([torch.float32, torch.bfloat16], 1):
        delta = {name: tensor.to(dtype) for name, tensor in _hard(seed).items()}
        coded = [reference.compress(s.of(expected), s.of(delta), s, K, BETA) for s in LAYOUT.segments]
        if cuda.compress_all(error, _on(device, delta), LAYOUT, K, BETA) != coded:
            raise MismatchError("the payload differs from the reference")
        _require_equal(error, expected, "the error feedback differs")
        frames.append(wire.unpack(wire.pack(LAYOUT, K, coded), LAYOUT))

    frames *= 2  # a sum of two is the same in either order
    levels = np.stack([frame.levels for frame in frames], axis=1)
    tables = np.concatenate([levels, -levels], axis=2)
    for divisors in len(frames), np.arange(len(frames) + 1).clip(1):
        scales = np.full(len(frames) + 1, LR / divisors, np.float32)
        expected = _hard(3)
        params = _on(device, expected)
        for number, segment in enumerate(LAYOUT.segments):
            reference.aggregate(segment.of(expected), segment, number, frames, tables[number], scales)
            cuda.aggregate_all(params[segment.name], LAYOUT, segment.name, frames, tables, scales)
        _require_equal(params, expected, "the stepped parameters differ")


def _hard(seed: int) -> dict[str, Tensor]:
    """Flat tensors that start with ties, and have heavy tails, zeros and subnormals throughout."""
    generator, tensors = np.random.default_rng(seed), {}
    for segment in LAYOUT.segments:
        values = generator.standard_normal(segment.size) ** 3
        values[:1000:2] = 9.3 * (-1) ** np.arange(500)
        values[1::6] *= 1e-40
        values[3::10] = -0.0
        tensors[segment.name] = torch.from_numpy(values.astype(np.float32))
    return tensors


def _on(device: torch.device, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to(device, copy=True) for name, tensor in tensors.items()}


def _require_equal(found: dict[str, Tensor], expected: dict[str, Tensor], fault: str) -> None:
    if any(found[name].cpu().numpy().tobytes() != expected[name].numpy().tobytes() for name in expected):
        raise MismatchError(f"{fault} from the reference")
