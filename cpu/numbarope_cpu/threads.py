"""Runs a large call on several threads: torch's if it has some, and otherwise the library's own.

Numba's parallel layers are not used: they can kill a forked child, abort under concurrent callers,
and change the thread count of other libraries.
"""

import contextlib
import ctypes
import functools
import os
import queue
import struct
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from numbarope_cpu import cores, openmp
from numbarope_cpu.thread_group import BORROWED, CALLER, DONE, OUT_OF_MEMORY, WORKER, ThreadGroup

if TYPE_CHECKING:
    from numbarope_cpu.compiler import Code

_VARIABLE = "NUMBAROPE_NUM_THREADS"
# A thread needs this much output to be worth handing work to, and much more if it must be woken.
_AWAKE_BYTES, _ASLEEP_BYTES = 1 << 19, 1 << 22
MIN_SHARED_BYTES = 2 * _AWAKE_BYTES
# Threads claim this much output at once: little enough that they finish together.
_CHUNK_BYTES = 1 << 17
# Workers linger in a kernel for about this long, in case another call follows at once.
_LINGER_SECONDS = 30e-6

_WORD = struct.Struct("q")
_Counters, _Record = ctypes.c_int64 * 3, ctypes.c_int64 * len(ThreadGroup._fields)

_limit = 0
_tasks: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
_workers: list[threading.Thread] = []
_calls_begun = ctypes.c_int64()
_last_end = 0.0


def limit() -> int:
    return _chosen_limit() or cores.count(cores.allowed())


def set_limit(count: int) -> None:
    global _limit
    _limit = count


def share(kernel: "Code", parameters: bytes, units: int, size: int) -> int:
    """Run a kernel with `size` bytes of output on as many threads as pay, this one among them.

    Its parameters start with a `Work` that has no group. It returns `DONE` or `OUT_OF_MEMORY`.
    """
    global _last_end
    if _chosen_limit() == 1:
        return kernel.run(parameters)
    allowed = cores.allowed()
    usable = cores.count(allowed)
    wanted = min(_chosen_limit() or usable, usable, units, size // _AWAKE_BYTES)
    chunk = max(1, units * _CHUNK_BYTES // size)
    runtime = openmp.loaded()
    pool_size = runtime.pool_size() if runtime else 1
    # torch takes one thread of each physical core, which may be half of those that we count.
    if runtime and wanted > 1 and max(2, wanted // 2) <= pool_size <= usable:
        shared = _SharedCall(parameters, chunk, seats=wanted)
        runtime.run(kernel.address, shared.parameters_for(BORROWED), pool_size, size)
        return DONE if shared.units_done == units else OUT_OF_MEMORY
    if time.perf_counter() - _last_end > _LINGER_SECONDS:
        wanted = min(wanted, size // _ASLEEP_BYTES)
    if wanted > 1:
        status = _run_with_workers(kernel, _SharedCall(parameters, chunk), wanted - 1, allowed)
    else:
        status = kernel.run(parameters)
    _last_end = time.perf_counter()
    return status


class _SharedCall:
    """The memory through which one call's threads share its units."""

    def __init__(self, parameters: bytes, chunk: int, seats: int = 0) -> None:
        self._rest, self._counters = parameters[_WORD.size :], _Counters(0, 0, seats)
        first = ctypes.addressof(self._counters)
        counters = first, first + _WORD.size, first + 2 * _WORD.size
        self._group = chunk, *counters, ctypes.addressof(_calls_begun), _calls_begun.value + 1
        # A late worker may outlive this module.
        self._kept_alive: list[object] = [_calls_begun]

    @property
    def units_done(self) -> int:
        return int(self._counters[1])

    def parameters_for(self, role: int) -> bytes:
        group = _Record(role, *self._group)
        self._kept_alive.append(group)
        return _WORD.pack(ctypes.addressof(group)) + self._rest


def _run_with_workers(kernel: "Code", shared: _SharedCall, helpers: int, allowed: set[int]) -> int:
    for_caller, for_workers = shared.parameters_for(CALLER), shared.parameters_for(WORKER)

    def assist(kept_alive: object = shared) -> None:
        """A worker that comes after the call has returned touches only the counters."""
        _move_to(allowed)
        kernel.run(for_workers)

    try:
        _offer(assist, helpers)
    finally:
        # Even on an interrupt, the arrays must outlive the workers' writes.
        status = kernel.run(for_caller)
    return status


def _offer(task: Callable[[], object], helpers: int) -> None:
    """Have up to `helpers` workers run `task`. It may run late or never: don't wait for it."""
    while len(_workers) < helpers:
        worker = threading.Thread(target=_serve, name="numbarope", daemon=True)
        try:
            worker.start()
        except RuntimeError:
            break  # Python refuses new threads at exit and at the system's limit.
        _workers.append(worker)
    for _ in range(min(helpers, len(_workers))):
        _tasks.put(task)


def _serve() -> None:
    while True:
        _tasks.get()()


def _move_to(allowed: set[int]) -> None:
    """A worker has the cores of the thread that started it, as they were then."""
    if hasattr(os, "sched_setaffinity") and os.sched_getaffinity(0) != allowed:
        with contextlib.suppress(OSError):
            os.sched_setaffinity(0, allowed)


def _chosen_limit() -> int:
    """0 if nobody chose one."""
    return _limit or _limit_from_environment()


@functools.cache
def _limit_from_environment() -> int:
    setting = os.environ.get(_VARIABLE, "").strip()
    if setting and not (setting.isdecimal() and int(setting)):
        raise ValueError(f"{_VARIABLE} is {setting!r}; expected a whole number, 1 or more.")
    return int(setting or 0)


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    global _tasks
    _tasks = queue.SimpleQueue()
    _workers.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
