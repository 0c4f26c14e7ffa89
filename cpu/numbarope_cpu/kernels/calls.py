"""What every kernel does around its work: find its job, its share and its arrays."""

from numbarope_cpu.arguments import INT32, INT64, Array, size_of
from numbarope_cpu.crew import Work
from numbarope_cpu.kernels.sharing import Kernel, sharing
from numbarope_cpu.primitives.jit import Compiled, njit
from numbarope_cpu.primitives.scalars import read_int64, read_uint32, reader_of

__all__ = ["Kernel", "kernel_of", "least", "locate", "read_index", "share_of"]

_read_work, _WORK_SIZE = reader_of(Work), size_of(Work)


def kernel_of(work: Compiled) -> Kernel:
    """The kernel that calls `work(job, first, last)` on the units that it claims.

    `job` is an address. Units are rows or tokens, or in a backward kernel shares of them.
    """

    @njit
    def on_units(parameters: int, first: int, last: int) -> None:
        work(parameters + _WORK_SIZE, first, last)

    return sharing(on_units)


@njit
def share_of(job: int, share: int, total: int) -> tuple[int, int]:
    """The rows or tokens of one share. They depend on shapes alone, not on threads."""
    shares = _read_work(job - _WORK_SIZE).units
    return share * total // shares, (share + 1) * total // shares


@njit
def least(a: int, b: int) -> int:
    """Numba's own `min` would go through its full, slow pipeline."""
    return a if a < b else b


@njit
def locate(array: Array, outer: int, middle: int, inner: int) -> int:
    """The address of a row of `array`."""
    strides = array.strides
    return array.address + outer * strides.outer + middle * strides.middle + inner * strides.inner


@njit
def read_index(array: Array, middle: int, inner: int, column: int) -> int:
    address = locate(array, 0, middle, inner) + column * array.strides.step
    value: int = read_int64(address) if array.index_type == INT64 else read_uint32(address)
    return value << 32 >> 32 if array.index_type == INT32 else value
