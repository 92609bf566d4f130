"""The functions of `reference` as fused Numba kernels for the CPU, compiled once and then cached.

Numba checks no bounds. The kernels rely on `wire.unpack` for the sizes of bodies, and on `survey`
for the positions inside them.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparseloco.kernels import decoding, encoding
from sparseloco.layout import Ints, Layout, Segment, kept
from sparseloco.reference import FIT_ROUNDS
from sparseloco.wire import EMPTY, MAX_LEVEL, MIN_LEVEL, Coded, Floats, Frame, rice_bits


def _raw(delta: Tensor) -> NDArray[np.int16 | np.int32]:
    """The bit patterns of fp32 or bf16 values; numpy has no bf16."""
    return delta.view(torch.int16 if delta.dtype == torch.bfloat16 else torch.int32).numpy()


def _pattern(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def within(delta: Tensor, limit: float) -> bool:
    return bool(encoding.peak(_raw(delta)) <= _pattern(limit))


def compress(error: Tensor, delta: Tensor, segment: Segment, k: int, beta: float) -> Coded:
    values, tiles = error.numpy(), segment.tiles
    encoding.accumulate(values, _raw(delta), np.float32(beta))
    position, index = encoding.top_k(
        values.view(np.int32),
        tiles.cols,
        tiles.origin,
        tiles.width,
        tiles.size,
        kept(k, tiles.size),
        _pattern(MIN_LEVEL),
    )
    if len(index) == 0:
        return EMPTY
    low, high, code = encoding.quantize(values, index, FIT_ROUNDS, MIN_LEVEL, MAX_LEVEL)
    body = encoding.encode(position, code, int(rice_bits(segment.size, len(index))))
    return Coded(len(index), low, high, body.tobytes())


def survey(frame: Frame, layout: Layout) -> Ints:
    data, sizes = np.frombuffer(frame.data, np.uint8), layout.tile_sizes
    highs: Ints = decoding.survey(
        data,
        frame.starts,
        frame.ends,
        frame.counts,
        frame.bits,
        layout.tile_bounds,
        sizes,
        kept(frame.k, sizes),
    )
    return highs


def decode(frame: Frame, number: int) -> tuple[Ints, Ints]:
    entries = np.empty(frame.counts[number], np.int64)
    decoding.decode(np.frombuffer(frame.body(number), np.uint8), frame.bits[number], entries)
    return entries >> 2, entries & 3


def aggregate(
    param: Tensor, segment: Segment, number: int, frames: Sequence[Frame], tables: Floats, scales: Floats
) -> None:
    bodies, tiles = [frame.body(number) for frame in frames], segment.tiles
    decoding.aggregate(
        param.numpy(),
        tiles.cols,
        tiles.first,
        tiles.size,
        np.frombuffer(b"".join(bodies), np.uint8),
        np.array([(len(b), f.counts[number], f.bits[number]) for b, f in zip(bodies, frames, strict=True)]),
        tables,
        scales,
    )
