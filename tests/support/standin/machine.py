"""The stand-in driver's state and rules. A broken rule raises `Refused` with the driver's code."""

import contextlib
import ctypes
import dataclasses
import enum
import itertools
import mmap
import threading
from typing import NamedTuple

CAPABILITIES = [(9, 0), (8, 0)]
CONTEXTS = [0xC000, 0xC100]
MEMORY = 1 << 36
GLOBAL, THREAD_LOCAL, RELAXED = range(3)
LEGACY, PER_THREAD = 1, 2


class Code(enum.IntEnum):
    INVALID_VALUE = 1
    NOT_INITIALIZED = 3
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_ISOLATION = 905
    STREAM_CAPTURE_IMPLICIT = 906
    UNKNOWN = 999


class Refused(Exception):
    pass


def require(condition, code):
    if not condition:
        raise Refused(code)


class Call(NamedTuple):
    name: str
    device: int | None
    """The calling thread's at the time."""
    arguments: dict


class Allocation(NamedTuple):
    """`address` is mapped nowhere in this process. The bytes are at `host`."""

    device: int
    address: int
    size: int
    host: int
    pages: mmap.mmap


@dataclasses.dataclass
class Capture:
    mode: int
    thread: int
    work: list = dataclasses.field(default_factory=list)
    invalid: bool = False


@dataclasses.dataclass
class Stream:
    device: int
    blocking: bool
    capture: Capture | None = None
    awaited: frozenset = frozenset()
    """The numbers of the deferred work that must be done before anything later on this stream."""


@dataclasses.dataclass
class Event:
    time: float | None = None
    capture: Capture | None = None
    awaited: frozenset = frozenset()


@dataclasses.dataclass
class Backlog:
    work: dict = dataclasses.field(default_factory=dict)
    """By number, in the order in which it was queued."""
    freed: list = dataclasses.field(default_factory=list)


class Thread(threading.local):
    def __init__(self):
        self.contexts = []
        self.capture_mode = GLOBAL
        self.default_streams = [Stream(each, blocking=True) for each in range(len(CONTEXTS))]


thread = Thread()
allocations = {}
objects = {}
failures = {}
"""Codes that the named entry points return, for tests of error handling."""
_logs = []
_handles = itertools.count(0x10000, 0x100)
_addresses = itertools.count(1 << 45, MEMORY)
_legacy_streams = [Stream(each, blocking=True) for each in range(len(CONTEXTS))]
_backlog = None


@contextlib.contextmanager
def recording():
    """The list of `Call`s that any thread makes inside the block."""
    _logs.append([])
    try:
        yield _logs[-1]
    finally:
        _logs.pop()


@contextlib.contextmanager
def deferring():
    """Inside the block the GPUs are as unhelpful as cuda.h lets them be.

    Work is done only when the host waits for it, or for something that is ordered after it. A free
    waits for nothing, and its address goes to the next allocation. Outside, work is done at once
    and no address is used twice, so that a stale pointer always faults.
    """
    global _backlog
    _backlog = Backlog()
    try:
        yield
        finish(_backlog.work)
    finally:
        _backlog = None


def record(name, arguments):
    for log in _logs:
        log.append(Call(name, device() if thread.contexts else None, arguments))


def device():
    require(thread.contexts, Code.INVALID_CONTEXT)
    return CONTEXTS.index(thread.contexts[-1])


def register(thing):
    handle = next(_handles)
    objects[handle] = thing
    return handle


def lookup(handle, kind):
    require(isinstance(objects.get(handle), kind), Code.INVALID_HANDLE)
    return objects[handle]


def allocate(size):
    require(0 < size <= MEMORY, Code.INVALID_VALUE)
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    host = ctypes.addressof(ctypes.c_char.from_buffer(pages))
    ctypes.memset(host, 0xFF, min(size, 1 << 20))  # NaN in every float dtype.
    address = _backlog.freed.pop() if _backlog and _backlog.freed else next(_addresses)
    allocations[address] = Allocation(device(), address, size, host, pages)
    return address


def free(address):
    require(allocations.pop(address, None), Code.INVALID_VALUE)
    if _backlog:
        _backlog.freed.append(address)


def holding(address, size=1):
    found = allocations.get(address - address % MEMORY)
    require(found and address + size <= found.address + found.size, Code.INVALID_VALUE)
    return found


def host_address(address, size):
    allocation = holding(address, size)
    return allocation.host + address - allocation.address


def streams():
    created = [each for each in list(objects.values()) if isinstance(each, Stream)]
    return [*_legacy_streams, *thread.default_streams, *created]


def capturing_streams():
    return [stream for stream in streams() if stream.capture]


def stream_of(handle):
    """Default streams belong to the current context."""
    if handle > PER_THREAD:
        return lookup(handle, Stream)
    return (thread.default_streams if handle == PER_THREAD else _legacy_streams)[device()]


def blocked_by(handle):
    """The captures that work on this stream would implicitly wait for."""
    if handle > LEGACY:
        return []
    return [s.capture for s in capturing_streams() if s.blocking and s.device == device()]


def invalidate(captures, code=Code.STREAM_CAPTURE_UNSUPPORTED):
    for capture in captures:
        capture.invalid = True
    require(not captures, code)


def unsafe_call():
    """The rule under cuThreadExchangeStreamCaptureMode in cuda.h."""

    def forbids(capture):
        if capture.thread == threading.get_ident():
            return capture.mode != RELAXED and thread.capture_mode != RELAXED
        return capture.mode == GLOBAL and thread.capture_mode == GLOBAL

    invalidate([stream.capture for stream in capturing_streams() if forbids(stream.capture)])


def awaited_by(handle):
    """The legacy stream and the blocking streams of its GPU wait for each other unasked."""
    stream = stream_of(handle)
    if handle <= LEGACY:
        others = [each for each in streams() if each.blocking and each.device == stream.device]
    else:
        others = [_legacy_streams[stream.device]] if stream.blocking else []
    return stream.awaited.union(*(other.awaited for other in others))


def enqueue(handle, work):
    """Do `work` now, when it is waited for, or whenever the graph being captured is launched."""
    invalidate(blocked_by(handle), Code.STREAM_CAPTURE_IMPLICIT)
    stream = stream_of(handle)
    if stream.capture:
        require(not stream.capture.invalid, Code.STREAM_CAPTURE_INVALIDATED)
        stream.capture.work.append(work)
    elif _backlog:
        number = next(_handles)
        _backlog.work[number] = stream.device, work
        stream.awaited = awaited_by(handle) | {number}
    else:
        work()


def finish(numbers):
    for number in sorted(numbers):
        if _backlog and number in _backlog.work:
            _backlog.work.pop(number)[1]()


def is_finished(numbers):
    return not _backlog or _backlog.work.keys().isdisjoint(numbers)


def finish_device():
    """Also what was queued on streams that have since been destroyed."""
    if _backlog:
        finish([number for number, (place, _) in _backlog.work.items() if place == device()])
