"""How the threads of one call find each other, as `threads` writes it and kernels read it."""

from typing import NamedTuple

CALLER, WORKER, BORROWED = range(3)
"""A thread's role. The caller stays until all units are done, and our own workers linger after."""
DONE, OUT_OF_MEMORY = range(2)
"""What a kernel returns. A thread that is out of memory has written nothing."""


class Work(NamedTuple):
    """The start of every kernel's parameters."""

    group: int
    """The address of a `ThreadGroup`, or 0 when one thread does it all."""
    units: int
    """Rows or tokens, or in a backward kernel splits of them."""


class ThreadGroup(NamedTuple):
    role: int
    chunk: int
    """How many units a thread claims at once."""
    claimed: int
    """The address of the count of units claimed."""
    done: int
    """The address of the count of units done."""
    seats: int
    """The address of the count of borrowed threads that may still join."""
    calls_begun: int
    """The address of the process's count of shared calls, which lingering workers watch."""
    number: int
    """That count, once this call has begun."""
