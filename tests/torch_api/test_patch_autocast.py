"""Under autocast with float32 weights, Q and K's norm still runs with the rotation."""

import pytest
import torch

import numbarope as nr
from numbarope.torch import patch
from support.patching import counting_ops
from support.tiny_models import logits_and_gradients, tiny, tokens
from support.torch_ops import random


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text", "olmo2"])
def test_fused_op_runs_and_is_as_near_to_float32_as_the_plain_model(family):
    model = tiny(family)
    _, exact = logits_and_gradients(model, tokens())

    def error_and_cached_keys():
        with torch.autocast("cpu"):
            _, found = logits_and_gradients(model, tokens())
            keys = model(tokens()).cache.layers[0].keys
        return sum((found[name] - exact[name]).norm() / exact[name].norm() for name in exact), keys

    plain_error, plain_keys = error_and_cached_keys()
    handle = patch(model)
    with counting_ops() as counts:
        error, keys = error_and_cached_keys()
    assert counts["rms_norm_rope_qk"] == 4
    assert "but" not in str(handle)
    assert error < 1.5 * plain_error
    torch.testing.assert_close(keys, plain_keys, rtol=2**-6, atol=2**-5)  # The dtype too.


def test_wider_weights_keep_their_precision_without_autocast():
    model = tiny("qwen3").model
    handle, attention, x = patch(model), model.layers[0].self_attn, random(2, 5, 64)
    attention.q_proj.register_forward_hook(lambda _, __, q: q.bfloat16())
    attention.k_proj.register_forward_hook(lambda _, __, k: k.bfloat16())
    with counting_ops() as counts:
        attention(x, model.rotary_emb(x, torch.arange(5)[None]), None)
    assert counts == {"rms_norm": 2, "rope_qk": 1}
    assert "but it ran its norms apart in a call on 4-D bfloat16" in str(handle)


class Rotated(Exception):
    """Ends an attention once Q and K are ready."""

    def update(self, *_, **__):
        raise self


def test_it_saves_what_the_op_saves_when_called_by_hand():
    model = tiny("qwen3").model
    patch(model)
    attention, x = model.layers[0].self_attn, random(2, 5, 64)
    cos, sin = model.rotary_emb(x, torch.arange(5)[None])

    def by_hand():
        q, k, _ = (getattr(attention, f"{n}_proj")(x).view(2, 5, -1, 64) for n in "qkv")
        rotary = nr.Rotary.from_tables(cos[..., :32], sin[..., :32], dim=64)
        weights = attention.q_norm.weight, attention.k_norm.weight
        nr.rms_norm_rope_qk(q, k, *weights, rotary, layout="bshd")

    def patched():
        with pytest.raises(Rotated):
            attention(x, (cos, sin), None, cache=Rotated())

    def saved_by(step):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None)
        with torch.autocast("cpu"), hooks:
            step()
        return [(tensor.dtype, tensor.untyped_storage().nbytes()) for tensor in saved]

    assert saved_by(patched) == saved_by(by_hand) != []
