"""Triton kernels for `reference.compress`, over a run of segments.

Shapes: C = 4096 places in a tile, B slots read at a time.
Magnitudes are compared as the integers that their bits spell, which sort as the floats do.
"""

import numpy as np
import triton
import triton.language as tl

from sparseloco import reference, wire
from sparseloco.cuda import entries as host
from sparseloco.cuda.tiles import ALIGNMENT, SIDE, TILE, kernel, locate

MAGNITUDE = tl.constexpr(0x7FFFFFFF)
LEAST = tl.constexpr(int(np.float32(wire.MIN_LEVEL).view(np.int32)))
MIN_LEVEL, MAX_LEVEL = tl.constexpr(wire.MIN_LEVEL), tl.constexpr(wire.MAX_LEVEL)
FIT_ROUNDS, VACANT = tl.constexpr(reference.FIT_ROUNDS), tl.constexpr(host.VACANT)
BLOCK = tl.constexpr(1024)


@kernel
def select(
    error,
    delta,
    values,
    entries,
    size: tl.int64,
    cols: tl.int64,
    slots: tl.int32,
    k: tl.int32,
    beta_bits: tl.int32,
    ALIGNED: tl.constexpr,
):
    """One program a tile: e ← βe + Δ, and its top k into `values` and their positions into `entries`.

    `delta` holds the bits of fp32 or bf16 values. `values` starts as zeros.
    """
    tile = tl.program_id(0).to(tl.int64)
    origin, count, offset_C, position_C, real_C = locate(tile, size, cols, ALIGNED)
    error, delta = error + origin, delta + origin
    if ALIGNED:
        error, delta = tl.multiple_of(error, ALIGNMENT), tl.multiple_of(delta, ALIGNMENT)
    raw_C = tl.load(delta + offset_C, real_C, 0).to(tl.int32)
    if delta.dtype.element_ty == tl.int16:
        raw_C = raw_C << 16
    value_C = tl.load(error + offset_C, real_C, 0.0) * beta_bits.to(tl.float32, bitcast=True)
    value_C += raw_C.to(tl.float32, bitcast=True)
    tl.store(error + offset_C, value_C, real_C)

    key_C = value_C.to(tl.int32, bitcast=True) & MAGNITUDE
    top = tl.max(key_C)
    if top >= LEAST:
        keep = (k * count + TILE - 1) // TILE
        bound, above = _threshold(key_C, top, keep)
        # One scan counts both the values over the bound and the ties, of which the earliest fill the rest.
        kind_C = tl.where(key_C == bound, 1 << 16, (key_C > bound).to(tl.int32))
        before_C = tl.cumsum(kind_C, 0) - kind_C
        ties_C, room = before_C >> 16, keep - above
        chosen_C = (key_C > bound) | ((key_C == bound) & (ties_C < room))
        slot_C = (before_C & 0xFFFF) + tl.minimum(ties_C, room)
        tl.store(values + tile * slots + slot_C, value_C, chosen_C)
        tl.store(entries + tile * slots + slot_C, position_C.to(tl.int16), chosen_C)


@triton.jit
def _threshold(key_C, top, keep):
    """A bound, no less than LEAST, and how many exceed it: at most `keep`, with ties to fill the rest."""
    low, high, above = tl.full((), LEAST, tl.int32), top, tl.full((), 0, tl.int32)
    # The bound is mostly within a power of two of the top, so search down from there before halving.
    stride = tl.full((), 1 << 23, tl.int32)
    while low < high:
        middle = tl.maximum(low + ((high - low) >> 1), high - stride)
        passed = tl.sum((key_C > middle).to(tl.int32))
        low = tl.where(passed < keep, low, middle + (passed > keep).to(tl.int32))
        high = tl.where(passed > keep, high, middle)
        above = tl.where(passed > keep, above, passed)
        stride = tl.minimum(stride, 1 << 28) << 1
    return low, above


@triton.jit
def _units(value_B, exponent):
    """Magnitudes in units of 2^−32 of the power of two over the largest, whose biased `exponent` is given."""
    key_B = value_B.to(tl.int32, bitcast=True) & MAGNITUDE
    mantissa_B = tl.where(key_B > 0, key_B & 0x7FFFFF | 0x800000, 0).to(tl.int64)
    return mantissa_B << 8 >> tl.minimum(exponent - (key_B >> 23), 32).to(tl.int64)


@triton.jit
def _over(values, start, end, exponent, cut):
    """The count and the sum of the units over `cut`."""
    count_B, total_B = tl.full((BLOCK,), 0, tl.int64), tl.full((BLOCK,), 0, tl.int64)
    while start < end:
        slot_B = start + tl.arange(0, BLOCK)
        units_B = _units(tl.load(values + slot_B, slot_B < end, 0.0), exponent)
        count_B += (units_B > cut).to(tl.int64)
        total_B += tl.where(units_B > cut, units_B, 0)
        start += BLOCK
    return tl.sum(count_B), tl.sum(total_B)


@triton.jit
def _level(units, exponent):
    unit = ((exponent.to(tl.int64) + (1023 - 126 - 32)) << 52).to(tl.float64, bitcast=True)
    # Both limits are fp32 values, so rounding before the clip gives the same bits as after it.
    return tl.minimum(tl.maximum((units.to(tl.float64) * unit).to(tl.float32), MIN_LEVEL), MAX_LEVEL)


@triton.jit
def _fit(values, start, end):
    """`reference.quantize` on the slots of one segment."""
    top_B, count_B, at = tl.full((BLOCK,), 0, tl.int32), tl.full((BLOCK,), 0, tl.int32), start
    while at < end:
        slot_B = at + tl.arange(0, BLOCK)
        key_B = tl.load(values + slot_B, slot_B < end, 0.0).to(tl.int32, bitcast=True) & MAGNITUDE
        top_B, count_B = tl.maximum(top_B, key_B), count_B + (key_B > 0).to(tl.int32)
        at += BLOCK
    exponent, count = tl.max(top_B) >> 23, tl.sum(count_B.to(tl.int64))

    _, total = _over(values, start, end, exponent, 0)
    cut = total // tl.maximum(count, 1)
    low, high, rounds = cut, cut, tl.where(count > 0, FIT_ROUNDS, 0)
    while rounds > 0:
        cut = (low + high) >> 1
        highs, high_total = _over(values, start, end, exponent, cut)
        low = (total - high_total) // (count - highs)
        high = tl.where(highs > 0, high_total // tl.maximum(highs, 1), low)
        rounds -= 1
    return count, exponent, cut, _level(low, exponent), _level(high, exponent)


@kernel
def quantize(
    error,
    values,
    entries,
    summaries,
    cols: tl.int64,
    slots: tl.int32,
    tiles: tl.int64,
    segment_tiles: tl.int64,
):
    """One program a segment: fit its levels, e ← e − q, and turn `select`'s positions into entries.

    A segment's row of `summaries` gets its count and the bits of its two levels.
    """
    segment, cols = tl.program_id(0).to(tl.int64), cols.to(tl.int64)
    start = segment * segment_tiles * slots
    end = tl.minimum((segment + 1) * segment_tiles, tiles) * slots
    count, exponent, cut, low, high = _fit(values, start, end)
    tl.store(summaries + 3 * segment, count.to(tl.int32))
    tl.store(summaries + 3 * segment + 1, low.to(tl.int32, bitcast=True))
    tl.store(summaries + 3 * segment + 2, high.to(tl.int32, bitcast=True))

    across = (cols + SIDE - 1) // SIDE
    while start < end:
        slot_B = start + tl.arange(0, BLOCK)
        value_B = tl.load(values + slot_B, slot_B < end, 0.0)
        sent_B, negative_B, high_B = value_B != 0, value_B < 0, _units(value_B, exponent) > cut
        position_B = tl.load(entries + slot_B, sent_B, 0).to(tl.int32)
        tile_B = slot_B // slots
        band_B = tile_B // across
        left_B = (tile_B - band_B * across) * SIDE
        width_B = tl.minimum(cols - left_B, SIDE).to(tl.int32)
        index_B = (band_B * SIDE + position_B // width_B) * cols + left_B + position_B % width_B
        level_B = tl.where(high_B, high, low)
        tl.store(error + index_B, tl.where(negative_B, value_B + level_B, value_B - level_B), sent_B)
        entry_B = position_B << 2 | negative_B.to(tl.int32) << 1 | high_B.to(tl.int32)
        tl.debug_barrier()  # another thread may have to read the position that an entry replaces
        tl.store(entries + slot_B, tl.where(sent_B, entry_B, VACANT).to(tl.int16), slot_B < end)
        start += BLOCK
