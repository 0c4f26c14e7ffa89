"""The cap on CPU threads."""

from numbarope import _scalars


def set_num_threads(count: int) -> None:
    """Cap the CPU threads of each later call, in the whole process, for numbarope only."""
    from numbarope_cpu import threads

    count = _scalars.integer("count", count)
    if count < 1:
        raise ValueError(f"count is {count}; expected 1 or more threads.")
    threads.set_limit(count)


def get_num_threads() -> int:
    """The cap on CPU threads: until it is set, `NUMBAROPE_NUM_THREADS` or the usable cores."""
    from numbarope_cpu import threads

    return threads.limit()
