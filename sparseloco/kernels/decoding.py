"""Kernels from bytes to stepped parameters. An *entry* is one value: its position << 2 | its code."""

import numpy as np
from numpy.typing import NDArray

from sparseloco.kernels.intrinsics import kernel, load_word, ones, trailing_zeros
from sparseloco.layout import SIDE, Ints
from sparseloco.wire import Floats

Body = NDArray[np.uint8]


@kernel
def _word(body: Body, offset: int) -> int:
    """Eight bytes of the body, with zeros past its end."""
    if offset + 8 <= len(body):
        return int(load_word(body, offset))
    word = 0
    for i in range(len(body) - offset):
        word |= int(body[offset + i]) << 8 * i
    return word


@kernel
def decode(body: Body, bits: int, entries: Ints) -> bool:
    """Fill `entries`. False unless the body holds just that many values, coded as `encode` would.

    Whatever the bytes are, this reads only `body` and writes only `entries`.
    """
    n, width = len(entries), bits + 2
    if n == 0:
        return len(body) == 0
    unary, spare = (n * width + 7) // 8, n * width % 8
    if len(body) <= unary or body[-1] == 0 or (spare and body[unary - 1] >> spare):
        return False

    # First the sums of the gaps' high parts, which are the counts of zeros before each one.
    found = 0
    for offset in range(unary, len(body), 8):
        word = _word(body, offset)
        if found + ones(word) > n:
            return False
        while word:
            entries[np.uint64(found)] = 8 * (offset - unary) + trailing_zeros(word) - found
            word &= word - 1
            found += 1
    if found < n:
        return False

    mask, lows = (1 << width) - 1, 0
    inside = min(n, max(0, 8 * (len(body) - 8) // width))  # fields that a whole word can be loaded for
    for i in range(n):
        offset = i * width >> 3
        word = load_word(body, offset) if i < inside else _word(body, offset)
        field = word >> (i * width & 7) & mask
        lows += field >> 2
        entries[i] = ((entries[i] << bits) + lows + i) << 2 | field & 3
    return True


@kernel
def _fits(entries: Ints, sizes: Ints, keeps: Ints) -> bool:
    """Whether the sorted entries all lie in these tiles, with no more in a tile than it keeps."""
    taken = end = 0
    for t in range(len(sizes)):
        end += sizes[t]
        last = min(taken + keeps[t], len(entries))
        if last < len(entries) and entries[last] >> 2 < end:
            return False
        while last > taken and entries[last - 1] >> 2 >= end:
            last -= 1
        taken = last
    return taken == len(entries)


@kernel
def survey(
    data: Body, starts: Ints, ends: Ints, counts: Ints, bits: Ints, bounds: Ints, sizes: Ints, keeps: Ints
) -> Ints:
    highs = np.empty(len(counts), np.int64)
    for s in range(len(counts)):
        entries = np.empty(counts[s], np.int64)
        first, last = bounds[s], bounds[s + 1]
        high = -1
        if decode(data[starts[s] : ends[s]], bits[s], entries) and _fits(
            entries, sizes[first:last], keeps[first:last]
        ):
            high = 0
            for i in range(len(entries)):
                high += entries[i] & 1
        highs[s] = high
    return highs


@kernel
def aggregate(
    param: Floats,
    cols: int,
    firsts: Ints,
    sizes: Ints,
    bodies: Body,
    parts: Ints,
    tables: Floats,
    scales: Floats,
) -> None:
    """`parts` has a row for each payload: the length of its body, its count and its Rice parameter."""
    by_senders = scales[0] != scales[-1]
    total = np.zeros(len(param), np.float32)
    senders = np.zeros(len(param) if by_senders else 0, np.uint32)
    start = 0
    for r in range(len(parts)):
        entries, table = np.empty(parts[r, 1], np.int64), tables[r]
        decode(bodies[start : start + parts[r, 0]], parts[r, 2], entries)
        start += parts[r, 0]
        for i in range(len(entries)):
            total[np.uint64(entries[i] >> 2)] += table[np.uint64(entries[i] & 3)]
        if by_senders:
            for i in range(len(entries)):
                senders[np.uint64(entries[i] >> 2)] += 1

    scale = scales[0]
    if by_senders:
        for i in range(len(total)):
            total[i] *= scales[senders[i]]
        scale = np.float32(1)

    # Row by row rather than tile by tile, so that the parameters stream through memory in order.
    across = (cols + SIDE - 1) // SIDE
    for row in range((len(param) + cols - 1) // cols):
        for j in range(across):
            t, width = row // SIDE * across + j, min(SIDE, cols - j * SIDE)
            offset = row % SIDE * width
            target, source = param[row * cols + j * SIDE :], total[firsts[t] + offset :]
            for col in range(min(width, sizes[t] - offset)):
                target[col] -= source[col] * scale
