"""Every private name of torch that numbarope uses. Importing this imports torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import _subclasses
from torch.autograd import forward_ad
from torch.utils import _pytree

dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
inside_transform = torch._C._are_functorch_transforms_active
is_zero_tensor = torch.Tensor._is_zerotensor
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
tree_map = _pytree.tree_map
FakeTensor = _subclasses.FakeTensor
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


def version_of(tensor: torch.Tensor) -> int:
    return tensor._version


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def recording() -> bool:
    """Whether torch.compile, torch.export or a dispatch mode expects to see every op."""
    # `is_compiling` would also be true in other threads, which are recording nothing.
    return torch.compiler.is_dynamo_compiling() or dispatch_modes() > 0


def has_hooks(module: Any) -> Any:
    return (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch.nn.modules.module._has_any_global_hook()  # type: ignore[no-untyped-call]
    )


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
