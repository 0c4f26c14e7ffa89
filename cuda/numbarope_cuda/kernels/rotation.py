"""Each token's cos and sin, computed or read from tables, and the rotation itself."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from numbarope_cuda.kernels.indexing import Index, locate, read
from numbarope_cuda.params import Angles, Indices, Positions, Sections, Strided
from numbarope_cuda.primitives import lanes
from numbarope_cuda.primitives.formats import vector_length
from numbarope_cuda.primitives.indexing import Vectors, distance_to, vectors_in
from numbarope_cuda.primitives.memory import filled, load, load_index
from numbarope_cuda.primitives.scalars import like
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values, fma, where

Started = tuple[Values, tuple[int, int]]
"""The frequencies, if angles are computed, and `load_position` of the first axis."""
CosSin = tuple[Values, Values]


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
def load_position(positions: Positions, axis: int, token: Token) -> tuple[int, int]:
    """The token's position on one axis, and its sequence's offset."""
    given = read_index(positions.given, axis, token) if positions.given.kind else token.number
    return given, read_index(positions.offsets, axis, token) if positions.offsets.kind else 0


@device_function
def total_position(positions: Positions, loaded: tuple[int, int]) -> tuple[int, bool]:
    """With whether it is in range."""
    (given, shift), offset = loaded, positions.offset
    total: Any = np.int64(np.uint64(given) + np.uint64(shift) + np.uint64(offset))
    # Unless it wrapped, the total's top 29 bits are the sum of the terms' and a small carry.
    carry = np.uint32((total >> 35) - (given >> 35) - (shift >> 35) - (offset >> 35))
    return total, (total >= positions.lowest) & (total <= positions.highest) & (carry <= 2)


@device_function
def lanes_on_axis(sections: Sections, axis: int, pairs: Vectors, length: int) -> int:
    """A bit for each of the thread's pairs that `axis` takes over from the axes before it."""
    edge, axes = sections.edges[axis], len(sections.edges)
    comb = mask = 0
    for lane in range(0, length, axes):
        comb |= 1 << lane
    for number in range(len(pairs)):
        first = pairs[number][0]
        before_edge = (1 << min(max(edge - first, 0), length)) - 1
        if sections.cycled:
            lead = np.uint32(axis - first + first * axes) % np.uint32(axes)  # Never negative.
            taken: int = before_edge & (comb << np.int64(lead))  # type: ignore[assignment]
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
    turns = load(angles.turns, pair_vectors(angles, member))
    return turns, load_position(angles.positions, 0, token)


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
def table_rows(cos: Strided, sin: Strided, index: Index, wanted: bool, pairs: Vectors) -> CosSin:
    return read(locate(cos, index, wanted), pairs), read(locate(sin, index, wanted), pairs)


@device_function
def angles_of(angles: Angles, started: Started, token: Token, member: int) -> CosSin:
    """Those of a rotating thread's pairs, or NaN for a token that is out of range."""
    turns, loaded = started
    position, in_range = total_position(angles.positions, loaded)
    pairs, length = pair_vectors(angles, member), vector_length(angles.turns.format)
    positions = filled(angles.turns, pairs, np.int32(position))  # One that is in range fits.
    if not angles.turns.present:
        index = 0, token.batch, position
        cos, sin = table_rows(angles.cos, angles.sin, index, in_range & token.active, pairs)

    for axis in range(1, len(angles.sections.edges)):
        loaded = load_position(angles.positions, axis, token)
        position, fits = total_position(angles.positions, loaded)
        taken = lanes_on_axis(angles.sections, axis, pairs, length)
        in_range &= fits
        if angles.turns.present:
            positions = where(taken, filled(angles.turns, pairs, np.int32(position)), positions)
        else:
            index = axis, token.batch, position
            rows = table_rows(angles.cos, angles.sin, index, fits & token.active, pairs)
            cos, sin = where(taken, rows[0], cos), where(taken, rows[1], sin)

    if angles.turns.present:
        cos, sin = cos_sin(turns * positions)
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
