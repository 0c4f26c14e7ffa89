"""The walk over tokens and heads that the forward and backward head kernels share.

Tokens are taken in tiles, whose angles are worked out first. Each part of a tile is then cut into
spans of evenly spaced rows: one token's heads, or one head's tokens, whichever follows memory.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numbarope._plan import ITEMSIZE
from numbarope_cpu.arguments import AHEAD_BYTES, Array, HeadJob, HeadPart, size_of
from numbarope_cpu.kernels.calls import least, locate
from numbarope_cpu.kernels.rotation import angles_of
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import moved, prefetch, rows_of
from numbarope_cpu.primitives.scalars import reader_of
from numbarope_cpu.primitives.scratch import free_scratch, scratch_of
from numbarope_cpu.variants import Cut, Format, HeadVariant, PartVariant, bundle_of, tile_of

read_job, _read_part = reader_of(HeadJob), reader_of(HeadPart)
_JOB_SIZE, _PART_SIZE = size_of(HeadJob), size_of(HeadPart)


class Tile(NamedTuple):
    job: int
    """An address."""
    batch: int
    token: int
    length: int
    share: int
    """Backward, the share that these tokens belong to."""


class Span(NamedTuple):
    """Where a span's first row is, and how many rows it has."""

    batch: int
    token: int
    head: int
    length: int


@njit
def part_at(job: int, index: int) -> Any:
    return _read_part(job + _JOB_SIZE + index * _PART_SIZE)


@njit
def span_count(part: HeadPart, tile: Tile) -> int:
    return part.heads if part.along_tokens else tile.length


@njit
def span_at(part: HeadPart, tile: Tile, nth: int) -> Span:
    if part.along_tokens:
        return Span(tile.batch, tile.token, nth, tile.length)
    return Span(tile.batch, tile.token + nth, 0, part.heads)


def walk(variant: HeadVariant, visitor_of: Callable[[PartVariant], Compiled]) -> Compiled:
    """Makes `walk_tokens(job, first, last, share)`, over tokens of the whole batch.

    It calls `visit(part, tile, angles)` for each part of each tile. `angles` has a row for
    each token: its cos and then its sin.
    """
    cut, tile_length = variant.parts[0].pair_cut, tile_of(variant.parts[0])
    rotates, fill_angles = cut.length > 0, angles_of(variant.tables, cut)
    new_angles = scratch_of(cut._replace(length=2 * cut.padded), tile_length)
    visit = _by_variant([visitor_of(part) for part in variant.parts])

    @njit
    def walk_tokens(address: int, first: int, last: int, share: int) -> None:
        job, angles = read_job(address), new_angles()
        while first < last:
            batch, token = first // job.tokens, first % job.tokens
            length = least(least(job.tile, tile_length), least(job.tokens - token, last - first))
            if rotates:
                for row in range(length):
                    fill_angles(job.angles, batch, token + row, angles, row)
            tile = Tile(address, batch, token, length, share)
            for index in range(job.parts):
                visit(part_at(address, index), tile, angles)
            first += length
        free_scratch()

    return walk_tokens


def _by_variant(visitors: Sequence[Compiled]) -> Compiled:
    *others, visit_last = visitors
    if not others:
        return visit_last
    last, visit_other = len(others), _by_variant(others)

    @njit
    def visit(part: HeadPart, tile: Tile, angles: Any) -> None:
        if part.variant == last:
            visit_last(part, tile, angles)
        else:
            visit_other(part, tile, angles)

    return visit


@lru_cache
def spans_of(stored: Format, cut: Cut) -> Compiled:
    """Makes a function that finds a span's rows in one of a part's arrays."""
    rows = rows_of(stored, cut)

    @njit
    def rows_at(part: HeadPart, array: Array, span: Span, streaming: int) -> Any:
        address, strides = locate(array, span.batch, span.token, span.head), array.strides
        stride = strides.middle if part.along_tokens else strides.inner
        return rows((address, stride, strides.step, streaming))

    return rows_at


@lru_cache
def prefetcher(variant: PartVariant) -> tuple[Compiled, Compiled]:
    """Makes `lead_of(part, array, tile)`, and `fetch_ahead(lead, rows, row)`.

    The second starts fetching the row that will be read some way after `row`, in a later span too.
    """
    _, width, lanes, _ = variant.cut
    rows_ahead = max(1, AHEAD_BYTES // (width * ITEMSIZE[variant.data.dtype]))
    if variant.weight:
        # A bundle is summed at once, so the whole of the next one must have arrived by then.
        rows_ahead = bundle_of(variant) + max(1, rows_ahead // 4)

    @njit
    def lead_of(part: HeadPart, array: Array, tile: Tile) -> tuple[int, int, int]:
        """The first row whose lead is a span further, and the bytes of lead before and after."""
        _, to_span, to_row, _ = array.strides
        if part.along_tokens:
            to_span, to_row = to_row, to_span
        length = span_at(part, tile, 0).length
        spans, rows = rows_ahead // length, rows_ahead % length
        near = spans * to_span + rows * to_row
        return length - rows, near, near + to_span - length * to_row

    @njit
    def fetch_ahead(lead: tuple[int, int, int], rows: Any, row: int) -> None:
        wrap, near, far = lead
        ahead = moved(rows, near if row < wrap else far)
        for column in range(0, width, lanes):
            prefetch(ahead, row, column)

    return lead_of, fetch_ahead
