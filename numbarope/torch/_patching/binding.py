"""How our code is put on one module, without a reference cycle that would outlive `del model`."""

import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from numbarope.torch._patching.reach import Place

STAND_IN = "_numbarope_"
"""Starts the name of every attribute that a patch adds, other than `forward`."""

_NOT_OWN = {
    *vars(nn.Module()),
    *("forward", "_compiled_call_impl"),
    *("_old_forward", "_hf_hook", "_is_hf_initialized", "_is_hooked"),
}


class Weak:
    """A weak reference that follows its module through a pickle or a deep copy."""

    def __init__(self, module: Any) -> None:
        # Not a subclass of weakref.ref, which torch.compile could not call.
        self.ref: Any = (lambda: None) if module is None else weakref.ref(module)
        self.missed: str | None = None
        """The last way in which a call went past our op, for the handle to tell."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Weak, (self.ref(),)


def missed(what: str, arguments: Iterable[Any]) -> str | None:
    """Words for `Weak.missed`. A compiled graph can't keep them."""
    if torch.compiler.is_compiling():
        return None
    kinds = ", ".join(dict.fromkeys(map(_kind_of, arguments)))
    return f"{what} in a call on {kinds or 'keywords'}"


def _kind_of(x: Any) -> str:
    if not isinstance(x, torch.Tensor):
        return type(x).__name__
    return f"{x.ndim}-D {str(x.dtype).removeprefix('torch.')} {x.device.type} {type(x).__name__}"


def own_attributes(module: nn.Module) -> dict[str, Any]:
    """What the module's class has set, without torch's bookkeeping or anyone's wrappers."""
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _NOT_OWN and not name.startswith(STAND_IN)
    }


def install(module: nn.Module, attributes: dict[str, Any]) -> None:
    restore(module)
    vars(module).update({name: attributes[name] for name in attributes if name != "forward"})
    setattr(*_place_of_forward(module), attributes["forward"])


def restore(module: nn.Module) -> None:
    for name in [name for name in vars(module) if name.startswith(STAND_IN)]:
        del vars(module)[name]
    if (place := _place_of_forward(module)).name == "forward":
        vars(module).pop("forward", None)
    else:
        setattr(*place, types.MethodType(type(module).forward, module))


def our_forward(module: nn.Module) -> functools.partial[Any] | None:
    forward = _place_of_forward(module).get()
    if not isinstance(forward, functools.partial):
        return None
    is_ours = getattr(forward.func, "__module__", "").startswith("numbarope.torch.")
    return forward if is_ours else None


def has_foreign_forward(module: nn.Module) -> bool:
    own = types.MethodType(type(module).forward, module)
    return our_forward(module) is None and _place_of_forward(module).get() != own


def _place_of_forward(module: nn.Module) -> Place:
    """Where the module's own code is, inside the wrappers that place a model on devices.

    A `device_map` puts accelerate's wrapper in `forward`, and transformers' tensor parallelism puts
    a closure there.
    """
    place = Place(module, "_old_forward" if "_hf_hook" in vars(module) else "forward")
    while (
        isinstance(wrapper := place.get(), types.FunctionType)
        and wrapper.__globals__.get("__name__", "").startswith("transformers.distributed.")
        and "original_forward" in (names := wrapper.__code__.co_freevars)
    ):
        cells = dict(zip(names, wrapper.__closure__ or (), strict=True))
        place = Place(cells["original_forward"], "cell_contents")
    return place
