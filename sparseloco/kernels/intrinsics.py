"""Machine operations that Numba has no spelling for, as portable LLVM.

Like Numba's own indexing, the loads check their bounds only under NUMBA_BOUNDSCHECK=1, as the fuzzer runs.
Numba's cache does not notice a change to this file: delete `__pycache__` here after making one.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)


def kernel(function: Callable[..., Any]) -> Any:
    """Without fastmath, LLVM never fuses a multiply with an add, which would change the last bit."""
    try:
        return njit(function, nogil=True, error_model="numpy", cache=True)
    except RuntimeError:  # no folder can take the cache, as in a read-only container
        return njit(function, nogil=True, error_model="numpy")


def _pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, to: Any) -> Any:
    held = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        items = context.get_abi_sizeof(to) * 8 // array_type.dtype.bitwidth
        for index in offset, builder.add(offset, I64(items - 1)):
            cgutils.do_boundscheck(context, builder, index, held.nitems)
    return builder.bitcast(builder.gep(held.data, [offset]), to.as_pointer())


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """The place of the lowest set bit of a non-zero int64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.Constant(ir.IntType(1), 1))

    return types.int64(types.int64), emit


@intrinsic
def widen(_: Any, raw: Any) -> Any:
    """The fp32 value of an int32 that holds fp32 bits, or of an int16 that holds bf16 bits."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = args[0] if raw.bitwidth == 32 else builder.shl(builder.zext(args[0], I32), I32(16))
        return builder.bitcast(bits, ir.FloatType())

    return types.float32(raw), emit


@intrinsic
def load_word(_: Any, data: Any, offset: Any) -> Any:
    """Eight bytes from any offset, as an int64. Like torch's wheels, it assumes a little-endian CPU."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_pointer(context, builder, data, args[0], args[1], I64), align=1)

    return types.int64(data, types.int64), emit


@intrinsic
def at_least(_: Any, values: Any, offset: Any, bound: Any) -> Any:
    """A mask with bit i set where the int32 `values[offset + i]` ≥ bound, for i below 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row = ir.VectorType(I32, 64)
        loaded = builder.load(_pointer(context, builder, values, args[0], args[1], row), align=4)
        lane = builder.insert_element(ir.Constant(row, None), builder.trunc(args[2], I32), I32(0))
        bounds = builder.shuffle_vector(lane, lane, ir.Constant(row, None))
        return builder.bitcast(builder.icmp_signed(">=", loaded, bounds), I64)

    return types.int64(values, types.int64, types.int64), emit


@intrinsic
def ones(_: Any, word: Any) -> Any:
    """How many bits of an int64 are set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit
