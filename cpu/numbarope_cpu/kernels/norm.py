"""RMSNorm, the gate and their gradients, a vector at a time."""

import math
from typing import NamedTuple

from numbarope_cpu.kernels.indexing import least
from numbarope_cpu.kernels.reduce import add_block
from numbarope_cpu.layouts import VectorLayout
from numbarope_cpu.primitives.conversions import rounded
from numbarope_cpu.primitives.fixed import fixed
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.reductions import SQUARE, narrowed_sum, sum_each, sum_lanes
from numbarope_cpu.primitives.rows import Rows, repeated, skip
from numbarope_cpu.primitives.scratch import new_sums, number_at
from numbarope_cpu.primitives.vectors import (
    ByDtype,
    Vector,
    constant,
    filled,
    fma,
    polynomial,
    power_of_two,
    sqrt,
    where,
)

# This many terms of Taylor's series bring exp within an epsilon.
_EXP_SERIES = fixed(ByDtype(*([1 / math.factorial(n) for n in range(terms)] for terms in (8, 14))))
# Adding this rounds to an integer, and leaves it in the low bits with an exponent's bias.
_ROUNDER = fixed(ByDtype(1.5 * 2**23 + 127, 1.5 * 2**52 + 1023))
_LEAST_EXPONENT = fixed(ByDtype(-127 * math.log(2), -1023 * math.log(2)))
_LOG2_E = 1 / math.log(2)
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4
"""They sum to ln 2. The first is so short that its product with an exponent is exact."""


class Weight(NamedTuple):
    rows: Rows
    offset: float
    """1 without a weight, which reads as zeros. An offset of -0.0 compiles to nothing."""


@njit
def sum_of_squares(values: Vector, total: Vector) -> Vector:
    """Lane by lane."""
    return fma(values, values, total)


@njit
def row_squares(layout: VectorLayout, row: Rows) -> Vector:
    """The sum of squares of a whole row, spread over `SQUARE` lanes."""
    pending, total = new_sums(layout), narrowed_sum(filled(layout, 0.0))
    for block in range(layout.blocks):
        start, squares = block * layout.block, filled(layout, -0.0)
        for column in range(start, least(start + layout.block, layout.length), layout.lanes):
            squares = sum_of_squares(row[column], squares)
        total = add_block(pending, block, layout.blocks, squares)
    return total


@njit
def inverse_rms(squares: Rows, count: int, inv_width: float, eps: float, inverses: Rows) -> None:
    """Write that of `count` rows. One transposing sum and one square root serve `SQUARE` rows."""
    for spare in range(count, (count + SQUARE - 1) & -SQUARE):
        squares[spare, 0] = 1.0
    for first in range(0, count, SQUARE):
        inverses[first] = 1.0 / sqrt(fma(sum_each(skip(squares, first)), inv_width, eps))


@njit
def one_inverse_rms(layout: VectorLayout, squares: Vector, inv_width: float, eps: float) -> float:
    """That of a single sum of squares, which can't wait for a batch."""
    sums = new_sums(layout)
    sums[0] = squares
    inverse_rms(sums, 1, inv_width, eps, skip(sums, SQUARE))
    return number_at(skip(sums, SQUARE), 0)


@njit
def load_gain(weight: Weight, row: int, column: int) -> Vector:
    return weight.rows[row, column] + weight.offset


@njit
def widen_gain(layout: VectorLayout, weight: Weight, gain: Rows) -> Weight:
    """The same weight for every row, from scratch, where it needs no conversion and no offset."""
    for column in range(0, layout.length, layout.lanes):
        gain[column] = load_gain(weight, 0, column)
    return Weight(repeated(gain), -0.0)


@njit
def normalize(values: Vector, inv_rms: float, gain: Vector, rounding: str | None) -> Vector:
    return rounded(values * inv_rms, rounding) * gain


@njit
def mean_overlap(
    layout: VectorLayout, source: Rows, upstream: Rows, weight: Weight, row: int, inv_rms: float
) -> float:
    """The row's mean of `gained * normalized`, where `gained` is upstream times gain."""
    pending, total = new_sums(layout), narrowed_sum(filled(layout, 0.0))
    for block in range(layout.blocks):
        start, overlap = block * layout.block, filled(layout, -0.0)
        for column in range(start, least(start + layout.block, layout.length), layout.lanes):
            gained = upstream[row, column] * load_gain(weight, row, column)
            overlap = fma(gained, source[row, column] * inv_rms, overlap)
        total = add_block(pending, block, layout.blocks, overlap)
    return sum_lanes(total) * layout.inv_length


@njit
def input_gradient(normalized: Vector, gained: Vector, overlap: float, inv_rms: float) -> Vector:
    """`overlap` is the row's `mean_overlap`."""
    return fma(normalized, -overlap, gained) * inv_rms


@njit
def clear_partials(layout: VectorLayout, partials: Rows, count: int) -> None:
    for row in range(count):
        for column in range(0, layout.length, layout.lanes):
            partials[row, column] = 0.0


@njit
def decay(size: Vector) -> Vector:
    """`exp(-size)`, as a power of two times the exponential of a small rest. It may flush to 0."""
    least_exponent, rounder = constant(size, _LEAST_EXPONENT), constant(size, _ROUNDER)
    x = where(-size < least_exponent, least_exponent, -size)
    biased = fma(x, _LOG2_E, rounder)
    twos = biased - rounder
    rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, x))
    return polynomial(rest, _EXP_SERIES) * power_of_two(biased)


@njit
def silu(gate: Vector) -> tuple[Vector, Vector]:
    """`gate * sigmoid(gate)`, and its slope."""
    # exp(-|gate|) is subnormal long before its product with the gate is, so it comes in halves.
    root = decay(abs(gate) * 0.5)
    own, rest = where(gate < 0.0, root, 1.0), where(gate < 0.0, 1.0, root)
    total = fma(root, root, 1.0)
    slope = fma(gate * rest, rest / total, 1.0) * own * own / total
    return gate * own * own / total, slope


@njit
def sigmoid(gate: Vector) -> tuple[Vector, Vector]:
    """`1 / (1 + exp(-gate))`, and its slope."""
    small = decay(abs(gate))
    high = 1.0 / (small + 1.0)
    return where(gate < 0.0, small * high, high), small * high * high
