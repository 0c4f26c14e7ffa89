"""The dtypes that ops accept, by the names that NumPy gives them."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from numbarope import _interrupts

INDICES = ("int32", "uint32", "int64")
_FLOAT_NAMES = ("float16", "bfloat16", "float32", "float64")


@functools.cache
def _import_ml_dtypes() -> None:
    with _interrupts.postponed():
        import ml_dtypes  # noqa: F401 (teaches NumPy its names)


class _Floats(Mapping[str, np.dtype[Any]]):
    """Importing `ml_dtypes` can take most of a second, so it waits until bfloat16 is looked up."""

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name not in self:
            raise KeyError(name)
        if name == "bfloat16":
            _import_ml_dtypes()
        return np.dtype(name)

    def __contains__(self, name: object) -> bool:
        return name in _FLOAT_NAMES

    def __iter__(self) -> Iterator[str]:
        return iter(_FLOAT_NAMES)

    def __len__(self) -> int:
        return len(_FLOAT_NAMES)


FLOATS: Mapping[str, np.dtype[Any]] = _Floats()
