"""The Numba types of what an op returns, which compiled code must know before the call."""

import typing
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import errors


def result_type(op: Callable[..., Any], given: dict[str, Any]) -> Any:
    """Each result has the type of its `out`, or is new and like the input in the same place."""
    count = len(typing.get_args(op.__annotations__["return"])) or 1
    results = [_new_like(each) for each in list(given.values())[:count]]
    if "qkv" in given:
        results = [_new_like(given["qkv"], ndim=3)]
    elif "dtype" in given:
        x, *others = results[: count - 1]
        results = [_quantised(x, given["dtype"]), _scale(x, given.get("scale")), *others]

    out = given.get("out", types.none)
    outs = list(out) if isinstance(out, types.BaseTuple) and len(out) == count else [out] * count
    results = [_written(result, out) for result, out in zip(results, outs, strict=True)]
    return results[0] if count == 1 else types.BaseTuple.from_types(results)


def _new_like(source: Any, ndim: int | None = None) -> Any:
    """The op refuses what is no array, so any type will do for that."""
    if isinstance(source, types.Optional):
        source = source.type
    if isinstance(source, types.BaseTuple) and len(source):
        source = source[0]
    if isinstance(source, types.List):
        source = source.dtype
    if not isinstance(source, types.Array):
        source = types.float64[:]
    return types.Array(source.dtype, ndim or source.ndim, "C")


def _written(result: Any, out: Any) -> Any:
    if out == types.none:
        return result
    is_exact = isinstance(out, types.Array) and out.ndim == result.ndim
    return result.copy(layout=out.layout if is_exact else "A")


def _quantised(x: Any, dtype: Any) -> Any:
    if dtype not in (types.literal("int8"), types.NumberClass(types.int8)):
        raise errors.TypingError('Numba has no float8, so in @njit dtype is the constant "int8".')
    return x.copy(dtype=types.int8)


def _scale(x: Any, scale: Any) -> Any:
    if scale in (None, types.none):
        return x.copy(dtype=types.float32)
    if isinstance(scale, types.Optional):
        raise errors.TypingError(
            "scale decides a result's type, so it can't be None only at times."
        )
    return types.unliteral(scale)
