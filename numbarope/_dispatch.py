"""The path of a general call: the compiled entry, or else find or plan a recipe and carry it out.

Every error comes from here. A call that no remembered recipe accepts is planned anew, and the
planner names what is wrong with it.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from numbarope import _entry
from numbarope._arrays import INSPECTORS, NEVER_FOREIGN, foreign, is_foreign, kind_of, view_of
from numbarope._arrays.kind import HOST, View
from numbarope._arrays.streams import handle_of, in_step, streams_of
from numbarope._backends import this_thread
from numbarope._calls import CACHES, CALLS, PLAIN
from numbarope._planning.arguments import NUMBERS
from numbarope._recent import remember
from numbarope._recipe import Handed, Recipe
from numbarope._replay import Mismatch, Registers
from numbarope._turns import upload
from numbarope._values import CONVERSIONS

MAX_FORMS, MAX_RECIPES_OF_A_FORM, MAX_SHAPES = 1024, 16, 256

# By a call's form: its options, and its arrays' kinds, dtypes, ranks, devices and width.
_recipes: dict[Hashable, tuple[Recipe, ...]] = {}
# By its exact shapes and strides: the recipe that last served it, and what follows from them.
_shapes: dict[object, tuple[Recipe, Registers]] = {}


def run(options: tuple[Any, ...], given: tuple[Any, ...], stream: Any = None) -> Sequence[Any]:
    """Carry out a general call, and return its results."""
    if stream is None and (results := _entry.repeat(options, given, this_thread.host_backend)):
        return results
    arguments = list(given)
    for position, name, convert in _conversions(options[0]):
        arguments[position] = convert(name, arguments[position])
    if not NEVER_FOREIGN.issuperset(map(type, arguments)) and any(map(is_foreign, arguments)):
        return _run_on_views(options, arguments, stream)
    if any(map(operator.is_not, arguments, given)):
        return run(options, tuple(arguments), stream)
    for recipe, sized, values in _candidates(options, arguments):
        try:
            return _carry_out(recipe, sized, given, values, stream)
        except Mismatch:
            continue
    raise RuntimeError("An argument changed during the call, or a new result is not aligned.")


def forget() -> None:
    """Plan every call afresh, as after a change to a backend's thresholds."""
    _recipes.clear()
    _shapes.clear()
    _entry.notes.clear()


def _run_on_views(options: tuple[Any, ...], arguments: list[Any], stream: Any) -> Sequence[Any]:
    """Run a call that has arrays of other libraries on NumPy's views of them."""
    call, views = CALLS[options[0]], []
    for name, each in zip(call.names, arguments, strict=True):
        view = foreign.writable if name in (*call.results, *CACHES) else foreign.readable
        views.append(view(name, each) if is_foreign(each) else each)
    first, outs = arguments[0], arguments[len(call.inputs) :]
    return [
        out if out is not None else foreign.like(first, new) if is_foreign(first) else new
        for new, out in zip(run(options, tuple(views), stream), outs, strict=True)
    ]


def _candidates(
    options: tuple[Any, ...], arguments: list[Any]
) -> Iterator[tuple[Recipe, Registers, list[Any]]]:
    """Recipes that fit the shapes, the likeliest first, with each argument's address or value."""
    stand_in = this_thread.host_backend
    try:
        shapes, values = _inspect(arguments)
        last = _shapes.get((options, stand_in, shapes))
    except Exception:
        last = None  # A new kind of array, or else a bad argument, which the planner will name.
    if last:
        yield *last, values

    views, form = _describe(options, arguments, stand_in)
    try:
        known = _recipes.get(form, ())
    except TypeError:
        known = ()  # An option that can't be hashed, which the planner will name.
    shapes, values = _inspect(arguments)
    for recipe in (*known, None):
        if recipe is None:
            recipe = Recipe(options, arguments, stand_in)
            if recipe.reusable:
                remember(_recipes, form, (recipe, *known)[:MAX_RECIPES_OF_A_FORM], MAX_FORMS)
        try:
            sized = recipe.sized(views)
        except Mismatch:
            continue
        if recipe.reusable:
            remember(_shapes, (options, stand_in, shapes), (recipe, sized), MAX_SHAPES)
        yield recipe, sized, values.copy()


def _carry_out(
    recipe: Recipe, sized: Registers, given: tuple[Any, ...], values: list[Any], given_stream: Any
) -> Sequence[Any]:
    arguments = list(given)
    for position, kind in recipe.written:
        if not kind.is_writable(arguments[position]):
            name = recipe.call.names[position]
            raise ValueError(f"{name} is read-only; expected an array that can be written.")
    stream, *others = _streams_of(recipe, arguments, given_stream)
    if recipe.frequencies is not None:
        # Held until the kernel is done with it, or on a GPU for good.
        values[recipe.frequencies] = upload(arguments[recipe.frequencies], recipe.backend, stream)
    for position, _, allocate, shape_in in recipe.fresh:
        arguments[position], values[position] = allocate(shape_in(sized), stream)
    registers = recipe.placed(sized, arguments, values)
    if recipe.launch:
        parameters, counts = recipe.block.packed(registers), recipe.counts_in(registers)
        if given_stream is None:
            fresh = [arguments[result.position] for result in recipe.fresh]
            _entry.offer(recipe, given, Handed(parameters, counts, stream, fresh))
        with in_step(stream, others, recipe.device) if others else _ALONE:
            recipe.launch.start(parameters, counts, stream)
    for position, kind in recipe.written:
        kind.mark_written(arguments[position])
    return arguments[len(recipe.call.inputs) :]


def _streams_of(recipe: Recipe, arguments: Sequence[Any], stream: Any) -> Sequence[int]:
    """The call's stream, and then any others that its arrays name."""
    if stream is None:
        if recipe.device == HOST:
            return (0,)
        return streams_of([(arguments[at], kind) for at, kind in recipe.kinds], recipe.device)
    handle = handle_of(stream)
    if recipe.device == HOST and recipe.stand_in is None:
        raise ValueError("stream was given with host arrays; expected None, or arrays on a GPU.")
    return (handle,)


_ALONE = contextlib.nullcontext()


def _inspect(arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """All that `_describe` would find, got quickly, and each argument's address or value."""
    shapes: list[object] = []
    values = list(arguments)
    for position, argument in enumerate(arguments):
        shape: object = type(argument)
        if shape not in PLAIN:
            shape, values[position] = INSPECTORS[type(argument)](argument)
        shapes.append(shape)
    return tuple(shapes), values


def _describe(
    options: tuple[Any, ...], arguments: Sequence[Any], stand_in: object
) -> tuple[list[View | None], Hashable]:
    """Each array's view, and the call's form."""
    views: list[View | None] = []
    form: list[object] = [options, stand_in]
    for name, argument in zip(CALLS[options[0]].names, arguments, strict=True):
        if argument is None or type(argument) is NUMBERS.get(name):
            views.append(None)
            form.append(type(argument))
        else:
            views.append(view := view_of(name, argument))
            form.append((kind_of(name, argument), view.dtype, len(view.shape), view.device))
    return views, (*form, views[0] and views[0].shape[-1:])


@functools.cache
def _conversions(op: str) -> list[tuple[int, str, Callable[[str, Any], Any]]]:
    names = enumerate(CALLS[op].inputs)
    return [(position, name, CONVERSIONS[name]) for position, name in names if name in CONVERSIONS]
