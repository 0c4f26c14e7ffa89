"""The Numba types of what an op returns, which compiled code must know before the call."""

import collections
from typing import Any

from numba import types
from numba.core import errors

from numbarope._planning.results import Result
from numbarope._planning.table import Op


def result_type(op: Op, given: dict[str, Any]) -> Any:
    """Each result has the type of its `out`, or else that of a new array by the op's rule."""
    count, out = len(op.results), given.get("out", types.none)
    outs = list(out) if isinstance(out, types.BaseTuple) and len(out) == count else [out] * count
    results = [_written(_new(each, given), out) for each, out in zip(op.results, outs, strict=True)]
    return results[0] if count == 1 else types.BaseTuple.from_types(results)


def _new(result: Result, given: dict[str, Any]) -> Any:
    model = _array_in(given[result.like])
    constants = {name: _constant(numba_type) for name, numba_type in given.items()}
    try:
        dtype = result.dtype(model.dtype.name, collections.defaultdict(lambda: None, constants))
    except (TypeError, ValueError) as error:
        raise errors.TypingError(f'{error} In @njit it must be a constant, as in "int8".') from None
    if dtype is None:
        return _returned_as_given(result.name, given[result.name])
    if dtype != model.dtype.name and not hasattr(types, dtype):
        raise errors.TypingError(
            f'Numba has no {dtype}, so in @njit a result needs another dtype, such as "int8".'
        )
    return types.Array(getattr(types, dtype, model.dtype), result.rank or model.ndim, "C")


def _array_in(source: Any) -> Any:
    """The op refuses what is no array, so any type will do for that."""
    if isinstance(source, types.Optional):
        source = source.type
    if isinstance(source, types.BaseTuple) and len(source):
        source = source[0]
    if isinstance(source, types.List):
        source = source.dtype
    return source if isinstance(source, types.Array) else types.float64[:]


def _constant(numba_type: Any) -> Any:
    """The value of an argument, where its type tells it, and otherwise the type."""
    if isinstance(numba_type, types.NumberClass):
        return numba_type.instance_type.name
    if isinstance(numba_type, types.Literal):
        return numba_type.literal_value
    return None if numba_type == types.none else numba_type


def _returned_as_given(name: str, numba_type: Any) -> Any:
    if isinstance(numba_type, types.Optional):
        raise errors.TypingError(
            f"{name} decides a result's type, so it can't be None only at times."
        )
    return types.unliteral(numba_type)


def _written(result: Any, out: Any) -> Any:
    if out == types.none or not isinstance(result, types.Array):
        return result
    is_exact = isinstance(out, types.Array) and out.ndim == result.ndim
    return result.copy(layout=out.layout if is_exact else "A")
