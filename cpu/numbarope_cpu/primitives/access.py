"""IR that moves one vector of bits to or from memory: whole, as a tail, or element by element."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from numbarope_cpu.params import CACHE_LINE, CACHED, MIN_STREAMED_BYTES, STREAMED
from numbarope_cpu.primitives.vectors import I32, I64, shuffle


class Extent(NamedTuple):
    """`lanes` neighbouring elements of a row. Those past the row's end don't exist."""

    pointer: Any
    """To the first, in bytes."""
    step: Any
    """Bytes between elements, or None when they are adjacent."""
    element: Any
    lanes: int
    tail: int
    """How many elements the row's last extent has, if fewer than `lanes`. Otherwise 0."""
    is_whole: Any
    """False at run time in that last extent."""
    alignment: int
    """Of `pointer` and of the tail's bytes, whenever stores are `STREAMED`."""
    at_once: int
    """The lanes of one store. LLVM would spend an instruction on joining narrow registers."""


def load(builder: Any, extent: Extent) -> Any:
    """Lanes past the row's end read as zero."""
    result = cgutils.alloca_once(builder, ir.VectorType(extent.element, extent.lanes))

    def emit(count: int) -> None:
        vector = ir.VectorType(extent.element, count)
        if extent.step is None:
            pointer = builder.bitcast(extent.pointer, vector.as_pointer())
        else:
            pointer = cgutils.alloca_once(builder, vector)
            _each_element(builder, extent, pointer, count, gather=True)
        bits = builder.load(pointer, align=extent.element.width // 8)
        builder.store(shuffle(builder, bits, [min(i, count) for i in range(extent.lanes)]), result)

    _whole_or_tail(builder, extent, emit)
    return builder.load(result)


def store(builder: Any, extents: Sequence[Extent], vectors: Sequence[Any], streaming: Any) -> None:
    """The extents differ only in place. Lanes past the row's end are dropped.

    They share one test of `streaming` (see `RowsType`): with a branch between them, the second
    vector's operands would stay in registers, or spill, until the first is stored.
    """
    first = extents[0]

    def store_each(count: int, streamed_alignment: int) -> None:
        for extent, bits in zip(extents, vectors, strict=True):
            _store_one(builder, extent, shuffle(builder, bits, range(count)), streamed_alignment)

    def stream_each(count: int) -> None:
        if first.alignment == MIN_STREAMED_BYTES:
            store_each(count, MIN_STREAMED_BYTES)
            return
        with builder.if_else(_is(builder, streaming, STREAMED)) as (wide, narrow):
            with wide:
                store_each(count, first.alignment)
            with narrow:
                store_each(count, MIN_STREAMED_BYTES)

    def emit(count: int) -> None:
        if first.step is not None or first.alignment < MIN_STREAMED_BYTES:
            store_each(count, 0)
            return
        with builder.if_else(_is(builder, streaming, CACHED)) as (through_the_cache, past_it):
            with through_the_cache:
                store_each(count, 0)
            with past_it:
                stream_each(count)

    _whole_or_tail(builder, first, emit)


def _is(builder: Any, streaming: Any, kind: int) -> Any:
    return builder.icmp_signed("==", streaming, I64(kind))


def _store_one(builder: Any, extent: Extent, bits: Any, streamed_alignment: int) -> None:
    """With an alignment it streams, and LLVM cuts it into stores of at most that many bytes."""
    count, itemsize = bits.type.count, extent.element.width // 8
    if extent.step is not None:
        _each_element(
            builder, extent, cgutils.alloca_once_value(builder, bits), count, gather=False
        )
        return
    for first in range(0, count, extent.at_once):
        piece = shuffle(builder, bits, range(first, min(first + extent.at_once, count)))
        pointer = builder.gep(extent.pointer, [I64(first * itemsize)])
        pointer = builder.bitcast(pointer, piece.type.as_pointer())
        alignment = (
            math.gcd(streamed_alignment, first * itemsize) if streamed_alignment else itemsize
        )
        instruction = builder.store(piece, pointer, align=alignment)
        if streamed_alignment:
            instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def prefetch(builder: Any, pointer: Any, size: int) -> None:
    """Ask for the cache lines of so many bytes. An address outside any array is harmless."""
    kind = ir.FunctionType(ir.VoidType(), [pointer.type, I32, I32, I32])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    read, every_level, data = I32(0), I32(3), I32(1)
    with cgutils.for_range(builder, I64(-(-size // CACHE_LINE))) as loop:
        line = builder.gep(pointer, [builder.mul(loop.index, I64(CACHE_LINE))])
        builder.call(function, [line, read, every_level, data])


def _whole_or_tail(builder: Any, extent: Extent, emit: Callable[[int], None]) -> None:
    if not extent.tail:
        emit(extent.lanes)
        return
    with builder.if_else(extent.is_whole, likely=True) as (whole, tail):
        with whole:
            emit(extent.lanes)
        with tail:
            emit(extent.tail)


def _each_element(builder: Any, extent: Extent, staging: Any, count: int, gather: bool) -> None:
    """The scalar loop for odd strides, between the row and a vector on the stack."""
    elements = builder.bitcast(staging, extent.element.as_pointer())
    with cgutils.for_range(builder, I64(count)) as loop:
        staged = builder.gep(elements, [loop.index])
        stored = builder.gep(extent.pointer, [builder.mul(loop.index, extent.step)])
        stored = builder.bitcast(stored, elements.type)
        source, target = (stored, staged) if gather else (staged, stored)
        builder.store(builder.load(source), target)
