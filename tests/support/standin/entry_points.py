"""The driver functions that the stand-in serves, with their leading parameters from cuda.h."""

import ctypes
import functools
import threading
import time
from ctypes import POINTER, c_char_p, c_float, c_ubyte
from ctypes import c_int as Int
from ctypes import c_uint as Unsigned
from ctypes import c_uint64 as Word

from numbarope_cuda.device import Shape
from support.standin import kernels, library, machine
from support.standin.machine import Code, Event, Stream, lookup, register, require, thread

Ints, Words = POINTER(Int), POINTER(Word)
DEVICE_ORDINAL, NON_BLOCKING = 9, 1
END, BUFFER_POINTER, BUFFER_SIZE = range(3)
_NAMES = {code: f"CUDA_ERROR_{code.name}".encode() for code in Code}


# libcuda.c knows the next three by their order.
def cuCtxGetCurrent(context: Words):
    context[0] = thread.contexts[-1] if thread.contexts else 0


def cuPointerGetAttribute(value: Ints, attribute: Int, address: Word):
    require(attribute == DEVICE_ORDINAL, Code.NOT_SUPPORTED)
    value[0] = machine.holding(address).device


def cuLaunchKernel(
    function: Word,
    grid_x: Unsigned,
    grid_y: Unsigned,
    grid_z: Unsigned,
    block_x: Unsigned,
    block_y: Unsigned,
    block_z: Unsigned,
    shared: Unsigned,
    stream: Word,
    pointers: Word,
    extra: Words,
):
    require(extra and not shared and not pointers, Code.NOT_SUPPORTED)
    require(extra[0:5:2] == [BUFFER_POINTER, BUFFER_SIZE, END], Code.INVALID_VALUE)
    block = ctypes.string_at(extra[1], Word.from_address(extra[3]).value)
    shape = Shape((grid_x, grid_y, grid_z), (block_x, block_y, block_z))
    kernels.launch(lookup(function, kernels.Function), shape, stream, block)


def cuModuleLoadData(module: Words, image: Word):
    machine.unsafe_call()
    module[0] = register(kernels.load(image))


def cuModuleGetFunction(function: Words, module: Word, name: c_char_p):
    function[0] = register(kernels.function(lookup(module, kernels.Module), name))


def cuInit(flags: Unsigned):
    require(flags == 0, Code.INVALID_VALUE)


def cuGetErrorName(code: Int, name: POINTER(c_char_p)):
    name[0] = _NAMES[code]


def cuGetErrorString(code: Int, text: POINTER(c_char_p)):
    cuGetErrorName(code, text)


def cuDriverGetVersion(version: Ints):
    version[0] = 13000


def cuDeviceGetCount(count: Ints):
    count[0] = len(machine.CONTEXTS)


def cuDeviceGet(device: Ints, ordinal: Int):
    require(0 <= ordinal < len(machine.CONTEXTS), Code.INVALID_DEVICE)
    device[0] = ordinal


def cuDeviceGetName(name: Word, room: Int, device: Int):
    text = b"Stand-in %d (emulated, not a GPU)\0" % device
    ctypes.memmove(name, text, min(room, len(text)))


def cuDeviceGetUuid(uuid: Word, device: Int):
    ctypes.memset(uuid, device, 16)


def cuDeviceTotalMem(size: Words):
    size[0] = machine.MEMORY


def cuDeviceGetAttribute(value: Ints, attribute: Int, device: Int):
    major, minor = machine.CAPABILITIES[device]
    multiprocessors, l2_cache = 4, 4096
    known = {16: multiprocessors, 38: l2_cache, 75: major, 76: minor}
    require(attribute in known, Code.NOT_SUPPORTED)
    value[0] = known[attribute]


def cuDevicePrimaryCtxRetain(context: Words, device: Int):
    context[0] = machine.CONTEXTS[device]


def cuDevicePrimaryCtxRelease(device: Int):
    require(0 <= device < len(machine.CONTEXTS), Code.INVALID_DEVICE)


def cuCtxPushCurrent(context: Word):
    require(context in machine.CONTEXTS, Code.INVALID_CONTEXT)
    thread.contexts.append(context)


def cuCtxPopCurrent(context: Words):
    require(thread.contexts, Code.INVALID_CONTEXT)
    context[0] = thread.contexts.pop()


def cuCtxSetCurrent(context: Word):
    del thread.contexts[-1:]
    if context:
        cuCtxPushCurrent(context)


def cuCtxGetDevice(device: Ints):
    device[0] = machine.device()


def cuCtxSynchronize():
    device = machine.device()
    machine.invalidate([s.capture for s in machine.capturing_streams() if s.device == device])
    machine.finish_device()


def cuMemGetInfo(free: Words, total: Words):
    free[0] = total[0] = machine.MEMORY


def cuMemAlloc(address: Words, size: Word):
    machine.unsafe_call()
    address[0] = machine.allocate(size)


def cuMemFree(address: Word):
    machine.unsafe_call()
    machine.free(address)


def cuMemcpyHtoDAsync(target: Word, source: Word, size: Word, stream: Word):
    staged = ctypes.string_at(source, size)  # Pageable memory is read before the call returns.
    machine.enqueue(
        stream, lambda: ctypes.memmove(machine.host_address(target, size), staged, size)
    )


def cuMemcpyDtoHAsync(target: Word, source: Word, size: Word, stream: Word):
    machine.enqueue(
        stream, lambda: ctypes.memmove(target, machine.host_address(source, size), size)
    )
    machine.finish(machine.awaited_by(stream))  # And it is written before the call returns.


def cuMemcpyDtoDAsync(target: Word, source: Word, size: Word, stream: Word):
    place = functools.partial(machine.host_address, size=size)
    machine.enqueue(stream, lambda: ctypes.memmove(place(target), place(source), size))


def cuMemsetD8Async(target: Word, byte: c_ubyte, size: Word, stream: Word):
    machine.enqueue(stream, lambda: ctypes.memset(machine.host_address(target, size), byte, size))


def cuMemcpyHtoD(target: Word, source: Word, size: Word):
    machine.unsafe_call()
    cuMemcpyHtoDAsync(target, source, size, machine.LEGACY)


def cuMemcpyDtoH(target: Word, source: Word, size: Word):
    machine.unsafe_call()
    cuMemcpyDtoHAsync(target, source, size, machine.LEGACY)


def cuMemcpyDtoD(target: Word, source: Word, size: Word):
    cuMemcpyDtoDAsync(target, source, size, machine.LEGACY)


def cuMemsetD8(target: Word, byte: c_ubyte, size: Word):
    cuMemsetD8Async(target, byte, size, machine.LEGACY)


def cuStreamCreate(stream: Words, flags: Unsigned):
    stream[0] = register(Stream(machine.device(), blocking=flags != NON_BLOCKING))


def cuStreamDestroy(stream: Word):
    lookup(stream, Stream)
    del machine.objects[stream]


def cuStreamSynchronize(stream: Word):
    machine.unsafe_call()
    machine.invalidate(machine.blocked_by(stream), Code.STREAM_CAPTURE_IMPLICIT)
    if capture := machine.stream_of(stream).capture:
        machine.invalidate([capture])
    machine.finish(machine.awaited_by(stream))


def cuStreamWaitEvent(stream: Word, event: Word):
    waiting, found = machine.stream_of(stream), lookup(event, Event)
    if found.capture and not waiting.capture and stream > machine.LEGACY:
        waiting.capture = found.capture  # This is how a stream joins a capture.
    if found.capture is not waiting.capture:
        machine.invalidate([waiting.capture or found.capture], Code.STREAM_CAPTURE_ISOLATION)
    waiting.awaited |= found.awaited


def cuEventCreate(event: Words):
    machine.device()
    event[0] = register(Event())


def cuEventRecord(event: Word, stream: Word):
    found = lookup(event, Event)
    found.capture = machine.stream_of(stream).capture
    machine.enqueue(stream, lambda: setattr(found, "time", time.perf_counter()))
    found.awaited = machine.awaited_by(stream)


def cuEventSynchronize(event: Word):
    machine.unsafe_call()
    machine.finish(lookup(event, Event).awaited)


def cuEventQuery(event: Word):
    machine.unsafe_call()
    require(machine.is_finished(lookup(event, Event).awaited), Code.NOT_READY)


def cuEventElapsedTime(milliseconds: POINTER(c_float), start: Word, end: Word):
    times = [lookup(event, Event).time for event in (start, end)]
    require(None not in times, Code.INVALID_HANDLE)
    milliseconds[0] = 1e3 * (times[1] - times[0])


def cuEventDestroy(event: Word):
    lookup(event, Event)
    del machine.objects[event]


def cuThreadExchangeStreamCaptureMode(mode: Ints):
    mode[0], thread.capture_mode = thread.capture_mode, mode[0]


def cuStreamIsCapturing(stream: Word, status: Ints):
    require(not machine.blocked_by(stream), Code.STREAM_CAPTURE_IMPLICIT)
    capture = machine.stream_of(stream).capture
    status[0] = 1 + capture.invalid if capture else 0


def cuStreamBeginCapture(stream: Word, mode: Int):
    require(stream > machine.PER_THREAD, Code.STREAM_CAPTURE_UNSUPPORTED)
    lookup(stream, Stream).capture = machine.Capture(mode, threading.get_ident())


def cuStreamEndCapture(stream: Word, graph: Words):
    capture = lookup(stream, Stream).capture
    for each in machine.capturing_streams():
        if each.capture is capture:
            each.capture = None
    require(capture and not capture.invalid, Code.STREAM_CAPTURE_INVALIDATED)
    graph[0] = register(capture.work)


def cuGraphInstantiateWithFlags(executable: Words, graph: Word):
    executable[0] = register(tuple(lookup(graph, list)))


def cuGraphLaunch(executable: Word, stream: Word):
    for work in lookup(executable, tuple):
        machine.enqueue(stream, work)


def cuGraphDestroy(graph: Word):
    lookup(graph, list)
    del machine.objects[graph]


def cuGraphExecDestroy(executable: Word):
    lookup(executable, tuple)
    del machine.objects[executable]


library.serve(globals())
