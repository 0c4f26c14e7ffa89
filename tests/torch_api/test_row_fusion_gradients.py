"""Gradients of the gate, of grouped weights and of a float32 residual."""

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
