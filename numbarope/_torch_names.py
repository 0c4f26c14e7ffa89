"""Every private name of torch that numbarope uses. Importing this imports torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

dispatch_modes = torch._C._len_torch_dispatch_stack
is_jit_tracing = torch._C._is_tracing
inside_transform = torch._C._are_functorch_transforms_active
is_zero_tensor = torch.Tensor._is_zerotensor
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
