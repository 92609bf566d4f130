"""Numba kernels between a segment's bytes and the *entries* that cross to and from the device.

An entry is an int16: a value's position within its tile << 2 | its code. Each tile has a row of slots,
with its entries in order and then VACANT.
"""

import numpy as np
from numpy.typing import NDArray

from sparseloco.kernels import decoding, encoding
from sparseloco.kernels.intrinsics import kernel
from sparseloco.layout import Ints

Entries = NDArray[np.int16]

VACANT = -1


@kernel
def encode(entries: Entries, firsts: Ints, count: int, bits: int) -> decoding.Body:
    """The body of the segment whose tiles start at the positions `firsts`."""
    position, code = np.empty(entries.size, np.int64), np.empty(entries.size, np.int64)
    sent = 0
    for t in range(len(firsts)):
        for slot in range(entries.shape[1]):
            entry = entries[t, slot]
            position[sent], code[sent] = firsts[t] + (entry >> 2), entry & 3
            sent += entry != VACANT
    assert sent == count
    body: decoding.Body = encoding.encode(position[:sent], code[:sent], bits)
    return body


@kernel
def decode(
    data: decoding.Body,
    starts: Ints,
    ends: Ints,
    counts: Ints,
    bits: Ints,
    segment_tiles: int,
    tile_sizes: Ints,
    entries: Entries,
) -> None:
    """Fill `entries` from a run's bodies. It relies on `survey`, which holds a tile to its slots."""
    for s in range(len(counts)):
        sent = np.empty(counts[s], np.int64)
        decoding.decode(data[starts[s] : ends[s]], bits[s], sent)
        taken = first = 0
        for t in range(s * segment_tiles, min((s + 1) * segment_tiles, len(tile_sizes))):
            end = first + (tile_sizes[t] << 2)
            for slot in range(entries.shape[1]):
                if taken < len(sent) and sent[taken] < end:
                    entries[t, slot] = sent[taken] - first
                    taken += 1
                else:
                    entries[t, slot] = VACANT
            first = end
