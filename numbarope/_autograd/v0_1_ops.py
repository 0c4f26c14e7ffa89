"""The custom ops that programs exported with 0.1.0 hold. Each is made as today's call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from numbarope._autograd.schema import record

_NORM = "float eps, float weight_offset, bool round_before_weight"
_TURN = (
    "Tensor? cos, Tensor? sin, Tensor? positions, Tensor? offsets, SymInt offset, "
    "str layout, str? out_layout, bool inverse, str? frequencies, "
    "SymInt dim, bool interleaved, SymInt start, SymInt[]? sections, bool cycle_sections, "
    "bool computed, float scale, SymInt? max_positions, str limit_hint"
)


def _released(schema: str) -> Callable[[Callable[..., Any]], None]:
    def register(function: Callable[..., Any]) -> None:
        name = f"numbarope::{function.__name__}"
        torch.library.define(name, schema)
        torch.library.impl(name, "CompositeImplicitAutograd", function)

    return register


def _rotation(*given: Any) -> tuple[Any, Any, Any]:
    """From the arguments of `_TURN`: the Rotary's form, layouts and direction, and placement."""
    cos, sin, positions, offsets, offset, *how, frequencies = given[:9]
    form = tuple(tuple(each) if isinstance(each, list) else each for each in given[9:16])
    place = (positions, offset if offsets is None else offsets, cos, sin, frequencies, *given[16:])
    return form, how, place


@_released(f"(Tensor x, Tensor? residual, Tensor? weight, {_NORM}) -> Tensor[]")
def norm_rows(x: Tensor, residual: Any, weight: Any, *norm: Any) -> list[Tensor]:
    if residual is None:
        return record(("rms_norm", norm[2]), (x, weight, *norm[:2]))
    return record(("add_rms_norm", norm[2]), (x, residual, weight, *norm[:2], None, None))


@_released(
    "(Tensor upstream, Tensor? upstream_sum, Tensor x, Tensor? weight, bool weight_grad, "
    f"{_NORM}) -> Tensor[]"
)
def norm_rows_backward(
    upstream: Tensor, upstream_sum: Any, x: Tensor, weight: Any, weight_grad: bool, *norm: Any
) -> list[Tensor]:
    options = ("rows_backward", ("rms_norm", norm[2]), weight_grad)
    dx, _, _, dweight = record(options, (x, None, weight, upstream, upstream_sum, *norm[:2]))
    return [dx, dweight] if weight_grad and weight is not None else [dx]


@_released(
    "(Tensor q, Tensor? k, Tensor? q_weight, Tensor? k_weight, bool norm, "
    f"{_NORM}, {_TURN}) -> Tensor[]"
)
def turn_heads(q: Tensor, k: Any, q_weight: Any, k_weight: Any, norm: bool, *rest: Any) -> Any:
    (form, how, place), count = _rotation(*rest[3:]), 1 if k is None else 2
    op = "rms_norm_" * norm + "rope" + "_qk" * (count - 1)
    norming = (*(q_weight, k_weight)[:count], *rest[:2]) if norm else ()
    return record((op, form, *how, rest[2]), (*(q, k)[:count], *norming, *place))


@_released(
    "(Tensor[] upstreams, Tensor[] xs, Tensor?[] weights, bool weight_grad, "
    f"{_NORM}, {_TURN}) -> Tensor[]"
)
def turn_heads_backward(
    upstreams: Any, xs: Any, weights: Any, weight_grad: bool, *rest: Any
) -> Any:
    form, how, place = _rotation(*rest[3:])
    options = ("heads_backward", ("rms_norm_rope_qk", form, *how, rest[2]), weight_grad)
    pairs = [array for each in (xs, weights, upstreams) for array in (*each, None)[:2]]
    found = record(options, (*pairs, *rest[:2], *place))
    summed = [found[2 + part] for part, weight in enumerate(weights) if weight is not None]
    return found[: len(xs)] + (summed if weight_grad else [])


@_released("(Tensor x, str layout, str out_layout) -> Tensor")
def transpose_heads(x: Tensor, layout: str, out_layout: str) -> Tensor:
    return record(("transpose_heads", None, layout, out_layout), (x,))[0]


@_released(
    "(Tensor qkv, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor slot_mapping, Tensor? q_weight, "
    f"Tensor? k_weight, bool norm, {_NORM}, {_TURN}) -> Tensor"
)
def qkv_rope_to_cache(*given: Any) -> Tensor:
    norm, eps, weight_offset, round_before_weight = given[6:10]
    form, _, (positions, _, *angles) = _rotation(*given[10:])
    inputs = (*given[:6], None, None, None, eps, weight_offset, positions, *angles, None)
    return record(("packed_to_cache", form, norm, False, round_before_weight), inputs)[0]
