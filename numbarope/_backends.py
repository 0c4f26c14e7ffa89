"""Where pickles from numbarope 0.2.0 and earlier look for this function."""

from numbarope._runtime.backends import emulate_cuda

__all__ = ["emulate_cuda"]
