"""Where a thread finds its data.

A row kernel walks over ranges of evenly spaced rows. A head kernel takes tokens in tiles, and cuts
each part of a tile into short ranges of evenly spaced heads: some of one token's heads, or of one
head's tokens, whichever follows memory.
"""

from typing import NamedTuple

from numbarope_cpu.params import (
    INT32,
    INT64,
    WORD,
    Array,
    HeadParams,
    HeadPart,
    RowArray,
    RowParams,
    size_of,
)
from numbarope_cpu.primitives.fixed import fixed
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.records import address_of, record_at
from numbarope_cpu.primitives.rows import Place
from numbarope_cpu.primitives.scalars import read_int64, read_uint32
from numbarope_cpu.thread_group import Work

_ROW_ARRAY, _HEAD_PART = fixed(RowArray), fixed(HeadPart)
_ROW_PARAMS_SIZE, _ROW_ARRAY_SIZE = size_of(RowParams), size_of(RowArray)
_HEAD_PARAMS_SIZE, _HEAD_PART_SIZE = size_of(HeadParams), size_of(HeadPart)


class RowRange(NamedTuple):
    first: int
    length: int


class Tile(NamedTuple):
    batch: int
    token: int
    length: int


class HeadRange(NamedTuple):
    """Where its first head is, and how many it has."""

    batch: int
    token: int
    head: int
    length: int


@njit
def least(a: int, b: int) -> int:
    """Numba's own `min` would go through its full, slow pipeline."""
    return a if a < b else b


@njit
def most(a: int, b: int) -> int:
    return a if a > b else b


@njit
def locate(array: Array, outer: int, middle: int, inner: int) -> int:
    """The address of a row of `array`."""
    strides = array.strides
    return array.address + outer * strides.outer + middle * strides.middle + inner * strides.inner


@njit
def read_index(array: Array, middle: int, inner: int, column: int) -> int:
    address = locate(array, 0, middle, inner) + column * array.strides.step
    value = read_int64(address) if array.index_type == INT64 else read_uint32(address)
    return value << 32 >> 32 if array.index_type == INT32 else value


@njit
def split_range(work: Work, split: int, total: int) -> tuple[int, int]:
    """The rows or tokens of one split. They depend on shapes alone, not on threads."""
    return split * total // work.units, (split + 1) * total // work.units


@njit
def row_range(params: RowParams, first: int, last: int) -> RowRange:
    """As many of these rows as are evenly spaced."""
    inner = read_int64(address_of(params) + _ROW_PARAMS_SIZE)
    return RowRange(first, least(inner - first % inner, last - first))


@njit
def row_place(params: RowParams, offset: int, row: int) -> Place:
    """Where the rows from `row` on are, in the `RowArray` at `offset`."""
    sizes, start = address_of(params) + _ROW_PARAMS_SIZE, address_of(params) + offset
    array, strides = record_at(start, _ROW_ARRAY), start + _ROW_ARRAY_SIZE
    address, outermost = array.address, WORD * (params.axes - 1)
    for axis in range(0, outermost, WORD):
        size = read_int64(sizes + axis)
        address += row % size * read_int64(strides + axis)
        row //= size
    address += row * read_int64(strides + outermost)
    return address, read_int64(strides), array.step, array.streaming


@njit
def part_at(params: HeadParams, index: int) -> HeadPart:
    start = address_of(params) + _HEAD_PARAMS_SIZE
    part: HeadPart = record_at(start + index * _HEAD_PART_SIZE, _HEAD_PART)
    return part


@njit
def tile_at(params: HeadParams, first: int, last: int, longest: int) -> Tile:
    """From token `first` of the whole batch. A tile stays within one sequence."""
    batch, token = first // params.tokens, first % params.tokens
    length = least(least(params.tile, longest), least(params.tokens - token, last - first))
    return Tile(batch, token, length)


@njit
def empty_range(tile: Tile) -> HeadRange:
    """The one before a tile's first."""
    return HeadRange(tile.batch, tile.token, 0, 0)


@njit
def following(part: HeadPart, tile: Tile, heads: HeadRange, longest: int) -> HeadRange:
    """The next range, which may lie past the tile."""
    batch, token, head, length = heads
    if part.along_tokens:
        token, end = token + length, tile.token + tile.length
        if token == end:
            token, head = tile.token, head + 1
        return HeadRange(batch, token, head, least(longest, end - token))
    head += length
    if head == part.heads:
        token, head = token + 1, 0
    return HeadRange(batch, token, head, least(longest, part.heads - head))


@njit
def is_inside(part: HeadPart, tile: Tile, heads: HeadRange) -> bool:
    return heads.head < part.heads and heads.token < tile.token + tile.length


@njit
def token_and_head(part: HeadPart, tile: Tile, heads: HeadRange, row: int) -> tuple[int, int]:
    """Those of one row of a range. The token counts from the tile's first."""
    tokens = row * part.along_tokens  # Unlike a branch, this leaves even steps from row to row.
    return heads.token - tile.token + tokens, heads.head + row - tokens


@njit
def target_range(slots: Array, part: HeadPart, heads: HeadRange) -> HeadRange:
    """Where these heads go in the target. It is empty if their token is padding."""
    if not part.block_size:
        return heads
    slot = read_index(slots, 0, 0, heads.token)
    length = heads.length if slot >= 0 else 0
    return HeadRange(slot // part.block_size, slot % part.block_size, heads.head, length)


@njit
def head_place(part: HeadPart, array: Array, heads: HeadRange, streaming: int) -> Place:
    address, strides = locate(array, heads.batch, heads.token, heads.head), array.strides
    return address, strides.middle if part.along_tokens else strides.inner, strides.step, streaming


@njit
def place_of(array: Array) -> Place:
    return array.address, array.strides.inner, array.strides.step, 0
