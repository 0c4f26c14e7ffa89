"""A launch that only records what the builtin hands it, to compare with the Python path's."""

import ctypes
from collections.abc import Sequence
from typing import Any

from numbarope._arrays import adapter_of
from numbarope._arrays.adapter import Allocator
from numbarope._core.plan import DriverCall, HostCall, Launch
from numbarope._runtime.launcher import LaunchArgs

_POINTER = ctypes.c_void_p
_Kernel = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER)
_LaunchKernel = ctypes.CFUNCTYPE(ctypes.c_int, _POINTER, *[ctypes.c_uint] * 7, *[_POINTER] * 3)
_GetContext = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(_POINTER))


class DryRun:
    """Nothing is allocated or written: its allocators give the results that Python made."""

    def __init__(
        self, launch: Launch, launch_args: LaunchArgs, allocators: Sequence[Allocator]
    ) -> None:
        self._launch_args, self._direct = launch_args, launch.direct
        self._seen: list[object] = []
        self._callbacks: list[Any] = []
        self.allocators = list(map(self._allocator, allocators, launch_args.new_outputs))
        direct = launch.direct
        if isinstance(direct, HostCall):
            direct = direct._replace(kernel=self._address_of(_Kernel(self._kernel)))
        elif isinstance(direct, DriverCall):
            direct = direct._replace(
                get_context=self._address_of(_GetContext(self._get_context)),
                launch_kernel=self._address_of(_LaunchKernel(self._launch_kernel)),
            )
        self.launch = launch._replace(start=self._start, direct=direct)

    @property
    def agrees(self) -> bool:
        shapes = [tuple(result.shape) for result in self._launch_args.new_outputs]
        return self._seen == [*shapes, self._launch_args[:3]]

    def close(self) -> None:
        """Its callbacks refer to it, so the results would otherwise stay until a collection."""
        vars(self).clear()

    def _allocator(self, allocator: Allocator, result: Any) -> Allocator:
        def make(shape: tuple[int, ...], *_: object) -> Any:
            self._seen.append(shape)
            if allocator.takes_stream:
                return result, adapter_of("A result", result).inspect(result)[1]
            return result

        return allocator._replace(make=make, make_large=make)

    def _start(self, parameters: bytes, counts: Sequence[int], stream: int) -> None:
        self._seen.append((parameters, tuple(counts), stream))

    def _kernel(self, address: int) -> int:
        parameters, counts, stream = self._launch_args[:3]
        self._start(ctypes.string_at(address, len(parameters)), counts, stream)
        return 0

    def _get_context(self, found: Any) -> int:
        assert isinstance(self._direct, DriverCall)
        found[0] = self._direct.context
        return 0

    def _launch_kernel(self, function: int, *rest: Any) -> int:
        *sizes, shared_bytes, stream, one_by_one, extra = rest
        first_key, parameters, second_key, size, end = (ctypes.c_size_t * 5).from_address(extra)
        assert isinstance(self._direct, DriverCall)
        fixed = (function, shared_bytes, one_by_one, first_key, second_key, end)
        if fixed == (self._direct.function, 0, None, 1, 2, 0):
            packed = ctypes.string_at(parameters, ctypes.c_size_t.from_address(size).value)
            self._start(packed, sizes, stream or 0)
        return 0

    def _address_of(self, callback: Any) -> int:
        self._callbacks.append(callback)
        return ctypes.cast(callback, _POINTER).value or 0
