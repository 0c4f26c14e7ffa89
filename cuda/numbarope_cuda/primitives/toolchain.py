"""Compiling with numba-cuda on a machine that may have no driver."""

from collections.abc import Callable
from dataclasses import astuple
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, cast

from cuda.bindings import nvjitlink
from llvmlite import ir
from numba.cuda import extending, models, types
from numba.cuda.compiler import compile_cuda
from numba.cuda.cudadrv import nvrtc, nvvm
from numba.cuda.datamodel.models import OpaqueModel
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher

from numbarope_cuda.params import Fixed, Format, Small
from numbarope_cuda.variants import Variant, is_parameter, leaves

P = ParamSpec("P")
R = TypeVar("R")

_OLDEST_CAPABILITY = (7, 5)


class FormatType(types.Dummy):  # type: ignore[misc]
    def __init__(self, format: Format) -> None:
        self.format = format
        super().__init__("_".join(map(str, astuple(format))))


models.register_model(FormatType)(OpaqueModel)


class _DeviceFunction(CUDADispatcher):  # type: ignore[misc]
    """numba-cuda's own dispatcher asks the driver for an architecture, which LLVM IR lacks."""

    def compile_device(self, args: Any, return_type: Any = None) -> Any:
        if args not in self.overloads:
            with self._compiling_counter:
                result = compile_cuda(
                    self.py_func, return_type, args, forceinline=True, cc=_OLDEST_CAPABILITY
                )
            self.overloads[args] = result
            result.target_context.insert_user_function(
                result.entry_point, result.fndesc, [result.library]
            )
        return self.overloads[args]


def device_function(function: Callable[P, R]) -> Callable[P, R]:
    """Like `cuda.jit(device=True)`. NVVM inlines it, so Numba types it once for all kernels."""
    return cast("Callable[P, R]", _DeviceFunction(function, targetoptions={"device": True}))


def primitive(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An intrinsic: `definition(typing_context, *types)` returns a signature and its emitter."""
    return cast("Callable[..., Any]", extending.intrinsic(definition))


def assembly(
    builder: ir.IRBuilder,
    text: str,
    constraints: str,
    result: ir.Type,
    *operands: ir.Value,
    stays: bool = False,
) -> ir.Value:
    """Inline PTX. If it `stays`, NVVM neither moves it, merges it with its like, nor drops it."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.asm(signature, text, constraints, operands, side_effect=stays)


class Body(NamedTuple):
    """A kernel in LLVM IR, as a device function that takes every number as an argument."""

    name: str
    modules: list[str]


def body_of(kernel: Any, variant: Variant) -> Body:
    """A `cuda.jit` kernel, compiled for the types of the variant's arguments."""
    signature = _type_of(variant.arguments, variant.data.arithmetic)
    function: Any = device_function(kernel.py_func)
    result = function.compile_device(tuple(signature))
    # A function is listed once for each caller, and its shared arrays may be defined only once.
    return Body(result.fndesc.llvm_func_name, list(map(str, dict.fromkeys(result.library.modules))))


def specialize(body: Body, variant: Variant, capability: tuple[int, int]) -> bytes:
    """The kernel with the variant's fixed numbers folded in, ready to link.

    nvJitLink takes PTX too, but assembles it as a part of some larger program. On sm_80 a shuffle
    in a loop is then a call by the ABI, and registers spill around it.
    """
    modules = [str(_entry_point(body.name, variant)), *body.modules]
    arch = "compute_{}{}".format(*capability)
    lto_ir: bytes = nvvm.compile_ir(modules, arch=arch, opt=3, fma=False, gen_lto=None)
    return lto_ir


def _entry_point(body: str, variant: Variant) -> ir.Module:
    """It calls the body with its parameters and the fixed numbers."""
    context, arithmetic = cuda_target.target_context, variant.data.arithmetic
    fields = [
        (leaf, context.get_argument_type(_type_of(leaf, arithmetic)))
        for leaf in leaves(variant.arguments)
    ]
    passed = [kind for leaf, kind in fields if is_parameter(leaf)]
    entry = ir.Function(_module(), ir.FunctionType(ir.VoidType(), passed), variant.name)
    builder, parameters = ir.IRBuilder(entry.append_basic_block()), iter(entry.args)

    def argument(leaf: Any, kind: ir.Type) -> ir.Value:
        if isinstance(leaf, Fixed):
            return kind(leaf.value if isinstance(leaf.value, float) else int(leaf.value))
        return kind(None) if isinstance(leaf, Format) else next(parameters)

    # Numba's functions return a status, and take first the place for their result.
    result = builder.alloca(context.get_argument_type(types.none))
    arguments = [result, *(argument(*field) for field in fields)]
    signature = ir.FunctionType(ir.IntType(32), [each.type for each in arguments])
    builder.call(ir.Function(entry.module, signature, body), arguments)
    builder.ret_void()
    nvvm.set_cuda_kernel(entry)
    nvvm.set_launch_bounds(entry, variant.launch_bound)
    return entry.module


def _module() -> ir.Module:
    module = ir.Module()
    module.triple, module.data_layout = "nvptx64-nvidia-cuda", nvvm.NVVM().data_layout
    nvvm.add_ir_version(module)
    return module


def link(lto_ir: bytes, capability: tuple[int, int], output: Literal["ptx", "cubin"]) -> bytes:
    """The cubin, or the PTX that it is assembled from."""
    # Without contraction, only an explicit `fma` fuses, so that all variants round alike.
    options = ["-arch=sm_{}{}".format(*capability), "-lto", "-fma=0", *["-ptx"] * (output == "ptx")]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.LTOIR, lto_ir, len(lto_ir), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(getattr(nvjitlink, f"get_linked_{output}_size")(linker))
        getattr(nvjitlink, f"get_linked_{output}")(linker, code)
        return bytes(code)
    finally:
        nvjitlink.destroy(linker)


def empty_ptx() -> str:
    """A module with no code: the quickest proof that NVVM loads, and its header has the release."""
    ptx: bytes = nvvm.compile_ir(str(_module()), arch="compute_75")
    return ptx.decode().strip("\0")


def linker_release() -> tuple[int, int]:
    major, minor = nvjitlink.version()
    return major, minor


def capabilities() -> list[tuple[int, int]]:
    """What this toolkit can compile for, oldest first."""
    return sorted(known for known in nvrtc.get_supported_ccs() if known >= _OLDEST_CAPABILITY)


def _type_of(value: Any, real: str) -> types.Type:
    if isinstance(value, Format):
        return FormatType(value)
    if isinstance(value, Fixed):
        return _type_of(value.value, real)
    if isinstance(value, Small):
        return types.int32
    if not isinstance(value, tuple):
        return getattr(types, real) if isinstance(value, float) else types.int64
    members = [_type_of(member, real) for member in value]
    return types.BaseTuple.from_types(members, type(value))
