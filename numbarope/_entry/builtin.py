"""Loading the builtin, and trying a note out before it is used."""

import contextlib
import ctypes
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from numbarope import _cache
from numbarope._counts import Op
from numbarope._entry import probes, records
from numbarope._entry.records import Context, Torch
from numbarope._entry.rehearsal import Rehearsal
from numbarope._entry.writer import Writer, pack
from numbarope._recipe import Handed, Recipe
from numbarope_cpu import compiler

_METH_FASTCALL = 0x80
_TAGS = {type(None): records.NONE, int: records.INT, float: records.FLOAT, str: records.STR}

_keep_for_good = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_new_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class _MethodDef(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Builtin:
    """The compiled code, and its context. It raises if a probe or the compile fails."""

    def __init__(self) -> None:
        self._context = Context(probes.probe_numpy(), Torch(*[0] * len(Torch._fields)))
        self._packed = ctypes.create_string_buffer(pack(self._context))
        self._readable = {*_TAGS, np.ndarray}
        self._torch_problem: str | None = None
        key = _cache.source_digest(Path(__file__).parent), list(Op.__members__)
        self._code = compiler.load_function(
            key, lambda: importlib.import_module("numbarope._entry.function").repeat
        )
        self._definition = _MethodDef(b"repeat", self._code.address, _METH_FASTCALL, None)
        # A builtin reads its definition while it is destroyed, in any order at exit.
        _keep_for_good(self)

    def reading(self, notes: dict[Any, Any]) -> Callable[..., Any]:
        """The builtin, over this table of notes. Through ctypes, a call would cost a fifth more."""
        state = notes, ctypes.addressof(self._packed)
        builtin: Callable[..., Any] = _new_builtin(ctypes.addressof(self._definition), state, None)
        return builtin

    def meet_torch(self) -> str | None:
        """Let the builtin read tensors from now on, or say why it can't."""
        with _cache.build_lock:
            if not self._context.torch.describe and not self._torch_problem:
                try:
                    torch, objects = probes.probe_torch()
                except Exception as error:
                    self._torch_problem = str(error) or type(error).__name__
                    return self._torch_problem
                _keep_for_good(objects)
                # The types go in last: until then, no other thread takes anything for a tensor.
                for fields in (torch._replace(tensor=0, parameter=0), torch):
                    self._packed.raw = pack(self._context._replace(torch=fields))
                self._context = self._context._replace(torch=torch)
                self._readable |= set(objects[-2:])
        return self._torch_problem

    def reads(self, arguments: Sequence[Any]) -> bool:
        """Whether they are all of types that the builtin knows."""
        unknown = set(map(type, arguments)) - self._readable
        torch = sys.modules.get("torch")
        if unknown and torch and unknown <= {torch.Tensor, torch.nn.Parameter}:
            return self.meet_torch() is None
        return not unknown

    def rehearsed_note(self, recipe: Recipe, arguments: Sequence[Any], handed: Handed) -> Any:
        """The recipe's note, if the builtin would hand the kernel just what Python handed it."""
        assert recipe.launch
        try:
            tags = list(map(self._tag_of, arguments))
            makers = [recipe.kind.maker(each.operand.dtype, recipe.device) for each in recipe.fresh]
            with contextlib.closing(Rehearsal(recipe.launch, handed, makers)) as rehearsal:
                trial = Writer(recipe).note(tags, rehearsal.makers, rehearsal.launch, False)
                repeat = self.reading({recipe.options: (trial,)})
                if repeat(recipe.options, tuple(arguments), recipe.stand_in) and rehearsal.agrees:
                    return Writer(recipe).note(tags, makers, recipe.launch, True)
        except Exception:  # The Python path makes this call, and can make later ones.
            return None
        return None

    def _tag_of(self, argument: Any) -> int:
        if type(argument) in _TAGS:
            return _TAGS[type(argument)]
        if type(argument) is np.ndarray:
            return id(type(argument.dtype)) << 8 | argument.ndim
        return records.tensor_tag(probes.describe_tensor(self._context.torch.describe, argument))
