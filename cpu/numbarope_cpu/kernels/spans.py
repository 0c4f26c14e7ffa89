"""The walk that the forward and backward row kernels share: over spans of evenly spaced rows."""

from typing import Any, NamedTuple

from numbarope._plan import ITEMSIZE
from numbarope_cpu.arguments import AHEAD_BYTES, WORD, RowArray, RowJob, size_of
from numbarope_cpu.kernels.calls import least
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import Place, prefetch
from numbarope_cpu.primitives.scalars import read_int64, reader_of
from numbarope_cpu.variants import Cut, Format

read_job, _read_array = reader_of(RowJob), reader_of(RowArray)
_JOB_SIZE, _ARRAY_SIZE = size_of(RowJob), size_of(RowArray)


class Span(NamedTuple):
    """`job` is an address, and `first` counts the rows before these."""

    job: int
    first: int
    length: int


@njit
def span_at(job: int, first: int, last: int) -> Span:
    inner = read_int64(job + _JOB_SIZE)
    return Span(job, first, least(inner - first % inner, last - first))


@njit
def place_of(span: Span, array: int) -> Place:
    """Where the span's rows are in the `RowArray` at offset `array`."""
    sizes, outermost = span.job + _JOB_SIZE, read_job(span.job).axes - 1
    address, step, streaming = _read_array(span.job + array)
    strides, row = span.job + array + _ARRAY_SIZE, span.first
    for axis in range(outermost):
        size = read_int64(sizes + WORD * axis)
        address += row % size * read_int64(strides + WORD * axis)
        row //= size
    address += row * read_int64(strides + WORD * outermost)
    return address, read_int64(strides), step, streaming


@lru_cache
def prefetcher(stored: Format, cut: Cut) -> Compiled:
    """Makes a function that starts fetching what will be read a little after `[row, column]`."""
    channels = AHEAD_BYTES // ITEMSIZE[stored.dtype]
    rows_ahead, columns_ahead = (
        (channels // cut.length, 0) if cut.length < channels else (0, channels)
    )

    @njit
    def fetch_ahead(rows: Any, row: int, column: int) -> None:
        prefetch(rows, row + rows_ahead, column + columns_ahead)

    return fetch_ahead
