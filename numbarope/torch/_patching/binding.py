"""How our code is put on one module, without a reference cycle that would outlive `del model`."""

import functools
import types
import weakref
from typing import Any

from torch import nn

STAND_IN = "_numbarope_"
"""Starts the name of every attribute that a patch adds, other than `forward`."""


class Weak:
    """A weak reference that follows its module through a pickle or a deep copy."""

    def __init__(self, module: Any) -> None:
        # Not a subclass of weakref.ref, which torch.compile could not call.
        self.ref: Any = (lambda: None) if module is None else weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return Weak, (self.ref(),)


def install(module: nn.Module, attributes: dict[str, Any]) -> None:
    restore(module)
    name = _forward_name(module)
    vars(module).update({name if key == "forward" else key: attributes[key] for key in attributes})


def restore(module: nn.Module) -> None:
    for name in [name for name in vars(module) if name.startswith(STAND_IN)]:
        del vars(module)[name]
    if (name := _forward_name(module)) == "forward":
        vars(module).pop(name, None)
    else:
        vars(module)[name] = _own_forward(module)


def has_foreign_forward(module: nn.Module) -> bool:
    forward = getattr(module, _forward_name(module))
    if isinstance(forward, functools.partial):
        return not getattr(forward.func, "__module__", "").startswith("numbarope.torch.")
    return bool(forward != _own_forward(module))


def _forward_name(module: nn.Module) -> str:
    """Where the module's own code is. A `device_map` puts accelerate's wrapper in `forward`."""
    return "_old_forward" if "_hf_hook" in vars(module) else "forward"


def _own_forward(module: nn.Module) -> types.MethodType:
    return types.MethodType(type(module).forward, module)
