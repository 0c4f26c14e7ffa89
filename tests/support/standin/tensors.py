"""CUDA tensors in the stand-in's memory, made by a build of torch that has no CUDA.

They are real tensors whose device is a GPU, so all that reads one takes its GPU branch. torch can
only copy them, and its allocator and current stream are replaced by the ones here.
"""

import contextlib
import ctypes
import threading

import torch

from numbarope_cuda import driver
from support.standin import machine

_DL_CPU, _DL_CUDA = 1, 2
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("kind", ctypes.c_int), ("ordinal", ctypes.c_int))


class _Current(threading.local):
    stream = 0


current = _Current()
allocation_streams = {}
"""By address, the stream that was current when each tensor was made."""


def _moved(tensor, address, kind, ordinal):
    """A tensor with the same dtype, shape and strides, somewhere else."""
    capsule = torch.utils.dlpack.to_dlpack(tensor.detach())
    described = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    described.data, described.kind, described.ordinal = address, kind, ordinal
    return torch.from_dlpack(capsule)


def _on_gpu(host, device):
    """A tensor like `host` in new memory, which is never freed."""
    ordinal = device.index or 0
    with driver.gpu(ordinal).current():
        address = machine.allocate(max(host.untyped_storage().nbytes(), 1))
    allocation_streams[address] = current.stream
    return _moved(host, address, _DL_CUDA, ordinal)


def _on_host(tensor):
    if not tensor.is_cuda:
        return tensor
    return _moved(tensor, machine.host_address(tensor.data_ptr(), 1), _DL_CPU, 0)


def _copy(target, source, non_blocking=False):
    """On the current stream. A copy to or from the host also waits for it."""
    with driver.gpu((target if target.is_cuda else source).device.index).current():
        machine.enqueue(current.stream, lambda: _on_host(target).copy_(_on_host(source)))
        if target.is_cuda != source.is_cuda:
            machine.finish(machine.awaited_by(current.stream))
    return target


@contextlib.contextmanager
def on_stream(stream):
    previous, current.stream = current.stream, int(stream)
    try:
        yield
    finally:
        current.stream = previous


def _empty(shape, *, dtype, device, **_):
    return _on_gpu(torch.empty(shape, dtype=dtype), device)


def _empty_strided(shape, strides, *, dtype, device, **_):
    return _on_gpu(torch.empty_strided(shape, strides, dtype=dtype), device)


def _external_stream(handle, ordinal):
    """torch tells a foreign stream from one of its own numbers by the lowest bit."""
    if handle % 2:
        raise RuntimeError("invalid StreamId")
    return handle


_library = torch.library.Library("aten", "IMPL")
_library.impl("empty.memory_format", _empty, "CUDA")
_library.impl("empty_strided", _empty_strided, "CUDA")
_library.impl("copy_", _copy, "CUDA")
torch._C._cuda_getCurrentRawStream = lambda ordinal: current.stream
torch.cuda._lazy_init = lambda: None
torch.cuda.stream = on_stream
torch.cuda.default_stream = lambda ordinal: 0
torch.cuda.get_stream_from_external = _external_stream
