"""The gradients of RMSNorm over rows. The rms is recomputed, so only the input need be saved.

A block takes one split of the rows of one group of the weight, and writes one partial gradient.
"""

from typing import NamedTuple

from numba import cuda

from numbarope_cuda.kernels.indexing import Index, block_number, locate, read, team_number, write
from numbarope_cuda.kernels.norm import (
    before_weight,
    input_gradient,
    inverse_rms,
    load_gain,
    mean_overlap,
    normalize,
    sum_of_squares,
)
from numbarope_cuda.kernels.reduce import add_chunk, write_block_sum
from numbarope_cuda.kernels.row import activate, chunk_vectors, gated
from numbarope_cuda.params import RowGradients, RowParams, Strided
from numbarope_cuda.primitives.formats import widen
from numbarope_cuda.primitives.indexing import Vectors, unravel
from numbarope_cuda.primitives.memory import filled, load
from numbarope_cuda.primitives.scalars import like
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values, dot, fma


class Loaded(NamedTuple):
    """What a thread has of one row, as it is stored. A team with no row has zeros."""

    place: Index
    active: bool
    vectors: Vectors
    source: Values
    upstream: Values
    gate: Values


@device_function
def split_and_group(gradients: RowGradients) -> tuple[int, int]:
    block = block_number()
    place: tuple[int, int] = (
        unravel(block, (gradients.groups,)) if gradients.grouped else (block, 0)
    )
    return place


@device_function
def load_row(params: RowParams, gradients: RowGradients, row: int, vectors: Vectors) -> Loaded:
    index, active = unravel(row, params.inner_axes), row < params.rows
    source = load(locate(params.source, index, active), vectors)
    gate = upstream = load(locate(gradients.upstream, index, active), vectors)
    if params.gate.first.present:
        gate = load(locate(params.gate, index, active), vectors)
    return Loaded(index, active, vectors, source, upstream, gate)


@device_function
def norm_terms(row: Loaded, params: RowParams) -> tuple[Values, Values]:
    """The norm's input, and the gradient of its result."""
    values, upstream = widen(row.source), widen(row.upstream)
    if params.gate_first:
        return gated(values, row.gate, params.sigmoid), upstream
    if params.gate.first.present:
        return values, gated(upstream, row.gate, params.sigmoid)
    return values, upstream


@device_function
def store_gate_gradient(target: Strided, row: Loaded, of_opening: Values, is_sigmoid: int) -> None:
    _, slope = activate(row.gate, is_sigmoid)
    write(locate(target, row.place, row.active), row.vectors, of_opening * slope)


@device_function
def store_gradients(
    params: RowParams, gradients: RowGradients, row: Loaded, result: Values
) -> None:
    """From the gradient of the norm's input."""
    if params.gate_first:
        store_gate_gradient(gradients.gate, row, result * widen(row.source), params.sigmoid)
        result = gated(result, row.gate, params.sigmoid)
    write(locate(params.target, row.place, row.active), row.vectors, result)
    if params.summed.first.present:
        write(locate(params.summed, row.place, row.active), row.vectors, result)


@cuda.jit
def held_rows(params: RowParams, gradients: RowGradients) -> None:
    """Each row stays in the team's registers, and the next is loaded meanwhile."""
    norm, groups, vectors = params.norm, gradients.groups.size, chunk_vectors(params, 0)
    split, group = split_and_group(gradients)
    if split >= gradients.splits:
        return
    first_row = split * norm.team.per_block * groups + group
    own, step = team_number(norm.team) * groups, gradients.splits * norm.team.per_block * groups

    row = load_row(params, gradients, first_row + own, vectors)
    # A team with no row may be placed past the last group's weight.
    weight = locate(params.weight, row.place, row.active or not gradients.grouped)
    gain = load_gain(weight, vectors, norm)
    partial = filled(params.source.first, vectors, 0)
    while first_row < params.rows:
        first_row += step
        if params.residual.first.present:
            residual = load(locate(params.residual, row.place, row.active), vectors)
        following = load_row(params, gradients, first_row + own, vectors)

        values, upstream = norm_terms(row, params)
        inv_rms = inverse_rms(sum_of_squares(values), norm, 0)
        normalized, gained = values * inv_rms, upstream * gain
        if row.active:  # An absent row is 0/0.
            partial = fma(upstream, before_weight(normalized, norm), partial)
        if params.gate.first.present and not params.gate_first:
            forward = normalize(values, inv_rms, gain, norm)
            store_gate_gradient(gradients.gate, row, widen(row.upstream) * forward, params.sigmoid)
        overlap = mean_overlap(dot(gained, normalized), norm)

        result = input_gradient(normalized, gained, overlap, inv_rms)
        if params.residual.first.present:
            result += widen(residual)
        store_gradients(params, gradients, row, result)
        row = following

    if gradients.partials.first.present:
        write_block_sum(locate(gradients.partials, (split, group), True), vectors, partial, norm)


@cuda.jit
def looping_rows(params: RowParams, gradients: RowGradients) -> None:
    """Each of a row's three steps reads it, a chunk at a time."""
    norm, has_gate = params.norm, params.gate.first.present
    split, group = split_and_group(gradients)
    if split >= gradients.splits:
        return
    first_row, step = block_number(), gradients.splits * gradients.groups.size
    number = first_row
    while number < params.rows:
        squares = like(norm.eps, 0)
        for chunk in range(params.chunks):
            row = load_row(params, gradients, number, chunk_vectors(params, chunk))
            values, _ = norm_terms(row, params)
            squares = add_chunk(squares, chunk, sum_of_squares(values))
        inv_rms = inverse_rms(squares, norm, 0)

        # The partial is too wide for registers, so it grows in memory after its first row.
        partial = locate(gradients.partials, (split, group), True)
        earlier = locate(gradients.partials, (split, group), number > first_row)
        overlap = like(norm.eps, 0)
        for chunk in range(params.chunks):
            vectors = chunk_vectors(params, chunk)
            row = load_row(params, gradients, number, vectors)
            values, upstream = norm_terms(row, params)
            gain = load_gain(locate(params.weight, row.place, True), vectors, norm)
            overlap = add_chunk(overlap, chunk, dot(upstream * gain, values * inv_rms))
            weighted = before_weight(values * inv_rms, norm)
            write(partial, vectors, fma(upstream, weighted, read(earlier, vectors)))
        overlap = mean_overlap(overlap, norm)

        for chunk in range(params.chunks):
            vectors = chunk_vectors(params, chunk)
            row = load_row(params, gradients, number, vectors)
            values, upstream = norm_terms(row, params)
            gain = load_gain(locate(params.weight, row.place, True), vectors, norm)
            if has_gate and not params.gate_first:
                forward = normalize(values, inv_rms, gain, norm)
                store_gate_gradient(
                    gradients.gate, row, widen(row.upstream) * forward, params.sigmoid
                )
            result = input_gradient(values * inv_rms, upstream * gain, overlap, inv_rms)
            if params.residual.first.present:
                result += read(locate(params.residual, row.place, True), vectors)
            store_gradients(params, gradients, row, result)
        number += step
