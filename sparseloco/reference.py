"""SparseLoCo for one segment, in plain torch. This is the definition: the kernels match it bit for bit.

Shapes: T tiles, C = 4096 places in a tile, N values sent, R payloads.
A value's code is 2·(it is negative) + (it takes the high level).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sparseloco import rice
from sparseloco.layout import TILE, Ints, Layout, Segment, kept
from sparseloco.wire import EMPTY, MAX_LEVEL, MIN_LEVEL, Coded, Floats, Frame, rice_bits

FIT_ROUNDS = 4


def compress(error: Tensor, delta: Tensor, segment: Segment, k: int, beta: float) -> Coded:
    error.mul_(beta).add_(delta.float())  # e ← βe + Δ
    position_N, index_N = top_k(error, segment, k)
    if len(index_N) == 0:
        return EMPTY
    low, high, code_N = quantize(error[index_N])  # q = Q(top-k(e))
    # e ← e − q: the rounding error stays in the buffer too, and is sent later.
    error[index_N] -= error.new_tensor([low, high, -low, -high])[code_N]
    bits = int(rice_bits(segment.size, len(index_N)))
    return Coded(len(index_N), low, high, rice.encode(position_N.cpu().numpy(), code_N.cpu().numpy(), bits))


def top_k(error: Tensor, segment: Segment, k: int) -> tuple[Tensor, Tensor]:
    """Positions and indices of each tile's largest values. A tie goes to the earlier one."""
    tiles = segment.tiles
    place_C = torch.arange(TILE, device=error.device)
    index = torch.from_numpy(tiles.index(np.arange(segment.size))).to(error.device)
    size_T1, keep_T1 = (index.new_tensor(x)[:, None] for x in (tiles.size, kept(k, tiles.size)))
    real_TC = place_C < size_T1  # edge tiles are padded with zeros
    magnitude_TC = error.new_zeros(real_TC.shape).masked_scatter(real_TC, error[index].abs())
    rank_TC = magnitude_TC.argsort(dim=1, descending=True, stable=True).argsort(dim=1)
    # A zero is never sent: it would arrive as ±low, and disturb a row that nobody trained.
    chosen_TC = (rank_TC < keep_T1) & (magnitude_TC >= MIN_LEVEL)
    position_N = chosen_TC[real_TC].nonzero().flatten()
    return position_N, index[position_N]


def quantize(value_N: Tensor) -> tuple[float, float, Tensor]:
    """Two magnitudes by Lloyd's method. It runs on integers, whose sums do not depend on their order."""
    unit = math.ldexp(1.0, math.frexp(value_N.abs().max().item())[1] - 32)
    units_N = (value_N.abs().double() / unit).long()
    cut = int(units_N.sum()) // len(units_N)
    for _ in range(FIT_ROUNDS):
        above_N = units_N > cut
        lows, highs = units_N[~above_N], units_N[above_N]
        low = int(lows.sum()) // len(lows)
        high = int(highs.sum()) // len(highs) if len(highs) else low
        cut = (low + high) // 2
    levels = np.clip([low * unit, high * unit], MIN_LEVEL, MAX_LEVEL).astype(np.float32)
    return float(levels[0]), float(levels[1]), 2 * (value_N < 0) + above_N


def aggregate(
    param: Tensor, segment: Segment, number: int, frames: Sequence[Frame], tables: Floats, scales: Floats
) -> None:
    """θ ← θ − α·mean(q). `tables` is R×4 values by code; `scales` is α/n by a coordinate's senders."""
    total = torch.zeros_like(param)
    senders = torch.zeros_like(param, dtype=torch.long)
    for frame, table in zip(frames, tables, strict=True):
        position_N, code_N = decode(frame, number)
        index_N = senders.new_tensor(segment.tiles.index(position_N))
        total[index_N] += param.new_tensor(table[code_N])
        senders[index_N] += 1
    param -= total * param.new_tensor(scales)[senders]


def decode(frame: Frame, number: int) -> tuple[Ints, Ints]:
    decoded = rice.decode(frame.body(number), frame.counts[number], frame.bits[number])
    assert decoded is not None, "`survey` has passed this frame"
    return decoded


def survey(frame: Frame, layout: Layout) -> Ints:
    """How many values of each segment take the high level, or −1 where its body is not valid."""
    highs = np.full(len(layout.segments), -1, np.int64)
    for number, segment in enumerate(layout.segments):
        if decoded := rice.decode(frame.body(number), frame.counts[number], frame.bits[number]):
            position_N, code_N = decoded
            sent_T = np.diff(np.searchsorted(position_N, [*segment.tiles.first, segment.size]))
            if sent_T.sum() == len(position_N) and (sent_T <= kept(frame.k, segment.tiles.size)).all():
                highs[number] = (code_N & 1).sum()
    return highs


def within(delta: Tensor, limit: float) -> bool:
    return bool((delta.float().abs() <= limit).all())
