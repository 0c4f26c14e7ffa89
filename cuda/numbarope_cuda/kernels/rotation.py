"""Each token's cos and sin, computed or read from tables, and the rotation itself."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbarope_cuda.jobs import Angles, Indices
from numbarope_cuda.kernels.lines import locate, read
from numbarope_cuda.primitives import lanes
from numbarope_cuda.primitives.formats import vector_length
from numbarope_cuda.primitives.indexing import Vectors, distance_to, vectors_in
from numbarope_cuda.primitives.memory import filled, load, load_index
from numbarope_cuda.primitives.scalars import like
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values, fma, where

Position = tuple[int, bool]
"""With whether it is in range."""
Started = tuple[Values, Position]
"""The frequencies, if angles are computed, and the position on the first axis."""
Found = tuple[Values, Values, bool]
"""Cos, sin, and whether the position is in range."""


class Token(NamedTuple):
    batch: int
    number: int
    active: bool


@device_function
def read_index(indices: Indices, axis: int, token: Token) -> int:
    address = indices.address + distance_to((axis, token.batch, token.number), indices.strides)
    index: int = load_index(address, indices.kind, token.active)
    return index


@device_function
def load_position(angles: Angles, axis: int, token: Token) -> Position:
    given = read_index(angles.positions, axis, token) if angles.positions.kind else token.number
    shift = read_index(angles.offsets, axis, token) if angles.offsets.kind else 0
    total: Any = np.int64(np.uint64(given) + np.uint64(shift) + np.uint64(angles.offset))
    # Unless it wrapped, the total's top 29 bits are the sum of the terms' and a small carry.
    carry = np.uint32((total >> 35) - (given >> 35) - (shift >> 35) - (angles.offset >> 35))
    return total, (total >= angles.lowest) & (total <= angles.highest) & (carry <= 2)


@device_function
def lanes_on_axis(angles: Angles, axis: int, pairs: Vectors) -> int:
    """A bit for each of the thread's pairs that `axis` takes over from the axes before it."""
    edge, axes = angles.section_edges[axis], len(angles.section_edges)
    length = vector_length(angles.turns.format)
    comb = mask = 0
    for lane in range(0, length, axes):
        comb |= 1 << lane
    for number in range(len(pairs)):
        first = pairs[number][0]
        before_edge = (1 << min(max(edge - first, 0), length)) - 1
        if angles.cycle_sections:
            lead = np.uint32(axis - first + first * axes) % np.uint32(axes)  # Never negative.
            taken = before_edge & (comb << np.int64(lead))
        else:
            taken = before_edge ^ ((1 << length) - 1)
        mask |= taken << (number * length)
    return mask


@device_function
def pair_vectors(angles: Angles, member: int) -> Vectors:
    pairs: Vectors = vectors_in(angles.pairs, member * vector_length(angles.turns.format))
    return pairs


@device_function
def start_angles(angles: Angles, token: Token, member: int) -> Started:
    """The loads that need no other's result."""
    return load(angles.turns, pair_vectors(angles, member)), load_position(angles, 0, token)


@lanes.by_lane
def cos_sin(arithmetic: str) -> Callable[[int], tuple[float, float]]:
    real = np.dtype(arithmetic).type
    # Within an eighth of a turn, this many terms of Taylor's series leave under half an ulp, and
    # the top `bits` of the phase are finer than the arithmetic.
    terms, bits, whole = (9, 64, np.int64) if arithmetic == "float64" else (5, 32, np.int32)
    cos_terms, sin_terms = (
        tuple(real((-1) ** n / math.factorial(2 * n + odd)) for n in reversed(range(terms)))
        for odd in (0, 1)
    )
    radians, eighth = real(math.tau / 4 / 2**bits), np.uint64(1 << (bits - 3))

    @device_function
    def of_one(phase: int) -> tuple[float, float]:
        """Of an angle in 2⁻⁶⁴ turns: a number of quarter turns, and a small rest."""
        top = phase >> (64 - bits)
        ahead = whole(np.uint64(top) + eighth)  # Its top two bits are the nearest quarter.
        rest = real(whole(top << 2)) * radians
        square = rest * rest
        cos, sin = cos_terms[0], sin_terms[0]
        for term in range(1, terms):
            cos, sin = fma(cos, square, cos_terms[term]), fma(sin, square, sin_terms[term])
        sin *= rest
        if ahead & (1 << (bits - 2)):
            cos, sin = -sin, cos
        return (-cos, -sin) if ahead < 0 else (cos, sin)

    return of_one


@device_function
def computed_angles(angles: Angles, started: Started, token: Token, pairs: Vectors) -> Found:
    turns, (position, in_range) = started
    positions = filled(angles.turns, pairs, np.int32(position))  # One that is in range fits.
    for axis in range(1, len(angles.section_edges)):
        position, fits = load_position(angles, axis, token)
        on_axis = filled(angles.turns, pairs, np.int32(position))
        positions = where(lanes_on_axis(angles, axis, pairs), on_axis, positions)
        in_range &= fits
    cos, sin = cos_sin(turns * positions)
    return cos, sin, in_range


@device_function
def table_rows(angles: Angles, axis: int, place: Position, token: Token, pairs: Vectors) -> Found:
    position, fits = place
    index, wanted = (axis, token.batch, position), fits & token.active
    cos, sin = locate(angles.cos, index, wanted), locate(angles.sin, index, wanted)
    return read(cos, pairs), read(sin, pairs), fits


@device_function
def table_angles(angles: Angles, first: Position, token: Token, pairs: Vectors) -> Found:
    cos, sin, in_range = table_rows(angles, 0, first, token, pairs)
    for axis in range(1, len(angles.section_edges)):
        taken, position = lanes_on_axis(angles, axis, pairs), load_position(angles, axis, token)
        axis_cos, axis_sin, fits = table_rows(angles, axis, position, token, pairs)
        cos, sin = where(taken, axis_cos, cos), where(taken, axis_sin, sin)
        in_range &= fits
    return cos, sin, in_range


@device_function
def angles_of(angles: Angles, started: Started, token: Token, member: int) -> tuple[Values, Values]:
    """The cos and sin of a rotating thread's pairs, or NaN for a token that is out of range."""
    pairs = pair_vectors(angles, member)
    if angles.turns.present:
        cos, sin, in_range = computed_angles(angles, started, token, pairs)
    else:
        cos, sin, in_range = table_angles(angles, started[1], token, pairs)
    nan = like(angles.cos_scale, math.nan)
    return (
        cos * (angles.cos_scale if in_range else nan),
        sin * (angles.sin_scale if in_range else nan),
    )


@device_function
def rotate(values: Values, cos: Values, sin: Values, interleaved: int) -> Values:
    first, second = lanes.split_neighbours(values) if interleaved else lanes.split_halves(values)
    first, second = fma(first, cos, -(second * sin)), fma(second, cos, first * sin)
    return lanes.join_neighbours(first, second) if interleaved else lanes.join_halves(first, second)
