"""Loops of fixed length as LLVM vectors, where Numba's own come out scalar or full of checks."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from sparseloco.kernels.intrinsics import I32, I64, pointer, shuffled, splat

F32 = ir.FloatType()
MAGNITUDE = 0x7FFFFFFF


@intrinsic
def count_at_least(_: Any, values: Any, n: Any, bound: Any) -> Any:
    """How many of the first n int32 values reach `bound`. The rest of their last 32 must be below it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        part = ir.VectorType(I32, 32)
        below = splat(builder, builder.sub(builder.trunc(args[2], I32), I32(1)), 32)
        counts = cgutils.alloca_once_value(builder, ir.Constant(part, None))
        with cgutils.for_range_slice(builder, I64(0), args[1], I64(32)) as (offset, _):
            loaded = builder.load(pointer(context, builder, values, args[0], offset, part), align=4)
            reached = builder.zext(builder.icmp_signed(">", loaded, below), part)
            builder.store(builder.add(builder.load(counts), reached), counts)
        kind = ir.FunctionType(I32, [part])
        total = cgutils.get_or_insert_function(builder.module, kind, "llvm.vector.reduce.add.v32i32")
        return builder.zext(builder.call(total, [builder.load(counts)]), I64)

    return types.int64(values, types.int64, types.int64), emit


@intrinsic
def copy_magnitudes(_: Any, values: Any, offset: Any, tile: Any, place: Any, maxima: Any, group: Any) -> Any:
    """Copy 64 bit patterns without their signs to `tile[place:]`, and raise `maxima[group:]` to them."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        patterns = ir.VectorType(I32, 16)
        for part in range(0, 64, 16):
            source, copy, most = (
                pointer(context, builder, kind, args[i], builder.add(args[i + 1], I64(part)), patterns)
                for i, kind in ((0, values), (2, tile), (4, maxima))
            )
            new = builder.and_(builder.load(source, align=4), patterns(MAGNITUDE))
            old = builder.load(most, align=4)
            builder.store(new, copy, align=4)
            builder.store(builder.select(builder.icmp_signed(">", new, old), new, old), most, align=4)

    return types.void(values, types.int64, tile, types.int64, maxima, types.int64), emit


@intrinsic
def step_row(_: Any, param: Any, offset: Any, total: Any, place: Any, scale: Any) -> Any:
    """Subtract `total[place:]` × scale from 64 values of `param`, and leave zeros in its place."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        floats = ir.VectorType(F32, 16)
        for part in range(0, 64, 16):
            target = pointer(context, builder, param, args[0], builder.add(args[1], I64(part)), floats)
            source = pointer(context, builder, total, args[2], builder.add(args[3], I64(part)), floats)
            step = builder.fmul(builder.load(source, align=4), splat(builder, args[4], 16))
            builder.store(builder.fsub(builder.load(target, align=4), step), target, align=4)
            builder.store(ir.Constant(floats, None), source, align=4)

    return types.void(param, types.int64, total, types.int64, types.float32), emit


@intrinsic
def store_eight(_: Any, target: Any, offset: Any, table: Any, start: Any, extra: Any) -> Any:
    """Copy eight int32 from `table[start:]` to `target[offset:]`, and add `extra` to the first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        eight = ir.VectorType(ir.IntType(target.dtype.bitwidth), 8)
        source = pointer(context, builder, table, args[2], args[3], ir.VectorType(I32, 8))
        first = builder.insert_element(
            ir.Constant(eight, None), builder.trunc(args[4], eight.element), I32(0)
        )
        row = builder.add(builder.zext(builder.load(source, align=4), eight), first)
        builder.store(row, pointer(context, builder, target, args[0], args[1], eight), align=4)

    return types.void(target, types.int64, table, types.int64, types.int64), emit


@intrinsic
def join_fields(_: Any, body: Any, width: Any, hops: Any, eights: Any) -> Any:
    """`hops[i] = (hops[i] << width) + field i + 4`, for `eights` × 8 fields of at most 16 bits.

    Eight fields fill `width` bytes. Each four are read as a word, which may run 8 bytes past their start.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        words, fields = ir.VectorType(I64, 4), ir.VectorType(I32, 8)
        eight, bits = ir.VectorType(ir.IntType(hops.dtype.bitwidth), 8), args[1]
        odd = splat(builder, builder.and_(bits, I64(1)), 4)  # then the second four start within a byte
        to_pairs = builder.add(
            builder.mul(splat(builder, bits, 4), words([0, 2, 0, 2])), builder.mul(odd, words([0, 0, 4, 4]))
        )
        widths = splat(builder, builder.trunc(bits, I32), 8)
        to_fields = builder.mul(widths, fields([0, 1] * 4))
        mask = builder.sub(builder.shl(fields(1), widths), fields(1))

        with cgutils.for_range(builder, args[3]) as loop:
            start = builder.mul(loop.index, bits)
            first, second = (
                splat(builder, builder.load(pointer(context, builder, body, args[0], at, I64), align=1), 4)
                for at in (start, builder.add(start, builder.lshr(bits, I64(1))))
            )
            pairs = builder.lshr(shuffled(builder, first, second, [0, 1, 6, 7]), to_pairs)
            pairs = builder.bitcast(pairs, fields)
            twice = shuffled(builder, pairs, pairs, [0, 0, 2, 2, 4, 4, 6, 6])
            field = builder.add(builder.and_(builder.lshr(twice, to_fields), mask), fields(4))
            target = pointer(context, builder, hops, args[2], builder.mul(loop.index, I64(8)), eight)
            highs = builder.shl(builder.load(target, align=4), builder.zext(widths, eight))
            builder.store(builder.add(highs, builder.zext(field, eight)), target, align=4)

    return types.void(body, types.int64, hops, types.int64), emit
