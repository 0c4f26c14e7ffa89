"""A call of an op from compiled code: box what was given, call the op, and unbox its results.

So every check and every error is the op's own.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, errors
from numba.core.typing import templates

from numbarope._njit.objects import KeptObjects
from numbarope._njit.results import result_type
from numbarope._planning.table import OPS

Function = Callable[..., Any]


@functools.cache
def type_of(op: Function) -> Any:
    """The Numba type of the function `op`."""

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = op
        prefer_literal = True

        def generic(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
            return _signature(op, arguments, keywords)

    extending.lower_builtin(op, types.VarArg(types.Any))(functools.partial(_lower, op))
    return types.Function(Template)


def _signature(op: Function, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """It has only the parameters that were given, since the op knows its own defaults."""
    whole = inspect.signature(op)
    try:
        given = whole.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise errors.TypingError(f"{op.__name__}(): {error}") from None
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kinds[name in keywords]) for name in given]
    signature = templates.signature(result_type(OPS[op.__name__], given), *given.values())
    return signature.replace(pysig=inspect.Signature(parameters))


def _lower(op: Function, context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
    api = KeptObjects(context, builder)
    gil = api.gil_ensure()
    objects = [_boxed(api, *argument) for argument in zip(signature.args, values, strict=True)]
    parameters = signature.pysig.parameters.values()
    names = tuple(each.name for each in parameters if each.kind != each.POSITIONAL_ONLY)

    result = cgutils.alloca_once(builder, context.get_value_type(signature.return_type))
    with builder.if_then(builder.not_(api.c_api_error()), likely=True):
        returned = _call(api, op, objects, names)
        with builder.if_then(cgutils.is_not_null(builder, returned), likely=True):
            builder.store(api.to_native_value(signature.return_type, returned).value, result)
            api.decref(returned)
    for each in objects:
        api.decref(each)
    failed = api.c_api_error()
    api.gil_release(gil)

    with cgutils.if_unlikely(builder, failed):
        context.call_conv.return_exc(builder)
    return builder.load(result)


def _boxed(api: KeptObjects, numba_type: Any, value: Any) -> Any:
    """A new reference."""
    if isinstance(numba_type, types.StringLiteral | types.IntegerLiteral | types.BooleanLiteral):
        return api.unserialize(api.serialize_object(numba_type.literal_value))
    api.context.nrt.incref(api.builder, numba_type, value)  # Boxing steals one.
    return api.from_native_value(numba_type, value, api)


def _call(api: KeptObjects, op: Function, objects: Sequence[Any], names: tuple[str, ...]) -> Any:
    """`op(*objects)`, of which the last go by `names`."""
    builder, pointer = api.builder, api.pyobj
    prototype = ir.FunctionType(pointer, [pointer, pointer, api.py_ssize_t, pointer])
    vectorcall = cgutils.get_or_insert_function(api.module, prototype, "PyObject_Vectorcall")
    array = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, objects))
    positional = api.py_ssize_t(len(objects) - len(names))
    arguments = api.constant(op), builder.bitcast(array, pointer), positional, api.constant(names)
    return builder.call(vectorcall, arguments)
