"""A SIMD vector type for Numba, with arithmetic that looks like arithmetic.

LLVM splits a vector over as many registers as the CPU needs. A scalar operand is converted to the
vector's element type, so a Python float never promotes float32 arithmetic to float64.
"""

import operator
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from numbarope_cpu.primitives.jit import Compiled, intrinsic

I32, I64 = ir.IntType(32), ir.IntType(64)
_ELEMENTS = {
    "float32": ir.FloatType(),
    "float64": ir.DoubleType(),
    "int32": I32,
    "int64": I64,
    "boolean": ir.IntType(1),
}


class Vector(types.Type):  # type: ignore[misc]
    def __init__(self, element: str, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        self.scalar = getattr(types, element)
        self.llvm = ir.VectorType(_ELEMENTS[element], lanes)
        super().__init__(f"Vector({element}, {lanes})")


register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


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


def as_vector(context: Any, builder: Any, value: Any, given: Any, vector: Vector) -> Any:
    """`value` itself, or a scalar in every lane."""
    if isinstance(given, Vector):
        return value
    scalar = context.cast(builder, value, given, vector.scalar)
    single = builder.insert_element(ir.Constant(vector.llvm, None), scalar, I32(0))
    return shuffle(builder, single, [0] * vector.lanes)


def _vector_among(*operands: Any) -> Any:
    return next((operand for operand in operands if isinstance(operand, Vector)), None)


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
        return Vector("boolean", vector.lanes) if vector and compares else vector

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
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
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
lower_builtin(operator.neg, Vector)(lambda context, builder, _, args: builder.fneg(args[0]))
lower_builtin(abs, Vector)(lambda context, builder, _, args: call_llvm(builder, "fabs", args))


@intrinsic
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once on every CPU that can."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return call_llvm(builder, "fmuladd", _operands(context, builder, signature.args, args))

    return a(a, b, c), emit


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    return vector(vector), lambda context, builder, _, args: call_llvm(builder, "sqrt", args)


@intrinsic
def where(typing: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen` in the lanes where `condition`, of booleans or integers, is not zero."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mask = builder.icmp_signed("!=", args[0], ir.Constant(condition.llvm, None))
        return builder.select(mask, *_operands(context, builder, signature.args[1:], args[1:]))

    return _vector_among(chosen, otherwise)(condition, chosen, otherwise), emit


def filled(element: str, lanes: int) -> Compiled:
    """Makes a function that gives a vector with one number in every lane."""
    vector = Vector(element, lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return as_vector(context, builder, args[0], signature.args[0], vector)

    return intrinsic(lambda typing, number: (vector(number), emit))


def conversion_to(element: str) -> Compiled:
    """Makes a function from integers to the nearest floats, or from int64 to its low int32."""

    def define(typing: Any, integers: Any) -> Any:
        result, instruction = Vector(element, integers.lanes), "sitofp"
        if element == "int32":
            instruction = "trunc"

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return getattr(builder, instruction)(args[0], result.llvm)

        return result(integers), emit

    return intrinsic(define)


def polynomial(coefficients: Sequence[float]) -> Compiled:
    """Makes a function that evaluates this polynomial, constant term first, by Horner's rule."""

    def define(typing: Any, x: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            *lower, total = (ir.Constant(x.llvm, coefficient) for coefficient in coefficients)
            for coefficient in reversed(lower):
                total = call_llvm(builder, "fmuladd", [total, args[0], coefficient])
            return total

        return x(x), emit

    return intrinsic(define)


@intrinsic
def shift_bits(typing: Any, floats: Any, count: Any) -> Any:
    """The floats whose bits are those of `floats`, moved `count` places up."""
    integers = Vector(floats.element.replace("float", "int"), floats.lanes)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        places = as_vector(context, builder, args[1], count, integers)
        bits = builder.shl(builder.bitcast(args[0], integers.llvm), places)
        return builder.bitcast(bits, floats.llvm)

    return floats(floats, count), emit
