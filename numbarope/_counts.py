"""Integers that record what is done with them, so that one plan serves every token count.

A call is planned once, with a `Count` in place of each number that the next call may change: batch
sizes, token counts, strides, addresses and the offset. Arithmetic on a Count is recorded as a step.
An `if` on one takes the branch that this call's value gives, and records that later calls must take
it too; `int(count)` records that they must have the same value. The steps are then replayed for
each call, by Python or by the compiled entry, so that no check or launch shape is written twice.

Code that may meet a Count is annotated with `int`, and works on plain ints as well. To choose
without splitting the plan it uses `where`, `least` and `most`, and joins tests with `&` and `|`.
"""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class Op(enum.IntEnum):
    """What a step does with its two operands. Each means what it does in Python."""

    ADD = 0
    SUB = enum.auto()
    MUL = enum.auto()
    FLOORDIV = enum.auto()
    MOD = enum.auto()
    LSHIFT = enum.auto()
    RSHIFT = enum.auto()
    AND = enum.auto()
    OR = enum.auto()
    EQ = enum.auto()
    NE = enum.auto()
    LT = enum.auto()
    LE = enum.auto()
    MIN = enum.auto()
    MAX = enum.auto()
    BIT_LENGTH = enum.auto()
    REQUIRE = enum.auto()
    """The plan does not serve a call in which the operands differ."""
    LOWEST_ENTRY = enum.auto()
    """Of a host index array that is not empty."""
    HIGHEST_ENTRY = enum.auto()


ARITHMETIC: dict[Op, Callable[[int, int], int]] = {
    **{op: getattr(operator, f"__{op.name.lower()}__") for op in Op if op < Op.MIN},
    Op.MIN: min,
    Op.MAX: max,
    Op.BIT_LENGTH: lambda value, _: value.bit_length(),
}
_COMPARISONS = (Op.EQ, Op.NE, Op.LT, Op.LE)
_COMMUTATIVE = (Op.ADD, Op.MUL, Op.AND, Op.OR, Op.EQ, Op.NE, Op.MIN, Op.MAX)


class Step(NamedTuple):
    op: Op
    result: "Count"
    first: "Count | int"
    second: "Count | int"


class Trace:
    """The steps that one call's planning took."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._seen: dict[object, Count] = {}

    def record(self, op: Op, first: Any, second: Any, value: int) -> "Count":
        """The step's result, which is `value` in this call. No step is recorded twice."""
        key = (op, _identity(first), _identity(second))
        if key not in self._seen:
            result = self._seen[key] = Count(self, value)
            result.step = Step(op, result, first, second)
            self.steps.append(result.step)
        return self._seen[key]

    def require(self, count: "Count", other: "Count | int") -> None:
        """Serve only calls in which the two are equal. Later steps use `other` for both."""
        first, second = resolved(count), resolved(other)
        if not isinstance(first, Count):
            first, second = second, first
        if isinstance(first, Count) and first is not second:
            self.record(Op.REQUIRE, first, second, 0)
            first.same_as = second


def _method(op: Op, swapped: bool = False) -> Callable[["Count", Any], Any]:
    def method(self: "Count", other: Any) -> Any:
        if not isinstance(other, int | Count):
            return NotImplemented
        return _apply(op, other, self) if swapped else _apply(op, self, other)

    return method


class Count:
    """An integer that has `value` in the call being planned, and is read anew in later ones."""

    __slots__ = ("same_as", "step", "trace", "value")

    def __init__(self, trace: Trace, value: Any) -> None:
        self.trace, self.value = trace, value
        self.step: Step | None = None
        self.same_as: Count | int | None = None

    __add__ = __radd__ = _method(Op.ADD)
    __mul__ = __rmul__ = _method(Op.MUL)
    __and__ = __rand__ = _method(Op.AND)
    __or__ = __ror__ = _method(Op.OR)
    __sub__, __rsub__ = _method(Op.SUB), _method(Op.SUB, swapped=True)
    __floordiv__, __rfloordiv__ = _method(Op.FLOORDIV), _method(Op.FLOORDIV, swapped=True)
    __mod__, __rmod__ = _method(Op.MOD), _method(Op.MOD, swapped=True)
    __lshift__, __rlshift__ = _method(Op.LSHIFT), _method(Op.LSHIFT, swapped=True)
    __rshift__, __rrshift__ = _method(Op.RSHIFT), _method(Op.RSHIFT, swapped=True)
    __lt__, __gt__ = _method(Op.LT), _method(Op.LT, swapped=True)
    __le__, __ge__ = _method(Op.LE), _method(Op.LE, swapped=True)
    __eq__, __ne__ = _method(Op.EQ), _method(Op.NE)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _apply(Op.MAX, self, -self)

    def bit_length(self) -> Any:
        return _apply(Op.BIT_LENGTH, self, 0)

    def __bool__(self) -> bool:
        test = self if self.step and self.step.op in _COMPARISONS else self != 0
        test = resolved(test)
        if isinstance(test, Count):
            assert test.step
            op, _, first, second = test.step
            if op == (Op.EQ if test.value else Op.NE) and isinstance(first, Count):
                self.trace.require(first, second)
                test.same_as = test.value
            else:
                self.trace.require(test, test.value)
        return bool(self.value)

    def __index__(self) -> int:
        self.trace.require(self, self.value)
        return int(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


class Real:
    """A float that is read anew in each call, such as `eps`. It can only be passed to a kernel."""

    def __init__(self, value: float) -> None:
        self.value = value


def where(condition: int, if_true: int, if_false: int) -> int:
    """`if_true if condition else if_false`, for a comparison. Both are always worked out."""
    if resolved(if_true) is resolved(if_false):
        return if_true
    return condition * if_true + (condition == 0) * if_false


def least(*counts: int) -> int:
    found: int = functools.reduce(functools.partial(_apply, Op.MIN), counts)
    return found


def most(*counts: int) -> int:
    found: int = functools.reduce(functools.partial(_apply, Op.MAX), counts)
    return found


def peek(count: Any) -> Any:
    """This call's value, with nothing recorded: only for choices that are right either way."""
    return count.value if isinstance(count, Count | Real) else count


def _apply(op: Op, first: Any, second: Any) -> Any:
    first, second = resolved(first), resolved(second)
    value = int(ARITHMETIC[op](peek(first), peek(second)))
    if not isinstance(first, Count):
        if not isinstance(second, Count):
            return value
        if op in _COMMUTATIVE:
            first, second = second, first
    if (simpler := _simplified(op, first, second, value)) is not None:
        return simpler
    trace = first.trace if isinstance(first, Count) else second.trace
    return resolved(trace.record(op, first, second, value))


def _simplified(op: Op, first: Any, second: Any, value: int) -> Any:
    """The result of a step that needs no recording, or None."""
    if first is second:
        if op in (Op.AND, Op.OR, Op.MIN, Op.MAX):
            return first
        return value if op == Op.SUB or op in _COMPARISONS else None
    if isinstance(second, Count):
        return None
    if second == 0 and op in (Op.ADD, Op.SUB, Op.OR, Op.LSHIFT, Op.RSHIFT):
        return first
    if second == 1 and op in (Op.MUL, Op.FLOORDIV):
        return first
    if second == 1 and op in (Op.AND, Op.OR) and first.step and first.step.op in _COMPARISONS:
        return first if op == Op.AND else 1
    if (second == 0 and op in (Op.MUL, Op.AND)) or (second == 1 and op == Op.MOD):
        return 0
    if op == Op.MOD and second > 0 and not second & (second - 1):
        return first & (second - 1)
    return None


def resolved(count: Any) -> Any:
    """The simplest thing that `count` is known to equal: an earlier Count, or a plain int."""
    while isinstance(count, Count) and count.same_as is not None:
        count = count.same_as
    return count


def _identity(operand: Any) -> object:
    """A key that compares without recording a step."""
    return (id(operand),) if isinstance(operand, Count) else operand
