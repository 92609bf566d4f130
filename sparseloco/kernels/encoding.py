"""Kernels from a segment's delta to its bytes.

Magnitudes are compared as the integers that their bits spell, which sort as the floats do.
"""

import math

import numpy as np
from numpy.typing import NDArray

from sparseloco.kernels.intrinsics import at_least, kernel, ones, trailing_zeros, widen
from sparseloco.layout import SIDE, TILE, Ints
from sparseloco.wire import Floats

Patterns = NDArray[np.int32]
Raw = NDArray[np.int16 | np.int32]

MAGNITUDE = 0x7FFFFFFF


@kernel
def peak(delta: Raw) -> int:
    """The largest magnitude's fp32 bits. NaN sorts above infinity."""
    shift = 32 - 8 * delta.itemsize
    mask = np.int32(MAGNITUDE >> shift)
    top = np.int32(0)
    for i in range(len(delta)):
        top = max(top, np.int32(delta[i] & mask))
    return int(top) << shift


@kernel
def accumulate(error: Floats, delta: Raw, beta: np.float32) -> None:
    for i in range(len(error)):
        error[i] = error[i] * beta + widen(delta[i])


@kernel
def _count(values: Patterns, n: int, bound: int) -> int:
    """How many of the first n values reach `bound`. The rest of their last 64 must be below it."""
    total = 0
    for start in range(0, n, SIDE):
        total += ones(at_least(values, start, bound))
    return total


@kernel
def _threshold(values: Patterns, n: int, k: int, least: int) -> int:
    """A bound of at least `least` that the k largest values reach, and no other unless it ties."""
    low, high = least, MAGNITUDE
    while high - low > 1:
        middle = (low + high) >> 1
        reached = _count(values, n, middle)
        if reached == k:
            return middle
        low, high = (middle, high) if reached > k else (low, middle)
    return low


@kernel
def _load(error: Patterns, cols: int, origin: int, width: int, size: int, tile: Patterns) -> None:
    """A tile's magnitudes, in rows of 64 that are padded with zeros."""
    if size < TILE:
        tile[:] = 0
    for row in range((size + width - 1) // width):
        source, target = error[origin + row * cols :], tile[row * SIDE :]
        if size == TILE:  # a constant count, which LLVM unrolls
            for col in range(SIDE):
                target[col] = source[col] & MAGNITUDE
        else:
            for col in range(min(width, size - row * width)):
                target[col] = source[col] & MAGNITUDE


@kernel
def _floor(tile: Patterns, k: int, least: int, maxima: Patterns) -> int:
    """A cheap bound that the top k all reach: the k-th largest among the maxima of strided groups."""
    groups = 256
    while groups < min(4 * k, TILE):
        groups *= 2
    for i in range(groups):
        maxima[i] = tile[i]
    for start in range(groups, TILE, groups):
        part = tile[start:]
        for i in range(groups):
            maxima[i] = max(maxima[i], part[i])
    return int(_threshold(maxima, groups, k, least))


@kernel
def top_k(
    error: Patterns, cols: int, origins: Ints, widths: Ints, sizes: Ints, keeps: Ints, least: int
) -> tuple[Ints, Ints]:
    position, index = np.empty(keeps.sum(), np.int64), np.empty(keeps.sum(), np.int64)
    tile, maxima = np.empty(TILE, np.int32), np.empty(TILE, np.int32)
    survivors, places = np.empty(TILE + SIDE, np.int32), np.empty(TILE, np.int32)
    sent = first = 0
    for t in range(len(origins)):
        width, k = widths[t], keeps[t]
        _load(error, cols, origins[t], width, sizes[t], tile)
        floor = _floor(tile, k, least, maxima)

        n = 0
        for start in range(0, TILE, SIDE):
            mask = at_least(tile, start, floor)
            while mask:
                place = start + trailing_zeros(mask)
                survivors[n], places[n] = tile[place], place
                mask &= mask - 1
                n += 1
        survivors[n : n + SIDE] = 0

        threshold = _threshold(survivors, n, k, floor)
        ties = k - _count(survivors, n, threshold + 1)
        for i in range(n):
            tied = survivors[i] == threshold
            if survivors[i] > threshold or (tied and ties > 0):
                ties -= tied
                row, col = places[i] // SIDE, places[i] % SIDE
                position[sent], index[sent] = first + row * width + col, origins[t] + row * cols + col
                sent += 1
        first += sizes[t]
    return position[:sent], index[:sent]


@kernel
def quantize(
    error: Floats, index: Ints, rounds: int, min_level: float, max_level: float
) -> tuple[np.float32, np.float32, Ints]:
    """Fit the levels, take the quantized values out of `error`, and return the levels and codes."""
    n = len(index)
    value, units, code = np.empty(n, np.float32), np.empty(n, np.int64), np.empty(n, np.int64)
    top = 0.0
    for i in range(n):
        value[i] = error[index[i]]
        top = max(top, abs(value[i]))
    unit = math.ldexp(1.0, math.frexp(top)[1] - 32)
    for i in range(n):
        units[i] = np.int64(abs(value[i]) * (1.0 / unit))

    total = units.sum()
    cut = low = high = total // n
    for _ in range(rounds):
        cut = (low + high) // 2
        above = above_total = 0
        for i in range(n):
            above += units[i] > cut
            above_total += units[i] if units[i] > cut else 0
        low = (total - above_total) // (n - above)
        high = above_total // above if above else low

    table = np.empty(4, np.float32)
    table[0] = min(max(low * unit, min_level), max_level)
    table[1] = min(max(high * unit, min_level), max_level)
    table[2], table[3] = -table[0], -table[1]
    for i in range(n):
        code[i] = 2 * (value[i] < 0) + (units[i] > cut)
        error[index[i]] = value[i] - table[code[i]]
    return table[0], table[1], code


@kernel
def encode(position: Ints, code: Ints, bits: int) -> NDArray[np.uint8]:
    n, width = len(position), bits + 2
    unary = (n * width + 7) // 8 * 8
    words = np.zeros((unary + n + (position[-1] >> bits)) // 64 + 2, np.uint64)
    previous, one = -1, unary - 1
    for i in range(n):
        gap = position[i] - previous - 1
        previous = position[i]
        field = np.uint64((gap << 2 | code[i]) & ((1 << width) - 1))
        word, shift = (i * width) >> 6, (i * width) & 63
        words[word] |= field << np.uint64(shift)
        words[word + 1] |= field >> np.uint64(1) >> np.uint64(63 - shift)  # a shift by 64 is undefined
        one += (gap >> bits) + 1
        words[one >> 6] |= np.uint64(1) << np.uint64(one & 63)
    return words.view(np.uint8)[: one // 8 + 1]
