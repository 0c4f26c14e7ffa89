"""RMSNorm over rows, with an optional residual, gate or quantised result. A team takes a row."""

import numpy as np
from numba import cuda

from numbarope_cuda.jobs import Line, Measure, RowJob, Strided, Team
from numbarope_cuda.kernels.lines import (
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
    silu,
    sum_of_squares,
)
from numbarope_cuda.kernels.quantize import load_scale, quantize, scale_of
from numbarope_cuda.kernels.teams import add_stretch, team_max, warp_max
from numbarope_cuda.primitives.formats import narrow, vector_length, widen
from numbarope_cuda.primitives.indexing import Vectors, unravel, vectors_in
from numbarope_cuda.primitives.lanes import split_vectors
from numbarope_cuda.primitives.memory import load, store, store_float32
from numbarope_cuda.primitives.scalars import larger, largest, like
from numbarope_cuda.primitives.threads import start_loads
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values


@device_function
def stretch_vectors(job: RowJob, stretch: int) -> Vectors:
    """This thread's channels in one stretch. A row that is held has only stretch 0."""
    skipped = member_number(job.norm.team) * vector_length(job.norm.data)
    vectors: Vectors = vectors_in(job.intervals, stretch * job.stretch + skipped)
    return vectors


@device_function
def add_residual(values: Values, residual: Values, summed: Line, vectors: Vectors) -> Values:
    """Store the sum, and return it as it was stored."""
    stored = narrow(summed.format, values + widen(residual))
    store(summed, vectors, stored)
    return widen(stored)


@device_function
def gated(values: Values, gate: Values) -> Values:
    return values * silu(widen(gate))[0]


@device_function
def row_scale(magnitude: float, measure: Measure, index: Index, team: Team) -> float:
    """Work out and store a row's scale, from the largest magnitude that this thread has met."""
    scale = scale_of(team_max(magnitude, team, 0), measure.limit)
    place = locate(measure.scales, index, True)
    store_float32(place.address, member_number(team) == 0, np.float32(scale))
    return scale


@device_function
def write_groups(
    target: Line, vectors: Vectors, values: Values, measure: Measure, index: Index
) -> None:
    """Each of a thread's vectors lies in another group, which its neighbours in the warp share."""
    scales, parts = locate(measure.scales, index, True), split_vectors(values, vectors)
    size = np.uint32(measure.group_members * vector_length(target.format))
    for number in range(len(vectors)):
        scale = scale_of(warp_max(largest(parts[number]), measure.group_members), measure.limit)
        write(target, (vectors[number],), quantize(parts[number], scale))
        first, left = np.uint32(vectors[number][0]), vectors[number][1]
        leads = (first % size == 0) & (left > 0)
        store_float32(
            scales.address + np.int64(first // size) * scales.step, leads, np.float32(scale)
        )


@device_function
def has_row_scales(measure: Measure) -> bool:
    return (measure.scales.first.present != 0) & (measure.group_members == 0)


@device_function
def store_result(job: RowJob, index: Index, vectors: Vectors, values: Values, scale: float) -> None:
    target = locate(job.target, index, True)
    if job.measure.group_members:
        write_groups(target, vectors, values, job.measure, index)
    elif job.scale.given or has_row_scales(job.measure):
        write(target, vectors, quantize(values, scale))
    else:
        write(target, vectors, values)


@cuda.jit
def held_row(job: RowJob) -> None:
    """The row stays in the team's registers."""
    norm = job.norm
    row = block_number() * norm.team.per_block + team_number(norm.team)
    if row >= job.rows:
        return
    index, vectors = unravel(row, job.inner_axes), stretch_vectors(job, 0)

    stored, scale = load(locate(job.source, index, True), vectors), load_scale(job.scale, 0)
    gain = load_gain(locate(job.weight, index, True), vectors, norm)
    if job.residual.first.present:
        residual = load(locate(job.residual, index, True), vectors)
    if job.gate.first.present:
        gate = load(locate(job.gate, index, True), vectors)
    start_loads(job.source.first.address)

    values = widen(stored)
    if job.residual.first.present:
        values = add_residual(values, residual, locate(job.summed, index, True), vectors)
    if job.gate_first:
        values = gated(values, gate)
    inv_rms = inverse_rms(sum_of_squares(values), norm, 0)

    values = normalize(values, inv_rms, gain, norm)
    if job.gate.first.present and not job.gate_first:
        values = gated(values, gate)
    if has_row_scales(job.measure):
        scale = row_scale(largest(values), job.measure, index, norm.team)
    store_result(job, index, vectors, values, scale)


@device_function
def read_gated(
    source: Strided, gate: Strided, wanted: int, index: Index, vectors: Vectors
) -> Values:
    values = read(locate(source, index, True), vectors)
    return gated(values, load(locate(gate, index, True), vectors)) if wanted else values


@device_function
def norm_again(job: RowJob, index: Index, vectors: Vectors, inv_rms: float) -> Values:
    """One stretch of a looping row's result, from a new reading of what was summed."""
    if job.residual.first.present:
        values = read(locate(job.summed, index, True), vectors)
    else:
        values = read_gated(job.source, job.gate, job.gate_first, index, vectors)
    gain = load_gain(locate(job.weight, index, True), vectors, job.norm)
    values = normalize(values, inv_rms, gain, job.norm)
    if job.gate.first.present and not job.gate_first:
        values = gated(values, load(locate(job.gate, index, True), vectors))
    return values


@cuda.jit
def looping_row(job: RowJob) -> None:
    """The row is too wide for the block's registers, so each step reads it, a stretch at a time."""
    norm, row = job.norm, block_number()
    if row >= job.rows:
        return
    index = unravel(row, job.inner_axes)

    squares = like(norm.eps, 0)
    for stretch in range(job.stretches):
        vectors = stretch_vectors(job, stretch)
        values = read_gated(job.source, job.gate, job.gate_first, index, vectors)
        if job.residual.first.present:
            residual = load(locate(job.residual, index, True), vectors)
            values = add_residual(values, residual, locate(job.summed, index, True), vectors)
        squares = add_stretch(squares, stretch, sum_of_squares(values))
    inv_rms = inverse_rms(squares, norm, 0)

    scale = load_scale(job.scale, 0)
    if has_row_scales(job.measure):
        magnitude = like(scale, 0)
        for stretch in range(job.stretches):
            values = norm_again(job, index, stretch_vectors(job, stretch), inv_rms)
            magnitude = larger(magnitude, largest(values))
        scale = row_scale(magnitude, job.measure, index, norm.team)

    for stretch in range(job.stretches):
        vectors = stretch_vectors(job, stretch)
        store_result(job, index, vectors, norm_again(job, index, vectors, inv_rms), scale)
