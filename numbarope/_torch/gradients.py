"""What each call saves and how it is differentiated, for eager calls and custom ops alike.

A norm saves only its inputs and weight, as the backward kernel finds the row's scale again. A
rotation saves only its tables and positions.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from numbarope import _torch_names as names
from numbarope._backward import run_to_the_end
from numbarope._calls import CALLS, NORM, PLACE, PLAIN
from numbarope._dispatch import run
from numbarope._planning.heads import WEIGHTS, HeadOptions
from numbarope._planning.rows import RowOptions
from numbarope._torch.second_order import norm_backward
from numbarope._torch.spelling import record

Options = tuple[Any, ...]
Named = dict[str, Any]


def apply(options: Options, inputs: tuple[Any, ...]) -> Sequence[Any]:
    """A general call with new results, which torch sees."""
    if names.recording():
        return record(options, inputs)
    results: Sequence[Any] = _Eager.apply(options, *inputs)  # type: ignore[no-untyped-call]
    return results


class _Eager(torch.autograd.Function):
    """Much lighter than a custom op."""

    @staticmethod
    def forward(ctx: Any, options: Options, *inputs: Any) -> tuple[Any, ...]:
        results = run(options, inputs + (None,) * len(CALLS[options[0]].results))
        save(ctx, options, inputs, results, ctx.needs_input_grad[1:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Any, ...]:
        return None, *backward(ctx, upstreams, ctx.needs_input_grad[1:])


def save(
    ctx: Any, options: Options, inputs: Sequence[Any], results: Sequence[Any], needs: Sequence[bool]
) -> None:
    """Tensors go through autograd, which then refuses to use one that was changed in place."""
    op, kept = options[0], list(inputs)
    if op == "add_rms_norm":
        kept[:2] = results[1], None
        if not (needs[0] or needs[1]):
            ctx.mark_non_differentiable(results[1])
    elif BACKWARD[op] is not _rows:
        _keep_for_heads(ctx, CALLS[op].inputs, kept, results, needs)
    tensors = [None] * len(kept)
    for position, value in enumerate(kept):
        if type(value) not in PLAIN and isinstance(value, Tensor):
            tensors[position], kept[position] = value, None  # type: ignore[call-overload]
    ctx.options, ctx.others = options, kept
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(*tensors)


def backward(ctx: Any, upstreams: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    """A gradient or None for each input."""
    known = CALLS[ctx.options[0]].inputs
    values = zip(known, ctx.saved_tensors, ctx.others, strict=True)
    saved = {name: other if tensor is None else tensor for name, tensor, other in values}
    wanted = {name for name, need in zip(known, needs, strict=True) if need}
    found = BACKWARD[ctx.options[0]](
        ctx.options, saved, [_plain(each) for each in upstreams], wanted
    )
    return [found.get(name) if name in wanted else None for name in known]


def _keep_for_heads(
    ctx: Any, known: Sequence[str], kept: list[Any], results: Sequence[Any], needs: Sequence[bool]
) -> None:
    count, normed = len(results), "eps" in known
    for part in range(count):
        if not (needs[part] or (normed and needs[count + part])):
            ctx.mark_non_differentiable(results[part])
    if not normed:
        kept[:count] = [None] * count
    if "positions" in known:
        # Nothing would notice a later change to a list or to another library's array.
        for at in (known.index("positions"), known.index("offset")):
            if not isinstance(kept[at], Tensor | int | torch.SymInt | None):
                kept[at] = copy.deepcopy(kept[at])


def _rows(options: Options, saved: Named, upstreams: list[Any], wanted: set[str]) -> Named:
    upstream, upstream_sum = (*upstreams, None)[:2]
    if upstream is None:
        return {"x": upstream_sum, "residual": upstream_sum}
    x, gate, weight = saved["x"], saved.get("gate"), saved["weight"]
    inputs: Any = (x, gate, weight, upstream, upstream_sum, *[saved[name] for name in NORM])
    if torch.is_grad_enabled():
        dx, dgate, dweight = norm_backward(RowOptions(*options), *inputs)
        return {"x": dx, "residual": dx, "gate": dgate, "weight": dweight}
    dx, narrow, dgate, dweight = _run_backward(
        ("rows_backward", options, "weight" in wanted), inputs
    )
    narrow = dx if upstream.dtype == x.dtype else narrow
    return {"x": narrow, "residual": dx, "gate": dgate, "weight": dweight}


def _rotations(options: Options, saved: Named, upstreams: list[Any], wanted: set[str]) -> Named:
    """The gradient of a rotation or a transpose is the same op, run the other way."""
    forward = HeadOptions(*options)
    parts = _used_parts(options, upstreams, wanted)
    if not parts:
        return {}
    op = "transpose_heads" if forward.rotary is None else ("rope", "rope_qk")[len(parts) - 1]
    layouts = forward.out_layout or forward.layout, forward.layout
    place = [saved[name] for name in CALLS[op].inputs[len(parts) :]]
    found = apply((op, forward.rotary, *layouts, not forward.inverse), (*parts.values(), *place))
    return dict(zip(parts, found, strict=True))


def _fused(options: Options, saved: Named, upstreams: list[Any], wanted: set[str]) -> Named:
    """A part that nobody used costs nothing."""
    norm = [saved[name] for name in NORM]
    found: Named = {}
    if torch.is_grad_enabled():
        as_rows = RowOptions("rms_norm", HeadOptions(*options).round_before_weight)
        for name, upstream in _rotations(options, saved, upstreams, wanted).items():
            inputs: Any = (saved[name], None, saved[WEIGHTS[name]], upstream, None, *norm)
            found[name], _, found[WEIGHTS[name]] = norm_backward(as_rows, *inputs)
    elif parts := _used_parts(options, upstreams, wanted):
        weights, spare = [WEIGHTS[name] for name in parts], [None] * (2 - len(parts))
        xs, ws = ([*[saved[name] for name in each], *spare] for each in (parts, weights))
        inputs = (*xs, *ws, *parts.values(), *spare, *norm, *[saved[name] for name in PLACE])
        results = _run_backward(("heads_backward", options, not wanted.isdisjoint(weights)), inputs)
        found |= zip(parts, results[:2], strict=False)
        found |= zip(weights, results[2:], strict=False)
    return found


def _used_parts(options: Options, upstreams: list[Any], wanted: set[str]) -> Named:
    """The upstream gradient of each input that has one, and that needs it or whose weight does."""
    pairs = zip(CALLS[options[0]].inputs, upstreams, strict=False)
    return {
        name: upstream
        for name, upstream in pairs
        if upstream is not None and (name in wanted or WEIGHTS[name] in wanted)
    }


def _run_backward(options: Options, inputs: tuple[Any, ...]) -> Sequence[Any]:
    return (record if names.recording() else run_to_the_end)(options, inputs)


def _plain(upstream: Any) -> Any:
    """Some of torch's gradients are sparse, or are zeros or negations that memory doesn't hold."""
    if upstream is None or torch.compiler.is_dynamo_compiling():
        return upstream
    if upstream.layout != torch.strided:
        return upstream.to_dense()
    return upstream.clone() if names.is_zero_tensor(upstream) or upstream.is_neg() else upstream


BACKWARD: dict[str, Callable[[Options, Named, list[Any], set[str]], Named]] = {
    **dict.fromkeys(("rms_norm", "add_rms_norm", "gated_rms_norm"), _rows),
    **dict.fromkeys(("rope", "rope_qk", "transpose_heads"), _rotations),
    **dict.fromkeys(("rms_norm_rope", "rms_norm_rope_qk"), _fused),
}
"""`function(options, saved, upstreams, wanted)` gives gradients, by their inputs' names."""
