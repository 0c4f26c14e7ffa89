"""Whatever torch could lose track of is either right or refused."""

import re
import runpy
import subprocess
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.flop_counter import FlopCounterMode

import numbarope as nr
from numbarope._arrays import torch_private
from numbarope._runtime import dispatch
from support.entry import repeated_by_the_entry
from support.torch_ops import BASE, OPS, assert_close, call, gradients, in_torch, inputs_of, random

ROTARY = nr.Rotary(64, base=BASE)


def outputs_for(op, inputs):
    return tuple(torch.zeros(result.shape) for result in in_torch(op, inputs))


def as_out(outputs):
    return outputs if len(outputs) == 2 else outputs[0]


@pytest.mark.parametrize("op", OPS)
def test_out_is_refused_when_any_input_needs_a_gradient(op):
    inputs = inputs_of(op)
    outputs = outputs_for(op, inputs)
    for leaf in inputs:
        given = [x if x is leaf else x.detach() for x in inputs]
        with pytest.raises(ValueError, match="out can't be differentiated"):
            call(op, given, ROTARY, out=as_out(outputs))
    assert not any(output.any() for output in outputs)


def test_out_that_requires_grad_is_refused():
    with pytest.raises(ValueError, match="out requires grad"):
        nr.rms_norm(random(2, 64), out=torch.zeros(2, 64, requires_grad=True))


@pytest.mark.parametrize("op", OPS)
def test_write_through_out_bumps_the_version(op):
    inputs = inputs_of(op)
    outputs = outputs_for(op, inputs)
    losses = [(output * torch.ones((), requires_grad=True)).sum() for output in outputs]
    with torch.no_grad():
        call(op, inputs, ROTARY, out=as_out(outputs))
    for loss in losses:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def write_cache(qkv, k_cache, v_cache, q_weight):
    return nr.qkv_rope_to_cache(
        qkv, k_cache, v_cache, [1], ROTARY, positions=[0], norm=True, q_weight=q_weight
    )


def cache_arguments():
    return [random(1, 3 * 64), torch.zeros(1, 2, 1, 64), torch.zeros(1, 2, 1, 64), random(64)]


@pytest.mark.parametrize("index", range(4))
def test_cache_write_is_refused_when_a_gradient_is_needed(index):
    arguments = cache_arguments()
    arguments[index].requires_grad_()
    with pytest.raises(ValueError, match="requires grad"):
        write_cache(*arguments)
    assert not arguments[1].any()


def test_cache_write_bumps_both_versions():
    arguments = cache_arguments()
    write_cache(*arguments)
    assert [x._version for x in arguments] == [0, 1, 1, 0]


@pytest.mark.parametrize("x_grad", [False, True])
def test_table_that_requires_grad_is_refused(x_grad):
    rotary = nr.Rotary.from_tables(random(3, 32), random(3, 32).requires_grad_(), dim=64)
    x = random(3, 2, 64).requires_grad_(x_grad)
    with pytest.raises(ValueError, match="requires grad"):
        nr.rope(x, rotary, layout="shd")
    with torch.no_grad():
        assert nr.rope(x, rotary, layout="shd").shape == x.shape


def test_numpy_result_cannot_swallow_a_weights_gradient():
    with pytest.raises(ValueError, match="weight requires grad"):
        nr.rms_norm(random(2, 64).numpy(), random(64).requires_grad_())


def test_stream_is_refused_when_a_gradient_is_needed():
    with pytest.raises(ValueError, match="current stream"):
        nr.rms_norm(*inputs_of("rms_norm"), stream=7)


@pytest.mark.parametrize("op", ["add_rms_norm", "rope_qk", "rms_norm_rope_qk"])
def test_missing_second_input_is_refused(op):
    inputs = inputs_of(op)
    inputs[1] = None
    with pytest.raises(TypeError, match="is None; expected"):
        call(op, inputs, ROTARY)


def test_wrong_rotary_is_refused():
    with pytest.raises(TypeError, match="expected a Rotary"):
        call("rope", inputs_of("rope"), 64)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("dual", [0, 1])
def test_forward_mode_is_refused(dual, grad):
    inputs = [x.detach().requires_grad_(grad) for x in inputs_of("rms_norm")]
    nr.rms_norm(*inputs)
    with forward_ad.dual_level():
        inputs[dual] = forward_ad.make_dual(inputs[dual], torch.ones_like(inputs[dual]))
        with pytest.raises(NotImplementedError, match="forward-mode"):
            nr.rms_norm(*inputs)


def total(x):
    return nr.rms_norm(x).sum()


@pytest.mark.parametrize(
    "transformed",
    [
        torch.vmap(total),
        torch.func.grad(total),
        torch.func.functionalize(total),
        lambda x: torch.func.jvp(total, (x,), (x,)),
    ],
    ids=["vmap", "grad", "functionalize", "jvp"],
)
def test_function_transforms_are_refused(transformed):
    with pytest.raises((TypeError, NotImplementedError), match=r"torch\.func"):
        transformed(random(2, 64))


@pytest.mark.parametrize("transform", [torch.func.functionalize, torch.func.grad, torch.vmap])
def test_plain_tensors_inside_a_transform_give_their_result_on_every_call(transform):
    x, positions = random(3, 2, 64), torch.tensor([4, 0, 2])

    def total():
        return nr.rms_norm_rope(x, None, ROTARY, layout="shd", positions=positions).sum()

    expected = total()
    dispatch.forget()
    for _ in range(3):
        assert transform(lambda one: (total() * one).sum())(torch.ones(1)) == expected
        total()  # The compiled entry now knows the call.


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_jit_trace_is_refused():
    with pytest.raises(NotImplementedError, match=r"torch\.export"):
        torch.jit.trace(total, random(2, 64))


@pytest.mark.parametrize("grad", [False, True])
def test_wrapper_subclass_is_refused(grad):
    with pytest.raises(TypeError, match="TwoTensor without plain strided memory"):
        nr.rms_norm(TwoTensor(random(2, 64), random(2, 64)).requires_grad_(grad))


@pytest.mark.parametrize("first_row", [0, 1])
def test_view_of_freed_storage_is_refused(first_row):
    rows = random(4, 64)[first_row:]
    nr.rms_norm(rows)
    rows.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="without plain strided memory"):
        nr.rms_norm(rows)


def test_subclass_with_its_own_memory_gets_its_gradient():
    class Tagged(torch.Tensor):
        pass

    inputs = inputs_of("rms_norm")
    result = nr.rms_norm(*[x.as_subclass(Tagged) for x in inputs])
    assert_close(gradients([result], inputs), gradients(in_torch("rms_norm", inputs), inputs))


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_kernel(pre_dispatch):
    other = random(2, 64, seed=1)
    expected = nr.rms_norm(other)  # The compiled entry now knows the call.
    graph = make_fx(lambda x: nr.rms_norm(x), pre_dispatch=pre_dispatch)(random(2, 64))
    assert torch.equal(graph(other), expected)


def test_a_default_device_does_not_count_as_tracing():
    x = random(2, 64)
    with torch.device("cpu"):
        repeated_by_the_entry(nr.rms_norm, x)


@pytest.mark.parametrize(
    ("owner", "name", "ours", "needed"),
    [
        (torch._C, "_len_torch_dispatch_stack", "dispatch_modes", True),
        (torch._C, "_is_tracing", "is_jit_tracing", True),
        (torch._C, "_are_functorch_transforms_active", "inside_transform", True),
        (torch._C, "_dispatch_has_kernel_for_dispatch_key", "has_kernel", False),
        (torch.utils._pytree, "tree_map", "tree_map", False),
        (torch._subclasses, "FakeTensor", "FakeTensor", False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_torch_without_a_private_name_works_or_names_its_version(
    monkeypatch, owner, name, ours, needed
):
    with monkeypatch.context() as other_torch:
        other_torch.delattr(owner, name)
        monkeypatch.setattr(torch_private, ours, runpy.run_path(torch_private.__file__)[ours])
    inputs = inputs_of("rms_norm")
    if needed:
        with pytest.raises(RuntimeError, match=f"{re.escape(torch.__version__)} has no .*{name}"):
            nr.rms_norm(*inputs)
    else:
        assert_close(call("rms_norm", inputs, None), in_torch("rms_norm", inputs))


def test_a_torch_that_cannot_tell_a_lazy_zero_still_gives_gradients(monkeypatch):
    with monkeypatch.context() as other_torch:
        other_torch.setattr(torch, "Tensor", type("Tensor", (), {}))
        replacement = runpy.run_path(torch_private.__file__)["is_zero_tensor"]
    monkeypatch.setattr(torch_private, "is_zero_tensor", replacement)
    inputs = inputs_of("rms_norm")
    found = gradients(call("rms_norm", inputs, None), inputs)
    assert_close(found, gradients(in_torch("rms_norm", inputs), inputs))


@pytest.mark.parametrize("op", OPS)
def test_dispatch_mode_changes_no_gradient(op):
    inputs = inputs_of(op)
    with FlopCounterMode(display=False):
        found = gradients(call(op, inputs, ROTARY), inputs)
    assert all(map(torch.equal, found, gradients(call(op, inputs, ROTARY), inputs)))


def test_calls_without_a_gradient_never_load_the_custom_ops():
    script = """
import sys, torch, numbarope
x, weight = torch.ones(2, 64), torch.nn.Parameter(torch.ones(64))
numbarope.rms_norm(x, weight.detach())
with torch.no_grad():
    numbarope.rms_norm(x, weight)
assert "numbarope.torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
