"""The backward step of RMSNorm, which the row and head backward kernels share."""

from typing import Any

from numbarope_cpu.arguments import ABSENT, Array, Call
from numbarope_cpu.kernels.calls import locate
from numbarope_cpu.kernels.norm import add_square, inverse_rms_of, row_sum, scales_of
from numbarope_cpu.primitives.jit import Compiled, njit
from numbarope_cpu.primitives.rows import get, prefetch, rounding_to, rows_of
from numbarope_cpu.primitives.vectors import fma
from numbarope_cpu.variants import Format, Variant, group_of


def norm_backward_of(variant: Variant, gained: Compiled, has_residual: bool) -> Compiled:
    """Makes a function that writes the gradients of a group of rows.

    With `n = x / rms` and `g = upstream · gain`, the input's gradient is
    `(g − n · mean(g · n)) / rms`, and the weight's is the sum of `upstream · n` over rows.
    """
    arithmetic, width, lanes, _ = variant.tiling
    ahead, inv_width = group_of(variant), 1 / width
    new_scales, inverse_rms = scales_of(arithmetic), inverse_rms_of(variant.tiling, add_square)
    rounded = rounding_to(variant.data.dtype if variant.round_before_weight else None)

    @njit
    def add_product(total: Any, operands: Any, row: int, column: int) -> Any:
        source, scale, upstream, gain = operands
        return fma(gained(upstream[row, column], gain, column), source[row, column] * scale, total)

    projection = row_sum(variant.tiling, add_product)

    @njit
    def norm_backward(
        count: int,
        eps: float,
        source: Any,
        upstream: Any,
        gain: Any,
        residual: Any,
        target: Any,
        partial: Any,
    ) -> None:
        sums, wanted = partial
        scales = new_scales()
        inverse_rms(source, count, eps, scales)
        for row in range(count):
            scale = get(scales, row)
            mean = projection((source, scale, upstream, gain), row) * inv_width
            for column in range(0, width, lanes):
                prefetch(source, row + ahead, column)
                prefetch(upstream, row + ahead, column)
                normalized, incoming = source[row, column] * scale, upstream[row, column]
                outgoing = fma(normalized, -mean, gained(incoming, gain, column)) * scale
                target[row, column] = outgoing + residual[row, column] if has_residual else outgoing
                if wanted:
                    sums[0, column] = fma(incoming, rounded(normalized), sums[0, column])

    return norm_backward


def partials_of(variant: Variant) -> tuple[Compiled, Compiled]:
    """Makes `partial_at`, for a share's weight gradient and whether it exists, and `clear`."""
    arithmetic, width, lanes, _ = variant.tiling
    rows = rows_of(Format(arithmetic, dense=True), variant.tiling)

    @njit
    def partial_at(addresses: int, partials: Array, share: int) -> Any:
        return rows(
            locate(addresses, partials, 0, 0, share), 0, 0, False
        ), partials.address != ABSENT

    @njit
    def clear(partial: Any) -> None:
        sums, wanted = partial
        if wanted:
            for column in range(0, width, lanes):
                sums[0, column] = 0.0

    return partial_at, clear


@njit
def share_of(call: Call, share: int, total: int) -> tuple[int, int]:
    """The rows or tokens of one share. They depend on shapes alone, not on threads."""
    return share * total // call.units, (share + 1) * total // call.units
