"""Optional norm, optional rotation and store, for the heads of up to three tensors.

A head has three segments: its pairs, and the channels in front of and behind them. It is read
twice. The squares of one range of heads are summed while the range before it is stored, so that
memory is read and written at an even pace.
"""

from typing import NamedTuple

from numbarope_cpu.kernels.indexing import (
    Tile,
    empty_range,
    following,
    head_place,
    is_inside,
    most,
    part_at,
    place_of,
    target_range,
    tile_at,
    token_and_head,
)
from numbarope_cpu.kernels.norm import (
    Weight,
    inverse_rms,
    load_gain,
    normalize,
    one_inverse_rms,
    row_squares,
    widen_gain,
)
from numbarope_cpu.kernels.quantize import load_scale, quantize
from numbarope_cpu.kernels.reduce import add_block
from numbarope_cpu.kernels.rotation import fill_angles, rotate
from numbarope_cpu.layouts import Segment, VectorLayout
from numbarope_cpu.params import HeadParams, HeadPart
from numbarope_cpu.primitives.conversions import rounded
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.reductions import larger, largest_lane, narrowed_sum
from numbarope_cpu.primitives.rows import (
    Rows,
    copy_bits,
    pairs_of,
    prefetch_row,
    rows_at,
    skip,
    window,
)
from numbarope_cpu.primitives.scalars import rarely
from numbarope_cpu.primitives.scratch import Workspace, new_sums, number_at, scratch
from numbarope_cpu.primitives.vectors import filled
from numbarope_cpu.variants import HeadVariant, PartVariant

# A larger gain times a cos could overflow where the result does not.
_MAX_FOLDED_GAIN = 2.0**32


class Head(NamedTuple):
    source: Rows
    target: Rows
    angles: Rows
    """Its token's cos and sin, in two rows, or in four with the gains folded in."""
    inv_rms: float
    scale: float


class Weights(NamedTuple):
    """A part's weight, in the form that each segment of a head reads it."""

    front: Weight
    whole: Weight
    back: Weight
    folded: bool
    """Whether the gains of the pairs are in the angles already."""


@njit
def token_inverse_rms(layout: VectorLayout, heads: Rows, count: int, eps: float) -> float:
    """That of all a token's heads together."""
    pending, total = new_sums(layout), narrowed_sum(filled(layout, 0.0))
    for head in range(count):
        total = add_block(pending, head, count, row_squares(layout, skip(heads, head)))
    return one_inverse_rms(layout, total, 1 / (count * layout.length), eps)


@njit
def own_weights(variant: PartVariant, weight: Weight, head: int) -> Weights:
    """Across heads, each has its own row of the weight."""
    rows, offset = skip(weight.rows, head), weight.offset
    front, back = window(rows, variant.front), window(rows, variant.back)
    return Weights(Weight(front, offset), Weight(rows, offset), Weight(back, offset), False)


@njit
def fold_gain(pairs: Segment, weight: Weight, angles: Rows, tokens: int, matrices: Rows) -> bool:
    """Write each token's cos and sin times both gains of each pair, or times 1 if it can't."""
    layout, weights, offset = pairs.layout, pairs_of(weight.rows, pairs), weight.offset
    magnitudes = filled(layout, 0.0)
    for pair in range(0, layout.length, layout.lanes):
        a, b = weights[pair]
        magnitudes = larger(magnitudes, larger(abs(a + offset), abs(b + offset)))
    folds = largest_lane(magnitudes) < _MAX_FOLDED_GAIN
    for pair in range(0, layout.length, layout.lanes):
        a, b = weights[pair]
        a, b = (a + offset, b + offset) if folds else (filled(layout, 1.0), filled(layout, 1.0))
        for token in range(tokens):
            cos, sin, matrix = angles[2 * token, pair], angles[2 * token + 1, pair], 4 * token
            matrices[matrix, pair], matrices[matrix + 1, pair] = a * cos, a * sin
            matrices[matrix + 2, pair], matrices[matrix + 3, pair] = b * cos, b * sin
    return folds


@njit
def write_pairs(variant: PartVariant, head: Head, weight: Weight, folded: bool) -> None:
    source, target = (
        pairs_of(head.source, variant.rotating),
        pairs_of(head.target, variant.rotating),
    )
    for pair in range(0, variant.pairs, variant.rotating.layout.lanes):
        a, b = source[pair]
        if variant.normalized:
            a = rounded(a * head.inv_rms, variant.rounding)
            b = rounded(b * head.inv_rms, variant.rounding)
            if not folded:
                of_a, of_b = pairs_of(weight.rows, variant.rotating)[pair]
                a, b = a * (of_a + weight.offset), b * (of_b + weight.offset)
        for_a = for_b = head.angles[0, pair], head.angles[1, pair]
        if variant.folds_gain:
            for_b = head.angles[2, pair], head.angles[3, pair]
        a, b = rotate(a, b, for_a, for_b)
        if variant.cache:
            a, b = quantize(a, head.scale), quantize(b, head.scale)
        target[pair] = a, b


@njit
def write_unrotated(variant: PartVariant, segment: Segment, head: Head, weight: Weight) -> None:
    """`weight` is that of the segment."""
    source, target = window(head.source, segment), window(head.target, segment)
    for column in range(0, segment.layout.length, segment.layout.lanes):
        if variant.normalized or variant.cache:
            values = source[column]
            if variant.normalized:
                gain = load_gain(weight, 0, column)
                values = normalize(values, head.inv_rms, gain, variant.rounding)
            target[column] = quantize(values, head.scale) if variant.cache else values
        else:
            copy_bits(source, target, column)


@njit
def write_head(variant: PartVariant, head: Head, weights: Weights) -> None:
    if variant.front.layout.length:
        write_unrotated(variant, variant.front, head, weights.front)
    if variant.pairs:
        # Each call is compiled for its constant. A test inside the loop would cost a tenth.
        if variant.folds_gain and rarely(not weights.folded):
            write_pairs(variant, head, weights.whole, False)
        else:
            write_pairs(variant, head, weights.whole, variant.folds_gain)
    if variant.back.layout.length:
        write_unrotated(variant, variant.back, head, weights.back)


@njit
def segment_gain(segment: Segment, weight: Weight, gain: Rows) -> Weight:
    return widen_gain(segment.layout, Weight(window(weight.rows, segment), weight.offset), gain)


@njit
def forward(
    variant: PartVariant,
    params: HeadParams,
    part: HeadPart,
    tile: Tile,
    angles: Rows,
    workspace: Workspace,
) -> None:
    """All the heads of one part of a tile."""
    weight = Weight(rows_at(place_of(part.weight), variant.weight_rows), part.weight_offset)
    folded = False
    if not variant.normalized:
        inv_rms = 1.0
    if variant.shares_gain and variant.front.layout.length:
        front = segment_gain(variant.front, weight, scratch(workspace, variant.areas.front_gain))
    else:
        front = weight
    if variant.shares_gain and variant.back.layout.length:
        back = segment_gain(variant.back, weight, scratch(workspace, variant.areas.back_gain))
    else:
        back = weight
    if variant.folds_gain:
        matrices = scratch(workspace, variant.areas.matrices)
        folded = fold_gain(variant.rotating, weight, angles, tile.length, matrices)
        angles = matrices
    if variant.shares_gain:
        squares, inverses = new_sums(variant.layout), new_sums(variant.layout)

    heads = empty_range(tile)  # The first pass stores nothing, and only sums the range ahead.
    while is_inside(part, tile, heads):
        ahead = following(part, tile, heads, variant.batch)
        places = target_range(params.slots, part, heads)
        source = rows_at(head_place(part, part.source, heads, 0), variant.data_rows)
        target = rows_at(head_place(part, part.target, places, part.streaming), variant.target_rows)
        # The range that is read for the first time, and the one after it.
        new = ahead if variant.shares_gain else heads
        later = following(part, tile, new, variant.batch)
        new_rows = rows_at(head_place(part, part.source, new, 0), variant.data_rows)
        later_rows = rows_at(head_place(part, part.source, later, 0), variant.data_rows)
        if variant.shares_gain:
            inverse_rms(squares, heads.length, variant.layout.inv_length, params.eps, inverses)
            unsummed = new.length if is_inside(part, tile, new) else 0
        if variant.across_heads:
            inv_rms = token_inverse_rms(variant.layout, source, places.length, params.eps)

        for row in range(most(heads.length, ahead.length)):
            if part.prefetches:
                # Half a range ahead, or a whole one where all of it is summed first.
                fetched = row + (new.length if variant.across_heads else new.length // 2)
                rows = new_rows if fetched < new.length else skip(later_rows, -new.length)
                prefetch_row(rows, fetched)
            if variant.shares_gain and row < unsummed:
                squares[row, 0] = row_squares(variant.layout, skip(new_rows, row))
            if row < places.length:
                token, number = token_and_head(part, tile, heads, row)
                if variant.shares_gain:
                    inv_rms = number_at(inverses, row)
                scale = load_scale(part.scale, number) if variant.cache else 1.0
                own_angles = skip(angles, token * variant.angle_rows)
                head = Head(skip(source, row), skip(target, row), own_angles, inv_rms, scale)
                if variant.across_heads:
                    write_head(variant, head, own_weights(variant, weight, number))
                else:
                    write_head(variant, head, Weights(front, weight, back, folded))
        heads = ahead


@njit
def heads(
    variant: HeadVariant, params: HeadParams, workspace: Workspace, first: int, last: int
) -> None:
    """`first` and `last` count the whole batch's tokens. Parts that differ have their own code."""
    angles = scratch(workspace, variant.angle_area)
    while first < last:
        tile = tile_at(params, first, last, variant.first.tile)
        if variant.first.pairs:
            fill_angles(variant.angles, params.angles, tile, angles)
        for index in range(params.parts):
            part = part_at(params, index)
            if variant.third and part.variant == 2:
                forward(variant.third, params, part, tile, angles, workspace)
            elif variant.second and part.variant == 1:
                forward(variant.second, params, part, tile, angles, workspace)
            else:
                forward(variant.first, params, part, tile, angles, workspace)
        first += tile.length
