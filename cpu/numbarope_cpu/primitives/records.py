"""A kernel's params in place: a pointer to a named tuple, whose fields are loaded as they are used.

Passing the tuples themselves would make Numba copy dozens of fields in every call of a step.
"""

import typing
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.core.typing import templates

from numbarope_cpu.params import size_of
from numbarope_cpu.primitives.jit import intrinsic

_SCALARS = {int: types.int64, float: types.float64}


class RecordType(types.Type):  # type: ignore[misc]
    def __init__(self, record: type) -> None:
        self.fields = typing.get_type_hints(record)
        super().__init__(f"{record.__name__}*")

    def type_of(self, name: str) -> Any:
        field = self.fields[name]
        return _SCALARS.get(field) or RecordType(field)

    def offset_of(self, name: str) -> int:
        before = list(self.fields.values())[: list(self.fields).index(name)]
        return sum(map(size_of, before))


extending.register_model(RecordType)(
    lambda *given: extending.models.PrimitiveModel(*given, cgutils.voidptr_t)
)


@templates.infer_getattr
class _Fields(templates.AttributeTemplate):  # type: ignore[misc]
    key = RecordType

    def generic_resolve(self, record: RecordType, name: str) -> Any:
        return record.type_of(name) if name in record.fields else None


def _field(context: Any, builder: Any, record: RecordType, pointer: Any, name: str) -> Any:
    pointer, kind = (
        builder.gep(pointer, [ir.IntType(64)(record.offset_of(name))]),
        record.type_of(name),
    )
    if isinstance(kind, RecordType):
        return pointer
    value = builder.load(builder.bitcast(pointer, context.get_value_type(kind).as_pointer()))
    # No store of the kernel's can change it, so LLVM may keep it in a register.
    value.set_metadata("invariant.load", builder.module.add_metadata([]))
    return value


extending.lower_getattr_generic(RecordType)(_field)


@intrinsic[Any]
def record_at(typing: Any, address: Any, record: Any) -> Any:
    """`record` is a fixed named tuple class, whose fields are ints, floats and such tuples."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return RecordType(record.value)(types.int64, record), emit


@intrinsic[int]
def address_of(typing: Any, record: RecordType) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.ptrtoint(args[0], ir.IntType(64))

    return types.int64(record), emit
