"""Keeps Ctrl-C out of imports and compiles, which can't be tried again once they are cut short."""

import contextlib
import signal
import threading
from collections.abc import Iterator

# Those whose handlers often raise: to stop, to shut down, or to time out.
_SIGNALS = [getattr(signal, n) for n in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, n)]


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Python's handlers of signals that arrive within the block run at its end."""
    if threading.current_thread() is not threading.main_thread():  # Handlers run only there.
        yield
        return
    with contextlib.ExitStack() as arrived, contextlib.ExitStack() as replaced:
        for number in _SIGNALS:
            if callable(handler := signal.getsignal(number)):
                replaced.callback(signal.signal, number, handler)
                signal.signal(number, lambda *call, run=handler: arrived.callback(run, *call))
        yield
