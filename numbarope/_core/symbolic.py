"""Integers that record what is done with them, so that one plan serves every token count.

A call is planned once, with a `SymInt` in place of each number that the next call may change: batch
sizes, token counts, strides, addresses and the offset. Arithmetic on one is recorded as a step.
An `if` on one takes the branch that this call's value gives, and records a *guard* that later calls
take it too. `int(count)` guards that they have the same value. The steps are then replayed for
each call, by Python or by the compiled entry, so that no check or launch shape is written twice.

Code that may meet a SymInt is annotated with `int`, and works on plain ints as well. To choose
without splitting the plan it uses `where`, `least` and `most`, and joins tests with `&` and `|`.
"""

import enum
import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple


class Opcode(enum.IntEnum):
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
    GUARD = enum.auto()
    """The plan does not serve a call in which the operands differ."""
    LOWEST_ENTRY = enum.auto()
    """Of a host index array that is not empty."""
    HIGHEST_ENTRY = enum.auto()


ARITHMETIC: dict[Opcode, Callable[[int, int], int]] = {
    **{op: getattr(operator, f"__{op.name.lower()}__") for op in Opcode if op < Opcode.MIN},
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.BIT_LENGTH: lambda value, _: value.bit_length(),
}
_COMPARISONS = (Opcode.EQ, Opcode.NE, Opcode.LT, Opcode.LE)
_COMMUTATIVE = (
    Opcode.ADD,
    Opcode.MUL,
    Opcode.AND,
    Opcode.OR,
    Opcode.EQ,
    Opcode.NE,
    Opcode.MIN,
    Opcode.MAX,
)


class Step(NamedTuple):
    op: Opcode
    result: "SymInt"
    first: "SymInt | int"
    second: "SymInt | int"


class Trace:
    """The steps that one call's planning took."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._seen: dict[object, SymInt] = {}

    def record(self, op: Opcode, first: Any, second: Any, value: int) -> "SymInt":
        """The step's result, which is `value` in this call. No step is recorded twice."""
        key = (op, _identity(first), _identity(second))
        if key not in self._seen:
            result = self._seen[key] = SymInt(self, value)
            result.step = Step(op, result, first, second)
            self.steps.append(result.step)
        return self._seen[key]

    def guard(self, count: "SymInt", other: "SymInt | int") -> None:
        """Serve only calls in which the two are equal. Later steps use `other` for both."""
        first, second = resolved(count), resolved(other)
        if not isinstance(first, SymInt):
            first, second = second, first
        if isinstance(first, SymInt) and first is not second:
            self.record(Opcode.GUARD, first, second, 0)
            first.same_as = second


def _method(op: Opcode, swapped: bool = False) -> Callable[["SymInt", Any], Any]:
    def method(self: "SymInt", other: Any) -> Any:
        if not isinstance(other, int | SymInt):
            return NotImplemented
        return _apply(op, other, self) if swapped else _apply(op, self, other)

    return method


class SymInt:
    """An integer that has `value` in the call being planned, and is read anew in later ones."""

    __slots__ = ("same_as", "step", "trace", "value")

    def __init__(self, trace: Trace, value: Any) -> None:
        self.trace, self.value = trace, value
        self.step: Step | None = None
        self.same_as: SymInt | int | None = None

    __add__ = __radd__ = _method(Opcode.ADD)
    __mul__ = __rmul__ = _method(Opcode.MUL)
    __and__ = __rand__ = _method(Opcode.AND)
    __or__ = __ror__ = _method(Opcode.OR)
    __sub__, __rsub__ = _method(Opcode.SUB), _method(Opcode.SUB, swapped=True)
    __floordiv__, __rfloordiv__ = _method(Opcode.FLOORDIV), _method(Opcode.FLOORDIV, swapped=True)
    __mod__, __rmod__ = _method(Opcode.MOD), _method(Opcode.MOD, swapped=True)
    __lshift__, __rlshift__ = _method(Opcode.LSHIFT), _method(Opcode.LSHIFT, swapped=True)
    __rshift__, __rrshift__ = _method(Opcode.RSHIFT), _method(Opcode.RSHIFT, swapped=True)
    __lt__, __gt__ = _method(Opcode.LT), _method(Opcode.LT, swapped=True)
    __le__, __ge__ = _method(Opcode.LE), _method(Opcode.LE, swapped=True)
    __eq__, __ne__ = _method(Opcode.EQ), _method(Opcode.NE)
    __hash__ = object.__hash__

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return _apply(Opcode.MAX, self, -self)

    def bit_length(self) -> Any:
        return _apply(Opcode.BIT_LENGTH, self, 0)

    def __bool__(self) -> bool:
        test = self if self.step and self.step.op in _COMPARISONS else self != 0
        test = resolved(test)
        if isinstance(test, SymInt):
            assert test.step
            op, _, first, second = test.step
            if op == (Opcode.EQ if test.value else Opcode.NE) and isinstance(first, SymInt):
                self.trace.guard(first, second)
                test.same_as = test.value
            else:
                self.trace.guard(test, test.value)
        return bool(self.value)

    def __index__(self) -> int:
        self.trace.guard(self, self.value)
        return int(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)


class SymFloat:
    """A float that is read anew in each call, such as `eps`. It can only be passed to a kernel."""

    def __init__(self, value: float) -> None:
        self.value = value


def where(condition: int, if_true: int, if_false: int) -> int:
    """`if_true if condition else if_false`, for a comparison. Both are always worked out."""
    if resolved(if_true) is resolved(if_false):
        return if_true
    return condition * if_true + (condition == 0) * if_false


def least(*counts: int) -> int:
    found: int = functools.reduce(functools.partial(_apply, Opcode.MIN), counts)
    return found


def most(*counts: int) -> int:
    found: int = functools.reduce(functools.partial(_apply, Opcode.MAX), counts)
    return found


def hint(count: Any) -> Any:
    """This call's value, with nothing recorded: only for choices that are right either way."""
    return count.value if isinstance(count, SymInt | SymFloat) else count


def _apply(op: Opcode, first: Any, second: Any) -> Any:
    first, second = resolved(first), resolved(second)
    value = int(ARITHMETIC[op](hint(first), hint(second)))
    if not isinstance(first, SymInt):
        if not isinstance(second, SymInt):
            return value
        if op in _COMMUTATIVE:
            first, second = second, first
    if (simpler := _simplified(op, first, second, value)) is not None:
        return simpler
    trace = first.trace if isinstance(first, SymInt) else second.trace
    return resolved(trace.record(op, first, second, value))


def _simplified(op: Opcode, first: Any, second: Any, value: int) -> Any:
    """The result of a step that needs no recording, or None."""
    if first is second:
        if op in (Opcode.AND, Opcode.OR, Opcode.MIN, Opcode.MAX):
            return first
        return value if op == Opcode.SUB or op in _COMPARISONS else None
    if isinstance(second, SymInt):
        return None
    if second == 0 and op in (Opcode.ADD, Opcode.SUB, Opcode.OR, Opcode.LSHIFT, Opcode.RSHIFT):
        return first
    if second == 1 and op in (Opcode.MUL, Opcode.FLOORDIV):
        return first
    if (
        second == 1
        and op in (Opcode.AND, Opcode.OR)
        and first.step
        and first.step.op in _COMPARISONS
    ):
        return first if op == Opcode.AND else 1
    if (second == 0 and op in (Opcode.MUL, Opcode.AND)) or (second == 1 and op == Opcode.MOD):
        return 0
    if op == Opcode.MOD and second > 0 and not second & (second - 1):
        return first & (second - 1)
    return None


def resolved(count: Any) -> Any:
    """The simplest thing that `count` is known to equal: an earlier SymInt, or a plain int."""
    while isinstance(count, SymInt) and count.same_as is not None:
        count = count.same_as
    return count


def _identity(operand: Any) -> object:
    """A key that compares without recording a step."""
    return (id(operand),) if isinstance(operand, SymInt) else operand
