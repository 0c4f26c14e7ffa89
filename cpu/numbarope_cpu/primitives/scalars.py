"""Reading and writing a kernel's arguments, and the counters that threads share."""

import math
import typing as hints
from typing import Any, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbarope_cpu.primitives.features import is_arm
from numbarope_cpu.primitives.jit import intrinsic
from numbarope_cpu.primitives.vectors import I32, I64

T = TypeVar("T")

_SCALARS = {int: types.int64, float: types.float64}


def reader_of(record: type[T]) -> intrinsic[T]:
    """Makes `read(address)` for an int, or for a named tuple of ints, floats and such tuples."""
    kind = _numba_type(record)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], context.get_value_type(kind).as_pointer()))

    return intrinsic(lambda typing, address: (kind(types.int64), emit))


def _numba_type(record: type) -> Any:
    if record in _SCALARS:
        return _SCALARS[record]
    fields = [_numba_type(field) for field in hints.get_type_hints(record).values()]
    return types.BaseTuple.from_types(fields, record)


read_int64 = reader_of(int)


@intrinsic[int]
def read_uint32(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.zext(builder.load(builder.inttoptr(args[0], I32.as_pointer())), I64)

    return types.int64(types.int64), emit


@intrinsic[float]
def read_float32(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(builder.inttoptr(args[0], ir.FloatType().as_pointer()))

    return types.float32(types.int64), emit


@intrinsic[None]
def write_float32(typing: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[1], builder.inttoptr(args[0], ir.FloatType().as_pointer()))

    return types.none(types.int64, types.float32), emit


@intrinsic[float]
def write_exponent(typing: Any, address: Any, value: Any) -> Any:
    """Round a float32 up to a power of two, or to NaN. Store it in one byte, and return it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.and_(builder.bitcast(args[1], I32), I32(0x7FFFFFFF))
        exponent = builder.lshr(builder.add(bits, I32(0x7FFFFF)), I32(23))
        is_finite, byte = builder.icmp_unsigned("<", exponent, I32(255)), ir.IntType(8)
        code = builder.select(is_finite, builder.trunc(exponent, byte), byte(-1))
        builder.store(code, builder.inttoptr(args[0], byte.as_pointer()))
        power = builder.bitcast(builder.shl(exponent, I32(23)), args[1].type)
        return builder.select(is_finite, power, args[1].type(math.nan))

    return types.float32(types.int64, types.float32), emit


@intrinsic[bool]
def rarely(typing: Any, condition: Any) -> Any:
    """`condition`, with the hint to keep what it guards out of the usual path."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(args[0].type, [args[0].type] * 2)
        expect = cgutils.get_or_insert_function(builder.module, kind, "llvm.expect.i1")
        return builder.call(expect, [args[0], cgutils.false_bit])

    return types.boolean(types.boolean), emit


@intrinsic[int]
def fetch_add(typing: Any, address: Any, amount: Any) -> Any:
    """Add to a shared counter, and return what it held."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], I64.as_pointer())
        return builder.atomic_rmw("add", counter, args[1], "acq_rel")

    return types.int64(types.int64, types.int64), emit


@intrinsic[bool]
def exchange_zero(typing: Any, address: Any, value: Any) -> Any:
    """Set a shared counter if it is still 0, and return whether it was."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        counter = builder.inttoptr(args[0], I64.as_pointer())
        outcome = builder.cmpxchg(counter, I64(0), args[1], "acq_rel", "acquire")
        return builder.extract_value(outcome, 1)

    return types.boolean(types.int64, types.int64), emit


@intrinsic[int]
def poll(typing: Any, address: Any) -> Any:
    """Read a shared counter, in a loop that waits for it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        _on_x86(builder, "llvm.x86.sse2.pause")
        if is_arm(context):
            # Most cores ignore `yield`. An instruction barrier holds them about as long as `pause`.
            kind, whole_system = ir.FunctionType(ir.VoidType(), [I32]), I32(15)
            barrier = cgutils.get_or_insert_function(builder.module, kind, "llvm.aarch64.isb")
            builder.call(barrier, [whole_system])
        return builder.load_atomic(builder.inttoptr(args[0], I64.as_pointer()), "acquire", 8)

    return types.int64(types.int64), emit


@intrinsic[None]
def finish_stores(typing: Any) -> Any:
    """Order streaming stores before whatever this thread writes next."""
    return types.none(), lambda _, builder, *__: _on_x86(builder, "llvm.x86.sse.sfence")


def _on_x86(builder: Any, name: str) -> None:
    if builder.module.triple.startswith("x86"):
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])
