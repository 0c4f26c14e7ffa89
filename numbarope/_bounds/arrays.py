"""Explicit copies of arrays: between NumPy and the other kinds, and onto a cache line."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from numbarope._arrays import to_numpy
from numbarope._arrays.numpy import aligned_empty

Array = NDArray[Any]


def as_numpy(array: Any) -> Array:
    """An array of any kind on the host, in its own dtype. It may be a view."""
    if hasattr(array, "detach"):
        return to_numpy(array.detach().cpu().resolve_conj().resolve_neg())
    if hasattr(array, "copy_to_host"):
        return np.asarray(array.copy_to_host())
    if type(array).__module__.startswith("cupy"):
        return np.asarray(array.get())
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        return to_numpy(array)
    return np.asarray(array)


def to_torch(array: Array) -> Any:
    """A tensor on the same memory."""
    import torch

    if array.dtype.type.__module__ == ml_dtypes.__name__:
        bits = torch.from_numpy(array.view(f"i{array.itemsize}"))
        return bits.view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def aligned_copy(array: Array) -> Array:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def is_array(value: object) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")
