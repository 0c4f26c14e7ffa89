"""The compiled entry takes plain tensors, and leaves to Python all that torch must hear of."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import numbarope as nr
from support.entry import only_the_entry, repeated_by_the_entry, without_the_entry

X, WEIGHT = torch.randn(2, 3, 128), torch.nn.Parameter(torch.randn(128), requires_grad=False)


@pytest.fixture(autouse=True)
def _warm(_nothing_remembered):
    repeated_by_the_entry(nr.rms_norm, X, WEIGHT)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_result_is_an_ordinary_tensor(mode):
    with mode():
        with only_the_entry():
            found = nr.rms_norm(X[:1], WEIGHT)
        with without_the_entry():
            expected = nr.rms_norm(X[:1], WEIGHT)
        assert torch.equal(found, expected)
        assert (found.stride(), found.is_inference()) == (
            expected.stride(),
            expected.is_inference(),
        )
        assert found.resize_(4, 3, 128).shape == (4, 3, 128)


def test_a_write_counts_as_a_change_of_what_autograd_saved():
    out, leaf = torch.empty_like(X), torch.ones((), requires_grad=True)
    nr.rms_norm(X, WEIGHT, out=out)
    product = (out * leaf).sum()
    with only_the_entry():
        nr.rms_norm(X, WEIGHT, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_an_inference_tensor_can_be_written():
    with torch.inference_mode():
        x = X.clone()
        assert repeated_by_the_entry(nr.rms_norm, x, WEIGHT, out=x) is x


def test_a_gradient_is_recorded_around_the_entry():
    with only_the_entry():
        assert nr.rms_norm(X, WEIGHT.clone().requires_grad_()).grad_fn is not None


def test_a_dispatch_mode_sees_the_call():
    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.namespace)
            return op(*args, **kwargs or {})

    seen = []
    with Spy():
        nr.rms_norm(X, WEIGHT)
    assert seen == ["numbarope"]


def freed():
    view = torch.randn(3, 3, 128)[1:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("error", "message", "make"),
    [
        (ValueError, "lazily negated", lambda: X._neg_view()),
        (TypeError, "without plain strided memory", freed),
        (TypeError, "without plain strided memory", X.to_sparse),
        (TypeError, "is on meta", lambda: X.to("meta")),
        (TypeError, "has dtype int32", lambda: X.view(torch.int32)),
    ],
)
def test_an_unusual_tensor_is_refused_as_it_is_at_first(error, message, make):
    with pytest.raises(error, match=message):
        nr.rms_norm(make(), WEIGHT)


def test_transforms_are_refused_as_they_are_at_first():
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        nr.rms_norm(forward_ad.make_dual(X, X), WEIGHT)
    with pytest.raises(TypeError, match="vmap"):
        torch.vmap(lambda x: nr.rms_norm(x, WEIGHT))(X[None])
    with pytest.raises(NotImplementedError, match=r"jit\.trace"):
        torch.jit.trace(lambda x: nr.rms_norm(x, WEIGHT), X)
