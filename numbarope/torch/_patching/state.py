"""Puts back the Python objects that a model's code changes while it is being probed.

A replica has tensors of its own, but it shares the module's lists and other objects, its class,
its globals and the random generators.
"""

import collections
import contextlib
import functools
import itertools
import operator
import pickle
import queue
import random
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from numbarope.torch._patching.reach import Place, is_models_own, reach

# These bound the search, should a module refer to its data set or its trainer.
_DEPTH, _MEMBERS = 5, 200


class _Holder(NamedTuple):
    """`read` gives bytes, or the objects that it holds now. `write` takes those back."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    change: str = "changes Python state, such as an attribute or a list"


class State:
    """Whatever can change in `roots`, and in what their code names."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._holders = [
            _generator(random.getstate, random.setstate),
            _generator(np.random.get_state, np.random.set_state),
        ]
        level, seen = list(roots), dict[int, Any]()
        for _ in range(_DEPTH):
            new = {id(value): value for value in level if id(value) not in seen}
            seen |= new
            level = [member for value in new.values() for member in self._hold(value)]

    @contextlib.contextmanager
    def kept(self) -> Iterator[list[str]]:
        """Undoes what the block changes. The list then says what that was."""
        before, changes = [holder.read() for holder in self._holders], list[str]()
        try:
            yield changes
        finally:
            for holder, then in zip(self._holders, before, strict=True):
                if not _same(holder.read(), then):
                    holder.write(then)
                    changes.append(holder.change)

    def _hold(self, value: Any) -> Iterable[Any]:
        """Keep what can change in one object, and give the objects that it leads to."""
        holders = _holders_of(value)
        self._holders += holders
        held = [x for holder in holders if type(now := holder.read()) is list for x in now]
        return itertools.islice([*held, *_parts_of(value)], _MEMBERS)


def _holders_of(value: Any) -> list[_Holder]:
    match value:
        case dict() | list() | set() | collections.deque():
            return [_Holder(functools.partial(_items, value), functools.partial(_refill, value))]
        case np.ndarray() if value.flags.writeable and not value.dtype.hasobject:
            return [_Holder(value.tobytes, functools.partial(_overwrite, value))]
        case random.Random() if not isinstance(value, random.SystemRandom):
            return [_generator(value.getstate, value.setstate)]
        case np.random.RandomState():
            return [_generator(value.get_state, value.set_state)]
        case np.random.Generator():
            place = (value.bit_generator, "state")
            return [_generator(*(functools.partial(f, *place) for f in (getattr, setattr)))]
        case torch.Generator():
            return [_generator(lambda: value.get_state().numpy(), _torch_setter(value))]
        case types.FunctionType():
            return [_variable(place) for place in reach([value]).places]
        case type():
            return [_class(value)] if is_models_own(value.__module__, "") else []
    slots = [name for name, x in vars(type(value)).items() if type(x) is types.MemberDescriptorType]
    return [_variable(Place(value, name)) for name in slots] if _is_models(value) else []


def _parts_of(value: Any) -> Iterable[Any]:
    match value:
        case tuple():
            return value
        case types.MethodType():
            return value.__self__, value.__func__
        case types.BuiltinMethodType():
            return [value.__self__]
        case functools.partial():
            return value.func, value.args, value.keywords
        case types.FunctionType():
            return value.__defaults__, value.__kwdefaults__, vars(value)
        case types.ModuleType():
            return [vars(value)] if is_models_own(value.__name__, "numbarope") else []
    return [getattr(value, "__dict__", None)] if _is_models(value) else []


def _is_models(value: Any) -> bool:
    """Whether it is an object of a model's own making, unlike a logger or a process group."""
    if isinstance(value, type | torch.Tensor):
        return False
    is_plain = isinstance(value, nn.Module | types.SimpleNamespace | queue.Queue)
    return is_plain or is_models_own(type(value).__module__, "")


def _same(now: Any, then: Any) -> bool:
    if type(then) is bytes:
        return bool(now == then)
    return len(now) == len(then) and all(map(operator.is_, now, then))


def _items(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*itertools.chain.from_iterable(dict.items(container))]
    return list(container)


def _pairs(items: list[Any]) -> dict[Any, Any]:
    return dict(zip(items[::2], items[1::2], strict=True))


def _refill(container: Any, items: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict | set):
        container.update(_pairs(items) if isinstance(container, dict) else items)
    else:
        container.extend(items)


def _overwrite(array: Any, content: bytes) -> None:
    array[...] = np.frombuffer(content, array.dtype).reshape(array.shape)


def _generator(get: Callable[[], Any], put: Callable[[Any], object]) -> _Holder:
    return _Holder(
        lambda: pickle.dumps(get()), lambda then: put(pickle.loads(then)), "draws a random number"
    )


def _torch_setter(generator: torch.Generator) -> Callable[[Any], object]:
    return lambda state: generator.set_state(torch.tensor(state))


def _variable(place: Place) -> _Holder:
    def read() -> list[Any]:
        value = place.get()
        return [] if value is None else [value]

    def write(then: list[Any]) -> None:
        setattr(*place, then[0] if then else None)

    return _Holder(read, write)


def _class(cls: type) -> _Holder:
    def read() -> list[Any]:
        return [x for item in vars(cls).items() if not item[0].startswith("__") for x in item]

    def write(items: list[Any]) -> None:
        now, then = _pairs(read()), _pairs(items)
        for name in now.keys() - then.keys():
            delattr(cls, name)
        for name, value in then.items():
            setattr(cls, name, value)

    return _Holder(read, write)
