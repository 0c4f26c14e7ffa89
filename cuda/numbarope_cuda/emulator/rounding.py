"""Correctly rounded arithmetic that NumPy lacks.

It rests on rounding to odd: a float64 whose last bit is set whenever it is inexact can be rounded
again to a narrower format with the same result as rounding the exact value once.
"""

import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np

from numbarope_cuda.emulator.table import Array

TO_INTEGER: dict[str, Callable[[Array], Array]] = {
    "rn": np.rint,
    "rz": np.trunc,
    "rm": np.floor,
    "rp": np.ceil,
}
# Significant bits, and the exponent of the largest power of two.
_FORMATS = {"f16": (11, 15), "bf16": (8, 127), "f32": (24, 127), "f64": (53, 1023)}
# Bits after the point, the exponent of the smallest normal number, and the largest finite code.
_FLOAT8 = {"e4m3": (3, -6, 0x7E), "e5m2": (2, -14, 0x7B)}


def unit_in_last_place(value: Array, kind: str) -> Array:
    precision, highest = _FORMATS[kind]
    unit: Array = np.ldexp(1.0, np.maximum(np.frexp(value)[1], 2 - highest) - precision)
    return unit


def round_to(value: Array, kind: str, mode: str) -> Array:
    """Float64 values, rounded to ones that a cast to `kind` keeps or turns into infinity."""
    unit = unit_in_last_place(value, kind)
    rounded: Array = TO_INTEGER[mode](value / unit) * unit
    if mode == "rn":
        return rounded
    precision, highest = _FORMATS[kind]
    largest = math.ldexp(2 - 2.0 ** (1 - precision), highest)
    limits = (-np.inf if mode == "rm" else -largest, np.inf if mode == "rp" else largest)
    return np.where(np.isinf(value), value, np.clip(rounded, *limits))


def float8_bits(value: Array, kind: str) -> Array:
    """The nearest finite float8, with ties to even. NaN becomes all ones but the sign."""
    fraction_bits, lowest, largest = _FLOAT8[kind]
    size = np.abs(value)
    exponent = np.frexp(np.maximum(size, 2.0**lowest))[1] - 1
    # Codes count up through the values, so a carry out of the fraction lands in the exponent.
    code = (exponent - lowest << fraction_bits) + np.rint(np.ldexp(size, fraction_bits - exponent))
    signed = np.minimum(code, largest) + 0x80 * np.signbit(value)
    return np.where(np.isnan(value), 0x7F, signed).astype(np.uint8)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum and, exactly, what it lost (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def odd_sum(a: Array, b: Array) -> Array:
    """`a + b` in float64, rounded to odd."""
    total, error = two_sum(a, b)
    adjust = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
    return np.where(adjust, np.nextafter(total, np.copysign(np.inf, error)), total)


def fma32(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a, b, dtype=np.float64)  # exact
    total = product + c
    result: Array = total.astype(np.float32)
    # Rounding twice goes wrong only where the first lands halfway between two float32 values.
    if np.count_nonzero((total.view(np.int64) & 0x0FFFFFFF == 0) & (result != total)):
        return odd_sum(product, c.astype(np.float64)).astype(np.float32)
    return result


def fma64(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation, or rational arithmetic where it could leave the range."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, sum_error = two_sum(c, product)
    result: Array = total + odd_sum(sum_error, product_error)
    safe = _is_moderate(a) & _is_moderate(b) & (np.abs(c) < 2.0**900)
    if safe.all():
        return result
    a, b, c = np.broadcast_arrays(a, b, c)
    finite = np.isfinite(a) & np.isfinite(b)
    result = np.where(safe, result, np.where(finite & np.isinf(c), c, total))
    for index in np.flatnonzero(~safe & finite & np.isfinite(c) & (a != 0) & (b != 0)):
        exact = Fraction(a[index]) * Fraction(b[index]) + Fraction(c[index])
        try:
            result[index] = float(exact)
        except OverflowError:
            result[index] = np.inf if exact > 0 else -np.inf
    return result


def _halves(value: Array) -> tuple[Array, Array]:
    """Two parts of at most 26 bits, whose products are exact (Veltkamp)."""
    scaled = value * (2.0**27 + 1)
    high = scaled - (scaled - value)
    return high, value - high


def _is_moderate(value: Array) -> Array:
    size = np.abs(value)
    moderate: Array = (size > 2.0**-400) & (size < 2.0**400)
    return moderate
