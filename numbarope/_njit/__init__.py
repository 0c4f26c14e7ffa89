"""Makes the ops callable from `@njit`, without importing Numba.

Numba asks a value that it doesn't know for its `_numba_type_`. Ours load `calls`, which types and
lowers a call of an op, and `objects`, which carries Python objects through compiled code.
"""

import importlib
import sys
from collections.abc import Iterable
from typing import Any


def introduce(ops: Iterable[object], rotary_class: type) -> None:
    """Give a Numba type to the function of each op, and to rotations."""
    for op in ops:
        vars(op)["_numba_type_"] = _LazyType("calls", op)
    rotary_class._numba_type_ = _LazyType("objects", rotary_class)  # type: ignore[attr-defined]


class _LazyType:
    """Becomes `module.type_of(value)` as soon as Numba looks at it, if only with `isinstance`.

    A `numba_extensions` entry point would load numbarope into every program that uses Numba, and
    would not work in a tree that is not installed.
    """

    def __init__(self, module: str, value: object) -> None:
        self.source = module, value

    def __getattribute__(self, name: str) -> Any:
        if "numba.extending" not in sys.modules:
            return object.__getattribute__(self, name)
        module, value = object.__getattribute__(self, "source")
        real = importlib.import_module(f"{__name__}.{module}").type_of(value)
        object.__getattribute__(self, "__dict__").update(vars(real))
        self.__class__ = type(real)
        return getattr(self, name)
