"""Notices when a module is no longer the one that was verified."""

import copy
import inspect
import types
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from numbarope._arrays.torch_private import members
from numbarope.torch._patching.binding import own_attributes
from numbarope.torch._patching.reach import Globals, Place, function_in, own_classes, reach

_SCALARS = (types.NoneType, int, float, str, torch.dtype, torch.device)


class Guard:
    """The code and the settings that a module had when it was verified.

    Args:
        cls: The module's class.
        settings: Values of its attributes. None stands for a missing one too.
        functions: For an attention, the globals that it calls to rotate. Only their code is
            followed, since the rest of it runs as it is written.
    """

    def __init__(self, cls: Any, settings: dict[str, Any], functions: Collection[str] = ()) -> None:
        self.cls, self.functions, self.forward = cls, functions, cls.forward
        self.settings = tuple((name, *_noted(value)) for name, value in settings.items())
        if functions:
            scope = Globals(inspect.unwrap(cls.forward))
            places = [Place(scope, name) for name in functions]
            places += reach([place.get() for place in places]).places
        else:
            places = reach([cls.forward, *settings.values()], cls).places
        self.code = tuple(
            (owner, name, *_noted(value))
            for owner, name in places
            if not isinstance(value := Place(owner, name).get(), types.ModuleType)
        )
        self.methods = tuple(name for owner, name in places if owner is cls and name != "forward")

    def change(self, module: Any) -> str | None:
        """The name of something that has changed. This runs in every call, and is compiled."""
        if type(module).forward is not self.forward:
            return "forward"
        for name, value, by_value in self.settings:
            now = getattr(module, name, None)
            if not (_equal(now, value) if by_value else now is value):
                return name
        for owner, name, value, by_value in self.code:
            now = getattr(owner, name, None)
            if not (_equal(now, value) if by_value else now is value):
                return name
        for name in self.methods:
            if name in module.__dict__:
                return name
        return None

    # Code is saved by name, so a loaded guard holds if the same names lead to the same functions.
    def __getstate__(self) -> tuple[Any, ...]:
        settings = {name: value for name, value, _ in self.settings}
        return self.cls, settings, self.functions, self._names()

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        *arguments, names = state
        Guard.__init__(self, *arguments)
        if self._names() != names:
            self.forward = None

    def _names(self) -> list[str]:
        return [_name_of(self.forward), *(_name_of(value) for _, _, value, _ in self.code)]


def guard_of_norm(module: nn.Module, free: Collection[str]) -> Guard:
    """It covers all the module's own attributes, and others that its code names, but not `free`."""
    cls, own = type(module), own_attributes(module)
    found = reach([cls.forward, *own.values()], cls)
    # A missing attribute matters too, if the code may ask for it with `getattr` or `hasattr`.
    names = {*own, *(name for name in found.strings if not hasattr(cls, name))}
    for name in found.attributes:
        on_class = any(name in vars(base) for base in own_classes(cls))
        is_method = on_class and function_in(getattr(cls, name))
        if (on_class and not is_method) or any(name in named for named in members(module)):
            names.add(name)
    settings = {name: getattr(module, name, None) for name in sorted(names - set(free))}
    # The code was seen not to read these, and `to` replaces them.
    unread = [name for name, value in settings.items() if isinstance(value, Tensor)]
    return Guard(cls, {name: settings[name] for name in settings if name not in unread})


def _equal(now: Any, then: Any) -> bool:
    return type(now) is type(then) and bool(now == then)


def _noted(value: Any) -> tuple[Any, bool]:
    """What to compare with, and whether by value. Data is copied, since a list can grow."""
    if value is not None and _is_data(value):
        return copy.deepcopy(value), True
    return value, isinstance(value, types.MethodType)  # It is bound anew each time that it is read.


def _is_data(value: Any) -> bool:
    if type(value) is dict:
        return _is_data(list(value.items()))
    if type(value) in (tuple, list, set, torch.Size):
        return all(map(_is_data, value))
    return isinstance(value, _SCALARS)


def _name_of(value: Any) -> str:
    if function := function_in(value):
        return f"{function.__globals__.get('__name__')}.{function.__code__.co_qualname}"
    return repr(value) if isinstance(value, _SCALARS) else type(value).__qualname__
