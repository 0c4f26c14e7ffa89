"""Where the kernels can't go, `RMSNorm` and patched layers run the original code."""

import io
import subprocess
import sys

import onnxruntime
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from numbarope.torch import RMSNorm, patch
from support.patching import assert_close, count_ops
from support.tiny_models import tiny
from support.torch_ops import random


class Block(torch.nn.Module):
    """A norm, and an attention with QK-norm."""

    def __init__(self):
        super().__init__()
        model = tiny("qwen3", attn_implementation="eager").model
        self.rotary, self.norm = model.rotary_emb, model.norm
        self.attention = model.layers[0].self_attn

    def forward(self, x):
        tables = self.rotary(x, torch.arange(x.shape[1], device=x.device)[None])
        return self.attention(self.norm(x), tables, None)[0]


@pytest.fixture(params=["RMSNorm", "patched"])
def modules(request):
    """Ours, and the plain one."""
    if request.param == "RMSNorm":
        return RMSNorm(64, 1e-3), torch.nn.RMSNorm(64, 1e-3)
    ours = Block()
    assert "rms_norm_rope_qk" in str(patch(ours))
    return ours, Block()


@pytest.fixture
def x():
    return random(2, 5, 64).detach()


def test_meta(modules, x):
    ours, theirs = (module.to("meta")(x.to("meta")) for module in modules)
    assert (ours.device, ours.shape, ours.dtype) == (theirs.device, theirs.shape, theirs.dtype)


def test_model_patched_on_meta_uses_the_kernels_once_it_has_weights():
    model = tiny("qwen3").to("meta")
    patch(model)
    assert count_ops(model.to_empty(device="cpu")) == {"rms_norm": 5, "rms_norm_rope_qk": 2}


TRANSFORMS = {
    "vmap": lambda module, x: torch.vmap(module)(x[:, None]),
    "grad": lambda module, x: torch.func.grad(lambda x: module(x).square().sum())(x),
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x.flip(-1),)),
    "trace": lambda module, x: torch.jit.trace(module, x, check_trace=False)(2 * x),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms(modules, x, transform):
    assert_close(*[TRANSFORMS[transform](module, x) for module in modules])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_norm_can_be_scripted_and_traced_symbolically(x):
    for convert in (torch.jit.script, torch.fx.symbolic_trace):
        assert_close(convert(RMSNorm(64))(x), torch.nn.RMSNorm(64)(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_onnx_export(x):
    block, file = Block(), io.BytesIO()
    patch(block)
    torch.onnx.export(block, (x,), file, input_names=["x"], dynamo=False)
    (result,) = onnxruntime.InferenceSession(file.getvalue()).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(result), Block()(x))


def test_export_holds_our_ops_unless_it_is_for_onnx(modules, x, monkeypatch):
    assert "numbarope" in torch.export.export(modules[0], (x,)).graph_module.code
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    assert "numbarope" not in torch.export.export(modules[0], (x,)).graph_module.code


def test_graph_traced_after_an_eager_call_reads_the_tables_that_it_is_given(x):
    block = Block().requires_grad_(False)
    patch(block)
    first, second = (block.rotary(x, step * torch.arange(5)[None]) for step in (1, 3))

    def attend(*tables):
        return block.attention(x, tables, None)[0]

    attend(*first)
    assert_close(make_fx(attend)(*first)(*second), attend(*second))


def test_tables_get_their_gradient(x):
    def gradient(block):
        cos, sin = block.rotary(x, torch.arange(5)[None])
        result, _ = block.attention(x, (cos.requires_grad_(), sin), None)
        return torch.autograd.grad(result.sum(), cos)

    ours = Block()
    patch(ours)
    assert_close(gradient(ours), gradient(Block()))


def test_import_without_torch_names_the_extra():
    program = "import sys; sys.modules['torch'] = None; import numbarope.torch"
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.stderr.splitlines()[-1].endswith('pip install "numbarope[torch]"')
