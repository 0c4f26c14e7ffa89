"""The decorators that kernels and primitives are written with, and the way to machine code."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import config, extending, types

from numbarope_cpu.primitives import ENTRY

Compiled = Callable[..., Any]
"""A function that only compiled code can call."""


lru_cache = functools.lru_cache(maxsize=64)
"""For a function that makes a piece: kernels that need the same piece then compile it once."""


def njit(function: Callable[..., Any]) -> Compiled:
    """`numba.njit` for a piece of a kernel: always inlined, its closure's values constants."""
    return _piece(function, pipeline())


def intrinsic(define: Callable[..., Any]) -> Compiled:
    """A primitive: `define(typing_context, *types)` gives its signature and what emits its IR."""
    primitive: Compiled = extending.intrinsic(define)
    return primitive


def machine_code(kernel: Callable[..., int | None]) -> bytes:
    """An object file in which `ENTRY` is `kernel` as a C function of 64-bit integers."""
    if config.DISABLE_JIT:
        raise RuntimeError("numbarope's kernels can't run with NUMBA_DISABLE_JIT set. Unset it.")
    return _machine_code(kernel, pipeline())


@functools.cache
def pipeline() -> type | None:
    """Our pipeline if it can compile a small kernel with this Numba, or None for Numba's own."""
    try:
        from numbarope_cpu.primitives.pipeline import PieceCompiler

        double = _piece(lambda value: 2 * value, PieceCompiler)
        _machine_code(lambda value: double(value) if value else double(1), PieceCompiler)
    except Exception:
        return None
    return PieceCompiler


def _piece(function: Callable[..., Any], compiler: type | None) -> Compiled:
    dispatcher = _configured(function, compiler)
    if compiler:
        # Numba would compile the piece again for each constant that it is called with.
        resolve = dispatcher.get_call_template
        dispatcher.get_call_template = lambda args, kws: resolve(
            (*map(types.unliteral, args),), kws
        )
    piece: Compiled = dispatcher
    return piece


def _machine_code(kernel: Callable[..., int | None], compiler: type | None) -> bytes:
    parameters = (types.int64,) * kernel.__code__.co_argcount
    (result,) = _configured(parameters, compiler)(kernel).overloads.values()
    module = llvm.parse_assembly(_entry_point(result))
    module.link_in(llvm.parse_assembly(result.library.get_llvm_str()))
    for function in module.functions:
        if not function.is_declaration and function.name != ENTRY:
            function.linkage = "internal"

    llvm.initialize_native_asmparser()
    machine = result.library.codegen._tm
    # The kernels bring their own SIMD. Only level 3 unrolls the loop over one head.
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    object_file: bytes = machine.emit_object(module)
    return object_file


def _configured(function_or_signature: Any, compiler: type | None) -> Any:
    # NumPy's error model divides without raising, and with no runtime there is nothing to allocate
    # from. Kernels therefore call nothing in Numba, and their machine code stands alone.
    return numba.njit(
        function_or_signature,
        pipeline_class=compiler,
        forceinline=True,
        error_model="numpy",
        _nrt=False,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )


def _entry_point(result: Any) -> str:
    """IR that calls a compiled function, which can't raise, and returns its integer or 0."""
    context, signature, word = result.target_context, result.signature, ir.IntType(64)
    module = context.create_module(ENTRY)
    entry = ir.Function(module, ir.FunctionType(word, [word] * len(signature.args)), ENTRY)
    builder = ir.IRBuilder(entry.append_basic_block())
    _, value = context.call_internal_no_propagate(builder, result.fndesc, signature, entry.args)
    builder.ret(value if value.type == word else word(0))
    return str(module)
