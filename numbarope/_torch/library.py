"""The custom ops through which torch.compile, torch.export and dispatch modes see the kernels.

Each makes the general call, and so the ordinary checks, when the graph runs. While it is traced,
only the shapes of its results are worked out.
"""

from typing import Any

import torch
from torch import Tensor

from numbarope._backward import run_to_the_end
from numbarope._calls import CACHES, CALLS
from numbarope._shapes import result_shapes
from numbarope._torch import gradients
from numbarope._torch.checks import check_differentiable
from numbarope._torch.spelling import SCHEMA, read


def _run(*arguments: Any) -> list[Tensor]:
    options, inputs = read(*arguments)
    results = run_to_the_end(options, inputs)
    return [inputs[0].new_empty(0) if result is None else result for result in results]


def _fake(*arguments: Any) -> list[Tensor]:
    options, inputs = read(*arguments)
    first, shapes = inputs[0], result_shapes(options, inputs)
    return [
        first.new_empty(shapes[name][0], dtype=getattr(torch, shapes[name][1]))
        if name in shapes
        else first.new_empty(0)
        for name in CALLS[options[0]].results
    ]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    options, arguments = read(*inputs)
    # A program that was exported without gradients may be run with them.
    check_differentiable(options[0], arguments, ())
    needs = [isinstance(each, Tensor) and each.requires_grad for each in arguments]
    gradients.save(ctx, options, arguments, output, needs)
    ctx.needs, ctx.holds_tensor = needs, [isinstance(each, Tensor) for each in arguments]
    # torch takes an empty list for a list of tensors, and wants a gradient of the same shape.
    ctx.rest = [[] if each == [] else None for each in inputs[1:]]


def _backward(ctx: Any, upstreams: list[Any]) -> tuple[Any, ...]:
    found = zip(gradients.backward(ctx, upstreams, ctx.needs), ctx.holds_tensor, strict=True)
    return [gradient for gradient, is_tensor in found if is_tensor], *ctx.rest


_call = torch.library.custom_op(
    "numbarope::call", _run, mutates_args=(), schema=f"({SCHEMA}) -> Tensor[]"
)
_call.register_fake(_fake)
_call.register_autograd(_backward, setup_context=_save)

# An op that writes can't return a list.
_call_with_caches = torch.library.custom_op(
    "numbarope::call_with_caches",
    lambda *arguments: _run(*arguments)[0],
    mutates_args=CACHES,
    schema=f"({SCHEMA}, Tensor(a!) k_cache, Tensor(b!)? v_cache) -> Tensor",
)
_call_with_caches.register_fake(lambda *arguments: _fake(*arguments)[0])
