"""The gradients of RMSNorm over rows. The rms is recomputed, so only the input need be saved.

A block takes one share of the rows of one group of the weight, and writes one partial gradient.
"""

from typing import NamedTuple

from numba import cuda

from numbarope_cuda.jobs import RowGradients, RowJob, Strided
from numbarope_cuda.kernels.lines import Index, block_number, locate, read, team_number, write
from numbarope_cuda.kernels.norm import (
    before_weight,
    input_gradient,
    inverse_rms,
    load_gain,
    mean_overlap,
    normalize,
    silu,
    sum_of_squares,
)
from numbarope_cuda.kernels.row import gated, stretch_vectors
from numbarope_cuda.kernels.teams import add_stretch, write_block_sum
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
def share_and_group(gradients: RowGradients) -> tuple[int, int]:
    block = block_number()
    place: tuple[int, int] = (
        unravel(block, (gradients.groups,)) if gradients.grouped else (block, 0)
    )
    return place


@device_function
def load_row(job: RowJob, gradients: RowGradients, row: int, vectors: Vectors) -> Loaded:
    index, active = unravel(row, job.inner_axes), row < job.rows
    source = load(locate(job.source, index, active), vectors)
    gate = upstream = load(locate(gradients.upstream, index, active), vectors)
    if job.gate.first.present:
        gate = load(locate(job.gate, index, active), vectors)
    return Loaded(index, active, vectors, source, upstream, gate)


@device_function
def norm_terms(row: Loaded, has_gate: int, gate_first: int) -> tuple[Values, Values]:
    """The norm's input, and the gradient of its result."""
    values, upstream = widen(row.source), widen(row.upstream)
    if gate_first:
        return gated(values, row.gate), upstream
    return values, gated(upstream, row.gate) if has_gate else upstream


@device_function
def store_gate_gradient(target: Strided, row: Loaded, of_silu: Values) -> None:
    write(locate(target, row.place, row.active), row.vectors, of_silu * silu(widen(row.gate))[1])


@device_function
def store_gradients(job: RowJob, gradients: RowGradients, row: Loaded, result: Values) -> None:
    """From the gradient of the norm's input."""
    if job.gate_first:
        store_gate_gradient(gradients.gate, row, result * widen(row.source))
        result = gated(result, row.gate)
    write(locate(job.target, row.place, row.active), row.vectors, result)
    if job.summed.first.present:
        write(locate(job.summed, row.place, row.active), row.vectors, result)


@cuda.jit
def held_rows(job: RowJob, gradients: RowGradients) -> None:
    """Each row stays in the team's registers, and the next is loaded meanwhile."""
    norm, groups, vectors = job.norm, gradients.groups.size, stretch_vectors(job, 0)
    share, group = share_and_group(gradients)
    if share >= gradients.shares:
        return
    first_row = share * norm.team.per_block * groups + group
    own, step = team_number(norm.team) * groups, gradients.shares * norm.team.per_block * groups

    row = load_row(job, gradients, first_row + own, vectors)
    # A team with no row may be placed past the last group's weight.
    weight = locate(job.weight, row.place, row.active or not gradients.grouped)
    gain = load_gain(weight, vectors, norm)
    partial = filled(job.source.first, vectors, 0)
    while first_row < job.rows:
        first_row += step
        if job.residual.first.present:
            residual = load(locate(job.residual, row.place, row.active), vectors)
        following = load_row(job, gradients, first_row + own, vectors)

        values, upstream = norm_terms(row, job.gate.first.present, job.gate_first)
        inv_rms = inverse_rms(sum_of_squares(values), norm, 0)
        normalized, gained = values * inv_rms, upstream * gain
        if row.active:  # An absent row is 0/0.
            partial = fma(upstream, before_weight(normalized, norm), partial)
        if job.gate.first.present and not job.gate_first:
            forward = normalize(values, inv_rms, gain, norm)
            store_gate_gradient(gradients.gate, row, widen(row.upstream) * forward)
        overlap = mean_overlap(dot(gained, normalized), norm)

        result = input_gradient(normalized, gained, overlap, inv_rms)
        if job.residual.first.present:
            result += widen(residual)
        store_gradients(job, gradients, row, result)
        row = following

    if gradients.partials.first.present:
        write_block_sum(locate(gradients.partials, (share, group), True), vectors, partial, norm)


@cuda.jit
def looping_rows(job: RowJob, gradients: RowGradients) -> None:
    """Each of a row's three steps reads it, a stretch at a time."""
    norm, has_gate = job.norm, job.gate.first.present
    share, group = share_and_group(gradients)
    if share >= gradients.shares:
        return
    first_row, step = block_number(), gradients.shares * gradients.groups.size
    number = first_row
    while number < job.rows:
        squares = like(norm.eps, 0)
        for stretch in range(job.stretches):
            row = load_row(job, gradients, number, stretch_vectors(job, stretch))
            values, _ = norm_terms(row, has_gate, job.gate_first)
            squares = add_stretch(squares, stretch, sum_of_squares(values))
        inv_rms = inverse_rms(squares, norm, 0)

        # The partial is too wide for registers, so it grows in memory after its first row.
        partial = locate(gradients.partials, (share, group), True)
        earlier = locate(gradients.partials, (share, group), number > first_row)
        overlap = like(norm.eps, 0)
        for stretch in range(job.stretches):
            vectors = stretch_vectors(job, stretch)
            row = load_row(job, gradients, number, vectors)
            values, upstream = norm_terms(row, has_gate, job.gate_first)
            gain = load_gain(locate(job.weight, row.place, True), vectors, norm)
            overlap = add_stretch(overlap, stretch, dot(upstream * gain, values * inv_rms))
            weighted = before_weight(values * inv_rms, norm)
            write(partial, vectors, fma(upstream, weighted, read(earlier, vectors)))
        overlap = mean_overlap(overlap, norm)

        for stretch in range(job.stretches):
            vectors = stretch_vectors(job, stretch)
            row = load_row(job, gradients, number, vectors)
            values, upstream = norm_terms(row, has_gate, job.gate_first)
            gain = load_gain(locate(job.weight, row.place, True), vectors, norm)
            if has_gate and not job.gate_first:
                forward = normalize(values, inv_rms, gain, norm)
                store_gate_gradient(gradients.gate, row, widen(row.upstream) * forward)
            result = input_gradient(values * inv_rms, upstream * gain, overlap, inv_rms)
            if job.residual.first.present:
                result += read(locate(job.residual, row.place, True), vectors)
            store_gradients(job, gradients, row, result)
        number += step
