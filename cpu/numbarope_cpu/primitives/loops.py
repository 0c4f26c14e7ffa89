"""A `range` that only counts, for the short pipeline to use in the place of Python's.

Numba's own works out the length first, which takes several times as much IR.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils

_I64 = ir.IntType(64)


class _Counter(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("Counter", types.int64)


_FIELDS = [
    ("next", types.EphemeralPointer(types.int64)),
    ("stop", types.int64),
    ("step", types.int64),
]
extending.register_model(_Counter)(lambda *given: extending.models.StructModel(*given, _FIELDS))


def plain_range(*bounds: int) -> range:
    return range(*bounds)


extending.type_callable(plain_range)(lambda _: lambda first, second=None, third=None: _Counter())


def _start(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    given = zip(args, signature.args, strict=True)
    bounds = [context.cast(builder, value, kind, types.int64) for value, kind in given]
    start, stop, step = [*([_I64(0), *bounds] if len(bounds) == 1 else bounds), _I64(1)][:3]
    return cgutils.make_anonymous_struct(
        builder, [cgutils.alloca_once_value(builder, start), stop, step]
    )


def _advance(context: Any, builder: Any, signature: Any, args: Any, result: Any) -> None:
    counter, stop, step = cgutils.unpack_tuple(builder, args[0], len(_FIELDS))
    value, rises = builder.load(counter), builder.icmp_signed(">", step, _I64(0))
    below, above = (builder.icmp_signed(test, value, stop) for test in "<>")
    result.set_valid(builder.select(rises, below, above))
    result.yield_(value)
    builder.store(builder.add(value, step, flags=["nsw"]), counter)


extending.lower_builtin(plain_range, types.VarArg(types.Any))(_start)
extending.lower_builtin("iternext", _Counter)(
    imputils.iternext_impl(imputils.RefType.UNTRACKED)(_advance)
)
