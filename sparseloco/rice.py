"""The code for one segment's values, in plain numpy. The kernels write and read the same bytes.

Each gap between sorted positions is split at `bits`. Its low part and the value's 2-bit code fill a
field of fixed width. Its high part follows all the fields, in unary: that many zeros, then a one.
Keeping the two apart lets a decoder find each value without waiting for the one before.
"""

import numpy as np

from sparseloco.layout import Ints


def encode(position: Ints, code: Ints, bits: int) -> bytes:
    gap = np.diff(position, prepend=-1) - 1
    fields = ((gap << 2 | code)[:, None] >> np.arange(bits + 2)) & 1
    ones = np.cumsum((gap >> bits) + 1) - 1
    unary = np.zeros(ones[-1] + 1, np.uint8)
    unary[ones] = 1
    return b"".join(np.packbits(part, bitorder="little").tobytes() for part in (fields, unary))


def decode(body: bytes | memoryview, count: int, bits: int) -> tuple[Ints, Ints] | None:
    """Positions and codes, or None unless `encode` would have written exactly these bytes."""
    if count == 0:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    stream = np.unpackbits(np.frombuffer(body, np.uint8), bitorder="little")
    used = count * (bits + 2)
    padded = -(-used // 8) * 8
    ones = np.flatnonzero(stream[padded:])
    if len(ones) != count or stream[used:padded].any() or body[-1] == 0:
        return None
    fields = stream[:used].reshape(count, -1) @ (1 << np.arange(bits + 2))
    gap = (np.diff(ones, prepend=-1) - 1) << bits | fields >> 2
    return np.cumsum(gap + 1) - 1, fields & 3
