"""A token's cos and sin, computed or looked up once for all its heads, and the rotation by them."""

import math
from typing import Any

from numbarope_cpu.arguments import Angles
from numbarope_cpu.kernels.calls import locate, read_index
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.rows import rows_of
from numbarope_cpu.primitives.vectors import conversion_to, filled, fma, polynomial, where
from numbarope_cpu.variants import Cut, Format

# Taylor terms that bring cos and sin within a tenth of an epsilon, up to an eighth of a turn.
_TERMS = {"float32": 6, "float64": 9}
_RADIANS_PER_UNIT = math.tau / 2**64


@njit
def load_position(angles: Angles, axis: int, batch: int, token: int) -> int:
    position = token
    if angles.positions.address:
        position = read_index(angles.positions, axis, batch, token)
    if angles.offsets.address:
        position += read_index(angles.offsets, 0, 0, batch)
    return position + angles.offset


@lru_cache
def cos_sin_of(arithmetic: str) -> Compiled:
    low_word, to_float, terms = (
        conversion_to("int32"),
        conversion_to(arithmetic),
        _TERMS[arithmetic],
    )
    cos_series = polynomial([(-1) ** n / math.factorial(2 * n) for n in range(terms)])
    sin_series = polynomial([(-1) ** n / math.factorial(2 * n + 1) for n in range(terms)])

    @njit
    def cos_sin(phase: Any) -> tuple[Any, Any]:
        """Of a phase in 2⁻⁶⁴ turns, taken as two signed words: few CPUs convert int64 vectors."""
        high, low = low_word((phase + 2**31) >> 32), low_word(phase)
        quadrant = (high + 2**29) >> 30
        x = fma(to_float(high - (quadrant << 30)), 2.0**32, to_float(low)) * _RADIANS_PER_UNIT
        c, s = cos_series(x * x), x * sin_series(x * x)
        c, s = where(quadrant & 1, -s, c), where(quadrant & 1, c, s)
        return where(quadrant & 2, -c, c), where(quadrant & 2, -s, s)

    return cos_sin


@njit
def rotate(a: Any, b: Any, for_a: tuple[Any, Any], for_b: tuple[Any, Any]) -> tuple[Any, Any]:
    """`for_a` is `(cos, sin)` and `for_b` is `(sin, cos)`, each perhaps times the gains."""
    return fma(a, for_a[0], -(b * for_a[1])), fma(b, for_b[1], a * for_b[0])


@lru_cache
def angles_of(tables: tuple[Format, Format] | None, cut: Cut) -> Compiled:
    """Makes `fill_angles`, which writes one token's cos and then its sin to a row of `target`."""
    pairs, lanes, second = cut.length, cut.lanes, cut.padded
    axis_rows = rows_of(Format("int32", dense=True), cut._replace(arithmetic="int32"))
    angles_at = _looked_up(tables, cut) if tables else _computed(cut)

    @njit
    def fill_angles(angles: Angles, batch: int, token: int, target: Any, row: int) -> None:
        pair_axes = axis_rows((angles.pair_axes, 0, 0, 0))
        for pair in range(0, pairs, lanes):
            cos, sin = angles_at(angles, pair_axes, batch, token, pair)
            target[row, pair] = cos * angles.cos_scale
            target[row, second + pair] = sin * angles.sin_scale

    return fill_angles


def _looked_up(tables: tuple[Format, Format], cut: Cut) -> Compiled:
    cos_rows, sin_rows = (rows_of(table, cut) for table in tables)

    @njit
    def look_up(angles: Angles, axis: int, batch: int, token: int, pair: int) -> tuple[Any, Any]:
        position, cos, sin = load_position(angles, axis, batch, token), angles.cos, angles.sin
        cos_row = cos_rows((locate(cos, axis, batch, position), 0, cos.strides.step, 0))
        sin_row = sin_rows((locate(sin, axis, batch, position), 0, sin.strides.step, 0))
        return cos_row[0, pair], sin_row[0, pair]

    @njit
    def angles_at(angles: Angles, pair_axes: Any, batch: int, token: int, pair: int) -> Any:
        cos, sin = look_up(angles, 0, batch, token, pair)
        for axis in range(1, angles.axes):
            (c, s), here = look_up(angles, axis, batch, token, pair), pair_axes[0, pair] == axis
            cos, sin = where(here, c, cos), where(here, s, sin)
        return cos, sin

    return angles_at


def _computed(cut: Cut) -> Compiled:
    turn_rows = rows_of(Format("int64", dense=True), cut._replace(arithmetic="int64"))
    everywhere, cos_sin = filled("int64", cut.lanes), cos_sin_of(cut.arithmetic)

    @njit
    def angles_at(angles: Angles, pair_axes: Any, batch: int, token: int, pair: int) -> Any:
        positions = everywhere(load_position(angles, 0, batch, token))
        for axis in range(1, angles.axes):
            position = load_position(angles, axis, batch, token)
            positions = where(pair_axes[0, pair] == axis, position, positions)
        # The product wraps, which drops the whole turns exactly.
        return cos_sin(turn_rows((angles.cos.address, 0, 0, 0))[0, pair] * positions)

    return angles_at
