"""The walk over rows that the forward and backward row kernels share."""

from typing import Any

from numbarope_cpu.arguments import Axis, Call, RowJob, size_of
from numbarope_cpu.kernels.calls import least, locate
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import rows_of
from numbarope_cpu.primitives.scalars import reader_of
from numbarope_cpu.variants import Format, Tiling

read_job, _read_axis = reader_of(RowJob), reader_of(Axis)
_JOB_SIZE, _AXIS_SIZE = size_of(RowJob), size_of(Axis)


@lru_cache
def runs_of(stored: Format, tiling: Tiling) -> Compiled:
    """Makes `run_at(call, addresses, first, last)`: the evenly spaced rows from `first` on.

    It gives their number, then the job's source, target, residual and extra rows.
    """
    data = rows_of(stored, tiling)

    @njit
    def run_at(call: Call, addresses: int, first: int, last: int) -> tuple[Any, ...]:
        job, inner = read_job(call.job), _read_axis(call.job + _JOB_SIZE)
        source, target, residual, extra = _row_addresses(call, addresses, first)
        return (
            least(inner.size - first % inner.size, last - first),
            data(source, inner.source, job.source.strides.step, False),
            data(target, inner.target, job.target.strides.step, call.streaming),
            data(residual, inner.residual, job.residual.strides.step, False),
            data(extra, inner.extra, job.extra.strides.step, call.streaming),
        )

    return run_at


@njit
def _row_addresses(call: Call, addresses: int, row: int) -> tuple[int, int, int, int]:
    job = read_job(call.job)
    source, target = locate(addresses, job.source, 0, 0, 0), locate(addresses, job.target, 0, 0, 0)
    residual = locate(addresses, job.residual, 0, 0, 0)
    extra = locate(addresses, job.extra, 0, 0, 0)
    for depth in range(job.axes):
        axis = _read_axis(call.job + _JOB_SIZE + depth * _AXIS_SIZE)
        row, index = row // axis.size, row % axis.size
        source += index * axis.source
        target += index * axis.target
        residual += index * axis.residual
        extra += index * axis.extra
    return source, target, residual, extra


@lru_cache
def gain_of(stored: Format, tiling: Tiling) -> Compiled:
    """Makes a function that gives the weight, as one row, and its offset."""
    rows = rows_of(stored, tiling)

    @njit
    def find_gain(call: Call, addresses: int) -> Any:
        weight = read_job(call.job).weight
        address = locate(addresses, weight, 0, 0, 0)
        return rows(address, 0, weight.strides.step, False), call.weight_offset

    return find_gain
