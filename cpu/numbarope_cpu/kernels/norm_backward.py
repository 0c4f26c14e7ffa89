"""The backward pass of RMSNorm, which the row and head backward kernels share."""

from typing import Any

from numbarope_cpu.kernels.norm import (
    before_weight_of,
    bundle_scratch,
    input_gradient,
    load_gain,
    measure_of,
    row_sum,
    unit_gain,
)
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.reductions import sum_lanes
from numbarope_cpu.primitives.rows import Place, rows_of
from numbarope_cpu.primitives.scratch import get
from numbarope_cpu.primitives.vectors import fma
from numbarope_cpu.variants import Cut, Format, PartVariant, RowVariant


def norm_backward_of(variant: RowVariant | PartVariant, store: Compiled) -> Compiled:
    """Makes a function that works out the gradients of a bundle of rows.

    It calls `store(outputs, row, column, gradient, norm)` for each vector, and adds the weight's
    gradient to `partial`, which is some rows and whether they exist.
    """
    arithmetic, width, lanes, _ = variant.cut
    inv_width, measure, (_, new_inverses) = (
        1 / width,
        measure_of(variant.cut),
        bundle_scratch(arithmetic),
    )
    before_weight, gain_at = before_weight_of(variant), load_gain if variant.weight else unit_gain

    @njit
    def add_overlap(total: Any, operands: Any, row: int, column: int) -> Any:
        source, inv_rms, upstream, weight = operands
        gained = upstream[row, column] * gain_at(weight, row, column)
        return fma(gained, source[row, column] * inv_rms, total)

    row_overlap = row_sum(variant.cut, add_overlap)

    @njit
    def norm_backward(
        count: int, eps: float, source: Any, upstream: Any, weight: Any, outputs: Any, partial: Any
    ) -> None:
        sums, wanted = partial
        inverses = new_inverses()
        measure(source, count, eps, inverses)
        for row in range(count):
            inv_rms = get(inverses, row)
            overlap = sum_lanes(row_overlap((source, inv_rms, upstream, weight), row)) * inv_width
            for column in range(0, width, lanes):
                normalized, incoming = source[row, column] * inv_rms, upstream[row, column]
                gain, weighed = gain_at(weight, row, column), before_weight(normalized)
                gradient = input_gradient(normalized, incoming * gain, overlap, inv_rms)
                store(outputs, row, column, gradient, weighed * gain)
                if wanted:
                    sums[row, column] = fma(incoming, weighed, sums[row, column])

    return norm_backward


@lru_cache
def partials_of(cut: Cut) -> tuple[Compiled, Compiled]:
    """Makes `partial_at`, from a place to rows of partial gradients and whether they exist.

    The second function sets the first `count` of them to zero.
    """
    arithmetic, width, lanes, _ = cut
    rows = rows_of(Format(arithmetic, dense=True), cut)

    @njit
    def partial_at(place: Place, offset: int) -> Any:
        address, stride, step, _ = place
        return rows((address + offset, stride, step, 0)), address != 0

    @njit
    def clear(partial: Any, count: int) -> None:
        sums, wanted = partial
        for row in range(count if wanted else 0):
            for column in range(0, width, lanes):
                sums[row, column] = 0.0

    return partial_at, clear
