"""The ops on heads."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbarope._arrays import to_numpy
from numbarope._rotary import Rotary
from numbarope.reference._numbers import Exact, as_arithmetic, exact
from numbarope.reference._rows import normalize


def rope(
    x: Any,
    rotary: Rotary,
    *,
    layout: str,
    positions: Any = None,
    offset: Any = 0,
    out_layout: str | None = None,
    inverse: bool = False,
) -> Exact:
    """Rotate each pair `(a, b)` to `(a·cos − b·sin, b·cos + a·sin)`."""
    return rotate(exact(x), x, rotary, layout, positions, offset, out_layout, inverse)


def rope_qk(
    q: Any,
    k: Any,
    rotary: Rotary,
    *,
    layout: str,
    positions: Any = None,
    offset: Any = 0,
    out_layout: str | None = None,
    inverse: bool = False,
) -> tuple[Exact, Exact]:
    """`rope` of both."""
    place = dict(layout=layout, positions=positions, offset=offset, out_layout=out_layout)
    return rope(q, rotary, **place, inverse=inverse), rope(k, rotary, **place, inverse=inverse)


def rms_norm_rope(
    x: Any,
    weight: Any,
    rotary: Rotary,
    *,
    layout: str,
    positions: Any = None,
    offset: Any = 0,
    out_layout: str | None = None,
    across_heads: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Exact:
    """`rms_norm` over each head or across them all, then `rope`, with no rounding between them."""
    norm = eps, weight_offset, round_before_weight
    normalized = normalize_heads(x, weight, layout, across_heads, *norm)
    return rotate(normalized, x, rotary, layout, positions, offset, out_layout)


def rms_norm_rope_qk(
    q: Any,
    k: Any,
    q_weight: Any,
    k_weight: Any,
    rotary: Rotary,
    *,
    layout: str,
    positions: Any = None,
    offset: Any = 0,
    out_layout: str | None = None,
    across_heads: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Exact]:
    """`rms_norm_rope` of both."""
    options = dict(layout=layout, positions=positions, offset=offset, out_layout=out_layout)
    options |= dict(across_heads=across_heads)
    options |= dict(eps=eps, weight_offset=weight_offset, round_before_weight=round_before_weight)
    return (
        rms_norm_rope(q, q_weight, rotary, **options),
        rms_norm_rope(k, k_weight, rotary, **options),
    )


def transpose_heads(x: Any, *, layout: str, out_layout: str) -> Exact:
    """`x` in another layout."""
    return _from_bshd(_to_bshd(exact(x), layout), out_layout)


def normalize_heads(x: Any, weight: Any, layout: str, across_heads: bool, *norm: Any) -> Exact:
    """`norm` is the options of `normalize`."""
    if not across_heads:
        return normalize(exact(x), x, weight, *norm)
    return as_joined_heads(lambda rows: normalize(rows, x, weight, *norm), exact(x), layout)


def as_joined_heads(function: Callable[[Exact], Exact], heads: Exact, layout: str) -> Exact:
    """A function of rows, applied to each token's heads end to end."""
    moved = np.moveaxis(heads, layout.index("h"), -2)
    if not moved.size:
        return heads
    rows = function(moved.reshape(*moved.shape[:-2], -1))
    return np.moveaxis(rows.reshape(moved.shape), -2, layout.index("h"))


@np.errstate(all="ignore")
def rotate(
    values: Exact,
    like: Any,
    rotary: Rotary,
    layout: str,
    positions: Any,
    offset: Any = 0,
    out_layout: str | None = None,
    inverse: bool = False,
) -> Exact:
    """The rotation of `values`, for data of the dtype of `like`."""
    heads = _to_bshd(values, layout)
    cos, sin = _cos_sin(rotary, heads.shape[:2], positions, offset, like)
    channels = np.arange(heads.shape[-1])[rotary.start :][: rotary.dim]
    if channels.size != rotary.dim:
        raise ValueError(f"{rotary} does not fit heads of {heads.shape[-1]} channels.")
    first, second = channels.reshape(-1, 2).T if rotary.interleaved else channels.reshape(2, -1)
    a, b = heads[..., first], heads[..., second]
    cos, sin = cos[:, :, None], (-sin if inverse else sin)[:, :, None]
    rotated = heads.copy()
    rotated[..., first] = a * cos - b * sin
    rotated[..., second] = b * cos + a * sin
    return _from_bshd(rotated, out_layout or layout)


def _cos_sin(
    rotary: Rotary, tokens: tuple[int, ...], positions: Any, offset: Any, like: Any
) -> tuple[Exact, Exact]:
    """The `(B, S, pairs)` cos and sin of each token's pairs."""
    batch, length = tokens
    pairs, axes = rotary.dim // 2, len(rotary.sections or [0])
    if positions is None:
        place = np.arange(length)[None, None]
    else:
        place = to_numpy(positions).astype(np.int64)
        place = place if rotary.sections else place[None]
        place = place if place.ndim == 3 else place[:, None]
    place = place + to_numpy(offset).astype(np.int64).reshape(-1, 1)
    axis = _axis_of_each_pair(rotary)
    position = np.moveaxis(np.broadcast_to(place, (axes, batch, length))[axis], 0, -1)

    if rotary.inv_freq is not None:
        angle = position * rotary.inv_freq
        return rotary.scale * np.cos(angle), rotary.scale * np.sin(angle)

    def look_up(given: Any) -> Exact:
        table = to_numpy(given)
        if table.ndim == 1:
            return as_arithmetic(np.broadcast_to(table, position.shape), like)
        rows = table.shape[-2]
        if ((position < 0) | (position >= rows)).any():
            raise ValueError(f"A position is outside the tables' {rows} rows.")
        table = np.broadcast_to(table, (axes, batch, rows, pairs))
        sequence = np.arange(batch)[:, None, None]
        return as_arithmetic(table[axis, sequence, position, np.arange(pairs)], like)

    cos, sin = rotary._tables
    return look_up(cos), look_up(sin)


def _axis_of_each_pair(rotary: Rotary) -> NDArray[np.int64]:
    pairs = rotary.dim // 2
    sections = np.array(rotary.sections or [pairs])
    if not rotary.cycle_sections:
        return np.repeat(np.arange(sections.size), sections)
    lap, axis = np.divmod(np.arange(pairs), sections.size)
    return np.where(lap < sections[axis], axis, 0)


def _to_bshd(x: Exact, layout: str) -> Exact:
    layout = layout.replace("t", "s")
    missing = "".join(letter for letter in "bs" if letter not in layout)
    moved: Exact = np.einsum(f"{missing}{layout}->bshd", x[(None,) * len(missing)])
    return moved


def _from_bshd(x: Exact, layout: str) -> Exact:
    layout = layout.replace("t", "s")
    missing = "".join(letter for letter in "bs" if letter not in layout)
    return np.array(np.einsum(f"bshd->{missing}{layout}", x)[(0,) * len(missing)], order="C")
