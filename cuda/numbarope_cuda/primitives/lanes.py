"""Regrouping a thread's values, and applying a function of one number to each."""

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from numbarope_cuda.primitives.toolchain import primitive
from numbarope_cuda.primitives.values import pick, registers_of, values_of


def by_lane(build: Callable[[str], Callable[..., tuple[float, float]]]) -> Callable[..., Any]:
    """Applies to each lane the device function `build(arithmetic)`, which gives two floats."""
    build = functools.cache(build)

    def apply(typing: Any, values: Any) -> Any:
        function = typing.resolve_value_type(build(values.arithmetic))
        call = typing.resolve_function_type(function, (values.scalar,), {})
        result = types.UniTuple(values.widened, 2)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
            implementation = context.get_function(function, call)
            context.add_linking_libs(implementation.libs)
            pairs = [implementation(builder, [lane]) for lane in registers_of(builder, *operands)]
            columns = zip(*(cgutils.unpack_tuple(builder, pair) for pair in pairs), strict=True)
            return context.make_tuple(builder, result, [values_of(builder, c) for c in columns])

        return result(values), emit

    return primitive(apply)


def _split(values: Any, lanes: list[int], count: int) -> tuple[Any, Callable[..., ir.Value]]:
    """The type and the emitter of `count` equal parts, which take `lanes` in that order."""
    size = values.lanes // count
    result = types.UniTuple(values.resized(size), count)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        whole = operands[0]
        parts = [pick(builder, whole, whole, lanes[n * size :][:size]) for n in range(count)]
        return context.make_tuple(builder, result, parts)

    return result, emit


@primitive
def split_vectors(typing: Any, values: Any, vectors: Any) -> Any:
    """The values of each of `vectors`."""
    result, emit = _split(values, list(range(values.lanes)), len(vectors))
    return result(values, vectors), emit


def _define_pairing(order: Callable[[int], list[int]]) -> tuple[Any, Any]:
    """`split` and its inverse `join`. `order(lanes)` lists all first members, then all second."""

    def split(typing: Any, values: Any) -> Any:
        result, emit = _split(values, order(values.lanes), 2)
        return result(values), emit

    def join(typing: Any, first: Any, second: Any) -> Any:
        lanes = order(2 * first.lanes)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
            left, right = operands
            return pick(builder, left, right, [lanes.index(lane) for lane in sorted(lanes)])

        return first.resized(len(lanes))(first, first), emit

    return primitive(split), primitive(join)


split_halves, join_halves = _define_pairing(lambda lanes: list(range(lanes)))
split_neighbours, join_neighbours = _define_pairing(
    lambda lanes: [*range(0, lanes, 2), *range(1, lanes, 2)]
)
