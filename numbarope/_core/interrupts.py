"""Keeps Ctrl-C out of imports and compiles, which can't be tried again once they are cut short."""

import contextlib
import ctypes
import os
import signal
import threading
from collections.abc import Callable, Iterator

# Those whose handlers often raise: to stop, to shut down, or to time out.
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else None
_SIGACTION_BYTES = 512  # More than any system's struct. It is only handed back, never read.


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Python's handlers of signals that arrive within the block run at its end."""
    if threading.current_thread() is not threading.main_thread():  # Handlers run only there.
        yield
        return
    with contextlib.ExitStack() as arrived, contextlib.ExitStack() as replaced:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                replaced.callback(_set_python_handler, number, handler)
                _set_python_handler(number, lambda *call, run=handler: arrived.callback(run, *call))
        yield


def _set_python_handler(number: int, handler: Callable[..., object]) -> None:
    """`signal.signal` alone would also remove a handler in C, such as `faulthandler`'s."""
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    saved = _sigaction is not None and _sigaction(number, None, action) == 0
    try:
        signal.signal(number, handler)
    finally:
        if _sigaction and saved:
            _sigaction(number, action, None)
