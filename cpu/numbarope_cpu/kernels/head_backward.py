"""The gradients of the head kernel: the inverse turn, then the norm's backward step."""

from typing import Any

from numbarope_cpu.arguments import Call
from numbarope_cpu.kernels.calls import Kernel, kernel_of, least
from numbarope_cpu.kernels.head import transform_of
from numbarope_cpu.kernels.norm import times_gain
from numbarope_cpu.kernels.norm_backward import norm_backward_of, partials_of, share_of
from numbarope_cpu.kernels.tiles import Run, gains_of, part_at, prefetcher, read_job, runs_of, walk
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.rows import every, scratch_of, skip
from numbarope_cpu.variants import HeadVariant, group_of


def build(variant: HeadVariant) -> Kernel:
    group = group_of(variant)
    rows_at = runs_of(variant.data, variant.tiling)
    new_gains, new_turned = scratch_of(variant.tiling, 2), scratch_of(variant.tiling, group)
    fill_gains = gains_of(variant.weights, variant.tiling)
    turn_back = transform_of(variant, norm=False)
    norm_backward = norm_backward_of(variant, times_gain, has_residual=False)
    fetch_ahead = prefetcher(variant.tiling, group)
    partial_at, clear = partials_of(variant)

    @njit
    def visit(
        call: Call, addresses: int, index: int, run: Run, cos: Any, sin: Any, state: Any
    ) -> None:
        gains, share = state
        part, gain, turned = part_at(call, index), every(gains, index, 0), new_turned()
        source = rows_at(addresses, part, part.source, run, False)
        upstream = rows_at(addresses, part, part.upstream, run, False)
        target = rows_at(addresses, part, part.target, run, call.streaming)
        partial = partial_at(addresses, part.partials, share)
        for start in range(0, run.length, group):
            count = least(group, run.length - start)
            incoming, c, s = skip(upstream, start), skip(cos, start), skip(sin, start)
            for row in range(count):
                fetch_ahead(part, part.upstream, upstream, run, start + row)
                fetch_ahead(part, part.source, source, run, start + row)
                turn_back(incoming, turned, row, 1.0, gain, c, s)
            # The gain holds its offset already, and adding -0.0 compiles to nothing.
            x, dx = skip(source, start), skip(target, start)
            norm_backward(count, call.eps, x, turned, (gain, -0.0), None, dx, partial)

    walk_tokens = walk(variant, visit)

    @njit
    def work(call: Call, addresses: int, first_share: int, last_share: int) -> None:
        job, gains = read_job(call.job), new_gains()
        fill_gains(call, addresses, gains)
        for share in range(first_share, last_share):
            for index in range(job.parts):
                clear(partial_at(addresses, part_at(call, index).partials, share))
            first, last = share_of(call, share, job.batch * job.tokens)
            walk_tokens(call, addresses, first, last, (gains, share))

    return kernel_of(work)
