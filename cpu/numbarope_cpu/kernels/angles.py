"""Each token's cos and sin, computed or looked up once and then shared by all its heads."""

import math
from typing import Any

from numbarope_cpu.arguments import ABSENT, WORD, Angles
from numbarope_cpu.kernels.calls import locate, read_index
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import rows_of
from numbarope_cpu.primitives.vectors import conversion_to, polynomial, where
from numbarope_cpu.variants import Format, Tiling

# Taylor terms that bring cos and sin within a tenth of an epsilon, up to an eighth of a turn.
_TERMS = {"float32": 6, "float64": 9}
_EIGHTH_TURN = 1 << 61
_RADIANS_PER_UNIT = math.tau / 2**64


@lru_cache
def angles_of(tables: tuple[Format, Format] | None, tiling: Tiling) -> Compiled:
    """Makes `fill_angles`, which writes one token's angles to a row each of `cos` and `sin`."""
    pairs, lanes = tiling.length, tiling.lanes
    integers = _integer_rows(tiling)
    cos_sin = _looked_up(tables, tiling) if tables else _computed(tiling)

    @njit
    def fill_angles(
        addresses: int,
        angles: Angles,
        pair_axes: int,
        offset: int,
        batch: int,
        token: int,
        cos: Any,
        sin: Any,
    ) -> None:
        axis_of_pair = integers(pair_axes, 0, WORD, False)
        if angles.offsets.address != ABSENT:
            offset += read_index(addresses, angles.offsets, 0, 0, batch)
        for axis in range(angles.axes):
            position = token
            if angles.positions.address != ABSENT:
                position = read_index(addresses, angles.positions, axis, batch, token)
            for pair in range(0, pairs, lanes):
                c, s = cos_sin(addresses, angles, axis, batch, offset + position, pair)
                c, s = c * angles.cos_scale, s * angles.sin_scale
                if axis:
                    elsewhere = axis_of_pair[0, pair] - axis
                    c, s = where(elsewhere, cos[0, pair], c), where(elsewhere, sin[0, pair], s)
                cos[0, pair], sin[0, pair] = c, s

    return fill_angles


def _integer_rows(tiling: Tiling) -> Compiled:
    return rows_of(Format("int64", dense=True), tiling._replace(arithmetic="int64"))


def _looked_up(tables: tuple[Format, Format], tiling: Tiling) -> Compiled:
    cos_rows, sin_rows = (rows_of(table, tiling) for table in tables)

    @njit
    def cos_sin(addresses: int, at: Angles, axis: int, batch: int, position: int, pair: int) -> Any:
        cos = cos_rows(locate(addresses, at.cos, axis, batch, position), 0, at.cos.strides.step, 0)
        sin = sin_rows(locate(addresses, at.sin, axis, batch, position), 0, at.sin.strides.step, 0)
        return cos[0, pair], sin[0, pair]

    return cos_sin


def _computed(tiling: Tiling) -> Compiled:
    integers, to_float = _integer_rows(tiling), conversion_to(tiling.arithmetic)
    terms = range(_TERMS[tiling.arithmetic])
    cos_series = polynomial([(-1) ** n / math.factorial(2 * n) for n in terms])
    sin_series = polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in terms])

    @njit
    def cos_sin(addresses: int, at: Angles, axis: int, batch: int, position: int, pair: int) -> Any:
        turns = integers(locate(addresses, at.cos, 0, 0, 0), 0, WORD, False)
        # The product wraps, which drops the whole turns exactly.
        phase = turns[0, pair] * position
        quadrant = (phase + _EIGHTH_TURN) >> 62
        x = to_float(phase - (quadrant << 62)) * _RADIANS_PER_UNIT
        c, s = cos_series(x * x), x * sin_series(x * x)
        c, s = where(quadrant & 1, -s, c), where(quadrant & 1, c, s)
        return where(quadrant & 2, -c, c), where(quadrant & 2, -s, s)

    return cos_sin
