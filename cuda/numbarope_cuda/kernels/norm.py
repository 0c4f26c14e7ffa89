"""RMSNorm, the gate and their gradients, on the values that one thread holds."""

import functools
import math
from collections.abc import Callable

import numpy as np

from numbarope_cuda.kernels.reduce import team_sum
from numbarope_cuda.params import Line, Norm
from numbarope_cuda.primitives.formats import narrow, widen
from numbarope_cuda.primitives.indexing import Vectors
from numbarope_cuda.primitives.lanes import by_lane
from numbarope_cuda.primitives.memory import load
from numbarope_cuda.primitives.scalars import power_of_two, reciprocal, rsqrt
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values, dot, fma

_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.4286068203094173e-06
"""They sum to ln 2. The first is so short that its product with an exponent is exact."""


@device_function
def sum_of_squares(values: Values) -> float:
    squares: float = dot(values, values)
    return squares


@device_function
def inverse_rms(squares: float, norm: Norm, call: int) -> float:
    """From this thread's part of the sum of squares. `call` is that of `team_sum`."""
    inv_rms: float = rsqrt(fma(team_sum(squares, norm.team, call), norm.inv_width, norm.eps))
    return inv_rms


@device_function
def gain_of(weight: Values, norm: Norm) -> Values:
    return widen(weight) + norm.weight_offset


@device_function
def load_gain(weight: Line, vectors: Vectors, norm: Norm) -> Values:
    return gain_of(load(weight, vectors), norm)


@device_function
def before_weight(normalized: Values, norm: Norm) -> Values:
    """What the gain multiplies."""
    return widen(narrow(norm.data, normalized)) if norm.round_before_weight else normalized


@device_function
def normalize(values: Values, inv_rms: float, gain: Values, norm: Norm) -> Values:
    return before_weight(values * inv_rms, norm) * gain


@device_function
def mean_overlap(overlap: float, norm: Norm) -> float:
    """From this thread's `dot(gained, normalized)`. It follows the line's `inverse_rms`."""
    return team_sum(overlap, norm.team, 1) * norm.inv_width


@device_function
def input_gradient(normalized: Values, gained: Values, overlap: float, inv_rms: float) -> Values:
    """`gained` is upstream times gain, and `overlap` the line's mean of `gained * normalized`."""
    return fma(normalized, -overlap, gained) * inv_rms


@functools.cache
def _decay_in(arithmetic: str) -> Callable[[float], float]:
    real = np.dtype(arithmetic).type
    # Within ln 2 / 2 of zero, this many terms of Taylor's series leave under half an ulp.
    count = 14 if arithmetic == "float64" else 8
    terms = tuple(real(1 / math.factorial(n)) for n in reversed(range(count)))
    vanishing = real((1 - np.finfo(real).minexp) * math.log(2))
    log2_e, ln2_high, ln2_low = real(1 / math.log(2)), real(_LN2_HIGH), real(_LN2_LOW)
    half = real(0.5)

    @device_function
    def decay(size: float) -> float:
        """`exp(-size)`, as a power of two times the exponential of a small rest."""
        size = size if size < vanishing else vanishing
        halvings = np.int32(fma(size, log2_e, half))
        rest = fma(real(halvings), ln2_low, fma(real(halvings), ln2_high, -size))
        series = terms[0]
        for term in range(1, count):
            series = fma(series, rest, terms[term])
        result: float = series * power_of_two(series, -halvings)
        return result

    return decay


@by_lane
def silu(arithmetic: str) -> Callable[[float], tuple[float, float]]:
    """`gate * sigmoid(gate)`, and its slope."""
    real, decay = np.dtype(arithmetic).type, _decay_in(arithmetic)
    one, half = real(1), real(0.5)

    @device_function
    def of_one(gate: float) -> tuple[float, float]:
        # exp(-|gate|) is subnormal long before its product with the gate is, so it comes in halves.
        root = decay(abs(gate) * half)
        high = reciprocal(fma(root, root, one))
        if gate < 0:
            value = gate * root * (root * high)
            return value, fma(gate, high, one) * root * (root * high)
        value = gate * high
        return value, fma(value * root, root, one) * high

    return of_one


@by_lane
def sigmoid(arithmetic: str) -> Callable[[float], tuple[float, float]]:
    """`1 / (1 + exp(-gate))`, and its slope."""
    one, decay = np.dtype(arithmetic).type(1), _decay_in(arithmetic)

    @device_function
    def of_one(gate: float) -> tuple[float, float]:
        small = decay(abs(gate)) if gate == gate else gate
        high = reciprocal(small + one)
        return small * high if gate < 0 else high, small * high * high

    return of_one
