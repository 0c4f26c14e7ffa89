"""What a model's code can reach by name: its methods, its globals and its closures."""

import builtins
import dis
import functools
import site
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import nn

_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())
_NEVER_A_MODELS = {"torch", "numpy", "numbarope", *sys.stdlib_module_names}
_ON_ATTRIBUTES = ("_ATTR", "_METHOD")


class Place(NamedTuple):
    """A name that can be given another value."""

    owner: Any
    name: str

    def get(self) -> Any:
        try:
            return getattr(self.owner, self.name, None)
        except NameError:  # A cell that is still empty.
            return None


class Globals:
    """A function's live globals, as attributes."""

    def __init__(self, function: Any) -> None:
        self.__dict__ = function.__globals__


class Cell:
    """A variable of a closure, as an attribute."""

    def __init__(self, cell: types.CellType) -> None:
        # torch.compile can follow a cell only through a function that closes over it.
        self._read = types.FunctionType((lambda: cell).__code__, globals(), closure=(cell,))
        self._cell = cell

    @property
    def closure(self) -> Any:
        return self._read()

    @closure.setter
    def closure(self, value: Any) -> None:
        self._cell.cell_contents = value


class Reach(NamedTuple):
    places: list[Place]
    attributes: set[str]
    """Every name that the code may look up on an object."""
    strings: set[str]
    """Those of them that it holds as strings, as it would for `getattr`."""


def reach(roots: Iterable[Any], cls: type | None = None) -> Reach:
    """From the functions among `roots`, and on through the methods of `cls` that they name.

    It goes into no other library's code, whose caches and switches are that library's business.
    """
    found, seen, pending = Reach([], set(), set()), set[Any](), [(root, "") for root in roots]
    while pending:
        value, caller = pending.pop()
        if (function := function_in(value)) is None or function in seen:
            continue
        seen.add(function)
        module = function.__globals__.get("__name__", "")
        cells = _cells(function)
        # Any library's decorator may hold the model's own function.
        pending += [(cell.get(), "") for cell in cells]
        if not is_models_own(module, caller):
            continue
        found.strings.update(_strings(function))
        names = (attribute_names(function) | found.strings) - found.attributes
        found.attributes.update(names)
        places = [*_globals(function), *(_methods(cls, names) if cls else ())]
        found.places.extend(places + cells)
        pending += [(place.get(), module) for place in places]
    return found


def is_models_own(module: str, caller: str) -> bool:
    """Whether a module is the user's, or is in its caller's package. "" stands for any caller."""
    package = module.partition(".")[0]
    if package in _NEVER_A_MODELS:
        return False
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return not caller or package == caller.partition(".")[0] or not file.startswith(_INSTALLED)


def function_in(value: Any) -> types.FunctionType | None:
    """The Python function that runs when `value` is called, or read as a property."""
    match value:
        case types.FunctionType():
            return value
        case types.MethodType() | staticmethod():
            return function_in(value.__func__)
        case functools.partial():
            return function_in(value.func)
        case property():
            return function_in(value.fget)
    if not callable(value) or isinstance(value, type):
        return None
    method = type(value).forward if isinstance(value, nn.Module) else type(value).__call__
    return method if isinstance(method, types.FunctionType) else None


def _globals(function: types.FunctionType) -> Iterator[Place]:
    scope = Globals(function)
    for name in sorted(global_names(function)):
        if name in vars(scope) or name not in vars(builtins):
            yield Place(scope, name)


def _cells(function: types.FunctionType) -> list[Place]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    return [Place(Cell(cell), "closure") for name, cell in cells if name != "__class__"]


def _methods(cls: type, names: Iterable[str]) -> Iterator[Place]:
    """Each definition counts, since `super()` may lead to it."""
    for name in sorted(names):
        owners = [base for base in own_classes(cls) if name in vars(base)]
        if owners and function_in(getattr(cls, name, None)):
            yield from (Place(owner, name) for owner in dict.fromkeys([cls, *owners]))


def own_classes(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if base not in (nn.Module, object)]


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    """A function's, and those of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


@functools.lru_cache(maxsize=256)
def instructions(code: types.CodeType) -> tuple[dis.Instruction, ...]:
    return tuple(step for inner in code_objects(code) for step in dis.get_instructions(inner))


def is_attribute(step: dis.Instruction) -> bool:
    return step.opname.endswith(_ON_ATTRIBUTES)


def global_names(function: Any) -> frozenset[str]:
    return _names(function.__code__, "_GLOBAL")


def attribute_names(function: Any) -> frozenset[str]:
    return _names(function.__code__, _ON_ATTRIBUTES)


@functools.lru_cache(maxsize=512)
def _names(code: types.CodeType, endings: str | tuple[str, ...]) -> frozenset[str]:
    return frozenset(step.argval for step in instructions(code) if step.opname.endswith(endings))


def _strings(function: Any) -> set[str]:
    constants = [x for code in code_objects(function.__code__) for x in code.co_consts]
    return {x for x in constants if type(x) is str and x.isidentifier()}
