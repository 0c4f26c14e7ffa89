"""The cores that a call may use now."""

import contextlib
import functools
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

from numbarope_cpu import openmp

_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def allowed() -> set[int]:
    """The cores that this thread's helpers may run on."""
    if not hasattr(os, "sched_getaffinity"):
        return set(range(os.cpu_count() or 1))
    cores, runtime = os.sched_getaffinity(0), openmp.loaded()
    # Under OMP_PROC_BIND, importing torch pins its thread to the first place, to keep all others.
    pinned = runtime and runtime.places[:1] == [cores]
    return cores.union(*runtime.places) if runtime and pinned else cores


def count(cores: set[int]) -> int:
    """How many of them a container's quota can keep busy."""
    return min((len(cores), *_quotas(int(time.monotonic()))))


@functools.lru_cache(maxsize=1)
def _quotas(second: int) -> tuple[int, ...]:
    """In cores, rounded up. Reading them takes as long as a call, so it is done once a second."""
    quotas = []
    for folder in _cgroup_folders():
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1.
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                quotas += [math.ceil(quota / period)] if quota > 0 else []
    return tuple(quotas)


def _cgroup_folders() -> Iterator[Path]:
    """This process's groups, of either version, and all above them, whose limits bind it too."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(_MEMBERSHIPS.read_bytes()).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUPS / controllers / each for each in (group, *group.parents))
