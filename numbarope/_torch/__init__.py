"""General calls that torch must see, because a gradient is needed or a graph is recorded."""

from numbarope._torch import library as library  # Importing these registers the custom ops.
from numbarope._torch import released as released
from numbarope._torch.checks import call

__all__ = ["call"]
