"""The OpenMP runtime that torch has loaded, on Linux.

After each of torch's parallel ops, its workers spin for milliseconds. A thread of ours would
have to fight them for a core, so a call borrows them instead.
"""

import ctypes
import functools
import os
import sys
import time
from pathlib import Path

_FORKED_WITHOUT_EXEC = 0x40
"""A flag of /proc/self/stat."""
_PAUSE_SOFT = 1
# A call that takes longer than this, beyond its bytes at the slowest pace, has waited for a core.
_STALL_SECONDS, _SLOWEST_BYTES_A_SECOND = 2e-3, 5e8
_REST_FACTOR, _LONGEST_REST_SECONDS = 20, 1.0


class OpenMP:
    def __init__(self, library: ctypes.CDLL) -> None:
        """Raises AttributeError if the library lacks what is needed."""
        self._library = library
        # GNU's entry point, which the runtimes of LLVM and Intel have too.
        self._parallel = library.GOMP_parallel
        self._parallel.argtypes = ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint
        self._parallel.restype = None
        self._end_workers = library.omp_pause_resource_all
        self._borrowed, self._rests_until = False, 0.0
        # A fork copies the pool without its threads, and a parallel region then never ends.
        self._forked = _is_forked()
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def pool_size(self) -> int:
        """How many threads `run` would have, the caller among them."""
        if self._forked or time.perf_counter() < self._rests_until:
            return 1
        return int(sys.modules["torch"].get_num_threads())

    def run(self, kernel: int, parameters: bytes, pool_size: int, size: int) -> None:
        """Call a C function on the whole pool: with fewer, GNU's runtime would end the rest."""
        self._borrowed, start = True, time.perf_counter()
        self._parallel(kernel, parameters, pool_size, 0)
        # It waits for every thread, which ours don't, so on a busy machine it is left alone.
        seconds = time.perf_counter() - start
        if seconds > _STALL_SECONDS + size / _SLOWEST_BYTES_A_SECOND:
            self._rests_until = start + min(_REST_FACTOR * seconds, _LONGEST_REST_SECONDS)

    @functools.cached_property
    def places(self) -> list[set[int]]:
        """The sets of cores to which it binds threads, if OMP_PROC_BIND or the like is set."""
        library, places = self._library, []
        for place in range(library.omp_get_num_places() if library.omp_get_proc_bind() else 0):
            cores = (ctypes.c_int * library.omp_get_place_num_procs(place))()
            library.omp_get_place_proc_ids(place, cores)
            places.append(set(cores))
        return places

    def _before_fork(self) -> None:
        """A pool that only we have started must not hang torch in the child."""
        if self._borrowed and not self._forked:
            self._end_workers(_PAUSE_SOFT)

    def _after_fork(self) -> None:
        self._forked = True


def loaded() -> OpenMP | None:
    """Never imports torch."""
    ready = hasattr(sys.modules.get("torch"), "get_num_threads")
    return _open() if ready and sys.platform == "linux" else None


@functools.cache
def _open() -> OpenMP | None:
    try:
        # Names are also looked up in the libraries that this one links, whatever they are called.
        return OpenMP(ctypes.CDLL(sys.modules["torch._C"].__file__, os.RTLD_NOLOAD))
    except (AttributeError, KeyError, OSError):
        return None


def _is_forked() -> bool:
    """The fork may have come before this module was imported."""
    flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)
