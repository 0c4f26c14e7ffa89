"""What a kernel receives, as named tuples of 8-byte fields, and their packing."""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbarope._core.plan import Field
from numbarope._core.symbolic import SymFloat
from numbarope_cpu.thread_group import Work

WORD, CACHE_LINE = 8, 64
MIN_STREAMED_BYTES = 16
"""The narrowest streaming store."""
CACHED, STREAMED, STREAMED_NARROW = range(3)
"""How results are stored. Narrow streaming is for arrays that don't start on a cache line."""
INT32, UINT32, INT64 = range(3)
INDEX_TYPES = {"int32": INT32, "uint32": UINT32, "int64": INT64}


class Strides(NamedTuple):
    outer: int
    middle: int
    inner: int
    step: int


class Array(NamedTuple):
    """An operand of up to four axes. Fewer are padded in front. An absent one has address 0."""

    address: int
    strides: Strides
    index_type: int


class Scale(NamedTuple):
    number: float
    address: int
    """Of float32 scales to use instead, or 0."""
    stride: int


class RowArray(NamedTuple):
    """Its stride along each row axis follows it in memory, innermost first."""

    address: int
    step: int
    streaming: int


class RowParams(NamedTuple):
    """The size of each row axis follows it in memory, innermost first, and then its arrays."""

    work: Work
    rows: int
    axes: int
    groups: int
    split_stride: int
    """The bytes from one split's partial weight gradient to the next, or 0 if none is wanted."""
    widens_gain: int
    """Whether to convert the weight once, before the rows, if the variant can."""
    eps: float
    weight_offset: float
    x_scale: float
    scale: Scale
    # Each of these is how many bytes after the start of the params a `RowArray` lies.
    source: int
    residual: int
    gate: int
    upstream: int
    target: int
    summed: int
    gate_gradient: int
    weight: int
    x_weight: int
    partials: int
    scales: int


class HeadPart(NamedTuple):
    variant: int
    """Its index in `HeadVariant.parts`."""
    heads: int
    source: Array
    target: Array
    weight: Array
    weight_offset: float
    upstream: Array
    partials: Array
    scale: Scale
    block_size: int
    """0 unless the target is a paged cache."""
    along_tokens: int
    """Whether a range of heads is one head of many tokens, instead of one token's heads."""
    streaming: int
    prefetches: int


class Angles(NamedTuple):
    axes: int
    pair_axes: int
    """With several axes, the address of each pair's axis, as int32."""
    offset: int
    positions: Array
    offsets: Array
    cos: Array
    """Or the frequencies, when the angles are computed."""
    sin: Array
    cos_scale: float
    sin_scale: float


class HeadParams(NamedTuple):
    """Its parts follow it in memory."""

    work: Work
    batch: int
    tokens: int
    parts: int
    tile: int
    """How many tokens a tile has, at most."""
    eps: float
    slots: Array
    angles: Angles


class HostMemory:
    """Bytes at a fixed address."""

    def __init__(self, data: bytes) -> None:
        self._memory = ctypes.create_string_buffer(len(data) + CACHE_LINE)
        self.address = -(-ctypes.addressof(self._memory) // CACHE_LINE) * CACHE_LINE
        ctypes.memmove(self.address, data, len(data))


def format_of(record: Any) -> str:
    """The `struct` format of a record's type."""
    if record in (int, float):
        return "d" if record is float else "q"
    return "".join(map(format_of, record.__annotations__.values()))


def size_of(record: Any) -> int:
    return struct.calcsize(format_of(record))


def fields_of(*records: object) -> list[Field]:
    return [
        ("d" if isinstance(value, float | SymFloat) else "q", value) for value in _flatten(records)
    ]


def _flatten(record: object) -> Iterator[Any]:
    if isinstance(record, tuple):
        for field in record:
            yield from _flatten(field)
    else:
        yield record
