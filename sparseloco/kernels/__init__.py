"""The functions of `reference` as fused Numba kernels for the CPU, compiled once and then cached.

Numba checks no bounds. The kernels rely on `wire.unpack` for the sizes of bodies, and on `survey`
for the positions inside them.
"""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from sparseloco.kernels import decoding, encoding
from sparseloco.layout import Ints, Layout, Segment, kept
from sparseloco.reference import FIT_ROUNDS
from sparseloco.wire import MAX_LEVEL, MIN_LEVEL, Coded, Floats, Frame

# Hostile positions stay under 9 times their segment's size, so up to here an entry fits an int32.
NARROW = 2**24


def _raw(delta: Tensor) -> NDArray[np.int16 | np.int32]:
    """The bit patterns of fp32 or bf16 values; numpy has no bf16."""
    return delta.view(torch.int16).numpy() if delta.dtype == torch.bfloat16 else delta.numpy().view(np.int32)


@lru_cache(maxsize=16)
def _pattern(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _entry(size: int) -> type[np.int32 | np.int64]:
    return np.int32 if size <= NARROW else np.int64


def within(delta: Tensor, limit: float) -> bool:
    return bool(encoding.peak(_raw(delta)) <= _pattern(limit))


def compress(error: Tensor, delta: Tensor, segment: Segment, k: int, beta: float) -> Coded:
    tiles = segment.tiles
    count, low, high, body = encoding.compress(
        error.numpy(),
        _raw(delta),
        np.float32(beta),
        tiles.cols,
        tiles.origin,
        tiles.width,
        tiles.size,
        kept(k, tiles.size),
        _pattern(MIN_LEVEL),
        FIT_ROUNDS,
        MIN_LEVEL,
        MAX_LEVEL,
    )
    return Coded(count, low, high, body.tobytes())


def survey(frame: Frame, layout: Layout) -> Ints:
    highs: Ints = decoding.survey(
        np.frombuffer(frame.data, np.uint8),
        frame.starts,
        frame.ends,
        frame.counts,
        frame.bits,
        layout.tile_bounds,
        layout.tile_sizes.astype(_entry(layout.sizes.max(initial=0))),
        layout.tile_keeps(frame.k),
    )
    return highs


def decode(frame: Frame, number: int) -> tuple[Ints, Ints]:
    count, bits = frame.counts[number], frame.bits[number]
    body = np.frombuffer(frame.body(number), np.uint8)
    # No bit of the body adds more than 2^bits to a position.
    entries = np.empty(count, _entry(8 * len(body) << int(bits)))
    decoding.decode(body, bits, entries)
    wide = entries.astype(np.int64)
    return wide >> 2, wide & 3


def aggregate(
    param: Tensor, segment: Segment, number: int, frames: Sequence[Frame], tables: Floats, scales: Floats
) -> None:
    tiles, handles = segment.tiles, b"".join([frame.handles[number] for frame in frames])
    decoding.aggregate(
        param.numpy(),
        tiles.cols,
        tiles.first,
        tiles.size.astype(_entry(segment.size)),
        np.frombuffer(handles, np.int64).reshape(-1, 4),
        tables,
        scales,
    )
