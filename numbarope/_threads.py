"""Where pickles from numbarope 0.2.0 and earlier look for these functions."""

from numbarope._runtime.threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "set_num_threads"]
