"""Shares a kernel's units among the threads that enter it."""

from collections.abc import Callable

from numbarope_cpu.crew import BORROWED, CALLER, WORKER, Crew, Work
from numbarope_cpu.primitives.float_mode import restore_float_mode, use_default_float_mode
from numbarope_cpu.primitives.jit import Compiled, njit
from numbarope_cpu.primitives.scalars import fetch_add, finish_stores, poll, reader_of

Kernel = Callable[[int], None]

# Some tens of microseconds: enough for the next call's Python, and little to take from others.
_LINGER_POLLS = 2000
_read_work, _read_crew = reader_of(Work), reader_of(Crew)


def sharing(work: Compiled) -> Kernel:
    """The kernel that calls `work(parameters, first, last)` on the units that it claims.

    Threads claim chunks until none is left, so one that comes late costs the caller nothing.
    """

    def kernel(parameters: int) -> None:
        # Each thread has its own float mode, and a row's bits must not depend on who computes it.
        mode = use_default_float_mode()
        crew, units = _read_work(parameters)
        first, last = _join(_read_crew(crew), units) if crew else (0, units)
        while first < last:
            work(parameters, first, last)
            finish_stores()
            first, last = _claim(_read_crew(crew), units, last - first) if crew else (0, 0)
        restore_float_mode(mode)

    return kernel


@njit
def _join(crew: Crew, units: int) -> tuple[int, int]:
    if crew.role == CALLER:
        # The GIL is free by now, so a lingering worker can fetch its task without sleeping.
        fetch_add(crew.calls_begun, 1)
    elif crew.role == BORROWED and fetch_add(crew.seats, -1) <= 0:
        return 0, 0
    chunk: tuple[int, int] = _claim(crew, units, 0)
    return chunk


@njit
def _claim(crew: Crew, units: int, finished: int) -> tuple[int, int]:
    """The next chunk. With none left, the caller waits for the others, and a worker lingers."""
    fetch_add(crew.done, finished)
    first = fetch_add(crew.claimed, crew.chunk)
    last = first + crew.chunk
    if first < units:
        return first, last if last < units else units
    if crew.role == CALLER:
        while poll(crew.done) < units:
            pass
    elif crew.role == WORKER:
        for _ in range(_LINGER_POLLS):
            if poll(crew.calls_begun) > crew.number:
                break
    return 0, 0
