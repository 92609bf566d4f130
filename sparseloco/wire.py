"""The frame of a payload: a header, a directory of segments, their bodies and a checksum.

docs/formats.md gives the bytes. The code inside a body is in `rice`.
"""

import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sparseloco import threads
from sparseloco.errors import PayloadError
from sparseloco.layout import TILE, Ints, Layout

MAGIC = b"SLCO"
VERSION = 1
HEADER = struct.Struct("<4sHH8s")  # magic, version, k, the start of the layout's digest
ENTRY = np.dtype([("count", "<u4"), ("length", "<u4"), ("levels", "<f4", 2)])
CHECKSUM = struct.Struct("<I")

# Between these bounds, sums of levels neither overflow nor turn subnormal, where devices disagree.
MIN_LEVEL = 2.0**-64
MAX_LEVEL = 2.0**40

Floats = NDArray[np.float32]


class Coded(NamedTuple):
    """One segment as it travels."""

    values: int
    low: float
    high: float
    body: bytes


EMPTY = Coded(0, 0.0, 0.0, b"")


@dataclass(frozen=True)
class Frame:
    """A payload whose header and directory are valid. Its arrays have a row for each segment."""

    data: bytes
    k: int
    counts: Ints
    bits: Ints
    starts: Ints
    ends: Ints
    levels: Floats

    def body(self, segment: int) -> memoryview:
        return memoryview(self.data)[self.starts[segment] : self.ends[segment]]

    @cached_property
    def handles(self) -> list[bytes]:
        """For each body, four int64 with which a kernel reads it in place: address, length, count, bits."""
        addresses = np.frombuffer(self.data, np.uint8).ctypes.data + self.starts
        rows = np.stack([addresses, self.ends - self.starts, self.counts, self.bits], axis=1)
        handles: list[bytes] = rows.view("V32").ravel().tolist()
        return handles

    def __getstate__(self) -> dict[str, object]:
        """A copy has its bytes elsewhere, so it must not take the addresses along."""
        return {name: value for name, value in vars(self).items() if name != "handles"}


def rice_bits(size: Ints | int, count: Ints | int) -> Ints:
    """The Rice parameter: the least b with 2^b ≥ 0.48 × the mean gap, the best for geometric gaps."""
    ratio = -(-12 * size // (25 * np.maximum(count, 1)))
    return np.asarray(np.frexp(ratio - 1)[1], np.int64)


def _body_bounds(sizes: Ints, counts: Ints) -> tuple[Ints, Ints]:
    bits = rice_bits(sizes, counts)
    fields = (counts * (bits + 2) + 7) // 8
    return fields + (counts + 7) // 8, np.where(counts > 0, fields + (counts + (sizes >> bits) + 7) // 8, 0)


def _frame_bytes(layout: Layout) -> int:
    return HEADER.size + ENTRY.itemsize * len(layout.segments) + CHECKSUM.size


def max_payload_bytes(layout: Layout, k: int) -> int:
    """No valid payload for this layout and k is longer."""
    # A body with fewer values can round up to one byte more.
    return _frame_bytes(layout) + int((_body_bounds(layout.sizes, layout.capacity(k))[1] + 1).sum())


def pack(layout: Layout, k: int, segments: Sequence[Coded]) -> bytes:
    directory = np.array([(s.values, len(s.body), (s.low, s.high)) for s in segments], ENTRY)
    header = HEADER.pack(MAGIC, VERSION, k, layout.digest[:8])
    parts = [header, directory.tobytes(), *(s.body for s in segments)]
    checksum = 0
    for part in parts:
        checksum = zlib.crc32(part, checksum)
    return b"".join([*parts, CHECKSUM.pack(checksum)])


def unpack(data: bytes, layout: Layout) -> Frame:
    """Check all but the bodies. Afterwards every body lies inside `data`, and has room for its values."""
    return unpack_all([data], layout)[0]


def unpack_all(payloads: Sequence[bytes], layout: Layout) -> list[Frame]:
    """The directories are checked together, since with few segments a call to numpy is mostly overhead."""
    if not payloads:
        return []
    ks = threads.spread(lambda data: _checked_k(data, layout), payloads, int(layout.sizes.sum()))
    size = ENTRY.itemsize * len(layout.segments)
    joined = b"".join(data[HEADER.size : HEADER.size + size] for data in payloads)
    directories = np.frombuffer(joined, ENTRY).reshape(len(payloads), len(layout.segments))
    counts, lengths = (directories[name].astype(np.int64) for name in ("count", "length"))
    levels = directories["levels"].astype(np.float32)
    low, high = levels[..., 0], levels[..., 1]
    in_range = (low >= MIN_LEVEL) & (low <= high) & (high <= MAX_LEVEL)
    unset = ~levels.view(np.uint32).any(axis=-1)
    shortest, longest = _body_bounds(layout.sizes, counts)
    for k in dict.fromkeys(ks):
        too_many = counts[np.equal(ks, k)] > layout.capacity(k)
        refuse(layout, too_many, f"more values than k={k} allows")
    bad_levels = ~np.where(counts > 0, in_range, unset)
    refuse(layout, bad_levels, "levels that are not finite, ordered and in range")
    bad_lengths = (lengths < shortest) | (lengths > longest)
    refuse(layout, bad_lengths, "a length that does not fit its count")

    ends = HEADER.size + size + np.cumsum(lengths, axis=1)
    return list(
        map(Frame, payloads, ks, counts, rice_bits(layout.sizes, counts), ends - lengths, ends, levels)
    )


def _checked_k(data: bytes, layout: Layout) -> int:
    """Check the header, the length and the checksum."""
    if len(data) < HEADER.size:
        raise PayloadError(f"cut off: {len(data)} bytes are too few for a header")
    magic, version, k, digest = HEADER.unpack_from(data)
    if magic != MAGIC:
        raise PayloadError("not a SparseLoCo payload")
    if version != VERSION:
        raise PayloadError(f"payload format {version} is unknown; this release reads format {VERSION}")
    if digest != layout.digest[:8]:
        raise PayloadError("made for other tensor names or shapes")
    if not 1 <= k <= TILE:
        raise PayloadError(f"k is {k}, outside 1 to {TILE}")
    if len(data) < _frame_bytes(layout):
        raise PayloadError(f"cut off: {len(data)} bytes are too few for the directory")

    directory = np.frombuffer(data, ENTRY, len(layout.segments), HEADER.size)
    declared = _frame_bytes(layout) + int(directory["length"].sum(dtype=np.int64))
    if declared != len(data):
        raise PayloadError(f"declares {declared} bytes but has {len(data)}")
    if (zlib.crc32(memoryview(data)[: -CHECKSUM.size]),) != CHECKSUM.unpack(data[-CHECKSUM.size :]):
        raise PayloadError("damaged: the checksum does not match")
    return int(k)


def refuse(layout: Layout, bad: NDArray[np.bool_], fault: str) -> None:
    """Raise for the first bad segment, if there is one. `bad` may have a row for each of several payloads."""
    if bad.any():
        segment = layout.segments[int(bad.argmax()) % len(layout.segments)]
        raise PayloadError(f"the segment of {segment.name!r} at {segment.start} has {fault}")
