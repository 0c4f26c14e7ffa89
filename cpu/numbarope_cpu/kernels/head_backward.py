"""The gradients of the head kernel: the inverse rotation, then the norm's backward pass."""

from typing import Any

from numbarope_cpu.arguments import HeadPart
from numbarope_cpu.kernels.calls import Kernel, kernel_of, least, share_of
from numbarope_cpu.kernels.norm_backward import norm_backward_of, partials_of
from numbarope_cpu.kernels.pieces import gain_of, transform_of
from numbarope_cpu.kernels.tiles import (
    Tile,
    part_at,
    prefetcher,
    read_job,
    span_at,
    span_count,
    spans_of,
    walk,
)
from numbarope_cpu.primitives.jit import Compiled, njit
from numbarope_cpu.primitives.rows import every, skip, window
from numbarope_cpu.primitives.scratch import free_scratch, scratch_of
from numbarope_cpu.variants import HeadVariant, PartVariant, bundle_of


def build(variant: HeadVariant) -> Kernel:
    walk_tokens, (partial_at, clear) = walk(variant, _visitor_of), partials_of(variant.parts[0].cut)

    @njit
    def work(address: int, first_share: int, last_share: int) -> None:
        job = read_job(address)
        for share in range(first_share, last_share):
            for index in range(job.parts):
                partials = part_at(address, index).partials
                clear(partial_at((partials.address, 0, 0, 0), share * partials.strides.inner), 1)
            first, last = share_of(address, share, job.batch * job.tokens)
            walk_tokens(address, first, last, share)

    return kernel_of(work)


def _visitor_of(variant: PartVariant) -> Compiled:
    cut, bundle = variant.cut, bundle_of(variant)
    rows_at, (lead_of, fetch_ahead) = spans_of(variant.data, cut), prefetcher(variant)
    new_bundle, unpadded = scratch_of(cut, bundle), window(0, cut)
    new_gain, fill_gain = gain_of(variant, (0, 0, variant.width))
    rotate_back = transform_of(variant._replace(weight=None))
    norm_backward, (partial_at, _) = norm_backward_of(variant, _store), partials_of(cut)

    @njit
    def visit(part: HeadPart, tile: Tile, angles: Any) -> None:
        job, gain, rotated = read_job(tile.job), every(new_gain(), 0, 0), unpadded(new_bundle())
        fill_gain(part.weight, job.weight_offset, gain)
        partial = partial_at(
            (part.partials.address, 0, 0, 0), tile.share * part.partials.strides.inner
        )
        leads = lead_of(part, part.source, tile), lead_of(part, part.upstream, tile)
        for nth in range(span_count(part, tile)):
            span = span_at(part, tile, nth)
            source = rows_at(part, part.source, span, False)
            upstream = rows_at(part, part.upstream, span, False)
            target = rows_at(part, part.target, span, part.streaming)
            matrix = every(angles, span.token - tile.token, part.along_tokens)
            for first in range(0, span.length, bundle):
                count, incoming = least(bundle, span.length - first), skip(upstream, first)
                for row in range(count):
                    fetch_ahead(leads[0], source, first + row)
                    fetch_ahead(leads[1], upstream, first + row)
                    rotate_back(
                        incoming, rotated, row, skip(matrix, first), (1.0, gain, 1.0), False
                    )
                x, dx = skip(source, first), skip(target, first)
                norm_backward(count, job.eps, x, rotated, (gain, -0.0), dx, partial)
        free_scratch()

    return visit


@njit
def _store(target: Any, row: int, column: int, gradient: Any, norm: Any) -> None:
    target[row, column] = gradient
