"""The gradients of norm and rotation over heads: the upstream rotates back, then passes the norm.

A thread takes whole splits of the tokens, and writes one partial weight gradient for each.
"""

from numbarope_cpu.kernels.head import Head, Weights, write_head
from numbarope_cpu.kernels.indexing import (
    Tile,
    empty_range,
    following,
    head_place,
    is_inside,
    locate,
    part_at,
    place_of,
    split_range,
    tile_at,
    token_and_head,
)
from numbarope_cpu.kernels.norm import (
    Weight,
    clear_partials,
    input_gradient,
    inverse_rms,
    load_gain,
    mean_overlap,
    row_squares,
    widen_gain,
)
from numbarope_cpu.kernels.rotation import fill_angles
from numbarope_cpu.params import HeadParams, HeadPart
from numbarope_cpu.primitives.conversions import rounded
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.rows import Place, Rows, prefetch_row, rows_at, skip, window
from numbarope_cpu.primitives.scratch import Workspace, new_sums, number_at, scratch
from numbarope_cpu.primitives.vectors import fma
from numbarope_cpu.variants import HeadVariant, PartVariant


@njit
def partial_place(part: HeadPart, split: int) -> Place:
    return locate(part.partials, 0, 0, split), 0, 0, 0


@njit
def backward(
    variant: PartVariant,
    params: HeadParams,
    part: HeadPart,
    tile: Tile,
    angles: Rows,
    workspace: Workspace,
    split: int,
) -> None:
    """All the heads of one part of a tile."""
    layout = variant.layout
    weight = Weight(rows_at(place_of(part.weight), variant.weight_rows), part.weight_offset)
    gain = widen_gain(layout, weight, scratch(workspace, variant.areas.gain))
    partial = rows_at(partial_place(part, split), variant.partial_rows)
    rotated = window(scratch(workspace, variant.areas.upstream), variant.whole)
    squares, inverses = new_sums(layout), new_sums(layout)

    heads = following(part, tile, empty_range(tile), variant.batch)
    while is_inside(part, tile, heads):
        ahead = following(part, tile, heads, variant.batch)
        source = rows_at(head_place(part, part.source, heads, 0), variant.data_rows)
        upstream = rows_at(head_place(part, part.upstream, heads, 0), variant.data_rows)
        target = rows_at(head_place(part, part.target, heads, part.streaming), variant.data_rows)
        next_source = rows_at(head_place(part, part.source, ahead, 0), variant.data_rows)
        next_upstream = rows_at(head_place(part, part.upstream, ahead, 0), variant.data_rows)
        for row in range(heads.length):
            token, _ = token_and_head(part, tile, heads, row)
            head = Head(skip(upstream, row), skip(rotated, row), skip(angles, 2 * token), 1.0, 1.0)
            write_head(variant.without_norm, head, Weights(gain, gain, gain, True))
            squares[row, 0] = row_squares(layout, skip(source, row))
        inverse_rms(squares, heads.length, layout.inv_length, params.eps, inverses)

        for row in range(heads.length):
            prefetch_row(next_source, row)
            prefetch_row(next_upstream, row)
            inv_rms = number_at(inverses, row)
            overlap = mean_overlap(layout, source, rotated, gain, row, inv_rms)
            for column in range(0, layout.length, layout.lanes):
                normalized, incoming = source[row, column] * inv_rms, rotated[row, column]
                gained = incoming * load_gain(gain, 0, column)
                target[row, column] = input_gradient(normalized, gained, overlap, inv_rms)
                if part.partials.address:
                    weighed = rounded(normalized, variant.rounding)
                    partial[column] = fma(incoming, weighed, partial[column])
        heads = ahead


@njit
def heads(
    variant: HeadVariant,
    params: HeadParams,
    workspace: Workspace,
    first_split: int,
    last_split: int,
) -> None:
    angles = scratch(workspace, variant.angle_area)
    for split in range(first_split, last_split):
        for index in range(params.parts):
            part = part_at(params, index)
            partial = rows_at(partial_place(part, split), variant.first.partial_rows)
            clear_partials(variant.first.layout, partial, 1 if part.partials.address else 0)

        first, last = split_range(params.work, split, params.batch * params.tokens)
        while first < last:
            tile = tile_at(params, first, last, variant.first.tile)
            if variant.first.pairs:
                fill_angles(variant.angles, params.angles, tile, angles)
            for index in range(params.parts):
                part = part_at(params, index)
                if variant.second and part.variant == 1:
                    backward(variant.second, params, part, tile, angles, workspace, split)
                else:
                    backward(variant.first, params, part, tile, angles, workspace, split)
            first += tile.length
