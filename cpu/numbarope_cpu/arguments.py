"""What a kernel receives, as named tuples of 8-byte fields, and their packing.

A kernel takes the address of a `Call`, which its job follows in memory.
"""

import ctypes
import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from numbarope._counts import Real
from numbarope._plan import ITEMSIZE, Field, HeadPlan, Operand, Part, Rotation, RowPlan

WORD, CACHE_LINE = 8, 64
ABSENT = 0
"""The address of an operand that a call does not have."""
INT32, UINT32, INT64 = range(3)
_INDEX_TYPES = {"int32": INT32, "uint32": UINT32, "int64": INT64}

PAST_CACHE_BYTES = 1 << 24
"""An array this large is taken to come from memory, and to leave the cache before it is read."""
# Fetching a wider row early evicts the current one. That only pays if it comes from memory.
_ROOMY_ROW_BYTES = 8192


class Call(NamedTuple):
    """What every kernel is told. It starts as a `crew.Work` does."""

    job: int
    """Packed as no crew. The kernel then fills in the address that follows this record."""
    units: int
    """Rows or tokens, or in a backward kernel shares of them, one for each partial gradient."""
    streaming: int
    offset: int
    eps: float
    weight_offset: float


class Strides(NamedTuple):
    outer: int
    middle: int
    inner: int
    step: int


class Array(NamedTuple):
    """An operand of up to four axes. Fewer are padded in front."""

    address: int
    strides: Strides
    index_type: int


class Axis(NamedTuple):
    """One row axis of a row job: its size, and each operand's stride along it."""

    size: int
    source: int
    target: int
    residual: int
    extra: int


class RowJob(NamedTuple):
    """Its axes follow it in memory, innermost first."""

    rows: int
    axes: int
    prefetches: int
    source: Array
    target: Array
    residual: Array
    extra: Array
    """Forward the sum, and backward the upstream gradient."""
    weight: Array
    partials: Array


class HeadPart(NamedTuple):
    heads: int
    source: Array
    target: Array
    upstream: Array
    partials: Array
    copied: int
    """Whether it is neither normalised nor turned."""
    block_size: int
    """0 unless the target is a paged cache."""
    along_tokens: int
    """Whether a run of rows is one head of many tokens, instead of one token's heads."""


class Angles(NamedTuple):
    axes: int
    positions: Array
    offsets: Array
    cos: Array
    """Or the frequencies, when the angles are computed."""
    sin: Array
    cos_scale: float
    sin_scale: float


class HeadJob(NamedTuple):
    """Its parts follow it in memory, and then each pair's position axis."""

    batch: int
    tokens: int
    parts: int
    q_weight: Array
    k_weight: Array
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


def row_job(plan: RowPlan) -> tuple[object, ...]:
    gradient = plan.gradient
    data = (plan.source, plan.target, plan.residual, gradient.upstream if gradient else plan.summed)
    *sizes, width = plan.source.shape
    axes = [
        Axis(size, *(operand.strides[axis] if operand else 0 for operand in data))
        for axis, size in enumerate(sizes)
    ]
    arrays = map(array_of, (*data, plan.weight, gradient.partials if gradient else None))
    rows, row_bytes = math.prod(sizes), width * ITEMSIZE[plan.source.dtype]
    prefetches = (row_bytes <= _ROOMY_ROW_BYTES) | (rows * row_bytes >= PAST_CACHE_BYTES)
    return RowJob(rows, len(axes), prefetches, *arrays), *reversed(axes)


def head_job(plan: HeadPlan) -> tuple[object, ...]:
    batch, tokens, _, _ = plan.parts[0].source.shape
    q_weight, k_weight, *_ = [array_of(part.weight) for part in plan.parts] + [array_of(None)]
    angles = _angles(plan.rotation)
    job = HeadJob(batch, tokens, len(plan.parts), q_weight, k_weight, array_of(plan.slots), angles)
    return job, *map(_head_part, plan.parts), *_axis_of_each_pair(plan.rotation)


def _head_part(part: Part) -> HeadPart:
    _, tokens, heads, _ = part.source.shape
    _, token_stride, head_stride, _ = map(abs, part.source.strides)
    upstream, partials, _ = part.gradient or (None, None, None)
    return HeadPart(
        heads=heads,
        source=array_of(part.source),
        target=array_of(part.target),
        upstream=array_of(upstream),
        partials=array_of(partials),
        copied=not (part.norm or part.rotate),
        block_size=part.target.shape[1] if part.paged else 0,
        # Follow the source through memory, unless that makes runs too short to fill a group.
        along_tokens=not part.paged and (tokens > 1) & ((head_stride > token_stride) | (heads < 4)),
    )


def _angles(rotation: Rotation | None) -> Angles:
    if rotation is None:
        absent = array_of(None)
        return Angles(0, absent, absent, absent, absent, 1.0, 1.0)
    return Angles(
        axes=len(rotation.sections),
        positions=array_of(rotation.positions),
        offsets=array_of(rotation.offsets),
        cos=array_of(rotation.turns or rotation.cos),
        sin=array_of(rotation.sin),
        cos_scale=rotation.scale,
        sin_scale=-rotation.scale if rotation.inverse else rotation.scale,
    )


def _axis_of_each_pair(rotation: Rotation | None) -> list[int]:
    if rotation is None:
        return []
    if not rotation.cycle_sections:
        return [axis for axis, size in enumerate(rotation.sections) for _ in range(size)]
    axes = [0] * rotation.pairs
    for axis, size in enumerate(rotation.sections):
        for pair in range(axis, rotation.pairs, len(rotation.sections))[:size]:
            axes[pair] = axis
    return axes


def array_of(operand: Operand | None) -> Array:
    if operand is None:
        return Array(ABSENT, Strides(0, 0, 0, 0), 0)
    strides = Strides(*(0, 0, 0, *operand.strides)[-4:])
    return Array(operand.address, strides, _INDEX_TYPES.get(operand.dtype, 0))


def fields_of(*records: object) -> list[Field]:
    return [("d" if isinstance(value, float | Real) else "q", value) for value in _flatten(records)]


def _flatten(record: object) -> Iterator[Any]:
    if isinstance(record, tuple):
        for field in record:
            yield from _flatten(field)
    else:
        yield record
