"""The norms of whole rows."""

from typing import Any

import numpy as np

from numbarope.reference._numbers import (
    LARGEST,
    SMALLEST_SCALE,
    Exact,
    as_arithmetic,
    dtype_name,
    dtype_of,
    exact,
    saturated,
    stored,
)


def rms_norm(
    x: Any,
    weight: Any = None,
    *,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Exact:
    """`x / sqrt(mean(x²) + eps) * (weight_offset + weight)` over the last axis."""
    return normalize(exact(x), x, weight, eps, weight_offset, round_before_weight)


@np.errstate(all="ignore")
def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    *,
    x_norm: bool = False,
    x_weight: Any = None,
    x_scale: float = 1.0,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Exact]:
    """`(rms_norm(s), s)`, where `s` is `residual + x_scale · x` in the dtype of `residual`.

    With `x_norm`, the norm of `x` by `x_weight`, rounded to its dtype, takes the place of `x`.
    """
    term = exact(x)
    if x_norm:
        term = stored(normalize(term, x, x_weight, eps, weight_offset, round_before_weight), x)
    widens = dtype_of(x).itemsize == 2 and dtype_of(residual).name == "float32"
    total = exact(residual) + as_arithmetic(float(x_scale), x) * term
    summed = stored(total, like=residual if widens else x)
    return normalize(summed, x, weight, eps, weight_offset, round_before_weight), summed


@np.errstate(all="ignore")
def gated_rms_norm(
    x: Any,
    gate: Any,
    weight: Any = None,
    *,
    gate_first: bool = False,
    activation: str = "silu",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Exact:
    """`rms_norm(x, weight) · silu(gate)`, or with `gate_first` the norm of `x · silu(gate)`.

    `activation="sigmoid"` puts `sigmoid` in the place of `silu`.
    """
    opening, _ = activate(exact(gate), activation)
    if gate_first:
        return normalize(exact(x) * opening, x, weight, eps, weight_offset, round_before_weight)
    return normalize(exact(x), x, weight, eps, weight_offset, round_before_weight) * opening


def rms_norm_quant(
    x: Any,
    weight: Any = None,
    *,
    dtype: Any,
    scale: Any = None,
    group_size: int | None = None,
    scale_dtype: Any = "float32",
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Any]:
    """`(y, scale)`, where `y · scale` is the norm. `y` is saturated, and not rounded."""
    norm = normalize(exact(x), x, weight, eps, weight_offset, round_before_weight)
    return _quantize(norm, x, dtype_name(dtype), scale, group_size, dtype_name(scale_dtype))


def add_rms_norm_quant(
    x: Any,
    residual: Any,
    weight: Any = None,
    *,
    dtype: Any,
    scale: Any = None,
    group_size: int | None = None,
    scale_dtype: Any = "float32",
    x_norm: bool = False,
    x_weight: Any = None,
    x_scale: float = 1.0,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Any, Exact]:
    """`(y, scale, s)`: `add_rms_norm`, with its norm quantised as in `rms_norm_quant`."""
    norm, summed = add_rms_norm(
        x,
        residual,
        weight,
        x_norm=x_norm,
        x_weight=x_weight,
        x_scale=x_scale,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
    )
    return *_quantize(
        norm, x, dtype_name(dtype), scale, group_size, dtype_name(scale_dtype)
    ), summed


@np.errstate(all="ignore")
def normalize(
    values: Exact,
    like: Any,
    weight: Any,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
) -> Exact:
    """The norm of `values`, for data of the dtype of `like`."""
    normalized: Exact = values / rms(values, eps)
    if round_before_weight:
        normalized = stored(normalized, like)
    return normalized * gain(weight, weight_offset, like)


def rms(values: Exact, eps: float) -> Exact:
    return np.asarray(np.sqrt(np.mean(values * values, axis=-1, keepdims=True) + eps))


@np.errstate(all="ignore")
def gain(weight: Any, weight_offset: float, like: Any) -> Exact | float:
    if weight is None:
        return 1.0
    return as_arithmetic(float(weight_offset), like) + as_arithmetic(weight, like)


@np.errstate(all="ignore")
def sigmoid(values: Exact) -> Exact:
    return np.asarray(1 / (1 + np.exp(-values)))


@np.errstate(all="ignore")
def activate(gate: Exact, activation: str) -> tuple[Exact, Exact]:
    """The function's values, and its slopes."""
    if activation == "sigmoid":
        return sigmoid(gate), sigmoid(gate) * sigmoid(-gate)
    if activation != "silu":
        raise ValueError(f'activation is {activation!r}; expected "silu" or "sigmoid".')
    return gate * sigmoid(gate), sigmoid(gate) * (1 + gate * sigmoid(-gate))


def power_of_two_above(scales: Exact) -> Exact:
    """The least that is not below each scale, or NaN if float8_e8m0fnu has none."""
    fraction, exponent = np.frexp(scales)
    return np.where(scales <= 2.0**127, np.ldexp(1.0, exponent - (fraction == 0.5)), np.nan)


def by_group(values: Exact, group_size: int | None) -> Exact:
    """`(..., groups, group_size)`. Without a size, each row is one group."""
    *rows, width = values.shape
    size = group_size or width
    return values.reshape(*rows, width // size, size)


@np.errstate(all="ignore")
def _quantize(
    norm: Exact, like: Any, dtype: str, scale: Any, group_size: int | None, scale_dtype: str
) -> tuple[Exact, Any]:
    if dtype not in LARGEST:
        raise ValueError(f"dtype is {dtype}; expected one of {', '.join(LARGEST)}.")
    known = ("float32", "float8_e8m0fnu") if scale is None else ("float32",)
    if scale_dtype not in known:
        raise ValueError(f"scale_dtype is {scale_dtype}; expected {' or '.join(known)}.")
    if scale is not None:
        return saturated(norm / as_arithmetic(scale, like).item(), dtype), scale
    groups = by_group(norm, group_size)
    scales = np.maximum(np.abs(groups).max(axis=-1) / LARGEST[dtype], SMALLEST_SCALE)
    if scale_dtype != "float32":
        scales = power_of_two_above(scales)
    return saturated(groups / scales[..., None], dtype).reshape(norm.shape), scales
