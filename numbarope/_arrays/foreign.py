"""Host arrays of other libraries, such as JAX. A call runs on NumPy's views of them."""

import contextlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbarope._arrays import dlpack
from numbarope._arrays.adapter import ArrayInfo
from numbarope._arrays.numpy import NumPyAdapter

_NUMPY_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__")


class ForeignAdapter(NumPyAdapter):
    """What the reference and a Rotary see of these arrays."""

    def info(self, name: str, array: Any) -> ArrayInfo:
        return super().info(name, readable(name, array))

    def dtype_and_shape(self, array: Any) -> tuple[str, tuple[int, ...]]:
        return super().dtype_and_shape(self.to_numpy(array))

    def split_complex(self, array: Any) -> tuple[NDArray[Any], NDArray[Any]]:
        return super().split_complex(self.to_numpy(array))

    def to_numpy(self, array: Any) -> NDArray[Any]:
        return readable("The argument", array)


def can_be_viewed(value: Any) -> bool:
    """Whether it has one of the protocols, and is not for the CUDA backend."""
    if isinstance(value, np.generic | type):
        return False
    if hasattr(value, "__dlpack__"):
        # Asked first, as JAX takes 100 µs to deny the CUDA interface. `readable` reports a failure.
        with contextlib.suppress(Exception):
            if value.__dlpack_device__()[0] == dlpack.CPU:
                return True
    elif not _speaks_numpy(value):
        return False
    return not hasattr(value, "__cuda_array_interface__")


def _speaks_numpy(value: Any) -> bool:
    if any(hasattr(value, name) for name in _NUMPY_PROTOCOLS):
        return True
    try:
        return not isinstance(value, bytes) and memoryview(value) is not None
    except TypeError:
        return False


def readable(name: str, array: Any) -> NDArray[Any]:
    _check_is_on_host(name, array)
    if hasattr(array, "__dlpack__"):
        # DLPack never copies unasked, as `__array__` may, but it can't describe every array.
        with contextlib.suppress(*[BufferError] * _speaks_numpy(array)):
            return dlpack.imported(array)
    return np.asarray(array)


def writable(name: str, array: Any) -> NDArray[Any]:
    """NumPy's protocols are asked first, since an old DLPack can't say what is immutable."""
    _check_is_on_host(name, array)
    view = np.asarray(array) if _speaks_numpy(array) else dlpack.imported(array)
    # A view is the same each time, and a copy is not.
    is_copy = _speaks_numpy(array) and view.size and not np.may_share_memory(view, array)
    if is_copy or not view.flags.writeable:
        raise ValueError(
            f"{name} is a {type(array).__name__}, which is immutable or lends its memory "
            "read-only; expected an array that can be written, such as NumPy's."
        )
    return view


def _check_is_on_host(name: str, array: Any) -> None:
    if isinstance(array, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise TypeError(
            f"{name} is traced by jax.jit, jax.vmap or jax.grad, and has no memory yet. Call the "
            "op outside them, or through jax.pure_callback, as in "
            "jax.pure_callback(numbarope.rms_norm, jax.ShapeDtypeStruct(x.shape, x.dtype), x)."
        )
    if hasattr(array, "__dlpack_device__"):
        try:
            device = array.__dlpack_device__()[0]
        except BufferError as error:
            raise TypeError(f"{name} is not in one device's memory: {error}") from None
        if device not in (dlpack.CPU, dlpack.PINNED):
            raise TypeError(
                f"{name} is a {type(array).__name__} on DLPack device type {int(device)}; expected "
                "an array on the host, or a torch, CuPy or Numba array on a CUDA device. For an "
                f"NVIDIA GPU, pass cupy.from_dlpack({name}) or torch.from_dlpack({name})."
            )


def like(first: Any, result: NDArray[Any] | None) -> Any:
    """The array API standard is the one way to make an array of a library that we don't know."""
    if result is None or not hasattr(first, "__array_namespace__"):
        return result
    library = first.__array_namespace__()
    if hasattr(library, "from_dlpack"):
        return library.from_dlpack(dlpack.exportable(result))
    return library.asarray(result)
