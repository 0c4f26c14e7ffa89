"""Sums and maxima over a row: lane by lane, and then across the lanes.

The order of a sum follows from the row's layout alone, so its bits don't depend on the batch.
"""

from numbarope_cpu.layouts import VectorLayout
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.reductions import larger, largest_lane, narrowed_sum
from numbarope_cpu.primitives.rows import Rows
from numbarope_cpu.primitives.vectors import Vector, filled


@njit
def add_block(pending: Rows, block: int, blocks: int, terms: Vector) -> Vector:
    """Add one block of a row to its sum. After the last block, the result is the whole sum.

    Sums of 1, 2, 4... blocks wait in `pending` for a partner, and merge as a counter's bits carry.
    """
    total, level, carries = narrowed_sum(terms), 0, block
    while carries & 1 or (carries and block == blocks - 1):
        if carries & 1:
            total = pending[level, 0] + total
        level, carries = level + 1, carries >> 1
    pending[level, 0] = total
    return total


@njit
def largest(layout: VectorLayout, row: Rows, start: int, stop: int) -> float:
    """The largest magnitude among these columns, or NaN if there is one."""
    magnitudes = filled(layout, 0.0)
    for column in range(start, stop, layout.lanes):
        magnitudes = larger(magnitudes, abs(row[column]))
    return largest_lane(magnitudes)
