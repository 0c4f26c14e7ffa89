"""Gradients of gates, grouped weights, a float32 residual, and sandwich and shared norms."""

import functools
from fractions import Fraction

import pytest
import torch

import numbarope as nr


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(each, generator=generator).to(dtype).requires_grad_() for each in shapes]


@pytest.mark.parametrize("gate_first", [False, True])
@pytest.mark.parametrize("weight", [(8,), (3, 8)])
def test_the_gated_norm_has_first_and_second_derivatives(gate_first, weight):
    def norm(*given):
        return nr.gated_rms_norm(*given, gate_first=gate_first, weight_offset=0.5)

    inputs = leaves((2, 3, 8), (2, 3, 8), weight)
    assert torch.autograd.gradcheck(norm, inputs)
    assert torch.autograd.gradgradcheck(norm, inputs)
    fused, graphed = (
        torch.autograd.grad(norm(*inputs).square().sum(), inputs, create_graph=each)
        for each in (False, True)
    )
    torch.testing.assert_close(fused, graphed)


@pytest.mark.parametrize("groups", [1, 3])
def test_grouped_weights_have_gradients(groups):
    inputs = leaves((2, groups, 8), (2, groups, 8), (groups, 8))
    assert torch.autograd.gradcheck(nr.add_rms_norm, inputs)


@pytest.mark.parametrize("route", ["eager", "compiled", "graphed"])
def test_a_float32_residual_gets_a_float32_gradient(route):
    def plain(x, residual, weight):
        summed = x + residual
        return torch.rms_norm(summed, (64,), weight.float(), 1e-6).to(x.dtype), summed

    x, weight, upstream = leaves((5, 64), (64,), (5, 64), dtype=torch.bfloat16)
    residual, upstream_sum = leaves((5, 64), (5, 64), dtype=torch.float32)
    ours = nr.add_rms_norm
    if route == "compiled":
        ours = torch.compile(ours, backend="aot_eager", fullgraph=True)
    inputs, graphed = (x, residual, weight), route == "graphed"
    found, expected = (
        torch.autograd.grad(op(*inputs), inputs, (upstream, upstream_sum), create_graph=graphed)
        for op in (ours, plain)
    )
    torch.testing.assert_close(found, expected)


def assert_first_and_second_derivatives(function, inputs):
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("gate_first", [False, True])
def test_the_sigmoid_gate_has_derivatives(gate_first):
    norm = functools.partial(nr.gated_rms_norm, gate_first=gate_first, activation="sigmoid")
    assert_first_and_second_derivatives(norm, leaves((2, 3, 8), (2, 3, 8), (8,)))


@pytest.mark.parametrize("results", [slice(None), slice(1), slice(1, 2)], ids=str)
def test_a_sandwich_norm_has_derivatives_through_either_result(results):
    def sandwich(x, residual, weight, x_weight):
        options = dict(x_norm=True, x_weight=x_weight, x_scale=0.3, weight_offset=0.5)
        return nr.add_rms_norm(x, residual, weight, **options)[results]

    assert_first_and_second_derivatives(sandwich, leaves((3, 8), (3, 8), (8,), (8,)))
    x, residual, weight, x_weight = leaves((3, 8), (3, 8), (8,), (8,))
    frozen = [each.detach() for each in (x, residual, weight)]
    assert torch.autograd.gradcheck(functools.partial(sandwich, *frozen), [x_weight])


def test_a_scale_on_x_scales_only_its_gradient():
    scaled = functools.partial(nr.add_rms_norm, x_scale=Fraction(1, 3))
    assert_first_and_second_derivatives(scaled, leaves((3, 8), (3, 8), (8,)))


@pytest.mark.parametrize("layout", ["shd", "hsd"])
def test_the_norm_across_heads_has_derivatives(layout):
    def fused(*given):
        return nr.rms_norm_rope_qk(*given, nr.Rotary(8), layout=layout, across_heads=True)

    shapes = [(3, 2, 8), (3, 1, 8)] if layout == "shd" else [(2, 3, 8), (1, 3, 8)]
    assert_first_and_second_derivatives(fused, leaves(*shapes, (16,), (8,)))


def test_a_weight_gets_its_gradient_through_a_reversed_numpy_k():
    q, k, weight = leaves((3, 2, 8), (3, 1, 8), (8,))
    found = []
    for given in (k.detach().numpy()[::-1], k.flip(0)):
        _, result = nr.rms_norm_rope_qk(q, given, None, weight, nr.Rotary(8), layout="shd")
        found += torch.autograd.grad(result.sum(), weight)
    torch.testing.assert_close(*found)
