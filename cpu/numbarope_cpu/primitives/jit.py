"""The decorators that kernels and primitives are written with, and the way to machine code."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import numba
from llvmlite import binding as llvm
from llvmlite import ir
from numba import config, extending, types
from numba.core import compiler, untyped_passes

from numbarope_cpu.primitives import ENTRY
from numbarope_cpu.primitives.fixed import FixedType, FoldFixed

Function = TypeVar("Function", bound=Callable[..., Any])
T = TypeVar("T")

# Numba keeps what it made of each step for each variant, which is about 3 MB a kernel.
MAX_REMEMBERED_KERNELS = 64
_steps: list[Any] = []
_kernel_numbers = itertools.count(1)


def njit(function: Function) -> Function:
    """`numba.njit` for a step of a kernel. It is always inlined, and only kernels can call it."""
    _steps.append(step := _step(function, pipeline()))
    return cast("Function", step)


class intrinsic(Generic[T]):
    """`@intrinsic[T]` makes a primitive that gives a `T` in a kernel.

    It decorates `define(typing_context, *types)`, which gives the signature and what emits the IR.
    """

    def __new__(cls, define: Callable[..., Any]) -> "intrinsic[T]":
        return cast("intrinsic[T]", extending.intrinsic(define))

    def __call__(self, *args: Any) -> T:
        raise TypeError("Only compiled code can call a primitive.")


def machine_code(step: Any, *constants: object, unrolls: bool = False) -> bytes:
    """An object file in which `ENTRY` is `step` as a C function of 64-bit integers.

    The step's first arguments are not among them, but are fixed as `constants`. Unrolling more
    loops takes LLVM half as long again.
    """
    if config.DISABLE_JIT:
        raise RuntimeError("numbarope's kernels can't run with NUMBA_DISABLE_JIT set. Unset it.")
    if next(_kernel_numbers) % MAX_REMEMBERED_KERNELS == 0:
        pipeline().forget(_steps)
    return _machine_code(step, constants, pipeline(), unrolls)


@functools.cache
def pipeline() -> Any:
    """Our short pipeline if it can compile a small kernel with this Numba, or else Numba's own."""
    llvm.initialize_native_asmparser()  # Some conversions are inline assembly.
    try:
        from numbarope_cpu.primitives.pipeline import ShortCompiler

        double = _step(lambda value: 2 * value, ShortCompiler)
        _machine_code(
            _step(lambda value: double(value) if value else double(1), ShortCompiler),
            (),
            ShortCompiler,
        )
    except Exception:
        return StockCompiler
    return ShortCompiler


class StockCompiler(compiler.CompilerBase):  # type: ignore[misc]
    """Numba's own passes, with the folding of fixed arguments."""

    def define_pipelines(self) -> list[Any]:
        passes = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(FoldFixed, untyped_passes.IRProcessing)
        passes.finalize()
        return [passes]

    @staticmethod
    def link_into(module: Any, library: Any) -> None:
        module.link_in(llvm.parse_assembly(library.get_llvm_str()))

    @staticmethod
    def forget(steps: list[Any]) -> None:
        """Numba's own engine never frees code."""


def _step(function: Callable[..., Any], pipeline_class: type) -> Any:
    # NumPy's error model divides without raising, and with no runtime there is nothing to allocate
    # from. Kernels therefore call nothing in Numba, and their machine code stands alone.
    dispatcher = numba.njit(
        function,
        pipeline_class=pipeline_class,
        forceinline=True,
        error_model="numpy",
        _nrt=False,
        no_cpython_wrapper=True,
        no_cfunc_wrapper=True,
    )
    if not config.DISABLE_JIT:
        # Numba would compile the step again for each constant that it is called with.
        resolve = dispatcher.get_call_template
        dispatcher.get_call_template = lambda args, kws: resolve(
            (*map(types.unliteral, args),), kws
        )
    return dispatcher


def _machine_code(
    step: Any, constants: tuple[object, ...], pipeline_class: Any, unrolls: bool = False
) -> bytes:
    words = (types.int64,) * (step.py_func.__code__.co_argcount - len(constants))
    parameters = (*map(FixedType, constants), *words)
    step.compile(parameters)
    result = step.overloads[parameters]
    module = llvm.parse_assembly(_entry_point(result))
    pipeline_class.link_into(module, result.library)
    for function in module.functions:
        if not function.is_declaration and function.name != ENTRY:
            function.linkage = "internal"

    machine = result.library.codegen._tm
    tuning = llvm.create_pipeline_tuning_options(speed_level=3 if unrolls else 2)
    tuning.loop_vectorization = tuning.slp_vectorization = False  # The kernels bring their own.
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    object_file: bytes = machine.emit_object(module)
    return object_file


def _entry_point(result: Any) -> str:
    """IR that calls a compiled function, which can't raise, and returns its integer or 0."""
    context, signature, word = result.target_context, result.signature, ir.IntType(64)
    nulls = [context.get_constant_null(each) for each in signature.args if each != types.int64]
    module = context.create_module(ENTRY)
    entry = ir.Function(
        module, ir.FunctionType(word, [word] * (len(signature.args) - len(nulls))), ENTRY
    )
    builder = ir.IRBuilder(entry.append_basic_block())
    _, value = context.call_internal_no_propagate(
        builder, result.fndesc, signature, [*nulls, *entry.args]
    )
    builder.ret(value if value.type == word else word(0))
    return str(module)
