"""How rows lie in memory and in vectors. All of this is compiled into a kernel."""

import enum
import itertools
from typing import NamedTuple

from numbarope._core.plan import ITEMSIZE
from numbarope_cpu.params import CACHE_LINE

# A lane adds this many terms in a row. Longer running sums would miss the error bound.
_BLOCK_VECTORS = 16


class Format(NamedTuple):
    """How an array's last axis is stored."""

    dtype: str
    dense: bool


class Order(enum.IntEnum):
    """Which columns a vector's lanes hold. Each order saves shuffles for one kind of data."""

    PLAIN = enum.auto()
    UNZIPPED = enum.auto()
    """The even columns and then the odd ones, for bfloat16."""
    CROSSED = enum.auto()
    """0 1 4 5 2 3 6 7 of every eight, which is how x86 splits interleaved pairs."""


class VectorLayout(NamedTuple):
    """How a row is cut into vectors."""

    arithmetic: str
    length: int
    lanes: int
    order: Order = Order.PLAIN

    @property
    def padded(self) -> int:
        """The length in whole vectors."""
        return -(-self.length // self.lanes) * self.lanes

    @property
    def block(self) -> int:
        """A row is summed in blocks of this many columns, which are then added pairwise."""
        return _BLOCK_VECTORS * self.lanes

    @property
    def blocks(self) -> int:
        return -(-self.length // self.block)

    @property
    def inv_length(self) -> float:
        return 1 / self.length


class Stored(NamedTuple):
    """The rows of one of the caller's arrays."""

    format: Format | None
    """None for an absent array, which reads as zeros."""
    layout: VectorLayout


class Segment(NamedTuple):
    """Some of a row's channels, from `start` on."""

    start: int
    layout: VectorLayout
    paired: bool = False
    """Whether a column is a pair of channels, and a load gives two vectors."""
    interleaved: bool = False


class Area(NamedTuple):
    """Rows of scratch, of the arithmetic type and padded to whole vectors."""

    layout: VectorLayout
    rows: int = 1
    offset: int = 0
    """In bytes, from the start of the thread's workspace."""

    @property
    def stride(self) -> int:
        return self.layout.padded * ITEMSIZE[self.layout.arithmetic]

    @property
    def end(self) -> int:
        return self.offset + -(-self.rows * self.stride // CACHE_LINE) * CACHE_LINE


def power_of_two_below(count: int) -> int:
    """The largest that is at most `count`."""
    return 1 << (count.bit_length() - 1)


def one_after_another(*areas: Area) -> list[Area]:
    return list(itertools.accumulate(areas, lambda last, area: area._replace(offset=last.end)))
