"""What every kernel does around its work: read its call, and find its arrays."""

from numbarope_cpu.arguments import INT32, INT64, Array, Call, size_of
from numbarope_cpu.kernels.sharing import Kernel, sharing
from numbarope_cpu.primitives.jit import Compiled, njit
from numbarope_cpu.primitives.scalars import read_int64, read_uint32, reader_of

__all__ = ["Kernel", "kernel_of", "least", "locate", "read_index"]

_CALL_SIZE = size_of(Call)
_read_call = reader_of(Call)


def kernel_of(work: Compiled) -> Kernel:
    """The kernel that calls `work(call, addresses, first, last)` on the units that it claims."""

    @njit
    def on_units(parameters: int, first: int, last: int) -> None:
        _, units, streaming, offset, eps, weight_offset = _read_call(parameters)
        job = parameters + _CALL_SIZE
        work(Call(job, units, streaming, offset, eps, weight_offset), job, first, last)

    return sharing(on_units)


@njit
def least(a: int, b: int) -> int:
    """Numba's own `min` would go through its full, slow pipeline."""
    return a if a < b else b


@njit
def locate(addresses: int, array: Array, outer: int, middle: int, inner: int) -> int:
    """The address of a row of `array`."""
    strides = array.strides
    return array.address + outer * strides.outer + middle * strides.middle + inner * strides.inner


@njit
def read_index(addresses: int, array: Array, middle: int, inner: int, column: int) -> int:
    address = locate(addresses, array, 0, middle, inner) + column * array.strides.step
    value: int = read_int64(address) if array.index_type == INT64 else read_uint32(address)
    return value << 32 >> 32 if array.index_type == INT32 else value
