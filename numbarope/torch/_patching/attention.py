"""What a patched attention runs.

It keeps the model's own `forward`, whose text changes between releases. It runs a clone in which
the function that rotates is ours, and in which `self.q_norm(q)` only notes the norm that is due.
The norm modules still work alone.
"""

import functools
import inspect
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from numbarope.torch._patching.binding import STAND_IN, Weak
from numbarope.torch._patching.deferred import defer
from numbarope.torch._patching.rotations import Rotation, rotate


class Attention(NamedTuple):
    """The convention of one attention module."""

    rotations: tuple[Rotation, ...]
    deferred: tuple[str, ...]
    """The names of the norms that run with the rotation."""

    @property
    def op(self) -> str:
        both = any(rotation.call.heads == 2 for rotation in self.rotations)
        return ("rms_norm_rope" if self.deferred else "rope") + ("_qk" if both else "")


def replacements(attention: Attention, module: Any) -> dict[str, Any]:
    owner = Weak(module)
    stand_ins = {
        STAND_IN + name: functools.partial(defer, name, owner) for name in attention.deferred
    }
    return {"forward": patched_forward(attention, owner), **stand_ins}


class _Forward(functools.partial[Any]):
    attention: Attention

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle finds functions by name, and a clone has none of its own.
        return patched_forward, (self.attention, self.args[1])


def patched_forward(attention: Attention, owner: Weak) -> _Forward:
    forward = _Forward(_attend, _shared_clone(type(owner.ref()).forward, attention), owner)
    forward.attention = attention
    return forward


def _attend(forward: Any, owner: Weak, /, *arguments: Any, **keywords: Any) -> Any:
    return forward(owner.ref(), *arguments, **keywords)


@functools.cache
def _shared_clone(forward: types.FunctionType, attention: Attention) -> types.FunctionType:
    """One clone for all layers, so that torch.compile can reuse one layer's graph for the next."""
    scope = inspect.unwrap(forward).__globals__
    functions = {
        name: functools.partial(
            rotate, scope[name], tuple(r for r in attention.rotations if r.call.function == name)
        )
        for name in {rotation.call.function for rotation in attention.rotations}
    }
    return clone(forward, functions, attention.deferred)


def clone(
    function: types.FunctionType, replaced: Mapping[str, Any], deferred: Collection[str]
) -> types.FunctionType:
    """A `forward`, decorators included, with some globals replaced and stand-ins for some norms."""
    code, scope, cells = function.__code__, function.__globals__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = types.CellType(clone(wrapped, replaced, deferred))
        cells = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells or ())
    else:
        names = [STAND_IN + name if name in deferred else name for name in code.co_names]
        code, scope = code.replace(co_names=tuple(names)), {**scope, **replaced}
        # With a name, torch.compile would look globals up in the module of that name instead.
        scope.pop("__name__", None)
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy
