"""The steps of RMSNorm and its gradient, which the row and head kernels share."""

import math
from typing import Any

from numbarope_cpu.kernels.calls import least
from numbarope_cpu.primitives.conversions import rounding_to
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.reductions import SQUARE, narrowed_sum, sum_each
from numbarope_cpu.primitives.rows import skip
from numbarope_cpu.primitives.scratch import scratch_of
from numbarope_cpu.primitives.vectors import filled, fma, polynomial, shift_bits, sqrt, where
from numbarope_cpu.variants import MAX_BUNDLE, Cut, PartVariant, RowVariant

# A lane adds this many terms in a row. Longer running sums would miss the error bound.
_BLOCK_VECTORS = 16
# The fraction's bits, the exponent's bias, and the Taylor terms that bring exp within an epsilon.
_FLOATS = {"float32": (23, 127, 8), "float64": (52, 1023, 14)}
# ln 2 in two parts, the first short enough to multiply exactly.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058e-4


@njit
def sum_of_squares(values: Any, total: Any) -> Any:
    """Lane by lane."""
    return fma(values, values, total)


def row_sum(cut: Cut, add_term: Compiled) -> Compiled:
    """Makes `total(operands, row)`, which sums a row's terms in fixed blocks and then pairwise.

    It calls `add_term(total, operands, row, column)` for each vector, and leaves `SQUARE` lanes.
    """
    arithmetic, width, lanes, _ = cut
    block_width = _BLOCK_VECTORS * lanes
    blocks = -(-width // block_width)
    everywhere = filled(arithmetic, lanes)
    new_waiting = scratch_of(Cut(arithmetic, SQUARE, SQUARE), blocks.bit_length())

    @njit
    def block_sum(operands: Any, row: int, start: int) -> Any:
        total = everywhere(-0.0)
        for column in range(start, least(start + block_width, width), lanes):
            total = add_term(total, operands, row, column)
        return narrowed_sum(total)

    @njit
    def one_block(operands: Any, row: int) -> Any:
        return block_sum(operands, row, 0)

    @njit
    def many_blocks(operands: Any, row: int) -> Any:
        # Sums of 1, 2, 4... blocks wait for a partner, and merge as the bits of a counter carry.
        waiting, depth = new_waiting(), 0
        for block in range(blocks):
            total, carries = block_sum(operands, row, block * block_width), block
            while depth and (carries & 1 or block == blocks - 1):
                depth, carries = depth - 1, carries >> 1
                total = waiting[depth, 0] + total
            waiting[depth, 0] = total
            depth += 1
        return waiting[0, 0]

    return one_block if blocks == 1 else many_blocks


@lru_cache
def bundle_scratch(arithmetic: str) -> tuple[Compiled, Compiled]:
    """Makes scratch for a bundle's sums of squares, and for its inverse RMS."""
    squares, inverses = Cut(arithmetic, SQUARE, SQUARE), Cut(arithmetic, MAX_BUNDLE, SQUARE)
    return scratch_of(squares, MAX_BUNDLE), scratch_of(inverses)


@njit
def inverse_rms(squares: Any, count: int, inv_width: float, eps: float, inverses: Any) -> None:
    """Puts `1 / rms` in `inverses` for the first `count` rows of `squares`."""
    for spare in range(count, (count + SQUARE - 1) & -SQUARE):
        squares[spare, 0] = 1.0
    for first in range(0, count, SQUARE):
        inverses[0, first] = 1.0 / sqrt(fma(sum_each(skip(squares, first)), inv_width, eps))


@lru_cache
def measure_of(cut: Cut) -> Compiled:
    """Makes a function that puts `1 / rms` of each of the first `count` rows in `inverses`."""
    row_squares, (new_squares, _) = row_sum(cut, _add_square), bundle_scratch(cut.arithmetic)
    inv_width = 1 / cut.length

    @njit
    def measure(source: Any, count: int, eps: float, inverses: Any) -> None:
        squares = new_squares()
        for row in range(count):
            squares[row, 0] = row_squares(source, row)
        inverse_rms(squares, count, inv_width, eps, inverses)

    return measure


@njit
def _add_square(total: Any, source: Any, row: int, column: int) -> Any:
    return sum_of_squares(source[row, column], total)


@njit
def load_gain(weight: Any, row: int, column: int) -> Any:
    """`weight` is its rows and their offset. An offset of -0.0 compiles to nothing."""
    rows, offset = weight
    return rows[row, column] + offset


@njit
def unit_gain(weight: Any, row: int, column: int) -> float:
    """Stands for `load_gain` where there is no weight."""
    return 1.0


def before_weight_of(variant: RowVariant | PartVariant) -> Compiled:
    """Makes a function from normalised values to what the gain multiplies."""
    return rounding_to(variant.data.dtype if variant.round_before_weight else None)


def normalize_of(variant: RowVariant | PartVariant) -> Compiled:
    before_weight = before_weight_of(variant)

    @njit
    def normalize(values: Any, inv_rms: float, gain: Any) -> Any:
        return before_weight(values * inv_rms) * gain

    return normalize


@lru_cache
def silu_of(arithmetic: str) -> Compiled:
    fraction, bias, terms = _FLOATS[arithmetic]
    exp_series = polynomial([1 / math.factorial(n) for n in range(terms)])
    # Adding this rounds to an integer, and leaves it in the low bits with an exponent's bias.
    rounder, to_twos, lowest = 1.5 * 2**fraction + bias, 1 / math.log(2), -bias * math.log(2)

    @njit
    def exp(x: Any) -> Any:
        """For x up to 0. A result below the normal range is 0."""
        x = where(x < lowest, lowest, x)
        biased = fma(x, to_twos, rounder)
        twos = biased - rounder
        rest = fma(twos, -_LN2_LOW, fma(twos, -_LN2_HIGH, x))
        return exp_series(rest) * shift_bits(biased, fraction)

    @njit
    def silu(gate: Any) -> tuple[Any, Any]:
        """`gate · sigmoid(gate)` and its slope."""
        # exp(-|gate|) can be subnormal where the result is not, so its root is applied twice.
        root = exp(abs(gate) * -0.5)
        share, rest = where(gate < 0.0, root, 1.0), where(gate < 0.0, 1.0, root)
        total = fma(root, root, 1.0)
        slope = fma(gate * rest, rest / total, 1.0) * share * share / total
        return gate * share * share / total, slope

    return silu


@njit
def input_gradient(normalized: Any, gained: Any, overlap: float, inv_rms: float) -> Any:
    """`gained` is upstream times gain, and `overlap` the row's mean of `gained * normalized`."""
    return fma(normalized, -overlap, gained) * inv_rms
