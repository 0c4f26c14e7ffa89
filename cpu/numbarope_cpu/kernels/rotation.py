"""Each token's cos and sin, computed or read from tables, and the rotation itself."""

import math

from numbarope_cpu.kernels.indexing import Tile, locate, place_of, read_index
from numbarope_cpu.params import Angles, Array
from numbarope_cpu.primitives.fixed import fixed
from numbarope_cpu.primitives.jit import njit
from numbarope_cpu.primitives.rows import Place, Rows, rows_at, window
from numbarope_cpu.primitives.vectors import (
    ByDtype,
    Vector,
    converted,
    filled,
    fma,
    polynomial,
    where,
)
from numbarope_cpu.variants import AngleVariant

CosSin = tuple[Vector, Vector]


def _series(odd: int) -> ByDtype:
    """Within an eighth of a turn, this many of Taylor's terms leave a tenth of an epsilon."""
    terms = [(-1) ** n / math.factorial(2 * n + odd) for n in range(9)]
    return fixed(ByDtype(float32=terms[:6], float64=terms))


_COS_SERIES, _SIN_SERIES, _INT32 = _series(0), _series(1), fixed("int32")
_RADIANS_PER_UNIT = math.tau / 2**64


@njit
def load_position(angles: Angles, axis: int, batch: int, token: int) -> int:
    position = token
    if angles.positions.address:
        position = read_index(angles.positions, axis, batch, token)
    if angles.offsets.address:
        position += read_index(angles.offsets, 0, 0, batch)
    return position + angles.offset


@njit
def cos_sin(phase: Vector, arithmetic: str) -> CosSin:
    """Of an angle in 2⁻⁶⁴ turns: a number of quarter turns, and a small rest."""
    # It is taken as two signed words, because few CPUs convert vectors of int64.
    high, low = converted((phase + 2**31) >> 32, _INT32), converted(phase, _INT32)
    quarters = (high + 2**29) >> 30
    high = converted(high - (quarters << 30), arithmetic)
    rest = fma(high, 2.0**32, converted(low, arithmetic)) * _RADIANS_PER_UNIT
    square = rest * rest
    cos, sin = polynomial(square, _COS_SERIES), rest * polynomial(square, _SIN_SERIES)
    cos, sin = where(quarters & 1, -sin, cos), where(quarters & 1, cos, sin)
    return where(quarters & 2, -cos, cos), where(quarters & 2, -sin, sin)


@njit
def table_row(table: Array, axis: int, batch: int, position: int) -> Place:
    return locate(table, axis, batch, position), 0, table.strides.step, 0


@njit
def angles_of(variant: AngleVariant, angles: Angles, batch: int, token: int, pair: int) -> CosSin:
    """Those of one vector of pairs. Each later axis takes over its own pairs from the first."""
    position = load_position(angles, 0, batch, token)
    if variant.tables:
        cos = rows_at(table_row(angles.cos, 0, batch, position), variant.cos_rows)[pair]
        sin = rows_at(table_row(angles.sin, 0, batch, position), variant.sin_rows)[pair]
    else:
        positions = filled(variant.turn_rows.layout, position)

    if variant.several_axes:
        pair_axes = rows_at((angles.pair_axes, 0, 0, 0), variant.axis_rows)
        for axis in range(1, angles.axes):
            position, taken = load_position(angles, axis, batch, token), pair_axes[pair] == axis
            if variant.tables:
                cos_row = rows_at(table_row(angles.cos, axis, batch, position), variant.cos_rows)
                sin_row = rows_at(table_row(angles.sin, axis, batch, position), variant.sin_rows)
                cos, sin = where(taken, cos_row[pair], cos), where(taken, sin_row[pair], sin)
            else:
                positions = where(taken, position, positions)

    if not variant.tables:
        # The product wraps, which drops the whole turns exactly.
        turns = rows_at(place_of(angles.cos), variant.turn_rows)[pair]
        cos, sin = cos_sin(turns * positions, variant.layout.arithmetic)
    return cos * angles.cos_scale, sin * angles.sin_scale


@njit
def fill_angles(variant: AngleVariant, angles: Angles, tile: Tile, rows: Rows) -> None:
    """Write a row of cos and a row of sin for each token, which then serve all its heads."""
    target = window(rows, variant.in_scratch)
    for token in range(tile.length):
        for pair in range(0, variant.layout.length, variant.layout.lanes):
            cos, sin = angles_of(variant, angles, tile.batch, tile.token + token, pair)
            target[2 * token, pair], target[2 * token + 1, pair] = cos, sin


@njit
def rotate(a: Vector, b: Vector, for_a: CosSin, for_b: CosSin) -> tuple[Vector, Vector]:
    """`for_a` is the cos and sin that multiply `a`. They may hold its gain, and so for `b`."""
    return fma(a, for_a[0], -(b * for_b[1])), fma(b, for_b[0], a * for_a[1])
