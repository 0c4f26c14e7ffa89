"""Sums and maxima across lanes. Each sum has a fixed order, whichever row or lane it is for."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir

from numbarope_cpu.primitives.jit import intrinsic
from numbarope_cpu.primitives.rows import Emitter, RowsType
from numbarope_cpu.primitives.vectors import (
    I32,
    I64,
    Vector,
    VectorType,
    call_llvm,
    halves,
    shuffle,
)

SQUARE = 8
"""`sum_each` takes this many rows of this many lanes."""
# Of two vectors: each lane's neighbour within 128 bits, which is cheap, and then the other half.
_NEIGHBOURS = (0, 2, 8, 10, 4, 6, 12, 14), (1, 3, 9, 11, 5, 7, 13, 15)
_HALVES = (0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15)


def _halved(builder: Any, vector: Any, combine: Callable[[Any, Any], Any], lanes: int) -> Any:
    while vector.type.count > lanes:
        vector = combine(*halves(builder, vector))
    return vector


@intrinsic[Vector]
def narrowed_sum(typing: Any, vector: Any) -> Any:
    """`SQUARE` lanes with the same sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _halved(builder, args[0], builder.fadd, SQUARE)

    return VectorType(vector.element, SQUARE)(vector), emit


@intrinsic[float]
def sum_lanes(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.extract_element(_halved(builder, args[0], builder.fadd, 1), I32(0))

    return vector.scalar(vector), emit


@intrinsic[Vector]
def sum_each(typing: Any, rows: RowsType) -> Any:
    """The sum of each of `SQUARE` rows, in a third of the instructions of a `sum_lanes` each."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        square = Emitter(context, builder, rows, args[0])
        vectors = [square.load(I64(row), I64(0)) for row in range(SQUARE)]
        for terms in (_NEIGHBOURS, _NEIGHBOURS, _HALVES):
            vectors = [
                builder.fadd(*(shuffle(builder, first, lanes, second) for lanes in terms))
                for first, second in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    return rows.vector(rows), emit


def _larger(builder: Any, first: Any, second: Any) -> Any:
    """Floats with no sign are ordered as their bits are, with NaN above infinity."""
    width = 64 if isinstance(first.type.element, ir.DoubleType) else 32
    integers = ir.VectorType(ir.IntType(width), first.type.count)
    bits = [builder.bitcast(floats, integers) for floats in (first, second)]
    return builder.bitcast(call_llvm(builder, "smax", bits), first.type)


@intrinsic[Vector]
def larger(typing: Any, first: Any, second: Any) -> Any:
    """Of two vectors of magnitudes. NaN is the largest."""
    return first(first, second), lambda context, builder, _, args: _larger(builder, *args)


@intrinsic[float]
def largest_lane(typing: Any, magnitudes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        largest = _halved(builder, args[0], lambda *both: _larger(builder, *both), 1)
        return builder.extract_element(largest, I32(0))

    return magnitudes.scalar(magnitudes), emit
