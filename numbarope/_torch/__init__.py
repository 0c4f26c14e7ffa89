"""General calls on torch tensors, which torch must see for a gradient or to record a graph."""

from numbarope import _interrupts

# Importing these registers the custom ops, which can't be done twice.
with _interrupts.postponed():
    from numbarope._torch import library as library
    from numbarope._torch import released as released
    from numbarope._torch.checks import call

__all__ = ["call"]
