"""Machine operations that Numba has no spelling for, as portable LLVM.

Like Numba's own indexing, they check their bounds only under NUMBA_BOUNDSCHECK=1, as the fuzzer runs.
Numba's cache does not notice a change to this file or to `vectors`: delete `__pycache__` after making one.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def kernel(function: Callable[..., Any]) -> Any:
    """Without fastmath, LLVM never fuses a multiply with an add, which would change the last bit."""
    options = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    try:
        return njit(function, cache=True, **options)
    except RuntimeError:  # no folder can take the cache, as in a read-only container
        return njit(function, **options)


def pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, to: Any) -> Any:
    held = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        items = context.get_abi_sizeof(to) * 8 // array_type.dtype.bitwidth
        for index in offset, builder.add(offset, I64(items - 1)):
            cgutils.do_boundscheck(context, builder, index, held.nitems)
    return builder.bitcast(builder.gep(held.data, [offset]), to.as_pointer())


def shuffled(builder: Any, first: Any, second: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def splat(builder: Any, value: Any, lanes: int) -> Any:
    one = builder.insert_element(ir.Constant(ir.VectorType(value.type, lanes), None), value, I32(0))
    return shuffled(builder, one, one, [0] * lanes)


@intrinsic
def trailing_zeros(_: Any, word: Any) -> Any:
    """The place of the lowest set bit of an int64, or 64 if it has none."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.Constant(ir.IntType(1), 0))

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
        return builder.load(pointer(context, builder, data, args[0], args[1], I64), align=1)

    return types.int64(data, types.int64), emit


@intrinsic
def at_least(_: Any, values: Any, offset: Any, bound: Any) -> Any:
    """A mask with bit i set where the int32 `values[offset + i]` ≥ bound, for i below 64."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row = ir.VectorType(I32, 64)
        loaded = builder.load(pointer(context, builder, values, args[0], args[1], row), align=4)
        bounds = splat(builder, builder.trunc(args[2], I32), 64)
        return builder.bitcast(builder.icmp_signed(">=", loaded, bounds), I64)

    return types.int64(values, types.int64, types.int64), emit


@intrinsic
def ones(_: Any, word: Any) -> Any:
    """How many bits of an int64 are set."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ctpop(args[0])

    return types.int64(types.int64), emit


@intrinsic
def store_word(_: Any, data: Any, offset: Any, word: Any) -> Any:
    """The reverse of `load_word`."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], pointer(context, builder, data, args[0], args[1], I64), align=1)

    return types.void(data, types.int64, types.int64), emit


@intrinsic
def prefetch(_: Any, values: Any, offset: Any) -> Any:
    """Start to bring 64 values into the cache. Any offset is harmless: this neither reads nor faults."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(values)(context, builder, args[0]).data
        start = builder.bitcast(builder.gep(data, [args[1]]), I8.as_pointer())
        kind = ir.FunctionType(ir.VoidType(), [start.type, I32, I32, I32])
        hint = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        for line in range(0, 8 * values.dtype.bitwidth, 64):
            builder.call(hint, [builder.gep(start, [I64(line)]), I32(0), I32(2), I32(1)])

    return types.void(values, types.int64), emit


@intrinsic
def bytes_at(_: Any, address: Any, length: Any) -> Any:
    """A read-only array over memory that the caller keeps alive."""
    kind = types.Array(types.uint8, 1, "C", readonly=True)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array, data = context.make_array(kind)(context, builder), builder.inttoptr(args[0], I8.as_pointer())
        context.populate_array(
            array, data=data, shape=[args[1]], strides=[I64(1)], itemsize=I64(1), meminfo=None
        )
        return array._getvalue()

    return kind(types.int64, types.int64), emit
