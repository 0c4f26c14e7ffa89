"""What a patched attention runs.

It keeps the model's own `forward`, whose text changes between releases. It runs a clone in which
the function that rotates is ours, and in which `self.q_norm(q)` only notes the norm that is due.
The norm modules still work alone.
"""

import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

from numbarope._arrays.torch_private import child_of, pre_hooks
from numbarope.torch._patching.binding import STAND_IN, Weak
from numbarope.torch._patching.deferred import defer, norm_of
from numbarope.torch._patching.guard import Guard
from numbarope.torch._patching.rotations import Rotation, norm_options, rotate


class Attention(NamedTuple):
    """The convention of one attention module."""

    rotations: tuple[Rotation, ...]
    deferred: tuple[str, ...]
    """The names of the norms that run with the rotation."""
    guard: Guard | None = None
    """None in a model that was pickled by 0.1.0 or 0.2.0."""

    @property
    def op(self) -> str:
        both = any(rotation.call.heads == 2 for rotation in self.rotations)
        return ("rms_norm_rope" if self.deferred else "rope") + ("_qk" if both else "")

    @property
    def functions(self) -> tuple[str, ...]:
        return tuple(sorted({rotation.call.function for rotation in self.rotations}))


def replacements(attention: Attention, module: Any) -> dict[str, Any]:
    owner = Weak(module)
    stand_ins = {
        STAND_IN + name: functools.partial(defer, name, owner) for name in attention.deferred
    }
    return {"forward": patched_forward(attention, owner), **stand_ins}


def why_apart(attention: Attention, module: Any) -> str | None:
    """What keeps the norms from running with the rotation now, in words that follow "as"."""
    options = []
    for name in attention.deferred:
        child = child_of(module, name)
        if (norm := norm_of(child)) is None:
            return f"{name} was replaced or wrapped"
        if pre_hooks(child) is None:
            return f"{name} has a hook"
        if norm.verified and norm.verified.guard.change(child):
            return f"{name} has changed"
        options.append(norm_options(child, norm))
    if attention.op.endswith("_qk") and len(options) == 2 and options[0] != options[1]:
        return f"{' and '.join(attention.deferred)} have different settings"
    return None


class _Forward(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        # pickle finds functions by name, and a clone has none of its own.
        return patched_forward, self.args[-2:]


def patched_forward(attention: Attention, owner: Weak) -> _Forward:
    module, guard = owner.ref(), attention.guard
    if guard and guard.change(module):  # It was loaded beside other code than it was saved with.
        return _Forward(_attend, None, [], attention, owner)
    forward: Any = _shared_clone(type(module).forward, attention)
    return _Forward(_attend, forward, forward.notes, attention, owner)


def _attend(
    forward: Any,
    notes: list[str],
    attention: Attention,
    owner: Weak,
    /,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    module, guard = owner.ref(), attention.guard
    if guard is not None:
        is_stale = guard.change(module) is not None
        for name in attention.deferred:  # The code may test a norm for None. No stand-in is None.
            is_stale = is_stale or child_of(module, name) is None
        if is_stale:
            return type(module).forward(module, *arguments, **keywords)
    result = forward(module, *arguments, **keywords)
    if notes:
        owner.missed = "".join(notes) or owner.missed  # Another thread may have taken the note.
        notes.clear()
    return result


_clones: weakref.WeakValueDictionary[Any, types.FunctionType] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def _shared_clone(forward: types.FunctionType, attention: Attention) -> types.FunctionType:
    """One clone for all layers, so that torch.compile can reuse one layer's graph for the next.

    It has the same globals as `forward`, and so sees every change to them. Our rotations are among
    them, under names of their own, for as long as the clone lives.
    """
    scope = inspect.unwrap(forward).__globals__
    originals = {name: scope[name] for name in attention.functions}
    key = (forward, attention.rotations, attention.deferred, *map(id, originals.values()))
    if (shared := _clones.get(key)) is None:
        number, notes = next(_numbers), list[str]()
        names = {name: f"{STAND_IN}{name}_{number}" for name in originals}
        stand_ins = {name: STAND_IN + name for name in attention.deferred}
        shared = _clones[key] = clone(forward, names | stand_ins, scope)
        vars(shared)["notes"] = notes
        for name, original in originals.items():
            rotations = tuple(each for each in attention.rotations if each.call.function == name)
            scope[names[name]] = functools.partial(rotate, original, rotations, notes)
            weakref.finalize(shared, scope.pop, names[name], None)
    return shared


def clone(
    function: types.FunctionType, renamed: Mapping[str, str], scope: dict[str, Any]
) -> types.FunctionType:
    """A `forward`, decorators included, whose own code has other names and these globals."""
    code, cells = function.__code__, function.__closure__
    if wrapped := getattr(function, "__wrapped__", None):
        inner = types.CellType(clone(wrapped, renamed, scope))
        cells = tuple(inner if cell.cell_contents is wrapped else cell for cell in cells or ())
        scope = function.__globals__
    else:
        code = _rename(code, renamed)
    copy = types.FunctionType(code, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


def _rename(code: types.CodeType, renamed: Mapping[str, str]) -> types.CodeType:
    constants = [_rename(x, renamed) if type(x) is types.CodeType else x for x in code.co_consts]
    names = [renamed.get(name, name) for name in code.co_names]
    return code.replace(co_names=tuple(names), co_consts=tuple(constants))
