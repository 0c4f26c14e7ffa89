"""The gradients of the norms. Those of the inputs pass straight through any rounding."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from numbarope._rotary import Rotary
from numbarope.reference._heads import rope
from numbarope.reference._numbers import Exact, exact
from numbarope.reference._rows import activate, gain, normalize, rms


def rms_norm_backward(
    upstream: Any, x: Any, weight: Any, *, upstream_sum: Any = None, **norm: Any
) -> tuple[Exact, Exact | None]:
    """The gradients of `x` and `weight`. After a residual, `x` is the sum."""
    dx, dweight = _through_norm(exact(upstream), exact(x), upstream, weight, **norm)
    return dx if upstream_sum is None else dx + exact(upstream_sum), dweight


@np.errstate(all="ignore")
def gated_rms_norm_backward(
    upstream: Any,
    x: Any,
    gate: Any,
    weight: Any,
    *,
    gate_first: bool = False,
    activation: str = "silu",
    weight_grad: bool = True,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Exact, Exact | None]:
    """The gradients of `x`, `gate` and `weight`."""
    norm = eps, weight_offset, round_before_weight
    upstream, values, gate = exact(upstream), exact(x), exact(gate)
    opening, slope = activate(gate, activation)
    if gate_first:
        dproduct, dweight = _through_norm(upstream, values * opening, x, weight, weight_grad, *norm)
        return dproduct * opening, dproduct * values * slope, dweight
    dx, dweight = _through_norm(upstream * opening, values, x, weight, weight_grad, *norm)
    return dx, upstream * normalize(values, x, weight, *norm) * slope, dweight


def rms_norm_rope_backward(
    upstreams: Sequence[Any],
    xs: Sequence[Any],
    weights: Sequence[Any],
    rotary: Rotary,
    *,
    layout: str,
    positions: Any = None,
    offset: Any = 0,
    out_layout: str | None = None,
    **norm: Any,
) -> tuple[tuple[Exact, ...], tuple[Exact | None, ...]]:
    """Rotate each upstream gradient back, then take it through the norm."""
    place = dict(layout=out_layout or layout, positions=positions, offset=offset, out_layout=layout)
    gradients = [
        _through_norm(rope(upstream, rotary, **place, inverse=True), exact(x), x, weight, **norm)
        for upstream, x, weight in zip(upstreams, xs, weights, strict=True)
    ]
    dxs, dweights = zip(*gradients, strict=True)
    return dxs, dweights


@np.errstate(all="ignore")
def _through_norm(
    upstream: Exact,
    values: Exact,
    like: Any,
    weight: Any,
    weight_grad: bool = True,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Exact, Exact | None]:
    normalized = values / rms(values, eps)
    gained = upstream * gain(weight, weight_offset, like)
    along = np.mean(gained * normalized, axis=-1, keepdims=True)
    dx = (gained - normalized * along) / rms(values, eps)
    if weight is None or not weight_grad:
        return dx, None
    seen = normalize(values, like, None, eps, 0.0, round_before_weight)
    return dx, over_rows(upstream * seen, exact(weight))


def over_rows(values: Exact, weight: Exact) -> Exact:
    """The sum over all the rows that use each element of the weight."""
    return np.asarray(values.sum(axis=tuple(range(values.ndim - weight.ndim))))
