"""A shorter compiler pipeline, made of Numba's internals. It saves compile time and nothing else.

Kernels must be right without it: `jit` uses Numba's own pipeline if this one does not work.
"""

import copy
import functools
from typing import Any

from llvmlite import binding as llvm
from numba.core import codegen, compiler, ir, typed_passes, untyped_passes
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass

from numbarope_cpu.primitives.fixed import FoldFixed
from numbarope_cpu.primitives.loops import plain_range


class ShortCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """Takes a step as far as unoptimised IR, with only the passes that plain loops need.

    By default Numba optimises and assembles every function together with all that it calls, and
    `inline="always"` is slower still. Leaving that to the whole kernel makes compiling several
    times as fast, so kernels can be written in small functions. There is no SSA pass either, so
    a step must give each of its variables one type.
    """

    def define_pipelines(self) -> list[Any]:
        passes = PassManager("step")
        for each in (
            _CopyIR,
            untyped_passes.FixupArgs,
            FoldFixed,
            typed_passes.NopythonTypeInference,
            typed_passes.AnnotateTypes,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(each)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        context = self.state.targetctx
        self.state.flags.no_compile = True
        self.state.typingctx = _remembering(self.state.typingctx)
        self.state.library = _Unlinked(context.codegen(), function.__qualname__)
        result = super().compile_extra(function)
        # Numba finds a callee by its entry point, which can be any builtin that is its alone.
        entry_point = object().__sizeof__
        context._defns[entry_point].append(_call_of(result), result.fndesc.argtypes)
        return result._replace(entry_point=entry_point)

    @staticmethod
    def link_into(module: Any, library: Any) -> None:
        """Add a step and all that it calls to `module`, each once."""
        needed = [library]
        for each in needed:
            if isinstance(each, _Unlinked):
                needed += [other for other in dict.fromkeys(each.callees) if other not in needed]
                module.link_in(each.module, preserve=True)
        for each in needed:
            if not isinstance(each, _Unlinked):
                module.link_in(llvm.parse_assembly(each.get_llvm_str()))

    @staticmethod
    def forget(steps: list[Any]) -> None:
        """Free all that these steps have been compiled to, as `Dispatcher.recompile` does."""
        _remembering.cache_clear()
        for step in steps:
            step._make_finalizer()()
            step._reset_overloads()


def _call_of(step: Any) -> Any:
    """What emits a call of a compiled step. A step can't raise, so its status is not tested."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return context.call_internal_no_propagate(builder, step.fndesc, signature, args)[1]

    vars(emit).update(signature=step.fndesc.argtypes, libs=[step.library])
    return emit


class _Unlinked(codegen.JITCodeLibrary):  # type: ignore[misc]
    """Holds one step's own IR."""

    def __init__(self, *given: Any) -> None:
        super().__init__(*given)
        self.callees: list[Any] = []

    def add_linking_library(self, library: Any) -> None:
        self.callees.append(library)

    def add_ir_module(self, module: Any) -> None:
        self.module = llvm.parse_assembly(str(module))

    def finalize(self) -> None:
        self._finalized = True


@register_pass(mutates_CFG=True, analysis_only=False)
class _CopyIR(FunctionPass):  # type: ignore[misc]
    """A step's bytecode is translated once, however many variants it is compiled for."""

    _name = "numbarope_copy_ir"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        state.func_ir = function = _translated(state.func_id.func).copy()
        function.func_id = state.func_id
        for block in function.blocks.values():
            block.body = [*map(copy.copy, block.body)]
        return True


@functools.cache
def _translated(step: Any) -> Any:
    function = compiler.run_frontend(step)
    for block in function.blocks.values():
        for each in block.find_insts(ir.Assign):
            if not isinstance(each.value, ir.Global):
                continue
            if each.value.value is range:
                each.value = ir.Global("plain_range", plain_range, each.loc)
            elif type(each.value.value) is int:
                # A variable that is assigned a global could never hold another number.
                each.value = ir.Const(each.value.value, each.loc)
    return function


class _Remembering:
    """A typing context that resolves each call once. Numba tries dozens of templates each time."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._resolve = functools.lru_cache(maxsize=4096)(
            lambda function, args: context.resolve_function_type(function, args, {})
        )

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        if keywords:
            return self._context.resolve_function_type(function, args, keywords)
        return self._resolve(function, tuple(args))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)


_remembering = functools.cache(_Remembering)
