"""The memory that a forward pass keeps for its backward pass."""

from collections.abc import Callable
from typing import Any


def saved_bytes(forward: Callable[[], object]) -> int:
    """What each call of `forward` saves anew, which leaves out weights and tables.

    An input counts only if `forward` makes a new copy of it each time.
    """
    first, second = _saved_storages(forward), _saved_storages(forward)
    return sum(storage.nbytes() for address, storage in second.items() if address not in first)


def _saved_storages(forward: Callable[[], object]) -> dict[int, Any]:
    """Views of one storage count once. Holding a storage keeps its address from being reused."""
    import torch

    storages = {}

    def keep(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        forward()
    return storages
