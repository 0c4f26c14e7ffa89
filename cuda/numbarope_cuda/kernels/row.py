"""RMSNorm over rows, with an optional residual, gate or quantised result. A team takes a row."""

import numpy as np
from numba import cuda

from numbarope_cuda.kernels.indexing import (
    Index,
    block_number,
    locate,
    member_number,
    read,
    team_number,
    write,
)
from numbarope_cuda.kernels.norm import (
    inverse_rms,
    load_gain,
    normalize,
    sigmoid,
    silu,
    sum_of_squares,
)
from numbarope_cuda.kernels.quantize import load_scale, quantize, scale_of
from numbarope_cuda.kernels.reduce import add_chunk, team_max, warp_max
from numbarope_cuda.params import Branch, Line, Measure, Norm, RowParams, Team
from numbarope_cuda.primitives.formats import narrow, vector_length, widen
from numbarope_cuda.primitives.indexing import Vectors, unravel, vectors_in
from numbarope_cuda.primitives.lanes import split_vectors
from numbarope_cuda.primitives.memory import load, store, store_scale
from numbarope_cuda.primitives.scalars import larger, largest, like
from numbarope_cuda.primitives.threads import start_loads
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values, fma


@device_function
def chunk_vectors(params: RowParams, chunk: int) -> Vectors:
    """This thread's channels in one chunk. A row that is held has only chunk 0."""
    skipped = member_number(params.norm.team) * vector_length(params.norm.data)
    vectors: Vectors = vectors_in(params.intervals, chunk * params.chunk + skipped)
    return vectors


@device_function
def normalize_branch(
    values: Values, inv_rms: float, weight: Values, branch: Branch, norm: Norm
) -> Values:
    """The norm of `x`, in its own dtype."""
    gain = widen(weight) + branch.weight_offset
    return widen(narrow(norm.data, normalize(values, inv_rms, gain, norm)))


@device_function
def add_residual(
    values: Values, residual: Values, branch: Branch, summed: Line, vectors: Vectors
) -> Values:
    """Store the sum, and return it as it was stored."""
    before = widen(residual)
    total = fma(values, branch.scale, before) if branch.scaled else values + before
    stored = narrow(summed.format, total)
    store(summed, vectors, stored)
    return widen(stored)


@device_function
def activate(gate: Values, is_sigmoid: int) -> tuple[Values, Values]:
    """The gate's function, and its slope."""
    both: tuple[Values, Values] = sigmoid(widen(gate)) if is_sigmoid else silu(widen(gate))
    return both


@device_function
def gated(values: Values, gate: Values, is_sigmoid: int) -> Values:
    return values * activate(gate, is_sigmoid)[0]


@device_function
def row_scale(magnitude: float, measure: Measure, index: Index, team: Team) -> float:
    """Work out and store a row's scale, from the largest magnitude that this thread has met."""
    scale = scale_of(team_max(magnitude, team, 0), measure.limit)
    place, leads = locate(measure.scales, index, True), member_number(team) == 0
    stored: float = like(scale, store_scale(place.format, place.address, leads, np.float32(scale)))
    return stored


@device_function
def write_groups(
    target: Line, vectors: Vectors, values: Values, measure: Measure, index: Index
) -> None:
    """Each of a thread's vectors lies in another group, which its neighbours in the warp share."""
    scales, parts = locate(measure.scales, index, True), split_vectors(values, vectors)
    size = np.uint32(measure.group_members * vector_length(target.format))
    for number in range(len(vectors)):
        scale = scale_of(warp_max(largest(parts[number]), measure.group_members), measure.limit)
        first, left = np.uint32(vectors[number][0]), vectors[number][1]
        address, leads = scales.address + np.int64(first // size) * scales.step, first % size == 0
        stored = store_scale(scales.format, address, leads & (left > 0), np.float32(scale))
        write(target, (vectors[number],), quantize(parts[number], like(scale, stored)))


@device_function
def has_row_scales(measure: Measure) -> bool:
    return (measure.scales.first.present != 0) & (measure.group_members == 0)


@device_function
def store_result(
    params: RowParams, index: Index, vectors: Vectors, values: Values, scale: float
) -> None:
    target = locate(params.target, index, True)
    if params.measure.group_members:
        write_groups(target, vectors, values, params.measure, index)
    elif params.scale.given or has_row_scales(params.measure):
        write(target, vectors, quantize(values, scale))
    else:
        write(target, vectors, values)


@cuda.jit
def held_row(params: RowParams) -> None:
    """The row stays in the team's registers."""
    norm = params.norm
    row = block_number() * norm.team.per_block + team_number(norm.team)
    if row >= params.rows:
        return
    index, vectors = unravel(row, params.inner_axes), chunk_vectors(params, 0)

    stored, scale = load(locate(params.source, index, True), vectors), load_scale(params.scale, 0)
    gain = load_gain(locate(params.weight, index, True), vectors, norm)
    if params.residual.first.present:
        residual = load(locate(params.residual, index, True), vectors)
    if params.gate.first.present:
        gate = load(locate(params.gate, index, True), vectors)
    if params.branch.normalized:
        x_weight = load(locate(params.branch.weight, index, True), vectors)
    start_loads(params.source.first.address)

    values = widen(stored)
    if params.branch.normalized:
        x_inv_rms = inverse_rms(sum_of_squares(values), norm, 1)
        values = normalize_branch(values, x_inv_rms, x_weight, params.branch, norm)
    if params.residual.first.present:
        values = add_residual(
            values, residual, params.branch, locate(params.summed, index, True), vectors
        )
    if params.gate_first:
        values = gated(values, gate, params.sigmoid)
    inv_rms = inverse_rms(sum_of_squares(values), norm, 0)

    values = normalize(values, inv_rms, gain, norm)
    if params.gate.first.present and not params.gate_first:
        values = gated(values, gate, params.sigmoid)
    if has_row_scales(params.measure):
        scale = row_scale(largest(values), params.measure, index, norm.team)
    store_result(params, index, vectors, values, scale)


@device_function
def read_gated(params: RowParams, index: Index, vectors: Vectors) -> Values:
    values = read(locate(params.source, index, True), vectors)
    if params.gate_first:
        return gated(values, load(locate(params.gate, index, True), vectors), params.sigmoid)
    return values


@device_function
def norm_again(params: RowParams, index: Index, vectors: Vectors, inv_rms: float) -> Values:
    """One chunk of a looping row's result, from a new reading of what was summed."""
    if params.residual.first.present:
        values = read(locate(params.summed, index, True), vectors)
    else:
        values = read_gated(params, index, vectors)
    gain = load_gain(locate(params.weight, index, True), vectors, params.norm)
    values = normalize(values, inv_rms, gain, params.norm)
    if params.gate.first.present and not params.gate_first:
        values = gated(values, load(locate(params.gate, index, True), vectors), params.sigmoid)
    return values


@cuda.jit
def looping_row(params: RowParams) -> None:
    """The row is too wide for the block's registers, so each step reads it, a chunk at a time."""
    norm, row = params.norm, block_number()
    if row >= params.rows:
        return
    index = unravel(row, params.inner_axes)

    if params.branch.normalized:
        squares = like(norm.eps, 0)
        for chunk in range(params.chunks):
            values = read(locate(params.source, index, True), chunk_vectors(params, chunk))
            squares = add_chunk(squares, chunk, sum_of_squares(values))
        x_inv_rms = inverse_rms(squares, norm, 1)

    squares = like(norm.eps, 0)
    for chunk in range(params.chunks):
        vectors = chunk_vectors(params, chunk)
        values = read_gated(params, index, vectors)
        if params.branch.normalized:
            x_weight = load(locate(params.branch.weight, index, True), vectors)
            values = normalize_branch(values, x_inv_rms, x_weight, params.branch, norm)
        if params.residual.first.present:
            residual = load(locate(params.residual, index, True), vectors)
            values = add_residual(
                values, residual, params.branch, locate(params.summed, index, True), vectors
            )
        squares = add_chunk(squares, chunk, sum_of_squares(values))
    inv_rms = inverse_rms(squares, norm, 0)

    scale = load_scale(params.scale, 0)
    if has_row_scales(params.measure):
        magnitude = like(scale, 0)
        for chunk in range(params.chunks):
            values = norm_again(params, index, chunk_vectors(params, chunk), inv_rms)
            magnitude = larger(magnitude, largest(values))
        scale = row_scale(magnitude, params.measure, index, norm.team)

    for chunk in range(params.chunks):
        vectors = chunk_vectors(params, chunk)
        store_result(params, index, vectors, norm_again(params, index, vectors, inv_rms), scale)
