"""A SIMD vector type for Numba, with arithmetic that looks like arithmetic.

LLVM splits a vector over as many registers as the CPU needs. A scalar operand is converted to the
vector's element type, so a Python float never promotes float32 arithmetic to float64.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from numbarope_cpu.primitives.jit import intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)
_ELEMENTS = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "int32": I32,
    "int64": I64,
    "boolean": ir.IntType(1),
}


class Vector(Protocol):
    """What a kernel can do with a vector. An operand may be another of its type, or a number."""

    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __sub__(self, other: "Vector | float") -> "Vector": ...
    def __mul__(self, other: "Vector | float") -> "Vector": ...
    def __truediv__(self, other: "Vector | float") -> "Vector": ...
    def __rtruediv__(self, other: float) -> "Vector": ...
    def __and__(self, other: int) -> "Vector": ...
    def __lshift__(self, other: int) -> "Vector": ...
    def __rshift__(self, other: int) -> "Vector": ...
    def __lt__(self, other: "Vector | float") -> "Vector": ...
    def __eq__(self, other: object) -> "Vector": ...  # type: ignore[override]
    def __neg__(self) -> "Vector": ...
    def __abs__(self) -> "Vector": ...


class ByDtype(NamedTuple):
    """A constant that depends on the arithmetic's dtype."""

    float32: Any
    float64: Any


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        self.scalar = getattr(types, element)
        self.llvm = ir.VectorType(_ELEMENTS[element], lanes)
        super().__init__(f"Vector({element}, {lanes})")


register_model(VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def shuffle(builder: Any, first: Any, lanes: Sequence[int], second: Any = None) -> Any:
    """The chosen lanes of `first` followed by `second`, which is zeros by default."""
    second = ir.Constant(first.type, None) if second is None else second
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
    return builder.shuffle_vector(first, second, mask)


def halves(builder: Any, vector: Any) -> list[Any]:
    half = vector.type.count // 2
    return [shuffle(builder, vector, range(at, at + half)) for at in (0, half)]


def joined(builder: Any, first: Any, second: Any) -> Any:
    return shuffle(builder, first, range(2 * first.type.count), second)


def as_vector(context: Any, builder: Any, value: Any, given: Any, vector: VectorType) -> Any:
    """`value` itself, or a scalar in every lane."""
    if isinstance(given, VectorType):
        return value
    scalar = context.cast(builder, value, given, vector.scalar)
    single = builder.insert_element(ir.Constant(vector.llvm, None), scalar, I32(0))
    return shuffle(builder, single, [0] * vector.lanes)


def _vector_among(*operands: Any) -> Any:
    return next((operand for operand in operands if isinstance(operand, VectorType)), None)


def _operands(context: Any, builder: Any, kinds: Sequence[Any], args: Sequence[Any]) -> list[Any]:
    return [
        as_vector(context, builder, value, given, _vector_among(*kinds))
        for value, given in zip(args, kinds, strict=True)
    ]


def call_llvm(builder: Any, name: str, args: Sequence[Any]) -> Any:
    """An LLVM intrinsic whose arguments and result are vectors of one type."""
    vector = args[0].type
    kind = ir.FunctionType(vector, [vector] * len(args))
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def _define_operator(function: Any, on_floats: str | None, on_integers: str | None) -> None:
    """A comparison is named by its symbol, and gives a vector of booleans."""
    compares = function in (operator.lt, operator.eq)

    def result_type(left: Any, right: Any) -> Any:
        vector = _vector_among(left, right)
        return VectorType("boolean", vector.lanes) if vector and compares else vector

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = _operands(context, builder, signature.args, args)
        if isinstance(operands[0].type.element, ir.IntType):
            instruction, compare = on_integers, builder.icmp_signed
        else:
            instruction, compare = on_floats, builder.fcmp_ordered
        if compares:
            return compare(instruction, *operands)
        return getattr(builder, str(instruction))(*operands)

    type_callable(function)(lambda _: result_type)
    for operands in (
        (VectorType, VectorType),
        (VectorType, types.Number),
        (types.Number, VectorType),
    ):
        lower_builtin(function, *operands)(emit)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", None)
_define_operator(operator.and_, None, "and_")
_define_operator(operator.lshift, None, "shl")
_define_operator(operator.rshift, None, "ashr")
_define_operator(operator.lt, "<", "<")
_define_operator(operator.eq, "==", "==")

for _function in (operator.neg, abs):
    type_callable(_function)(lambda _: lambda value: _vector_among(value))
lower_builtin(operator.neg, VectorType)(lambda context, builder, _, args: builder.fneg(args[0]))
lower_builtin(abs, VectorType)(lambda context, builder, _, args: call_llvm(builder, "fabs", args))


@intrinsic[Vector]
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once on every CPU that can."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "fmuladd", _operands(context, builder, signature.args, args))

    return a(a, b, c), emit


@intrinsic[Vector]
def sqrt(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, args: call_llvm(builder, "sqrt", args)


@intrinsic[Vector]
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the lanes where `condition`, of booleans or integers, is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.icmp_signed("!=", args[0], ir.Constant(condition.llvm, None))
        return builder.select(mask, *_operands(context, builder, signature.args[1:], args[1:]))

    return _vector_among(chosen, otherwise)(condition, chosen, otherwise), emit


@intrinsic[Vector]
def filled(typing: Any, layout: Any, number: Any) -> Any:
    """One of the layout's vectors, with `number` in every lane."""
    vector = VectorType(layout.value.arithmetic, layout.value.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[1], number, vector)

    return vector(layout, number), emit


@intrinsic[Vector]
def constant(typing: Any, like: Any, by_dtype: Any) -> Any:
    """A vector of the type of `like`, with a fixed `ByDtype` in every lane."""
    number = getattr(by_dtype.value, like.element)
    return like(like, by_dtype), lambda *_: ir.Constant(like.llvm, number)


@intrinsic[Vector]
def converted(typing: Any, integers: Any, dtype: Any) -> Any:
    """Integers as the nearest floats of a fixed dtype, or as their low "int32"."""
    result = VectorType(dtype.value, integers.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convert = builder.trunc if dtype.value == "int32" else builder.sitofp
        return convert(args[0], result.llvm)

    return result(integers, dtype), emit


@intrinsic[Vector]
def polynomial(typing: Any, x: Any, series: Any) -> Any:
    """By Horner's rule. `series` is a fixed `ByDtype` of coefficients, the constant term first."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        *lower, total = (ir.Constant(x.llvm, each) for each in getattr(series.value, x.element))
        for coefficient in reversed(lower):
            total = call_llvm(builder, "fmuladd", [total, args[0], coefficient])
        return total

    return x(x, series), emit


@intrinsic[Vector]
def power_of_two(typing: Any, floats: Any) -> Any:
    """The powers of two whose biased exponents are the low bits of `floats`."""
    integers = VectorType(floats.element.replace("float", "int"), floats.lanes)
    fraction_bits = ir.Constant(integers.llvm, 52 if floats.element == "float64" else 23)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.shl(builder.bitcast(args[0], integers.llvm), fraction_bits)
        return builder.bitcast(bits, floats.llvm)

    return floats(floats), emit
