"""Arguments that are known when a kernel is compiled. They are its one way to have options.

A `Fixed` value lives in its Numba type, and takes no register. Before a step is typed, each
attribute of a fixed argument is replaced by its value, and each branch that such values decide is
dropped. Numbers become ordinary constants, and any other value is `Fixed` in its turn.
"""

import collections
import dataclasses
import hashlib
from typing import Any, TypeVar, cast

from numba import extending, types
from numba.core import imputils, ir, ir_utils
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.dispatcher import Dispatcher

T = TypeVar("T")

_UNKNOWN = object()


@dataclasses.dataclass(frozen=True)
class _Fixed:
    value: object


def fixed(value: T) -> T:
    """`value` as a global that kernels can pass on."""
    return cast("T", _Fixed(value))


class FixedType(types.Type):  # type: ignore[misc]
    def __init__(self, value: Any) -> None:
        self.value = value
        super().__init__(f"Fixed({value!r})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        """The whole value would make each symbol thousands of characters long."""
        return hashlib.sha256(self.name.encode()).hexdigest()[:16], ()


extending.typeof_impl.register(_Fixed)(lambda constant, _: FixedType(constant.value))
extending.register_model(FixedType)(lambda *given: extending.models.StructModel(*given, []))
imputils.lower_constant(FixedType)(lambda context, _, kind, __: context.get_constant_null(kind))


@register_pass(mutates_CFG=True, analysis_only=False)
class FoldFixed(FunctionPass):  # type: ignore[misc]
    _name = "numbarope_fold_fixed"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        function = state.func_ir
        assignments = collections.Counter(
            each.target.name
            for block in function.blocks.values()
            for each in block.find_insts(ir.Assign)
        )
        known: dict[str, Any] = {}
        # Numba numbers blocks in the order of the source, so a value is met before its uses.
        reached = {min(function.blocks)}
        for label, block in sorted(function.blocks.items()):
            if label not in reached:
                del function.blocks[label]
                continue
            for each in block.find_insts(ir.Assign):
                value = _value_of(each.value, known, state.args)
                if value is not _UNKNOWN and assignments[each.target.name] == 1:
                    known[each.target.name] = value
                if value is not _UNKNOWN and isinstance(each.value, ir.Expr):
                    each.value = ir.FreeVar(0, each.target.name, _constant(value), each.loc)
            last = block.terminator
            if isinstance(last, ir.Branch) and last.cond.name in known:
                taken = last.truebr if known[last.cond.name] else last.falsebr
                block.body[-1] = ir.Jump(taken, last.loc)
            reached.update(block.terminator.get_targets())
        _drop_unused_constants(function.blocks.values())
        function._definitions = ir_utils.build_definitions(function.blocks)
        return True


def _value_of(source: Any, known: dict[str, Any], argument_types: Any) -> Any:
    if isinstance(source, ir.Arg):
        kind = argument_types[source.index]
        return kind.value if isinstance(kind, FixedType) else _UNKNOWN
    if isinstance(source, ir.Var):
        return known.get(source.name, _UNKNOWN)
    if isinstance(source, ir.Const | ir.Global):
        is_plain = source.value is bool or isinstance(source.value, int | float | str | None)
        return source.value if is_plain else _UNKNOWN
    if not isinstance(source, ir.Expr) or any(v.name not in known for v in source.list_vars()):
        return _UNKNOWN
    match source.op:
        case "getattr":
            return getattr(known[source.value.name], source.attr)
        case "binop":
            return source.fn(known[source.lhs.name], known[source.rhs.name])
        case "unary":
            return source.fn(known[source.value.name])
        case "call" if known[source.func.name] is bool:
            return bool(known[source.args[0].name])
    return _UNKNOWN


def _constant(value: Any) -> Any:
    return value if isinstance(value, int | float | Dispatcher) else _Fixed(value)


def _drop_unused_constants(blocks: Any) -> None:
    """Each one would cost as much to compile as a step that does something."""
    used = {
        variable.name
        for block in blocks
        for each in block.body
        for variable in each.list_vars()
        if not isinstance(each, ir.Assign) or variable is not each.target
    }
    for block in blocks:
        block.body = [
            each
            for each in block.body
            if not isinstance(each, ir.Assign)
            or each.target.name in used
            or not isinstance(each.value, ir.FreeVar | ir.Const | ir.Global)
        ]
