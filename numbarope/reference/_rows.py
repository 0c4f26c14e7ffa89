"""The norms of whole rows."""

from typing import Any

import numpy as np

from numbarope.reference._numbers import (
    LARGEST,
    Exact,
    as_arithmetic,
    dtype_name,
    dtype_of,
    exact,
    saturated,
    stored,
)

_SMALLEST_SCALE = 2.0**-126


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
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Exact]:
    """`(rms_norm(s), s)`, where `s` is `x + residual` rounded to the dtype of `residual`."""
    widens = dtype_of(x).itemsize == 2 and dtype_of(residual).name == "float32"
    summed = stored(exact(x) + exact(residual), like=residual if widens else x)
    return normalize(summed, x, weight, eps, weight_offset, round_before_weight), summed


@np.errstate(all="ignore")
def gated_rms_norm(
    x: Any,
    gate: Any,
    weight: Any = None,
    *,
    gate_first: bool = False,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Exact:
    """`rms_norm(x, weight) · silu(gate)`, or with `gate_first` the norm of `x · silu(gate)`."""
    silu = exact(gate) * sigmoid(exact(gate))
    if gate_first:
        return normalize(exact(x) * silu, x, weight, eps, weight_offset, round_before_weight)
    return normalize(exact(x), x, weight, eps, weight_offset, round_before_weight) * silu


def rms_norm_quant(
    x: Any,
    weight: Any = None,
    *,
    dtype: Any,
    scale: Any = None,
    group_size: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Any]:
    """`(y, scale)`, where `y · scale` is the norm. `y` is saturated, and not rounded."""
    norm = normalize(exact(x), x, weight, eps, weight_offset, round_before_weight)
    return _quantize(norm, x, dtype_name(dtype), scale, group_size)


def add_rms_norm_quant(
    x: Any,
    residual: Any,
    weight: Any = None,
    *,
    dtype: Any,
    scale: Any = None,
    group_size: int | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Any, Exact]:
    """`(y, scale, s)`: `add_rms_norm`, with its norm quantised as in `rms_norm_quant`."""
    norm, summed = add_rms_norm(
        x,
        residual,
        weight,
        eps=eps,
        weight_offset=weight_offset,
        round_before_weight=round_before_weight,
    )
    return *_quantize(norm, x, dtype_name(dtype), scale, group_size), summed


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


def by_group(values: Exact, group_size: int | None) -> Exact:
    """`(..., groups, group_size)`. Without a size, each row is one group."""
    *rows, width = values.shape
    size = group_size or width
    return values.reshape(*rows, width // size, size)


@np.errstate(all="ignore")
def _quantize(
    norm: Exact, like: Any, dtype: str, scale: Any, group_size: int | None
) -> tuple[Exact, Any]:
    if dtype not in LARGEST:
        raise ValueError(f"dtype is {dtype}; expected one of {', '.join(LARGEST)}.")
    if scale is not None:
        return saturated(norm / as_arithmetic(scale, like).item(), dtype), scale
    groups = by_group(norm, group_size)
    scales = np.maximum(np.abs(groups).max(axis=-1) / LARGEST[dtype], _SMALLEST_SCALE)
    return saturated(groups / scales[..., None], dtype).reshape(norm.shape), scales
