"""Real CuPy arrays in the stand-in's memory.

CuPy's CUDA runtime can't start on the stand-in. So its allocator, its current device and streams,
and its two copies between host and device are replaced by the ones here.
"""

import contextlib
import types

import cupy
import numpy as np
from numba import cuda

from numbarope_cuda import driver
from support.standin import machine

current = types.SimpleNamespace(device=0, streams=[types.SimpleNamespace(ptr=0)] * 2)
allocations = []
"""The device and the stream that were current at each."""


@contextlib.contextmanager
def on_device(device):
    previous, current.device = current.device, device
    try:
        yield
    finally:
        current.device = previous


@contextlib.contextmanager
def on_stream(stream):
    device, previous = current.device, current.streams[current.device]
    current.streams[device] = types.SimpleNamespace(ptr=int(stream))
    try:
        yield
    finally:
        current.streams[device] = previous


def _allocate(size):
    """The memory is never freed."""
    allocations.append((current.device, current.streams[current.device].ptr))
    with driver.gpu(current.device).current():
        address = machine.allocate(max(size, 1))
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, None, current.device), 0)


def _asarray(host):
    host = np.ascontiguousarray(host)
    array = cupy.ndarray(host.shape, host.dtype, _allocate(host.nbytes))
    _copy(driver.api.cuMemcpyHtoDAsync, array.data.ptr, host.ctypes.data, host.nbytes)
    return array


def _asnumpy(array):
    host = np.empty(array.shape, array.dtype)
    _copy(driver.api.cuMemcpyDtoHAsync, host.ctypes.data, array.data.ptr, host.nbytes)
    return host


def _copy(function, *arguments):
    with driver.gpu(current.device).current():
        driver.call(function, *arguments, current.streams[current.device].ptr)


cuda.current_context()
cupy.cuda.set_allocator(_allocate)
cupy.cuda.runtime.getDevice = lambda: current.device
cupy.cuda.Device = on_device
cupy.cuda.get_current_stream = current.streams.__getitem__
cupy.cuda.Stream.from_external = on_stream
cupy.asarray, cupy.asnumpy = _asarray, _asnumpy
