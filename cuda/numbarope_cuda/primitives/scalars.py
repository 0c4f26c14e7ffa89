"""Functions of float32 and float64 that Python lacks, or that Numba would widen."""

import functools
from typing import Any

from llvmlite import ir
from numba.cuda import types

from numbarope_cuda.primitives.toolchain import assembly, primitive
from numbarope_cuda.primitives.values import FLOAT, INT32, INT64, registers_of


@primitive
def like(typing: Any, model: Any, number: Any) -> Any:
    """`number` in the dtype of `model`. A bare Python float would make the arithmetic float64."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        return context.cast(builder, operands[1], number, model)

    return model(model, number), emit


@primitive
def rsqrt(typing: Any, value: Any) -> Any:
    """`1 / sqrt(value)`, within two units in the last place."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        real = operands[0].type
        if real == FLOAT:
            return assembly(builder, "rsqrt.approx.f32 $0, $1;", "=f,f", real, *operands)
        root = assembly(builder, "sqrt.rn.f64 $0, $1;", "=d,d", real, *operands)
        return builder.fdiv(real(1), root)

    return value(value), emit


@primitive
def reciprocal(typing: Any, value: Any) -> Any:
    """`1 / value`, within one unit in the last place. Float32 subnormals count as zero."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        real = operands[0].type
        if real == FLOAT:
            return assembly(builder, "rcp.approx.ftz.f32 $0, $1;", "=f,f", real, *operands)
        return builder.fdiv(real(1), *operands)

    return value(value), emit


@primitive
def power_of_two(typing: Any, model: Any, exponent: Any) -> Any:
    """`2 ** exponent` in the dtype of `model`. The exponent below the normal range gives 0."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        real = operands[0].type
        whole, bias, fraction_bits = (INT32, 127, 23) if real == FLOAT else (INT64, 1023, 52)
        biased = builder.add(builder.trunc(operands[1], whole), whole(bias))
        return builder.bitcast(builder.shl(biased, whole(fraction_bits)), real)

    return model(model, types.int64), emit


def _largest(builder: ir.IRBuilder, floats: list[ir.Value]) -> ir.Value:
    """Without their signs, floats compare as their bits do, and NaN is above them all."""
    real = floats[0].type
    whole = INT32 if real == FLOAT else INT64
    unsigned = whole(2 ** (whole.width - 1) - 1)

    def higher(left: ir.Value, right: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_unsigned(">", left, right), left, right)

    sizes = (builder.and_(builder.bitcast(value, whole), unsigned) for value in floats)
    return builder.bitcast(functools.reduce(higher, sizes), real)


@primitive
def largest(typing: Any, values: Any) -> Any:
    """The largest magnitude among a thread's values, or NaN if one is NaN."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        return _largest(builder, registers_of(builder, *operands))

    return values.scalar(values), emit


@primitive
def larger(typing: Any, left: Any, right: Any) -> Any:
    """`largest`, of two floats."""
    return left(left, left), lambda context, builder, _, operands: _largest(builder, operands)
