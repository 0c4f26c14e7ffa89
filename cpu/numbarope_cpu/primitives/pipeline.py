"""A shorter compiler pipeline, made of Numba's internals. It saves compile time and nothing else.

Kernels must be right without it: `jit` uses Numba's own pipeline if this one does not work.
"""

from typing import Any

from numba.core import codegen, compiler, typed_passes, untyped_passes
from numba.core.compiler_machinery import PassManager


class PieceCompiler(compiler.CompilerBase):  # type: ignore[misc]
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
