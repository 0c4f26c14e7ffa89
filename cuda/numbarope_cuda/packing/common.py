"""The pieces that the params of rows and of heads are both made of."""

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from numbarope._core import plan
from numbarope._core.plan import ITEMSIZE, Operand, arithmetic_of
from numbarope_cuda.params import (
    ALIGNMENT,
    Divisor,
    Fixed,
    Format,
    Interval,
    Line,
    Norm,
    Scale,
    Small,
    Strided,
    Team,
)
from numbarope_cuda.shapes import bits_for, teams_in
from numbarope_cuda.variants import thawed

T = TypeVar("T")

_PAIRS_SINCE = {
    "float16": (8, 0),
    "bfloat16": (8, 0),
    "float8_e4m3fn": (8, 9),
    "float8_e5m2": (8, 9),
}
"""The first architecture with an instruction that rounds two floats to each dtype."""

ZERO: Any = Fixed(0)
"""In the place of an int64 that the kernel does not use."""


def fixed(value: float) -> Any:
    """A flag, a bounded size or a float, to be compiled in."""
    return Fixed(value if isinstance(value, float) else Small(value))


def interval(start: int, stop: int) -> Interval:
    return Interval(fixed(start), fixed(stop))


def divisor(size: int) -> Divisor:
    """Granlund and Montgomery's rounded-up reciprocal. A GPU has no divide instruction."""
    shift = bits_for(size)
    # 2**(63 + shift) // size + 1 as an int64, by long division, so that no step needs more bits.
    high, rest = (1 << 31 + shift) // size, (1 << 31 + shift) % size
    return Divisor(size, (high - 2**32) * 2**32 + (rest << 32) // size + 1, shift)


BY_ONE = Divisor(*map(Fixed, divisor(1)))  # type: ignore[arg-type]


def all_aligned(operands: Iterable[Operand | None], lanes: int) -> bool:
    """Whether every vector of these arrays can move at once. It is one test of all their counts."""
    by_size: dict[int, list[int]] = {}
    for operand in filter(None, operands):
        if not operand.dense:
            return False
        size = min(lanes * ITEMSIZE[operand.dtype], ALIGNMENT)
        by_size.setdefault(size, []).extend((operand.address, *operand.strides[:-1]))
    excess = (functools.reduce(operator.or_, steps) % size for size, steps in by_size.items())
    return not sum(excess)


@dataclass(frozen=True)
class Layout:
    """What the arrays that a thread reads side by side have in common."""

    dtype: str
    """Of the data, and of any array that is absent."""
    lanes: int
    aligned: bool
    capability: tuple[int, int]

    def if_aligned(self, piece: T) -> T:
        """Sizes and options stay fixed, unless this kernel moves one element at a time."""
        return piece if self.aligned else thawed(piece)

    def format(self, dtype: str | None = None) -> Format:
        dtype = dtype or self.dtype
        native = dtype in _PAIRS_SINCE and self.capability >= _PAIRS_SINCE[dtype]
        return Format(dtype, arithmetic_of(self.dtype), self.lanes, self.aligned, native)

    def line(self, operand: Operand | None, absent_dtype: str | None = None) -> Line:
        if operand is None:
            return Line(self.format(absent_dtype), ZERO, ZERO, fixed(False))
        step = ZERO if self.aligned else operand.strides[-1]
        return Line(self.format(operand.dtype), operand.address, step, fixed(True))

    def strided(
        self, operand: Operand | None, rank: int, absent_dtype: str | None = None
    ) -> Strided:
        """Axes that the operand lacks come first."""
        strides = operand.strides[:-1] if operand else ()
        return Strided(self.line(operand, absent_dtype), (ZERO,) * (rank - len(strides)) + strides)

    def norm(self, options: plan.Norm, weighted: bool, width: int, team: int, block: int) -> Norm:
        teams = teams_in(block, team)
        team = block // teams
        norm = Norm(
            data=self.format(),
            team=Team(*map(fixed, (team, bits_for(team), teams))),
            inv_width=fixed(1 / width),
            eps=options.eps,
            weight_offset=options.weight_offset if weighted else fixed(1.0),
            round_before_weight=fixed(options.round_before_weight),
        )
        return self.if_aligned(norm)


def scale(given: plan.Scale | None) -> Scale:
    if isinstance(given, Operand):
        return Scale(fixed(True), fixed(1.0), fixed(True), given.address, given.strides[0])
    number = fixed(1.0) if given is None else given
    return Scale(fixed(given is not None), number, fixed(False), ZERO, ZERO)
