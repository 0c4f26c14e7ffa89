"""Runs a test's body on real gloo ranks, which talk over loopback and serve test after test.

    @on_meshes((2,), (2, 2))
    def test_something(mesh): ...

Each rank imports the test's file and calls the function with its `DeviceMesh`, whose dimensions are
named "dp" and "tp", or only "tp". Any other parameters must be picklable, and none a fixture.
"""

import contextlib
import datetime
import functools
import importlib.util
import inspect
import math
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import types

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

# Only so that a deadlock fails instead of hanging.
_PATIENCE_SECONDS = 600
_groups = {}


def on_meshes(*shapes):
    def decorate(body):
        @pytest.mark.parametrize("mesh", shapes, ids=lambda shape: "x".join(map(str, shape)))
        @functools.wraps(body)
        def test(mesh, **parameters):
            _run(math.prod(mesh), (inspect.getfile(body), body.__name__, mesh, parameters))

        return test

    return decorate


@contextlib.contextmanager
def counting_collectives():
    """Afterwards, `count` is how many this rank started. A dispatch mode would change the route."""
    seen, before = types.SimpleNamespace(count=None), _collectives_so_far()
    yield seen
    seen.count = _collectives_so_far() - before


def _collectives_so_far():
    groups = dist.distributed_c10d._world.pg_map
    return sum(group._get_sequence_number_for_group() for group in groups)


def _run(size, job):
    if size not in _groups:
        _groups[size] = _Group(size)
    try:
        _groups[size].run(job)
    except BaseException:
        _groups.pop(size).stop()  # The other ranks may be waiting in a collective.
        raise


class _Group:
    def __init__(self, size):
        # Ranks fork from one process that has imported torch. They leave through `os._exit`, so no
        # thread of gloo's can free a tensor while Python shuts down, which aborts the process.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["pytest", "torch.distributed.tensor", "torch._dynamo"])
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, os.path.join(self.folder.name, "store"), theirs)
            self.pipes.append(ours)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            theirs.close()

    def run(self, job):
        for pipe in self.pipes:
            pipe.send(job)
        waiting = list(self.pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _PATIENCE_SECONDS)
            assert ready, "The ranks are stuck."
            if failure := ready[0].recv():
                pytest.fail(f"On rank {self.pipes.index(ready[0])}:\n{failure}", pytrace=False)
            waiting.remove(ready[0])

    def stop(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=_PATIENCE_SECONDS)
    store = dist.FileStore(store, size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timeout)
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(_failure_of(*pipe.recv()))


def _failure_of(file, name, shape, parameters):
    try:
        torch.manual_seed(0)
        inspect.unwrap(getattr(_module(file), name))(mesh=_mesh(shape), **parameters)
    except BaseException:
        return traceback.format_exc()
    return None


@functools.cache
def _module(file):
    name = "on_ranks_" + os.path.basename(file).removesuffix(".py")
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _mesh(shape):
    return init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")[-len(shape) :])
