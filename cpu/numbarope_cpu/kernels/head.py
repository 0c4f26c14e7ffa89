"""The head kernel: optional norm, optional rotation and store, for up to three tensors."""

from typing import Any

from numbarope_cpu.arguments import HeadPart
from numbarope_cpu.kernels.calls import Kernel, kernel_of, least, read_index
from numbarope_cpu.kernels.norm import bundle_scratch, measure_of
from numbarope_cpu.kernels.pieces import gain_of, matrices_of, transform_of
from numbarope_cpu.kernels.quantize import load_scale
from numbarope_cpu.kernels.tiles import (
    Span,
    Tile,
    prefetcher,
    read_job,
    span_at,
    span_count,
    spans_of,
    walk,
)
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import every, skip
from numbarope_cpu.primitives.scratch import free_scratch, get
from numbarope_cpu.variants import HeadVariant, PartVariant, bundle_of


def build(variant: HeadVariant) -> Kernel:
    walk_tokens = walk(variant, _visitor_of)

    @njit
    def work(job: int, first: int, last: int) -> None:
        walk_tokens(job, first, last, 0)

    return kernel_of(work)


@lru_cache
def _visitor_of(variant: PartVariant) -> Compiled:
    data, cut, bundle = variant.data, variant.cut, bundle_of(variant)
    norm = variant.weight is not None
    has_matrices = norm and variant.pairs > 0
    source_at = spans_of(data, cut)
    target_at = spans_of(data._replace(dtype=variant.cache or data.dtype), cut)
    new_gain, fill_gain = gain_of(variant, variant.pieces)
    new_matrices, fill_matrices = matrices_of(variant)
    measure, (_, new_inverses) = measure_of(cut), bundle_scratch(cut.arithmetic)
    transform, (lead_of, fetch_ahead) = transform_of(variant), prefetcher(variant)

    @njit
    def visit(part: HeadPart, tile: Tile, angles: Any) -> None:
        job, lead = read_job(tile.job), lead_of(part, part.source, tile)
        gain, inverses, folded = new_gain(), new_inverses(), False
        matrices = new_matrices() if has_matrices else angles
        if norm:
            fill_gain(part.weight, job.weight_offset, gain)
        if has_matrices:
            folded = fill_matrices(angles, tile.length, gain, matrices)
        for nth in range(span_count(part, tile)):
            span = span_at(part, tile, nth)
            place = _place_of(job.slots, part, span)
            source = source_at(part, part.source, span, False)
            target = target_at(part, part.target, place, part.streaming)
            matrix = every(matrices, span.token - tile.token, part.along_tokens)
            for first in range(0, place.length, bundle):
                count = least(bundle, span.length - first)
                if norm:
                    measure(skip(source, first), count, job.eps, inverses)
                for row in range(first, first + count):
                    fetch_ahead(lead, source, row)
                    factors = get(inverses, row - first), gain, load_scale(part.scale, row)
                    transform(source, target, row, matrix, factors, folded)
        free_scratch()

    return visit


@njit
def _place_of(slots: Any, part: HeadPart, span: Span) -> Span:
    """Where a span goes in the target. It has no rows if its token is padding."""
    if not part.block_size:
        return span
    slot = read_index(slots, 0, 0, span.token)
    length = span.length if slot >= 0 else 0
    return Span(slot // part.block_size, slot % part.block_size, 0, length)
