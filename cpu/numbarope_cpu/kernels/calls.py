"""What every kernel does around its work: find its arrays, and share its units among threads."""

from collections.abc import Callable

from numbarope_cpu.arguments import INT32, INT64, WORD, Array, Call, size_of
from numbarope_cpu.primitives.jit import Compiled, njit
from numbarope_cpu.primitives.scalars import (
    fetch_add,
    finish_stores,
    poll,
    read_int64,
    read_uint32,
    reader_of,
)

Kernel = Callable[[int], None]

# Some tens of microseconds: enough for the next call's Python, and little to take from others.
_LINGER_POLLS = 2000
_CALL_SIZE = size_of(Call)
_read_call = reader_of(Call)


def kernel_of(work: Compiled) -> Kernel:
    """The kernel that calls `work(call, addresses, first, last)` on the units that it claims.

    Threads claim chunks until none is left, so one that wakes late costs the caller nothing.
    """

    def kernel(address: int) -> None:
        _, units, chunk, team, streaming, offset, eps, weight_offset = _read_call(address)
        call = Call(address + _CALL_SIZE, units, chunk, team, streaming, offset, eps, weight_offset)
        first, last = _begin(call)
        while first < last:
            work(call, address + _CALL_SIZE, first, last)
            finish_stores()
            first, last = _claim_next(call, last - first)

    return kernel


@njit
def _begin(call: Call) -> tuple[int, int]:
    if not call.team.progress:
        return 0, call.units
    if call.team.leads:
        # The GIL is free by now, so a lingering worker can fetch its task without sleeping.
        fetch_add(call.team.calls_begun, 1)
    chunk: tuple[int, int] = _claim_next(call, 0)
    return chunk


@njit
def _claim_next(call: Call, finished: int) -> tuple[int, int]:
    """The next chunk. With none left, the caller waits for the others, and a worker lingers."""
    team = call.team
    if not team.progress:
        return 0, 0
    claimed, done = team.progress, team.progress + WORD
    fetch_add(done, finished)
    first = fetch_add(claimed, call.chunk)
    if first < call.units:
        return first, least(first + call.chunk, call.units)
    if team.leads:
        while poll(done) < call.units:
            pass
    else:
        for _ in range(_LINGER_POLLS):
            if poll(team.calls_begun) > team.number:
                break
    return 0, 0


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
