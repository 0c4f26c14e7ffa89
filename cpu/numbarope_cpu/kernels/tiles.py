"""The walk over tokens and heads that the forward and backward head kernels share.

Tokens are taken in tiles, whose angles are worked out first. Each part of a tile is then cut into
runs of evenly spaced rows: one token's heads, or one head's tokens, whichever follows memory.
"""

from typing import Any, NamedTuple

from numbarope_cpu.arguments import ABSENT, Array, Call, HeadJob, HeadPart, size_of
from numbarope_cpu.kernels.angles import angles_of
from numbarope_cpu.kernels.calls import least, locate
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import every, moved, prefetch, rows_of, scratch_of, skip
from numbarope_cpu.primitives.scalars import reader_of
from numbarope_cpu.variants import Format, HeadVariant, Tiling

read_job, _read_part = reader_of(HeadJob), reader_of(HeadPart)
_JOB_SIZE, _PART_SIZE = size_of(HeadJob), size_of(HeadPart)


class Run(NamedTuple):
    """Where a run's first row is, and how many rows it has."""

    batch: int
    token: int
    head: int
    length: int


@njit
def part_at(call: Call, index: int) -> Any:
    return _read_part(call.job + _JOB_SIZE + index * _PART_SIZE)


def walk(variant: HeadVariant, visit: Compiled) -> Compiled:
    """Makes `walk_tokens(call, addresses, first, last, state)`, over tokens of the whole batch.

    It calls `visit(call, addresses, index, run, cos, sin, state)` for each run of part `index`.
    """
    tile = variant.tile
    pairs = variant.tiling._replace(length=variant.pairs)
    angle_rows, fill_angles = scratch_of(pairs, tile), angles_of(variant.tables, pairs)

    @njit
    def walk_tokens(call: Call, addresses: int, first: int, last: int, state: Any) -> None:
        job = read_job(call.job)
        pair_axes = call.job + _JOB_SIZE + job.parts * _PART_SIZE
        cos, sin = angle_rows(), angle_rows()
        while first < last:
            batch, start = first // job.tokens, first % job.tokens
            count = least(tile, least(job.tokens - start, last - first))
            for row in range(count):
                cos_row, sin_row = every(cos, row, 0), every(sin, row, 0)
                fill_angles(
                    addresses,
                    job.angles,
                    pair_axes,
                    call.offset,
                    batch,
                    start + row,
                    cos_row,
                    sin_row,
                )
            for index in range(job.parts):
                part = part_at(call, index)
                along = part.along_tokens
                for nth in range(part.heads if along else count):
                    row, head, length = (0, nth, count) if along else (nth, 0, part.heads)
                    run = Run(batch, start + row, head, length)
                    visit(
                        call,
                        addresses,
                        index,
                        run,
                        every(cos, row, along),
                        every(sin, row, along),
                        state,
                    )
            first += count

    return walk_tokens


@lru_cache
def runs_of(stored: Format, tiling: Tiling) -> Compiled:
    """Makes a function that finds a run's rows in one of a part's arrays."""
    data = rows_of(stored, tiling)

    @njit
    def rows_at(addresses: int, part: HeadPart, array: Array, run: Run, streaming: int) -> Any:
        strides = array.strides
        address = locate(addresses, array, run.batch, run.token, run.head)
        stride = strides.middle if part.along_tokens else strides.inner
        return data(address, stride, strides.step, streaming)

    return rows_at


@lru_cache
def prefetcher(tiling: Tiling, group: int) -> Compiled:
    """Makes a function that starts fetching the row that will be read a group after `row`."""
    width, lanes = tiling.length, tiling.lanes

    @njit
    def fetch_ahead(part: HeadPart, array: Array, rows: Any, run: Run, row: int) -> None:
        ahead = row + least(group, run.length)
        if ahead >= run.length:
            to_next_run = array.strides.inner if part.along_tokens else array.strides.middle
            rows, ahead = moved(rows, to_next_run), ahead - run.length
        for column in range(0, width, lanes):
            prefetch(rows, ahead, column)

    return fetch_ahead


@lru_cache
def gains_of(weights: tuple[Format, Format] | None, tiling: Tiling) -> Compiled:
    """Makes a function that writes the gains of the first two parts to two rows of scratch."""
    if weights is None:
        return njit(lambda call, addresses, gains: None)
    fill_q, fill_k = (_gain_of(weight, tiling) for weight in weights)

    @njit
    def fill_gains(call: Call, addresses: int, gains: Any) -> None:
        job = read_job(call.job)
        fill_q(addresses, job.q_weight, call.weight_offset, gains)
        fill_k(addresses, job.k_weight, call.weight_offset, skip(gains, 1))

    return fill_gains


@lru_cache
def _gain_of(stored: Format, tiling: Tiling) -> Compiled:
    width, lanes = tiling.length, tiling.lanes
    weight_rows = rows_of(stored, tiling)

    @njit
    def fill_gain(addresses: int, array: Array, weight_offset: float, gain: Any) -> None:
        weight = weight_rows(locate(addresses, array, 0, 0, 0), 0, array.strides.step, False)
        for column in range(0, width, lanes):
            if array.address == ABSENT:
                gain[0, column] = 1.0
            else:
                gain[0, column] = weight[0, column] + weight_offset

    return fill_gain
