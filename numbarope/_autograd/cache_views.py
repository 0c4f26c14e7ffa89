"""Caches that are views taken inside a compiled function, such as `kv.unbind(0)`.

torch's compiler hands a custom op such a view by making it anew from its base. It gets some views
wrong, and it fixes where they start in the storage, so that a graph traced on `kv[0]` writes there
when it is called with `kv[1]`. So the op takes the bases instead, and makes the views itself,
counting from wherever each base starts in this call.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numbarope._arrays import torch_private as names

SCHEMA = "Tensor(a!)[] bases, str dtypes, SymInt[] geometry"
"""For each cache, `geometry` holds its base's index, then its start, rank, sizes and strides."""


def describe(*caches: Tensor | None) -> tuple[list[Tensor], str, list[Any]] | None:
    """The arguments of `SCHEMA`, or None if no cache is a view."""
    given = [cache for cache in caches if cache is not None]
    found = [names.base_in_graph(cache) for cache in given]
    if all(base is None for base in found):
        return None
    bases: dict[int, Tensor] = {}
    geometry: list[Any] = []
    for cache, base in zip(given, found, strict=True):
        base = cache if base is None else base
        bases[id(base)] = base
        view, whole = names.current_value(cache), names.current_value(base)
        # As it was traced, this would read the view's start at run time, but fix the base's.
        start = names.from_its_symbols(_start_in_bytes(view) - _start_in_bytes(whole))
        geometry += [list(bases).index(id(base)), start, view.ndim, *view.shape, *view.stride()]
    dtypes = " ".join(str(cache.dtype).removeprefix("torch.") for cache in given)
    return list(bases.values()), dtypes, geometry


def rebuild(bases: Sequence[Tensor], dtypes: str, geometry: Sequence[Any]) -> list[Tensor]:
    """The caches that `describe` was given."""
    numbers, caches = iter(geometry), []
    for dtype in (getattr(torch, name) for name in dtypes.split()):
        base, start, rank = bases[next(numbers)], next(numbers), next(numbers)
        shape, strides = ([next(numbers) for _ in range(rank)] for _ in range(2))
        offset = (_start_in_bytes(base) + start) // dtype.itemsize
        cache = base.new_empty(0, dtype=dtype)
        caches.append(cache.set_(base.untyped_storage(), offset, shape, strides))
    return caches


def _start_in_bytes(tensor: Tensor) -> Any:
    return tensor.storage_offset() * tensor.itemsize
