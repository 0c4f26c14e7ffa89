"""The pieces of RMSNorm that the row and head kernels share."""

from typing import Any

from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import get, put, scratch_of
from numbarope_cpu.primitives.vectors import fma, rsqrt, sum_lanes, zeros_of
from numbarope_cpu.variants import MAX_GROUP, Tiling

# A lane adds this many terms in a row. Longer running sums would miss the error bound.
_BLOCK_VECTORS = 16


@lru_cache
def scales_of(arithmetic: str) -> Compiled:
    """Makes scratch for one number for each row of a group."""
    return scratch_of(Tiling(arithmetic, MAX_GROUP, MAX_GROUP))


@lru_cache
def inverse_rms_of(tiling: Tiling, add_term: Compiled) -> Compiled:
    """Makes a function that puts `1 / rms` of each of the first `count` rows in `scales`."""
    sum_of_squares = row_sum(tiling, add_term)
    inv_width = 1 / tiling.length

    @njit
    def inverse_rms(source: Any, count: int, eps: float, scales: Any) -> None:
        scales[0, 0] = 1.0
        for row in range(count):
            put(scales, row, sum_of_squares(source, row))
        scales[0, 0] = rsqrt(fma(scales[0, 0], inv_width, eps))

    return inverse_rms


@njit
def add_square(total: Any, source: Any, row: int, column: int) -> Any:
    values = source[row, column]
    return fma(values, values, total)


def row_sum(tiling: Tiling, add_term: Compiled) -> Compiled:
    """Makes `total(operands, row)`, which sums a row's terms in fixed blocks and then pairwise."""
    arithmetic, width, lanes, _ = tiling
    block_width = _BLOCK_VECTORS * lanes
    blocks = -(-width // block_width)
    zeros = zeros_of(arithmetic, lanes)
    block_sums = scratch_of(tiling._replace(length=blocks))

    @njit
    def block_sum(operands: Any, row: int, start: int) -> Any:
        total = zeros()
        stop = start + block_width if start + block_width < width else width
        for column in range(start, stop, lanes):
            total = add_term(total, operands, row, column)
        return sum_lanes(total)

    @njit
    def one_block(operands: Any, row: int) -> Any:
        return block_sum(operands, row, 0)

    @njit
    def many_blocks(operands: Any, row: int) -> Any:
        sums = block_sums()
        for block in range(blocks):
            put(sums, block, block_sum(operands, row, block * block_width))
        count = blocks
        while count > 1:
            kept = (count + 1) >> 1
            for block in range(count - kept):
                put(sums, block, get(sums, block) + get(sums, block + kept))
            count = kept
        return get(sums, 0)

    return one_block if blocks == 1 else many_blocks


@njit
def times_gain(values: Any, gain: Any, column: int) -> Any:
    """`gain` is a weight, as one row, and its offset."""
    weight, weight_offset = gain
    return values * (weight[0, column] + weight_offset)


@njit
def times_one(values: Any, gain: Any, column: int) -> Any:
    return values
