import itertools

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import numbarope as nr
from support.torch_ops import (
    BASE,
    OPS,
    angles,
    assert_close,
    call,
    gradients,
    in_torch,
    inputs_of,
    random,
)

ROTARY = nr.Rotary(64, base=BASE)
NORMS = [op for op in OPS if "norm" in op]


def small(op):
    return inputs_of(op, tokens=2, width=8, dtype=torch.float64)


@pytest.mark.parametrize("op", OPS)
def test_gradcheck(op, backend):
    rotary = nr.Rotary(8, base=BASE)
    place = {"positions": torch.tensor([[5, 1], [0, 9]]), "offset": 3} if "rope" in op else {}
    assert torch.autograd.gradcheck(
        lambda *inputs: call(op, inputs, rotary, **place),
        small(op),
        fast_mode=backend == "emulated",
    )


@pytest.mark.parametrize(
    ("op", "rotary", "options"),
    [
        ("rope", nr.Rotary.from_inv_freq([1.0, 0.1], scale=1.5, start=-4), {"inverse": True}),
        (
            "rms_norm_rope",
            nr.Rotary.from_tables(
                *random(2, 2, 5, 2, dtype=torch.float64), dim=4, start=2, interleaved=True
            ),
            {"offset": torch.tensor([0, 3]), "weight_offset": 1.0, "eps": 0.5},
        ),
        (
            "rms_norm_rope",
            nr.Rotary(8, sections=(2, 1, 1)),
            {"positions": [[1, 2], [3, 4], [5, 6]], "layout": "sbhd", "out_layout": "hbsd"},
        ),
    ],
    ids=["scaled inverse", "partial tables", "three axes"],
)
def test_gradcheck_with_other_conventions(op, rotary, options):
    assert torch.autograd.gradcheck(lambda *inputs: call(op, inputs, rotary, **options), small(op))


@pytest.mark.parametrize("op", OPS)
def test_second_derivatives(op):
    def function(*inputs):
        return call(op, inputs, nr.Rotary(8, base=BASE))

    inputs = small(op)
    results = function(*inputs)
    upstreams = [random(*result.shape, dtype=torch.float64) for result in results]
    torch.testing.assert_close(
        torch.autograd.grad(results, inputs, upstreams, create_graph=True),
        torch.autograd.grad(results, inputs, upstreams),
    )
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("op", OPS)
def test_any_subset_of_inputs_gets_its_gradients(op):
    inputs = inputs_of(op)
    for wanted in itertools.product([True, False], repeat=len(inputs)):
        inputs = [x.detach().requires_grad_(flag) for x, flag in zip(inputs, wanted, strict=True)]
        results, expected = call(op, inputs, ROTARY), in_torch(op, inputs)
        assert [y.requires_grad for y in results] == [y.requires_grad for y in expected]
        if any(wanted):
            assert_close(gradients(results, inputs), gradients(expected, inputs))


@pytest.mark.parametrize("used", [0, 1])
@pytest.mark.parametrize("op", ["add_rms_norm", "rope_qk", "rms_norm_rope_qk"])
def test_unused_result_sends_no_gradient(op, used):
    inputs = inputs_of(op)
    assert_close(
        gradients([call(op, inputs, ROTARY)[used]], inputs),
        gradients([in_torch(op, inputs)[used]], inputs),
    )


@pytest.mark.parametrize("missing", [2, 3])
def test_one_weight_of_two_may_be_absent(missing):
    op = "rms_norm_rope_qk"
    inputs = inputs_of(op)
    inputs[missing] = None
    assert_close(
        gradients(call(op, inputs, ROTARY), inputs), gradients(in_torch(op, inputs), inputs)
    )


UPSTREAMS = {
    "scalar": lambda shape: torch.tensor(2.0).expand(shape),
    "row": lambda shape: random(shape[-1]).expand(shape),
    "reversed axes": lambda shape: random(*shape[::-1]).permute(3, 2, 1, 0),
    "lazily negated": lambda shape: torch.complex(random(*shape), random(*shape)).conj().imag,
    "sparse": lambda shape: random(*shape).relu().to_sparse(),
    "lazy zeros": torch._efficientzerotensor,
}


@pytest.mark.parametrize("kind", UPSTREAMS)
@pytest.mark.parametrize("op", ["add_rms_norm", "rope", "rms_norm_rope", "transpose_heads"])
def test_upstream_of_any_form_is_read_and_left_alone(op, kind):
    inputs = inputs_of(op)
    results = call(op, inputs, ROTARY)
    upstreams = [UPSTREAMS[kind](result.shape) for result in results]
    before = [upstream.to_dense().clone() for upstream in upstreams]
    assert_close(
        torch.autograd.grad(results, inputs, upstreams),
        torch.autograd.grad(in_torch(op, inputs), inputs, before),
    )
    assert all(map(torch.equal, [upstream.to_dense() for upstream in upstreams], before))


def test_upstream_shared_with_another_branch():
    x = torch.tensor([3.0, 4.0], requires_grad=True)
    branch = torch.zeros(2, requires_grad=True)
    (nr.rms_norm(x, eps=0.0) + branch).backward(torch.ones(2))
    assert_close(x.grad, torch.tensor([0.045255, -0.033941]))
    assert branch.grad.tolist() == [1, 1]


def test_x_and_residual_get_separate_gradients():
    x, residual, weight = inputs_of("add_rms_norm")
    nr.add_rms_norm(x, residual, weight)[0].sum().backward()
    x.grad.zero_()
    assert residual.grad.any()


def test_weight_gradient_of_another_dtype_is_summed_in_float32():
    x = torch.ones(4099, 64, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.ones(64, requires_grad=True)
    result = nr.rms_norm(x, weight, eps=0.0)
    result.backward(torch.ones_like(result))
    assert (x.grad.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)
    assert weight.grad.tolist() == [4099] * 64


@pytest.mark.parametrize("op", NORMS)
def test_weight_gradient_is_the_same_on_every_run(op):
    inputs = inputs_of(op, tokens=1500)
    first, second = (gradients(call(op, inputs, ROTARY), inputs) for _ in range(2))
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("op", OPS)
def test_empty_batch_gives_zero_weight_gradient(op):
    inputs = inputs_of(op, tokens=0)
    found = gradients(call(op, inputs, ROTARY), inputs)
    assert_close(found, [torch.zeros_like(x) for x in inputs])


@pytest.mark.parametrize("op", OPS)
def test_saves_no_more_than_the_input(op):
    inputs, saved = inputs_of(op), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        results = call(op, inputs, ROTARY)
    expected = [results[1], inputs[2]] if op == "add_rms_norm" else inputs if op in NORMS else []
    assert [x.data_ptr() for x in saved] == [x.data_ptr() for x in expected]


@pytest.mark.parametrize("changed", ["positions", "offset", "cos", "sin"])
@pytest.mark.parametrize("op", ["rope", "rms_norm_rope"])
def test_change_to_a_saved_tensor_is_caught(op, changed):
    place = {"positions": torch.arange(3), "offset": torch.tensor(1)}
    tables = {"cos": random(8, 32), "sin": random(8, 32)}
    (result,) = call(op, inputs_of(op), nr.Rotary.from_tables(**tables, dim=64), **place)
    (place | tables)[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize("kind", [list, np.array])
def test_change_to_positions_that_torch_cannot_watch_has_no_effect(kind):
    inputs, positions = inputs_of("rope"), kind([0, 1, 2])
    results = call("rope", inputs, ROTARY, positions=positions)
    positions[0] = 50
    assert_close(gradients(results, inputs), gradients(in_torch("rope", inputs), inputs))


def test_numpy_weight_and_tables_serve_a_tensor_that_requires_grad():
    x, weight = inputs_of("rms_norm_rope")
    angle = angles(torch.arange(3), 64).float().numpy()
    rotary = nr.Rotary.from_tables(np.cos(angle), np.sin(angle), dim=64)
    assert_close(
        gradients(call("rms_norm_rope", (x, weight.detach().numpy()), rotary), [x]),
        gradients(in_torch("rms_norm_rope", (x, weight)), [x]),
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    op = "rms_norm_rope_qk"
    inputs = inputs_of(op)
    results = checkpoint(lambda *inputs: call(op, inputs, ROTARY), *inputs, use_reentrant=reentrant)
    torch.autograd.backward(results, [random(*result.shape, seed=7) for result in results])
    assert_close([x.grad for x in inputs], gradients(in_torch(op, inputs), inputs))
