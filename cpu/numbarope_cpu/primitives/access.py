"""IR that moves one vector of bits to or from memory: whole, as a tail, or element by element."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from numbarope_cpu.layouts import power_of_two_below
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

    def emit(count: int) -> None:
        pieces: list[_Piece] = []
        for extent, bits in zip(extents, vectors, strict=True):
            if extent.step is None:
                pieces += _pieces(builder, extent, bits, count)
            else:
                staging = cgutils.alloca_once_value(builder, bits)
                _each_element(builder, extent, staging, count, gather=False)
        if pieces:
            _store_pieces(builder, pieces, extents[0].alignment, streaming)

    _whole_or_tail(builder, extents[0], emit)


class _Piece(NamedTuple):
    bits: Any
    pointer: Any
    offset: int
    """In bytes, from the start of its extent."""


def _pieces(builder: Any, extent: Extent, bits: Any, count: int) -> Iterator[_Piece]:
    """Each has a power of two of lanes. LLVM would carry any other into a branch as scalars."""
    first = 0
    while first < count:
        lanes = min(extent.at_once, power_of_two_below(count - first))
        piece = shuffle(builder, bits, range(first, first + lanes))
        offset = first * extent.element.width // 8
        pointer = builder.gep(extent.pointer, [I64(offset)])
        yield _Piece(piece, builder.bitcast(pointer, piece.type.as_pointer()), offset)
        first += lanes


def _store_pieces(builder: Any, pieces: Sequence[_Piece], alignment: int, streaming: Any) -> None:
    def store_each() -> None:
        for bits, pointer, _ in pieces:
            builder.store(bits, pointer, align=1)

    def stream_each(alignment: int) -> None:
        """LLVM cuts each piece into stores of at most `alignment` bytes."""
        for bits, pointer, offset in pieces:
            instruction = builder.store(bits, pointer, align=math.gcd(alignment, offset))
            instruction.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))

    def stream_wide_or_narrow() -> None:
        with builder.if_else(_is(builder, streaming, STREAMED)) as (wide, narrow):
            with wide:
                stream_each(alignment)
            with narrow:
                stream_each(MIN_STREAMED_BYTES)

    if alignment < MIN_STREAMED_BYTES:
        store_each()
        return
    with builder.if_else(_is(builder, streaming, CACHED)) as (through_the_cache, past_it):
        with through_the_cache:
            store_each()
        with past_it:
            if alignment > MIN_STREAMED_BYTES:
                stream_wide_or_narrow()
            else:
                stream_each(alignment)


def _is(builder: Any, streaming: Any, kind: int) -> Any:
    return builder.icmp_signed("==", streaming, I64(kind))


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
