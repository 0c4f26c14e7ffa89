"""Code that `patch` has never seen is patched if it is verified, and otherwise left alone."""

import pytest
import torch
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from numbarope.torch import patch
from support.patching import assert_close, count_ops
from support.tiny_models import logits_and_gradients, tiny, tokens
from support.torch_ops import random


def patch_and_compare(model):
    expected = logits_and_gradients(model, tokens())
    summary = str(patch(model))
    assert_close(logits_and_gradients(model, tokens()), expected)
    return summary


def test_model_with_nothing_to_patch_is_refused_with_the_reasons():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ValueError, match=r"(?s)no RMSNorm or rotation.*Sequential\.1 does not"):
        patch(model)
    assert [vars(module) for module in model.modules()] == before


def test_not_a_module():
    with pytest.raises(TypeError, match="model is a str"):
        patch("Qwen/Qwen3-0.6B")


def test_forward_that_something_else_put_on_a_module_stays():
    model = tiny("qwen3")
    model.model.norm.forward = torch.tanh
    handle = patch(model)
    assert str(handle).splitlines()[-1] == (
        "  1 × Qwen3RMSNorm: left alone, as Qwen3ForCausalLM.model.norm has a forward that "
        "something else put on it"
    )
    handle.undo()
    assert model.model.norm.forward is torch.tanh


def test_layer_without_its_embedding_has_only_its_norms_patched():
    summary = str(patch(tiny("qwen3").model.layers[0]))
    assert "4 × Qwen3RMSNorm: rms_norm" in summary
    assert "self_attn has no rotary embedding" in summary


class Scaler(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.weight, self.epsilon = nn.Parameter(random(64).detach()), 1e-3
        self.formula = formula

    def forward(self, x):
        return self.formula(self, x.float()).to(x.dtype)


def unit(x, eps):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


NOT_OURS = {
    "doubled": lambda m, x: 2 * unit(x, m.epsilon) * m.weight,
    "centred": lambda m, x: unit(x - x.mean(-1, keepdim=True), m.epsilon) * m.weight,
    "eps outside": lambda m, x: x / (x.square().mean(-1, True).sqrt() + m.epsilon) * m.weight,
    "another eps": lambda m, x: unit(x, 1e-3) * m.weight,
    "clamped": lambda m, x: unit(x.clamp(-65504, 65504), m.epsilon) * m.weight,
    "frozen": lambda m, x: unit(x, m.epsilon) * m.weight.detach(),
    "dropout": lambda m, x: torch.dropout(unit(x, m.epsilon) * m.weight, 0.1, m.training),
}


@pytest.mark.parametrize("formula", NOT_OURS)
def test_norm_that_computes_something_else_is_left_alone(formula):
    ours = Scaler(lambda m, x: unit(x, m.epsilon) * (1 + m.weight))
    model, x = nn.Sequential(ours, Scaler(NOT_OURS[formula]), nn.RMSNorm(64)).eval(), random(3, 64)
    expected = model(x)
    assert "Sequential.1 does not compute an RMSNorm" in str(patch(model))
    assert count_ops(model, x) == {"rms_norm": 2}
    assert_close(model(x), expected)


def test_module_that_cannot_be_probed_is_left_alone():
    class Frozen(Scaler):
        def train(self, mode=True):
            raise RuntimeError("frozen")

    summary = str(patch(nn.Sequential(Frozen(NOT_OURS["doubled"]), nn.RMSNorm(64))))
    assert "Sequential.0 fails on a small example (RuntimeError('frozen'))" in summary


def test_call_unlike_those_verified_runs_the_modules_own_code():
    norm = Scaler(lambda m, x: (unit(x.view(-1, 64), m.epsilon) * m.weight).view(x.shape))
    x = random(3, 128)
    expected = norm(x)
    patch(norm)
    assert (count_ops(norm, x[:, :64].clone()), count_ops(norm, x)) == ({"rms_norm": 1}, {})
    assert torch.equal(norm(x), expected)
    assert torch.equal(norm(x=x), expected)


def backwards(x):
    first, second = x.chunk(2, dim=-1)
    return torch.cat((second, -first), dim=-1)


def interleaved_tables(self, x, position_ids):
    angles = (position_ids[..., None] * self.inv_freq).repeat_interleave(2, dim=-1)
    return angles.cos(), angles.sin()


def halves_that_differ_for_images(self, x, position_ids):
    rows, columns = position_ids.expand(2, -1, -1)[..., None] * self.inv_freq
    angles = torch.cat((rows, columns), dim=-1)
    return angles.cos(), angles.sin()


@pytest.mark.parametrize(
    ("owner", "name", "code"),
    [
        (qwen3, "rotate_half", backwards),
        (qwen3.Qwen3RotaryEmbedding, "forward", interleaved_tables),
        (qwen3.Qwen3RotaryEmbedding, "forward", halves_that_differ_for_images),
    ],
)
def test_rotation_that_is_not_ours_is_left_alone(owner, name, code, monkeypatch):
    monkeypatch.setattr(owner, name, code)
    model = tiny("qwen3")
    assert "self_attn does not compute a rotation" in patch_and_compare(model)
    assert count_ops(model) == {"rms_norm": 9}


apply_rotary_pos_emb = qwen3.apply_rotary_pos_emb


def project(self, hidden):
    return [
        linear(hidden).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
        for linear in (self.q_proj, self.k_proj)
    ]


def mix(self, q, k):
    return self.o_proj((q @ k.mT).softmax(-1).matmul(k).transpose(1, 2).flatten(2)), None


def norm_after_rope(self, hidden_states, position_embeddings, **_):
    q, k = apply_rotary_pos_emb(*project(self, hidden_states), *position_embeddings)
    return mix(self, self.q_norm(q), self.k_norm(k))


def scaling_before_rope(self, hidden_states, position_embeddings, **_):
    q, k = project(self, hidden_states)
    q, k = self.q_norm(q) * self.scaling, self.k_norm(k)
    return mix(self, *apply_rotary_pos_emb(q, k, *position_embeddings))


def scaling_in_place(self, hidden_states, position_embeddings, **_):
    q, k = project(self, hidden_states)
    q, k = self.q_norm(q), self.k_norm(k)
    if hidden_states.shape[1] > 6 and self.layer_idx == 0:  # No probe takes this branch.
        q.mul_(self.scaling)
    return mix(self, *apply_rotary_pos_emb(q, k, *position_embeddings))


def norm_is_read_later(self, hidden_states, position_embeddings, **_):
    q, k = project(self, hidden_states)
    q, k = apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), *position_embeddings)
    return mix(self, q * self.q_norm.variance_epsilon, k)


def keys_are_used_twice(self, hidden_states, position_embeddings, **_):
    q, k = project(self, hidden_states)
    k = self.k_norm(k)
    q, rotated = apply_rotary_pos_emb(self.q_norm(q), k, *position_embeddings)
    return mix(self, q, (rotated + torch.tanh(k) + k.cos() + 2 * k) / 32)


def input_of_the_norm_is_changed(self, hidden_states, position_embeddings, **_):
    q, k = project(self, hidden_states)
    normed = self.q_norm(q := q.detach()), self.k_norm(k)
    if not torch.is_grad_enabled():
        q.add_(1)
    q, k = apply_rotary_pos_emb(*normed, *position_embeddings)
    return mix(self, q, k)


def tokens_before_heads(self, hidden_states, position_embeddings, **_):
    q, k = (x.transpose(1, 2) for x in project(self, hidden_states))
    q, k = apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), *position_embeddings, 2)
    return mix(self, q.transpose(1, 2), k.transpose(1, 2))


def other_arguments_for_long_inputs(self, hidden_states, position_embeddings, **_):
    q, k = project(self, hidden_states)
    cos, sin = (table[0] if q.shape[2] > 6 else table for table in position_embeddings)
    q, k = apply_rotary_pos_emb(self.q_norm(q), self.k_norm(k), cos, sin, cos.ndim - 2)
    return mix(self, q, k)


@pytest.mark.parametrize(
    ("forward", "op", "calls"),
    [
        (norm_after_rope, "rope_qk", 2),
        (scaling_before_rope, "rope_qk", 2),
        (scaling_in_place, "rms_norm_rope_qk", 1),
        (norm_is_read_later, "rope_qk", 2),
        (input_of_the_norm_is_changed, "rope_qk", 2),
        (keys_are_used_twice, "rms_norm_rope_qk", 2),
        (tokens_before_heads, "rms_norm_rope_qk", 2),
        (other_arguments_for_long_inputs, "rms_norm_rope_qk", 0),
    ],
)
def test_attention_is_fused_only_where_that_is_right(forward, op, calls, monkeypatch):
    monkeypatch.setattr(qwen3.Qwen3Attention, "forward", forward)
    model = tiny("qwen3")
    assert f"2 × Qwen3Attention: {op}" in patch_and_compare(model)
    assert count_ops(model).get(op, 0) == calls


def test_head_norm_that_is_set_to_none_later_is_skipped(monkeypatch):
    def forward(self, hidden_states, position_embeddings, **_):
        q, k = project(self, hidden_states)
        q = q if self.q_norm is None else self.q_norm(q)
        return mix(self, *apply_rotary_pos_emb(q, self.k_norm(k), *position_embeddings))

    monkeypatch.setattr(qwen3.Qwen3Attention, "forward", forward)
    models = tiny("qwen3"), tiny("qwen3")
    assert "rms_norm_rope_qk" in str(patch(models[0]))
    for model in models:
        model.model.layers[0].self_attn.q_norm = None
    assert_close(*[model(tokens()).logits for model in models])


def test_probes_neither_heed_nor_change_the_callers_state():
    model, state, calls = tiny("qwen3"), torch.get_rng_state(), []
    for module in model.modules():
        module.register_forward_hook(lambda *_: calls.append(1))
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert "2 × Qwen3Attention: rms_norm_rope_qk" in str(patch(model))
    assert torch.equal(torch.get_rng_state(), state)
    assert not calls


def test_default_device_is_not_touched_even_if_it_does_not_exist():
    model = nn.Sequential(nn.RMSNorm(64))
    with torch.device("cuda:99"):
        assert "RMSNorm: rms_norm" in str(patch(model))
