"""Interleaved timing: every entrant meets the same drift in clock speed and background load."""

import contextlib
import gc
import math
import random
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

Timer = Callable[[int], float]
"""Makes at least that many calls back to back, and returns the seconds that each took."""

_BATCH_SECONDS = 0.002
"""Long enough that reading the clock is under a ten-thousandth of a sample."""
_SLOW_SECONDS = 0.03
"""A longer call gets fewer samples, and no run-up: caches and sleeping threads can't matter."""
_FEWEST_SAMPLES = 3
_MANY_FAULTS, _MOST_ATTEMPTS = 64, 3
"""With so many page faults a call, the heap was still growing, and the batch is timed again."""
_LONGEST_SPIN_SECONDS = 0.3
"""Intel's OpenMP, the most patient runtime, spins for 0.2."""


class Entrant(NamedTuple):
    """Something warm and ready to race."""

    timer: Timer
    batch: int
    estimate: float
    """Seconds a call."""


class Samples(NamedTuple):
    """An entrant's seconds a call."""

    median: float
    lower_quartile: float
    upper_quartile: float
    size: int
    page_faults: float | None
    """The median a call, or None where the system does not count them."""
    disturbed: bool
    """Whether another thread of this process would not stop before some sample."""

    @property
    def spread(self) -> float:
        """Half the interquartile range, over the median."""
        return (self.upper_quartile - self.lower_quartile) / self.median / 2


class _Sample(NamedTuple):
    seconds: float
    page_faults: float | None
    disturbed: bool


def warm_up(timer: Timer) -> Entrant:
    """Find how many calls fill a batch, and about how long one takes."""
    wait_for_idle_threads()
    batch = 1
    while (estimate := _time_batch(timer, batch)[0]) * batch < _BATCH_SECONDS:
        batch *= 4
    if estimate < 4 * _SLOW_SECONDS:
        estimate = min(estimate, timer(batch), timer(batch))
    return Entrant(timer, math.ceil(_BATCH_SECONDS / estimate), estimate)


def race(entrants: Sequence[Entrant], rounds: int) -> list[Samples]:
    """One sample of each entrant a round, in a new order each time."""
    taken: list[list[_Sample]] = [[] for _ in entrants]
    schedule = [_rounds_of(entrant, rounds) for entrant in entrants]
    shuffler = random.Random(0)
    with _no_garbage_collection():
        for current in range(rounds):
            for index in shuffler.sample(range(len(entrants)), len(entrants)):
                if current in schedule[index]:
                    taken[index].append(_sample(entrants[index]))
    return [_summarise(samples) for samples in taken]


def time_in_order(*sides: Sequence[Sequence[Callable[[], object]]]) -> list[Samples]:
    """Each side's first list of calls, then each side's second, with nothing warmed up.

    The garbage collector stays on: what these calls leave for it is part of their cost.
    """
    taken: list[list[_Sample]] = [[] for _ in sides]
    idle = wait_for_idle_threads()
    for lists in zip(*sides, strict=True):
        for samples, calls in zip(taken, lists, strict=True):
            start = time.perf_counter()
            for call in calls:
                call()
            samples.append(_Sample((time.perf_counter() - start) / len(calls), None, not idle))
    return [_summarise(samples) for samples in taken]


def wait_for_idle_threads() -> bool:
    """Let other libraries' workers stop spinning, and return whether they did.

    OpenMP and onnxruntime spin for milliseconds after a call. Forbidding that would slow them
    down, and ignoring it would slow whoever is timed next. Only Linux lets us watch them.
    """
    if sys.platform != "linux":
        time.sleep(0.02)
        return True
    deadline = time.monotonic() + _LONGEST_SPIN_SECONDS
    while _other_thread_runs():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.001)
    return True


def _other_thread_runs() -> bool:
    own = str(threading.get_native_id())
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # The thread may have ended.
            if task.name != own and (task / "stat").read_bytes().rpartition(b") ")[2][:1] == b"R":
                return True
    return False


def _rounds_of(entrant: Entrant, rounds: int) -> set[int]:
    """The rounds that an entrant takes part in, spread evenly."""
    affordable = int(rounds * _SLOW_SECONDS / entrant.estimate)
    count = min(rounds, max(_FEWEST_SAMPLES, affordable))
    return {index * rounds // count for index in range(count)}


def _sample(entrant: Entrant) -> _Sample:
    idle = wait_for_idle_threads()
    if entrant.estimate < _SLOW_SECONDS:
        entrant.timer(math.ceil(entrant.batch / 2))
    return _Sample(*_time_batch(entrant.timer, entrant.batch), not idle)


def _time_batch(timer: Timer, batch: int) -> tuple[float, float | None]:
    """The seconds and the page faults of one call."""
    for _ in range(_MOST_ATTEMPTS):
        before = _page_faults()
        seconds = timer(batch)
        after = _page_faults()
        faults = None if before is None or after is None else (after - before) / batch
        if faults is None or faults < _MANY_FAULTS:
            break
    return seconds, faults


def _summarise(samples: Sequence[_Sample]) -> Samples:
    seconds = [sample.seconds for sample in samples]
    faults = [sample.page_faults for sample in samples if sample.page_faults is not None]
    lower, median, upper = statistics.quantiles(seconds, method="inclusive")
    return Samples(
        median,
        lower,
        upper,
        size=len(samples),
        page_faults=statistics.median(faults) if faults else None,
        disturbed=any(sample.disturbed for sample in samples),
    )


def _page_faults() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
