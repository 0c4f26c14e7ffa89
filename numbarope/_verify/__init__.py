"""Only for pickles from numbarope 0.2.0 and earlier. The code is in `_bounds`."""
