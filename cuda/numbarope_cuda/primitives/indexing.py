"""Index arithmetic on tuples whose length is known when the kernel is compiled."""

from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from numbarope_cuda.primitives.toolchain import assembly, primitive
from numbarope_cuda.primitives.values import INT32, INT64

Vectors = tuple[tuple[int, int], ...]
"""A thread's channels of a line: for each vector, its first channel and how many are left."""


@primitive
def unravel(typing: Any, flat: Any, inner_axes: Any) -> Any:
    """The index of element `flat` in C order, given a `Divisor` for each axis but the first."""
    result = types.UniTuple(types.int64, len(inner_axes) + 1)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        rest, index = operands[0], []
        for divisor in reversed(cgutils.unpack_tuple(builder, operands[1])):
            size, magic, shift = cgutils.unpack_tuple(builder, divisor)
            doubled = builder.add(rest, rest)
            high = assembly(builder, "mul.hi.u64 $0, $1, $2;", "=l,l,l", INT64, doubled, magic)
            quotient = builder.lshr(high, shift)
            index.append(builder.sub(rest, builder.mul(quotient, size)))
            rest = quotient
        return context.make_tuple(builder, result, [rest, *reversed(index)])

    return result(types.int64, inner_axes), emit


@primitive
def distance_to(typing: Any, index: Any, strides: Any) -> Any:
    """Bytes from an array's first element to the one at `index`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        distance = INT64(0)
        for pair in zip(*(cgutils.unpack_tuple(builder, each) for each in operands), strict=True):
            distance = builder.add(distance, builder.mul(*pair))
        return distance

    return types.int64(types.UniTuple(types.int64, len(index)), strides), emit


@primitive
def vectors_in(typing: Any, intervals: Any, skipped: Any) -> Any:
    """In each `Interval`, the vector that starts after `skipped` channels."""
    vector = types.UniTuple(types.int32, 2)
    result = types.UniTuple(vector, len(intervals))

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        vectors = []
        for interval in cgutils.unpack_tuple(builder, operands[0]):
            start, stop = (
                builder.trunc(edge, INT32) for edge in cgutils.unpack_tuple(builder, interval)
            )
            first = builder.add(start, operands[1])
            vectors.append(context.make_tuple(builder, vector, [first, builder.sub(stop, first)]))
        return context.make_tuple(builder, result, vectors)

    return result(intervals, types.int32), emit
