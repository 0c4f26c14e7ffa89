"""What `verify` and `bench` call: the public ops, and the backward kernels on any kind of array.

A rotation's backward pass is `inverse=True`. A norm's kernels work out each row's rms again, so a
forward pass need save only its input. Weight gradients come back in the arithmetic dtype, summed in
an order that depends on shapes alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numbarope
from numbarope._planning.rows import RowOptions
from numbarope._rotary import Rotary
from numbarope._runtime.dispatch import run_and_sum_partials


def rms_norm_backward(
    upstream: Any,
    x: Any,
    weight: Any,
    *,
    upstream_sum: Any = None,
    weight_grad: bool = True,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[Any, ...]:
    """`(dx, dweight)`. For `add_rms_norm`, `x` is the sum and `upstream_sum` its own gradient.

    With a float32 sum and a 16-bit `upstream`, there is a third result: `dx` in that dtype.
    """
    options = ("rows_backward", ("rms_norm", round_before_weight), weight_grad)
    inputs = (x, None, weight, upstream, upstream_sum, eps, weight_offset)
    dx, narrow, _, dweight = run_and_sum_partials(options, inputs, _total)
    return (dx, dweight) if narrow is None else (dx, dweight, narrow)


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
) -> tuple[Any, Any, Any]:
    """`(dx, dgate, dweight)`."""
    forward = RowOptions("gated_rms_norm", round_before_weight, gate_first, activation=activation)
    options = ("rows_backward", forward, weight_grad)
    inputs = (x, gate, weight, upstream, None, eps, weight_offset)
    dx, _, dgate, dweight = run_and_sum_partials(options, inputs, _total)
    return dx, dgate, dweight


def rms_norm_rope_backward(
    upstreams: Sequence[Any],
    xs: Sequence[Any],
    weights: Sequence[Any],
    rotary: Rotary,
    *,
    weight_grad: bool = True,
    layout: str,
    positions: Any = None,
    offset: Any = 0,
    out_layout: str | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """`(dxs, dweights)` for one tensor or two, given the arguments of the forward call."""
    (form, angles), count = rotary._call, len(xs)
    forward = ("rms_norm_rope_qk", form, layout, out_layout, False, round_before_weight)
    pairs = [array for each in (xs, weights, upstreams) for array in (*each, None)[:2]]
    inputs = (*pairs, eps, weight_offset, positions, offset, *angles)
    results = run_and_sum_partials(("heads_backward", forward, weight_grad), inputs, _total)
    return tuple(results[:count]), tuple(results[2 : 2 + count])


def _total(partials: Any) -> Any:
    """Numba's device arrays can't sum, so theirs is taken on the host."""
    return (partials if hasattr(partials, "sum") else partials.copy_to_host()).sum(0)


_BACKWARD: dict[str, Callable[..., Any]] = {
    each.__name__: each
    for each in (rms_norm_backward, gated_rms_norm_backward, rms_norm_rope_backward)
}


def op_named(name: str) -> Callable[..., Any]:
    return _BACKWARD.get(name) or getattr(numbarope, name)
