"""NVIDIA's bindings to the driver, with its refusals as errors that say what to do."""

from collections.abc import Callable
from typing import Any

__all__ = ["DriverError", "api", "call"]

try:
    from cuda.bindings import driver as api
except ImportError:
    api = None

_RESET = "the GPU was reset after numbarope first used it, as by numba.cuda.close()"
_HINTS = {
    "CUDA_ERROR_NOT_INITIALIZED": (
        "CUDA does not work in a process forked after its first use, so start workers with "
        'multiprocessing.get_context("spawn")'
    ),
    "CUDA_ERROR_NO_DEVICE": "check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "CUDA_ERROR_INVALID_HANDLE": f"the stream is closed or belongs to another GPU, or {_RESET}",
    "CUDA_ERROR_CONTEXT_IS_DESTROYED": _RESET,
    "CUDA_ERROR_STREAM_CAPTURE_IMPLICIT": "pass the stream that is being captured as stream=",
}


class DriverError(RuntimeError):
    """The driver refused a call."""

    def __init__(self, function: str, code: str) -> None:
        super().__init__(function, code)
        self.function, self.code = function, code

    def __str__(self) -> str:
        hint = f": {_HINTS[self.code]}" if self.code in _HINTS else ""
        return f"{self.function} failed with {self.code}{hint}."


def call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """Call a function of `api`, raise if it fails, and return its result if it has one."""
    status, *results = function(*arguments)
    if status:
        raise DriverError(function.__name__, status.name)
    return results[0] if results else None
