"""Every private name of torch that numbarope uses. Importing this imports torch."""

import functools
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad


def _find(path: str, otherwise: Any = None) -> Any:
    """What torch has at `path`. If that is gone, only the calls that need it fail, and say why."""
    try:
        return pkgutil.resolve_name(path)
    except (AttributeError, ImportError):
        return otherwise or functools.partial(_missing, path)


def _missing(path: str, *arguments: Any) -> NoReturn:
    raise RuntimeError(
        f"torch {torch.__version__} has no {path.replace(':', '.')}, which numbarope needs for "
        "this call. Upgrade numbarope, or install torch 2.13."
    )


dispatch_modes: Callable[[], int] = _find("torch._C:_len_torch_dispatch_stack")
in_function_mode: Callable[[], bool] = _find("torch._C:_is_torch_function_mode_enabled")
is_jit_tracing: Callable[[], bool] = _find("torch._C:_is_tracing")
inside_transform: Callable[[], bool] = _find("torch._C:_are_functorch_transforms_active")
without_transforms = _find("torch._C:_DisableFuncTorch")
# A gradient that is taken for a lazy zero is only copied.
is_zero_tensor = _find("torch:Tensor._is_zerotensor", otherwise=lambda tensor: True)
has_kernel = _find("torch._C:_dispatch_has_kernel_for_dispatch_key")
tree_map = _find("torch.utils._pytree:tree_map")
FakeTensor = _find("torch._subclasses:FakeTensor")
FunctionalTensorMode = _find("torch._subclasses.functional_tensor:FunctionalTensorMode")
base_in_graph = _find("torch._higher_order_ops.auto_functionalize:get_base")
_is_key_included = _find("torch._C:_dispatch_tls_is_dispatch_key_included")
_PRE_DISPATCH = _find("torch._C:DispatchKey.PreDispatch")
_DispatchMode: Any = _find("torch.utils._python_dispatch:TorchDispatchMode", otherwise=object)
FORWARD_AD, FORWARD_AD_LEVEL = forward_ad, "_current_level"
"""The module and its attribute, which is negative outside forward-mode AD."""

# These only save time, so each may be missing.
increment_versions = getattr(torch._C, "_increment_version", None)
_guards = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
empty_strided_cpu: Any = getattr(_guards, "_empty_strided_cpu", None)
DLPACK_TABLE = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)


def raw_stream_getter() -> Callable[[int], int]:
    """`function(device)` gives the current stream's handle. Only CUDA builds have it.

    `torch.cuda.current_stream` builds a Stream object, which costs more than our launch.
    """
    return torch._C._cuda_getCurrentRawStream


def any_is_dtensor(values: Sequence[Any]) -> bool:
    """There can be none before their module is imported, which takes a second."""
    dtensor = getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)
    if dtensor is not None:
        for value in values:
            if isinstance(value, dtensor):
                return True
    return False


def is_collective(value: Any) -> bool:
    """Whether it is the result of a functional collective, which may still be on its way."""
    return type(value).__name__ == "AsyncCollectiveTensor"


def arrived(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that a functional collective fills, once it has. Others stay as they are."""
    if not is_collective(tensor):
        return tensor
    tensor.trigger_wait()  # type: ignore[attr-defined]
    return tensor.elem  # type: ignore[attr-defined, no-any-return]


def current_value(tensor: torch.Tensor) -> torch.Tensor:
    """What a tensor stands for in a graph that is being freed of in-place changes.

    After such a change that is a new tensor, whose start and strides its wrapper does not show.
    """
    unwrap = getattr(tensor, "from_functional", None)
    return unwrap() if unwrap else tensor


def from_its_symbols(number: Any) -> Any:
    """The same symbolic integer, which a graph now works out from its formula alone."""
    if not isinstance(number, torch.SymInt):
        return number
    formula, shapes = number.node.expr, number.node.shape_env
    symbols = {each: shapes.create_symintnode(each, hint=None) for each in formula.free_symbols}
    # The tracer can do this itself, but keeps only two factors of a longer product.
    arithmetic = _find("torch.utils._sympy.reference:PythonReferenceAnalysis")
    return _find("torch.utils._sympy.interp:sympy_interp")(arithmetic, symbols, formula)


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def in_forward_ad() -> bool:
    try:
        return forward_ad._current_level >= 0
    except AttributeError:
        _missing("torch.autograd.forward_ad:_current_level")


def tracing_before_dispatch() -> bool:
    """`make_fx(pre_dispatch=True)` keeps its mode off the usual stack, and adds a function mode."""
    return in_function_mode() and bool(_is_key_included(_PRE_DISPATCH))


def recording() -> bool:
    """Whether torch.compile, torch.export or a dispatch mode expects to see every op."""
    # `is_compiling` would also be true in other threads, which are recording nothing.
    return torch.compiler.is_dynamo_compiling() or dispatch_modes() > 0 or tracing_before_dispatch()


def members(module: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """A module's own parameters, buffers and children, with those that are None or repeated."""
    return module._parameters, module._buffers, module._modules


def weight_of(module: Any) -> Any:
    """`module.weight`, without the microsecond that `Module.__getattr__` takes."""
    weight = module._parameters.get("weight")
    return module.weight if weight is None else weight


def child_of(module: Any, name: str) -> Any:
    """Likewise for a child."""
    child = module._modules.get(name)
    return getattr(module, name) if child is None else child


def pre_hooks(module: Any) -> Any:
    """A module's hooks, if all of them are plain forward pre-hooks, and otherwise None."""
    if (
        module._forward_hooks
        or module._forward_pre_hooks_with_kwargs
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch.nn.modules.module._has_any_global_hook()  # type: ignore[no-untyped-call]
    ):
        return None
    return tuple(module._forward_pre_hooks.values())


def has_hooks(module: Any) -> bool:
    hooks = pre_hooks(module)
    return hooks is None or len(hooks) > 0


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


class EagerDispatchMode(_DispatchMode):  # type: ignore[misc]
    """A mode that does not import the compiler, which takes seconds, only to switch it off."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False
