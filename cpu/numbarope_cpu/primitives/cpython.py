"""The parts of CPython's and NumPy's stable C interfaces that `kernels.repeat` uses.

Objects are their addresses.
"""

from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from numbarope_cpu.arguments import WORD
from numbarope_cpu.primitives.jit import Compiled, intrinsic, njit
from numbarope_cpu.primitives.scalars import read_int64, reader_of
from numbarope_cpu.primitives.vectors import I64

_HEADER = object.__basicsize__


class ArrayObject(NamedTuple):
    """NumPy's `PyArrayObject_fields`, after the object header."""

    data: int
    padded_rank: int
    """A C int, in the low half."""
    shape: int
    strides: int
    base: int
    dtype: int
    padded_flags: int


_read_array_fields = reader_of(ArrayObject)


@njit
def read_array(array: int) -> Any:
    return _read_array_fields(array + _HEADER)


@njit
def type_of(item: int) -> Any:
    """The header ends with the type."""
    return read_int64(item + _HEADER - WORD)


def _function(name: str, result: Any = types.int64) -> Compiled:
    """A C function of pointers and sizes. A result that is void or an int must be ignored."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = cgutils.unpack_tuple(builder, args[0])
        kind = ir.FunctionType(context.get_value_type(result), [I64] * len(values))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

    def define(typing: Any, *args: Any) -> Any:
        return result(types.StarArgTuple.from_types([types.int64] * len(args))), emit

    return intrinsic(define)


new_bool = _function("PyBool_FromLong")
bytes_data, bytes_size = _function("PyBytes_AsString"), _function("PyBytes_Size")
as_float = _function("PyFloat_AsDouble", types.float64)
as_int64 = _function("PyLong_AsLongLongAndOverflow")
list_item, set_list_item = _function("PyList_GetItem"), _function("PyList_SetItem")
tuple_item = _function("PyTuple_GetItem")
call_object = _function("PyObject_CallNoArgs")
release_gil, restore_gil = _function("PyEval_SaveThread"), _function("PyEval_RestoreThread")


@intrinsic
def none(typing: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(context.get_python_api(builder).borrow_none(), I64)

    return types.int64(), emit
