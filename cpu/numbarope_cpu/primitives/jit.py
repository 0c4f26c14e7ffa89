"""The decorators that kernels and primitives are written with, and the way to machine code."""

import functools
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import config, extending, types
from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager

from numbarope_cpu.compiler import ENTRY

Compiled = Callable[..., Any]
"""A function that only compiled code can call."""


lru_cache = functools.lru_cache(maxsize=64)
"""For a function that makes a piece: kernels that need the same piece then compile it once."""


def njit(function: Callable[..., Any]) -> Compiled:
    """`numba.njit` for a piece of a kernel: always inlined, its closure's values constants."""
    dispatcher = _configured(function)
    # Numba would compile the piece again for each constant that it is called with.
    resolve = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kws: resolve(tuple(map(types.unliteral, args)), kws)
    piece: Compiled = dispatcher
    return piece


def intrinsic(define: Callable[..., Any]) -> Compiled:
    """A primitive: `define(typing_context, *types)` gives its signature and what emits its IR."""
    primitive: Compiled = extending.intrinsic(define)
    return primitive


def machine_code(kernel: Callable[..., int | None]) -> bytes:
    """An object file in which `ENTRY` is `kernel` as a C function of 64-bit integers."""
    if config.DISABLE_JIT:
        raise RuntimeError("numbarope's kernels can't run with NUMBA_DISABLE_JIT set. Unset it.")
    parameters = (types.int64,) * kernel.__code__.co_argcount
    (result,) = _configured(parameters)(kernel).overloads.values()
    module = llvm.parse_assembly(_entry_point(result))
    module.link_in(llvm.parse_assembly(result.library.get_llvm_str()))
    for function in module.functions:
        if not function.is_declaration and function.name != ENTRY:
            function.linkage = "internal"

    llvm.initialize_native_asmparser()
    machine = result.library.codegen._tm
    # The kernels bring their own SIMD. Level 3 would mostly make copies of their loops.
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    object_file: bytes = machine.emit_object(module)
    return object_file


def _configured(function_or_signature: Any) -> Any:
    # NumPy's error model divides without raising, and with no runtime there is nothing to allocate
    # from. Kernels therefore call nothing in Numba, and their machine code stands alone.
    return numba.njit(
        function_or_signature,
        pipeline_class=_PieceCompiler,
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


class _PieceCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """Takes a piece as far as unoptimised IR, with only the passes that plain loops need.

    By default Numba optimises and assembles every function together with all that it calls, and
    `inline="always"` is slower still. Leaving that to the whole kernel makes compiling several
    times as fast, so kernels can be written in small functions.
    """

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("piece")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.DeadBranchPrune,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.library = _Unassembled(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        result.library.finalize()
        # Numba finds a callee by its entry point, which can be any builtin that is its alone.
        entry_point = object().__sizeof__
        context.insert_user_function(entry_point, result.fndesc, [result.library])
        return result._replace(entry_point=entry_point)


class _Unassembled(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        pass

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True
