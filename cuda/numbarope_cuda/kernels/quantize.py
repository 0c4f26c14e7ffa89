"""Dividing results by a scale that is given, or that follows from their largest magnitude."""

import math

import numpy as np

from numbarope_cuda.params import Scale
from numbarope_cuda.primitives.memory import load_float32
from numbarope_cuda.primitives.scalars import larger, like, reciprocal
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values, fma, unless_nan

_SMALLEST_SCALE = np.finfo(np.float32).smallest_normal
_LARGEST_INVERSE = np.finfo(np.float32).max


@device_function
def load_scale(scale: Scale, head: int) -> float:
    if scale.in_memory:
        number: float = like(scale.number, load_float32(scale.address + head * scale.stride, True))
        return number
    return scale.number


@device_function
def scale_of(magnitude: float, limit: float) -> float:
    """The float32 that takes `magnitude` to `limit`, in the dtype of the arithmetic."""
    scale: float = like(limit, larger(np.float32(magnitude / limit), _SMALLEST_SCALE))
    return scale


@device_function
def quantize(values: Values, scale: float) -> Values:
    """`values / scale`, which the store then rounds.

    A division takes a GPU ten instructions. The product with the inverse, corrected by its
    remainder, takes half as many, and is as exact where the quotient is a tie.
    """
    # Neither the reciprocal's argument nor its result may be subnormal.
    nearer_one = like(scale, 2.0**-24) if scale > like(scale, 1) else like(scale, 2.0**24)
    inverse = reciprocal(scale * nearer_one) * nearer_one
    if inverse == like(scale, math.inf):  # Or zero would give NaN.
        inverse = like(scale, _LARGEST_INVERSE)
    rough = values * inverse
    excess = fma(rough, scale, -values)
    return unless_nan(fma(excess, -inverse, rough), rough)  # Infinity has no remainder.
