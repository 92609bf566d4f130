"""What the Triton kernels share: how they are declared, and where a tile's values lie."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from sparseloco import layout

SIDE, TILE = tl.constexpr(layout.SIDE), tl.constexpr(layout.TILE)
# An ALIGNED kernel is promised this factor in its tensors' addresses (in bytes), sizes and row lengths.
ALIGNMENT = tl.constexpr(16)


def kernel(function: Callable[..., None]) -> Any:
    """Triton would compile anew for odd sizes and addresses, after the check on first use had passed."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(
        function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr]
    )


@triton.jit
def locate(tile, size, cols, ALIGNED: tl.constexpr):
    """A tile's first index and size, and each of its 4096 places' offset, position and whether it is real."""
    size, cols = size.to(tl.int64), cols.to(tl.int64)
    across = (cols + SIDE - 1) // SIDE
    band, left = tile // across * SIDE * cols, tile % across * SIDE
    width = tl.minimum(cols - left, SIDE).to(tl.int32)
    count = (tl.minimum(size - band, cols * SIDE) * width // cols).to(tl.int32)
    if ALIGNED:  # changes nothing, but lets the compiler use 16-byte loads
        cols, width = cols // ALIGNMENT * ALIGNMENT, width // ALIGNMENT * ALIGNMENT
        count = count // ALIGNMENT * ALIGNMENT
    row_C, col_C = tl.arange(0, TILE) // SIDE, tl.arange(0, TILE) % SIDE
    position_C = row_C * width + col_C
    return band + left, count, row_C * cols + col_C, position_C, (col_C < width) & (position_C < count)
