"""Threads beside torch, and under changing limits. Each runs in a process of its own."""

import math
import os
import signal
import threading

import numpy as np

import numbarope as nr
from support.scenarios import ROTARY, large_call


def _own_workers():
    return [thread for thread in threading.enumerate() if thread.name == "numbarope"]


def _tasks():
    return set(os.listdir("/proc/self/task"))


def _in_a_child(function):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if function() else 1)
    assert os.waitpid(child, 0)[1] == 0


def _torch_on(threads):
    import torch

    torch.set_num_threads(threads)
    return lambda: bool((torch.ones(1 << 20) + 1).sum() == 1 << 21)


def beside_torchs_pool():
    import torch

    from numbarope_cpu import openmp

    openmp._STALL_SECONDS = math.inf  # Or a busy machine would change the outcome.
    parallel_op = _torch_on(2)

    def large_calls():
        assert parallel_op()
        return all(large_call() for _ in range(3))

    # The first fork comes before anything of ours has been loaded that could notice it.
    assert parallel_op()
    _in_a_child(large_call)

    tasks = _tasks()
    assert large_calls()
    assert (_tasks(), torch.get_num_threads()) == (tasks, 2)

    done = []
    callers = [threading.Thread(target=lambda: done.append(large_calls())) for _ in range(3)]
    for caller in callers:
        caller.start()
    for caller in callers:
        caller.join()
    assert (done, _own_workers()) == ([True] * 3, [])

    _in_a_child(lambda: large_call() and parallel_op() and _own_workers())
    assert large_calls()

    # After a stall, the next call has our own workers.
    openmp._STALL_SECONDS = -math.inf
    openmp._REST_FACTOR = openmp._LONGEST_REST_SECONDS = math.inf
    assert large_calls()
    assert _own_workers()


def flushing_subnormals():
    """With our own workers and then with torch's, each started in the other mode."""
    import torch

    x = np.full((8192, 8, 128), 1e-39, np.float32)
    nr.set_num_threads(1)
    expected = nr.rope(x, ROTARY, layout="shd")
    assert expected.any()
    for torch_threads, flush_at_first in (1, True), (2, False):
        torch.set_num_threads(torch_threads)
        for flush in flush_at_first, not flush_at_first:
            assert torch.set_flush_denormal(flush)
            for threads in 2, 1:
                nr.set_num_threads(threads)
                assert nr.rope(x, ROTARY, layout="shd").tobytes() == expected.tobytes()
            assert any((x[0, 0] * 2).tobytes()) is not flush
    assert _own_workers()


def pinned_and_released():
    cores = os.sched_getaffinity(0)
    assert nr.get_num_threads() == len(cores)
    os.sched_setaffinity(0, [min(cores)])
    large_call()
    assert (nr.get_num_threads(), _own_workers()) == (1, [])
    os.sched_setaffinity(0, cores)
    large_call()
    assert nr.get_num_threads() == len(cores)
    assert _own_workers()
    _in_a_child(lambda: os.sched_setaffinity(0, [max(cores)]) or nr.get_num_threads() == 1)


def bound_by_openmp():
    cores = os.sched_getaffinity(0)
    _torch_on(1)
    assert len(os.sched_getaffinity(0)) == 1
    assert nr.get_num_threads() == len(cores)
    while not any(os.sched_getaffinity(each.native_id) == cores for each in _own_workers()):
        large_call()
