"""A call as the arguments of a custom op, whose schema then never changes.

Tensors, ints and floats go in three lists, where a compiler may make them symbolic. All the rest is
written as one Python literal, `(options, ((name, argument), ...))`, with bytes where those belong.
It holds frequencies by value, so that an exported graph means the same in any process.
"""

import ast
import enum
import functools
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numbarope._core.scalars import describe
from numbarope._planning.table import CACHES, CALLS

SCHEMA = "Tensor[] tensors, str call, SymInt[] ints, float[] floats"
"""Caches are written, so they follow as arguments of their own."""


def record(options: tuple[Any, ...], inputs: Sequence[Any]) -> list[Tensor]:
    """Make the call through a custom op. A result that does not apply is an empty tensor."""
    named = dict(zip(CALLS[options[0]].inputs, inputs, strict=True))
    caches = [named.pop(name) for name in CACHES if name in named]
    lists: dict[str, list[Any]] = {"tensor": [], "int": [], "float": []}
    given = tuple([(name, as_tensor(each)) for name, each in named.items() if each is not None])
    text = _literal((options, given), lists)
    arguments = (lists["tensor"], text, lists["int"], lists["float"])
    if caches:
        return [torch.ops.numbarope.call_with_caches(*arguments, *caches)]
    results: list[Tensor] = torch.ops.numbarope.call(*arguments)
    return results


def read(
    tensors: Sequence[Any], call: str, ints: Sequence[Any], floats: Sequence[Any], *caches: Any
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The options and the inputs that `record` was given."""
    lists = {b"tensor": iter(tensors), b"int": iter(ints), b"float": iter(floats)}

    def fill(value: Any) -> Any:
        if type(value) is tuple:
            return tuple([fill(each) for each in value])
        return next(lists[value]) if type(value) is bytes else value

    options, given = fill(_parse(call))
    named = dict((*given, *zip(CACHES, caches, strict=False)))
    return options, tuple(map(named.get, CALLS[options[0]].inputs))


def as_tensor(array: Any) -> Any:
    """A list or a NumPy array as a host tensor. Anything else stays as it is, and where it is."""
    if isinstance(array, np.ndarray) and not torch.compiler.is_dynamo_compiling():
        # torch has no negative strides, and does not know NumPy's bfloat16.
        array = array.copy() if min(array.strides, default=0) < 0 else array
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    if isinstance(array, (list, tuple, range, np.ndarray)):
        return torch.as_tensor(array, device="cpu")
    return array


_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def _literal(value: Any, lists: dict[str, list[Any]]) -> str:
    if isinstance(value, tuple):
        return "(" + "".join([_literal(each, lists) + "," for each in value]) + ")"
    if value is None or isinstance(value, bool):
        return repr(value)
    if isinstance(value, str):  # The repr of a subclass, such as a StrEnum, is no literal.
        return repr(str(value.value if isinstance(value, enum.Enum) else value))
    if isinstance(value, Tensor):
        kind = "tensor"
    elif isinstance(value, (int, torch.SymInt)):
        kind = "int"
    elif isinstance(value, (float, torch.SymFloat)):
        kind = "float"
    elif isinstance(value, np.generic):
        return _literal(value.item(), lists)
    elif isinstance(value, numbers.Real):
        return _literal(float(value), lists)
    else:
        raise TypeError(f"An argument is {describe(value)}, which torch can't put in a graph.")
    lists[kind].append(value)
    return f"b'{kind}'"
