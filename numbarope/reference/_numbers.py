"""Between the caller's dtypes and float64."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbarope._arrays import to_numpy

Exact = NDArray[np.float64]

SMALLEST_SCALE = 2.0**-126
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
"""The dtypes that saturate, and where."""

# For each float dtype: the bits after the point, and the exponent of its smallest normal number.
_FORMATS = {
    "float8_e4m3fn": (3, -6),
    "float8_e5m2": (2, -14),
    "float16": (10, -14),
    "bfloat16": (7, -126),
    "float32": (23, -126),
    "float64": (52, -1022),
}


@np.errstate(all="ignore")
def exact(array: Any) -> Exact:
    return to_numpy(array).astype(np.float64)


def dtype_of(data: Any) -> np.dtype[Any]:
    """Integers count as float64."""
    dtype = to_numpy(data).dtype
    return dtype if dtype.name in _FORMATS else np.dtype(np.float64)


def dtype_name(dtype: Any) -> str:
    """Of a string, or of a dtype or scalar type from any array library."""
    return str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")


def spacing(values: Exact, dtype: str) -> Exact:
    """The distance between neighbouring numbers of `dtype`, at each value."""
    if dtype == "int8":
        return np.ones_like(values)
    bits, lowest = _FORMATS[dtype]
    _, exponent = np.frexp(np.fmax(np.abs(values), 2.0**lowest))
    return np.asarray(np.ldexp(1.0, exponent - 1 - bits))


@np.errstate(all="ignore")
def nearest(values: Exact, dtype: str) -> Exact:
    """The nearest values that `dtype` has the digits for, with ties to even and no overflow."""
    step = spacing(values, dtype)
    return np.asarray(np.rint(values / step) * step)


def saturated(values: Exact, dtype: str) -> Exact:
    largest = LARGEST.get(dtype, np.inf)
    return np.asarray(np.clip(values, -largest, largest))


@np.errstate(all="ignore")
def stored(values: Exact, like: Any) -> Exact:
    """What an array such as `like` would hold. `astype` alone rounds twice on the way to some."""
    dtype = dtype_of(like)
    return exact(nearest(saturated(values, dtype.name), dtype.name).astype(dtype))


@np.errstate(all="ignore")
def as_arithmetic(array: Any, like: Any) -> Exact:
    """Weights, scales and tables count as rounded to float32, unless the data is float64."""
    arithmetic = np.float64 if dtype_of(like).name == "float64" else np.float32
    return exact(to_numpy(array).astype(arithmetic))
