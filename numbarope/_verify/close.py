"""Where pickles from numbarope 0.2.0 and earlier look for this function."""

from numbarope._bounds.close import assert_close

__all__ = ["assert_close"]
