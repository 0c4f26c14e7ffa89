"""What every thread does around a kernel: get a workspace, and claim chunks of the work."""

from collections.abc import Callable
from typing import Any, NamedTuple

from numbarope_cpu.primitives.fixed import fixed
from numbarope_cpu.primitives.float_mode import restore_float_mode, use_default_float_mode
from numbarope_cpu.primitives.jit import machine_code, njit
from numbarope_cpu.primitives.records import record_at
from numbarope_cpu.primitives.scalars import exchange_zero, fetch_add, finish_stores, poll
from numbarope_cpu.primitives.scratch import free_workspace, is_allocated, new_workspace
from numbarope_cpu.thread_group import (
    BORROWED,
    CALLER,
    DONE,
    OUT_OF_MEMORY,
    WORKER,
    ThreadGroup,
    Work,
)

# Some tens of microseconds: enough for the next call's Python, and little to take from others.
_LINGER_POLLS = 2000
_GROUP = fixed(ThreadGroup)


class Kernel(NamedTuple):
    function: Callable[..., None]
    """`function(variant, params, workspace, first, last)` does the units from `first` to `last`."""
    variant: Any
    params: type
    """The record that it receives, whose first field is a `Work`."""
    unrolls: bool = False
    """Unrolling a row's loop moves the test for its last, partial vector to compile time."""

    def machine_code(self) -> bytes:
        """An object file for a C function that takes the address of the params."""
        return machine_code(_run, self, unrolls=self.unrolls)


@njit
def _run(kernel: Kernel, address: int) -> int:
    """Threads claim chunks until none is left, so one that comes late costs the caller nothing."""
    params, workspace = record_at(address, kernel.params), new_workspace(kernel.variant)
    if not is_allocated(workspace):
        return _withdraw(params.work)
    # Each thread has its own float mode, and a row's bits must not depend on who computes it.
    mode = use_default_float_mode()
    first, last = _join(params.work)
    while first < last:
        kernel.function(kernel.variant, params, workspace, first, last)
        first, last = _claim(params.work, last - first)
    restore_float_mode(mode)
    free_workspace(workspace)
    return DONE


@njit
def _join(work: Work) -> tuple[int, int]:
    if not work.group:
        return 0, work.units
    group = record_at(work.group, _GROUP)
    if group.role == CALLER:
        # The GIL is free by now, so a lingering worker can fetch its task without sleeping.
        fetch_add(group.calls_begun, 1)
    elif group.role == BORROWED and fetch_add(group.seats, -1) <= 0:
        return 0, 0
    return _claim(work, 0)


@njit
def _claim(work: Work, finished: int) -> tuple[int, int]:
    """The next chunk. With none left, the caller waits for the others, and a worker lingers."""
    finish_stores()
    if not work.group:
        return 0, 0
    group = record_at(work.group, _GROUP)
    fetch_add(group.done, finished)
    first = fetch_add(group.claimed, group.chunk)
    last = first + group.chunk
    if first < work.units:
        return first, last if last < work.units else work.units
    if group.role == CALLER:
        while poll(group.done) < work.units:
            pass
    elif group.role == WORKER:
        for _ in range(_LINGER_POLLS):
            if poll(group.calls_begun) > group.number:
                break
    return 0, 0


@njit
def _withdraw(work: Work) -> int:
    """For a thread with no workspace. Any other that has begun will do all the units."""
    if work.group:
        group = record_at(work.group, _GROUP)
        # The caller takes the work away from late workers, unless one of them has begun.
        if group.role == CALLER and not exchange_zero(group.claimed, work.units):
            while poll(group.done) < work.units:
                pass
            return DONE
    return OUT_OF_MEMORY
