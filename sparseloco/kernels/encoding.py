"""Kernels from a segment's delta to its bytes.

Magnitudes are compared as the integers that their bits spell, which sort as the floats do.
"""

import math

import numpy as np
from numpy.typing import NDArray

from sparseloco.kernels.intrinsics import at_least, kernel, ones, prefetch, store_word, trailing_zeros, widen
from sparseloco.kernels.vectors import MAGNITUDE, copy_magnitudes, count_at_least
from sparseloco.layout import SIDE, TILE, Ints
from sparseloco.wire import Floats

Patterns = NDArray[np.int32]
Raw = NDArray[np.int16 | np.int32]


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
def _threshold(values: Patterns, n: int, k: int, spare: int, low: int, high: int) -> int:
    """A bound from `low` to `high` that the k largest values reach, and at most `spare` more, ties aside."""
    high += 1
    while high - low > 1:
        middle = (low + high) >> 1
        reached = count_at_least(values, n, middle)
        if np.uint64(reached - k) <= np.uint64(spare):
            return middle
        low, high = (middle, high) if reached > k else (low, middle)
    return low


@kernel
def _load(
    error: Patterns, cols: int, origin: int, width: int, size: int, tile: Patterns, maxima: Patterns
) -> int:
    """A tile's magnitudes, in rows of 64 that are padded with zeros, and the maxima of strided groups."""
    rows = (size + width - 1) // width
    for i in range(len(maxima)):
        maxima[i] = 0
    for row in range(rows):
        start, count, place = origin + row * cols, min(width, size - row * width), row * SIDE
        if count == SIDE:
            copy_magnitudes(error, start, tile, place, maxima, place & (len(maxima) - 1))
        else:
            for col in range(SIDE):
                tile[np.uint64(place + col)] = 0
            for col in range(count):
                tile[np.uint64(place + col)] = error[np.uint64(start + col)]
            copy_magnitudes(tile, place, tile, place, maxima, place & (len(maxima) - 1))
    return rows


@kernel
def top_k(
    error: Patterns, cols: int, origins: Ints, widths: Ints, sizes: Ints, keeps: Ints, least: int
) -> tuple[Ints, Ints]:
    room = 1
    for t in range(len(keeps)):
        room += keeps[t]
    position, index = np.empty(room, np.int64), np.empty(room, np.int64)
    tile, maxima = np.empty(TILE, np.int32), np.empty(TILE, np.int32)
    survivors, places = np.empty(TILE + SIDE, np.int32), np.empty(TILE + SIDE, np.int32)
    sent = first = 0
    for t in range(len(origins)):
        origin, width, k, groups = origins[t], widths[t], keeps[t], 256
        while groups < min(4 * k, TILE):
            groups *= 2
        rows = _load(error, cols, origin, width, sizes[t], tile, maxima[:groups])

        # A cheap bound that the top k all reach: about the k-th largest of the maxima.
        bottom, top = np.int32(MAGNITUDE), np.int32(0)
        for i in range(groups):
            bottom, top = min(bottom, maxima[i]), max(top, maxima[i])
        floor = _threshold(maxima, groups, k, k >> 3, max(bottom, least), top)

        n = 0
        for row in range(rows):
            prefetch(error, origin + SIDE + row * cols)  # the CPU cannot foresee the next tile's rows
            if floor >= top and n >= k:  # all survivors tie, and the earliest win
                continue
            mask = at_least(tile, row * SIDE, floor)
            after = n + ones(mask)
            while True:  # four at a time, wanted or not, which spares a branch that cannot be predicted
                for _ in range(4):
                    places[np.uint64(n)] = row * SIDE + trailing_zeros(mask)
                    mask &= mask - 1
                    n += 1
                if mask == 0:
                    break
            n = after
        for i in range(n):
            survivors[i] = tile[np.uint64(places[i])]
        for i in range(32):  # as `count_at_least` asks
            survivors[np.uint64(n + i)] = 0

        threshold = _threshold(survivors, n, k, np.int64(0), floor, top) if n > k else floor
        ties = k - count_at_least(survivors, n, threshold + 1)
        for i in range(n):
            row, col = places[i] >> 6, places[i] & 63
            position[np.uint64(sent)] = first + row * width + col
            index[np.uint64(sent)] = origin + row * cols + col
            tied = survivors[i] == threshold
            sent += (survivors[i] > threshold) | (tied & (ties > 0))
            ties -= tied
        first += sizes[t]
    return position[:sent], index[:sent]


@kernel
def quantize(
    error: Floats, index: Ints, rounds: int, min_level: float, max_level: float
) -> tuple[np.float32, np.float32, Ints]:
    """Fit the levels, take the quantized values out of `error`, and return the levels and codes."""
    n = len(index)
    value, units, code = np.empty(n, np.float32), np.empty(n, np.int64), np.empty(n, np.int64)
    top = np.float32(0)
    for i in range(n):
        value[i] = error[np.uint64(index[i])]
        top = max(top, abs(value[i]))
    unit, total = math.ldexp(1.0, math.frexp(np.float64(top))[1] - 32), 0
    for i in range(n):
        units[i] = np.int64(abs(value[i]) * (1.0 / unit))
        total += units[i]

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
    for i in range(n):
        error[np.uint64(index[i])] = value[i] - table[np.uint64(code[i])]
    return table[0], table[1], code


@kernel
def encode(position: Ints, code: Ints, bits: int) -> NDArray[np.uint8]:
    n, width = len(position), bits + 2
    unary = (n * width + 7) // 8
    body = np.zeros(unary + (n + (position[-1] >> bits)) // 8 + 16, np.uint8)

    # Both parts keep their last word in a register, and store it whole after every value.
    previous, word, filled, offset = -1, 0, 0, 0
    for i in range(n):
        word |= (((position[i] - previous - 1) << 2 | code[i]) & ((1 << width) - 1)) << filled
        previous = position[i]
        store_word(body, offset, word)
        filled += width
        offset += filled >> 3
        word >>= filled & 56
        filled &= 7

    previous, word, one = -1, 0, -1
    for i in range(n):
        before = one
        one += ((position[i] - previous - 1) >> bits) + 1
        previous = position[i]
        word = (word if one >> 6 == before >> 6 else 0) | 1 << (one & 63)
        store_word(body, unary + (one >> 6 << 3), word)
    return body[: unary + one // 8 + 1]


@kernel
def compress(
    error: Floats,
    delta: Raw,
    beta: np.float32,
    cols: int,
    origins: Ints,
    widths: Ints,
    sizes: Ints,
    keeps: Ints,
    least: int,
    rounds: int,
    min_level: float,
    max_level: float,
) -> tuple[int, np.float32, np.float32, NDArray[np.uint8]]:
    """A whole segment in one call, since a thread may have to wait for the GIL after each."""
    accumulate(error, delta, beta)
    position, index = top_k(error.view(np.int32), cols, origins, widths, sizes, keeps, least)
    if len(index) == 0:
        return 0, np.float32(0), np.float32(0), np.empty(0, np.uint8)
    low, high, code = quantize(error, index, rounds, min_level, max_level)
    bits = 0
    while (25 * len(index)) << bits < 12 * len(error):  # as `wire.rice_bits`
        bits += 1
    return len(index), low, high, encode(position, code, bits)
