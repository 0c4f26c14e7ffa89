"""A thread's floating-point mode: its rounding, its traps, and whether it flushes subnormals."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbarope_cpu.primitives.jit import intrinsic

_I32, _I64, _VOID = ir.IntType(32), ir.IntType(64), ir.VoidType()
_MXCSR_DEFAULT, _MXCSR_CONTROLS = 0x1F80, 0xFFC0
"""Its other bits only say which exceptions have occurred."""


@intrinsic[int]
def use_default_float_mode(typing: Any) -> Any:
    """Round to nearest and keep subnormals. Returns the mode that the thread had."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        mode = _read(builder)
        _write_unless_default(builder, mode, _default(builder))
        return mode

    return types.int64(), emit


@intrinsic[None]
def restore_float_mode(typing: Any, mode: Any) -> Any:
    return types.none(types.int64), lambda _, builder, __, args: _write_unless_default(
        builder, args[0], args[0]
    )


def _on_x86(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("x86"))


def _on_arm(builder: Any) -> bool:
    return bool(builder.module.triple.startswith(("aarch64", "arm64")))


def _default(builder: Any) -> Any:
    return _I64(_MXCSR_DEFAULT if _on_x86(builder) else 0)


def _read(builder: Any) -> Any:
    if _on_arm(builder):
        return _call(builder, "llvm.aarch64.get.fpcr", _I64)
    if not _on_x86(builder):
        return _default(builder)
    register = cgutils.alloca_once(builder, _I32)
    _call(builder, "llvm.x86.sse.stmxcsr", _VOID, register)
    return builder.zext(builder.load(register), _I64)


def _write_unless_default(builder: Any, found: Any, wanted: Any) -> None:
    """A write stalls the processor, and nearly every thread is `found` in the default mode."""
    controls = builder.and_(found, _I64(_MXCSR_CONTROLS)) if _on_x86(builder) else found
    with builder.if_then(builder.icmp_unsigned("!=", controls, _default(builder)), likely=False):
        if _on_arm(builder):
            _call(builder, "llvm.aarch64.set.fpcr", _VOID, wanted)
        elif _on_x86(builder):
            register = cgutils.alloca_once_value(builder, builder.trunc(wanted, _I32))
            _call(builder, "llvm.x86.sse.ldmxcsr", _VOID, register)


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)
