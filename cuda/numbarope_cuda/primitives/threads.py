"""Passing values between threads: warp shuffles, and shared memory."""

from typing import Any

from llvmlite import ir
from numba.cuda import types

from numbarope_cuda.params import BACKWARD_BLOCK, WARP
from numbarope_cuda.primitives.toolchain import assembly, primitive
from numbarope_cuda.primitives.values import INT32, registers_of, values_of


@primitive
def shuffle_xor(typing: Any, value: Any, distance: Any) -> Any:
    """The float held by lane `own lane ^ distance`. All lanes that have not returned must call."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        own, distance = operands
        text = f"shfl.sync.bfly.b32 $0, $1, $2, {WARP - 1}, 0xffffffff;"
        words = builder.bitcast(own, ir.VectorType(INT32, value.bitwidth // 32))
        theirs = [
            assembly(builder, text, "=r,r,r", INT32, word, distance, stays=True)
            for word in registers_of(builder, words)
        ]
        return builder.bitcast(values_of(builder, theirs), own.type)

    return value(value, types.int32), emit


@primitive
def start_loads(typing: Any, never_zero: Any) -> Any:
    """The loads above start before anything below. The warp must call this together.

    To save registers, ptxas otherwise delays a load until others are used: a second round trip.
    It moves no load past a warp barrier, and no arithmetic past an exit that it can't rule out.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        text = "bar.warp.sync 0xffffffff; { .reg .pred end; setp.eq.s64 end, $0, 0; @end exit; }"
        assembly(builder, text, "l", ir.VoidType(), *operands, stays=True)
        return context.get_dummy_value()

    return types.void(types.int64), emit


def _column(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> list[ir.Value]:
    """A thread's cell for each lane. Threads are neighbours, so a warp meets no bank conflict."""
    cells = context.make_array(signature.args[0])(context, builder, operands[0]).data
    first = builder.gep(cells, [operands[1]])
    lanes = range(signature.args[2].lanes)
    return [builder.gep(first, [INT32(lane * BACKWARD_BLOCK)]) for lane in lanes]


@primitive
def post(typing: Any, cells: Any, thread: Any, values: Any) -> Any:
    """`cells[:, thread] = values`, for a shared array of `BACKWARD_BLOCK` columns."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        column = _column(context, builder, signature, operands)
        for value, cell in zip(registers_of(builder, operands[2]), column, strict=True):
            builder.store(value, cell)
        return context.get_dummy_value()

    return types.void(cells, types.int32, values), emit


@primitive
def posted(typing: Any, cells: Any, thread: Any, model: Any) -> Any:
    """`cells[:, thread]`, as values like `model`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, operands: Any) -> ir.Value:
        column = _column(context, builder, signature, operands)
        return values_of(builder, [builder.load(cell) for cell in column])

    return model(cells, types.int32, model), emit
