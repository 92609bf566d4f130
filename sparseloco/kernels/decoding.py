"""Kernels from bytes to stepped parameters.

An *entry* is one value: its position << 2 | its code. A *hop* has, in place of the position, how far that
is from the one before; the first is counted from −1.
"""

import numpy as np
from numpy.typing import NDArray

from sparseloco.kernels.intrinsics import bytes_at, kernel, load_word, ones, prefetch, trailing_zeros
from sparseloco.kernels.vectors import join_fields, step_row, store_eight
from sparseloco.layout import SIDE, Ints
from sparseloco.wire import Floats

Body = NDArray[np.uint8]
Hops = NDArray[np.int32 | np.int64]

# For each byte, from its lowest bit: the zeros before each of its ones, and those after its last one.
_RUNS = [[len(run) for run in f"{byte:08b}"[::-1].split("1")] for byte in range(256)]
ZEROS_BEFORE = np.array([(runs + [0] * 7)[:8] for runs in _RUNS], np.int32).ravel()
ZEROS_AFTER = np.array([runs[-1] for runs in _RUNS], np.int64)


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
def _read(body: Body, bits: int, hops: Hops) -> bool:
    """Fill `hops`. False unless the body holds just that many values, coded as `encode` would.

    Whatever the bytes are, this reads only `body` and writes only `hops`.
    """
    n, width = len(hops), bits + 2
    if n == 0:
        return len(body) == 0
    unary, spare = (n * width + 7) // 8, n * width % 8
    if len(body) <= unary or body[-1] == 0 or (spare and body[unary - 1] >> spare):
        return False

    # First the gaps' high parts, which are the runs of zeros before each one.
    found = zeros = 0
    for offset in range(unary, len(body), 8):
        word = _word(body, offset)
        if found + ones(word) + 8 <= n:  # with room to spare, a byte can write eight and keep those it has
            for shift in range(8):
                byte = word >> 8 * shift & 255
                store_eight(hops, found, ZEROS_BEFORE, 8 * byte, zeros)
                found += ones(byte)
                zeros = ZEROS_AFTER[byte] + (0 if byte else zeros)
        elif found + ones(word) <= n:
            while word:
                hops[np.uint64(found)] = zeros + trailing_zeros(word)
                zeros = -1 - trailing_zeros(word)
                word &= word - 1
                found += 1
            zeros += 64
        else:
            return False
    if found < n:
        return False

    eights = max(0, min(n // 8, (len(body) - 8) // width)) if width <= 16 else 0
    join_fields(body, width, hops, eights)
    for i in range(8 * eights, n):
        field = _word(body, i * width >> 3) >> (i * width & 7) & ((1 << width) - 1)
        hops[i] = (hops[i] << width) + field + 4
    return True


@kernel
def decode(body: Body, bits: int, entries: Hops) -> bool:
    """As `_read`, but with entries."""
    if not _read(body, bits, entries):
        return False
    position = -1
    for i in range(len(entries)):
        position += entries[i] >> 2
        entries[i] = position << 2 | entries[i] & 3
    return True


@kernel
def _fits(hops: Hops, sizes: Hops, keeps: Ints) -> bool:
    """Whether the values all lie in these tiles, with no more in a tile than it keeps."""
    taken, end, position = 0, 0, -1
    for t in range(len(sizes)):
        end += sizes[t]
        if taken == len(hops) or position + (hops[taken] >> 2) >= end:
            continue
        # Most tiles are full, so leap to where a full one would end, and walk back.
        last = min(taken + keeps[t], len(hops))
        leap = hops.dtype.type(0)  # a sum as narrow as the hops fills twice the lanes
        for i in range(np.uint64(taken), np.uint64(last)):
            leap = hops.dtype.type(leap + (hops[i] >> 2))
        position += int(leap)
        if last < len(hops) and position + (hops[last] >> 2) < end:
            return False
        while position >= end:
            last -= 1
            position -= hops[last] >> 2
        taken = last
    return taken == len(hops)


@kernel
def survey(
    data: Body, starts: Ints, ends: Ints, counts: Ints, bits: Ints, bounds: Ints, sizes: Hops, keeps: Ints
) -> Ints:
    """Here and in `aggregate`, hops take the type of `sizes`."""
    highs = np.empty(len(counts), np.int64)
    for s in range(len(counts)):
        hops = np.empty(counts[s], sizes.dtype)
        first, last = bounds[s], bounds[s + 1]
        high = -1
        if _read(data[starts[s] : ends[s]], bits[s], hops) and _fits(
            hops, sizes[first:last], keeps[first:last]
        ):
            odd = hops.dtype.type(0)
            for i in range(len(hops)):
                odd = hops.dtype.type(odd + (hops[i] & 1))
            high = odd
        highs[s] = high
    return highs


@kernel
def aggregate(
    param: Floats,
    cols: int,
    firsts: Ints,
    sizes: Hops,
    handles: Ints,
    tables: Floats,
    scales: Floats,
) -> None:
    """`handles` has a row for each payload, from `Frame.handles`. The frames must outlive the call."""
    payloads, room = len(handles), 0
    cursors, positions = (
        np.empty(payloads, np.int64),
        np.empty(payloads, np.int64),
    )  # of each one's next value
    for r in range(payloads):
        cursors[r] = room
        room += handles[r, 2] + 1
    hops = np.empty(room, sizes.dtype)
    for r in range(payloads):
        last = cursors[r] + handles[r, 2]
        _read(bytes_at(handles[r, 0], handles[r, 1]), handles[r, 3], hops[cursors[r] : last])
        hops[last] = (len(param) + 1) << 2  # past every tile, so that no loop needs a count
        positions[r] = (hops[cursors[r]] >> 2) - 1

    # A tile at a time, so that the sums stay in the nearest cache. No tile is larger than the first.
    by_senders = scales[0] != scales[-1]
    scale = np.float32(1) if by_senders else scales[0]
    total, senders = np.empty(np.int64(sizes[0]), np.float32), np.empty(np.int64(sizes[0]), np.int32)
    for i in range(len(total)):
        total[i] = senders[i] = 0
    across = (cols + SIDE - 1) // SIDE
    for t in range(len(sizes)):
        size, left = sizes[t], t % across * SIDE
        origin, width, fetched = t // across * SIDE * cols + left, min(SIDE, cols - left), 0
        for r in range(payloads):
            # The tile's rows are too far apart for the CPU to foresee. They load while we add.
            while fetched * payloads < (r + 1) * SIDE:
                prefetch(param, origin + fetched * cols)
                fetched += 1
            i, place = cursors[r], positions[r] - firsts[t]
            hop = hops[np.uint64(i)]
            while place < size:
                total[np.uint64(place)] += tables[np.uint64(r), np.uint64(hop & 3)]
                if by_senders:
                    senders[np.uint64(place)] += 1
                i += 1
                hop = hops[np.uint64(i)]
                place += hop >> 2
            cursors[r], positions[r] = i, place + firsts[t]
        if by_senders:
            for i in range(size):
                total[i] *= scales[np.uint64(senders[i])]
                senders[i] = 0
        for row in range((size + width - 1) // width):
            index, place = origin + row * cols, row * width
            if width == SIDE and place + SIDE <= size:
                step_row(param, index, total, place, scale)
            else:
                for col in range(min(width, size - place)):
                    param[np.uint64(index + col)] -= total[np.uint64(place + col)] * scale
                    total[np.uint64(place + col)] = 0
