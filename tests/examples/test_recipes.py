"""The recipes of docs/models.md give what the models' own modules do."""

import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import numbarope as nr
from support.patching import assert_close
from support.tiny_models import tiny
from support.torch_ops import random

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
POSITIONS = torch.tensor([0, 1, 2, 90, 41])
TWO_HEADS = {"olmo2": dict(num_attention_heads=2, num_key_value_heads=2)}
SLOTS = torch.tensor([6, 7, 0, 3, 2])


@pytest.fixture(scope="module")
def recipes():
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)), namespace)
    return namespace


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Layer:
    """What one attention of a model got and cached, with each as `(tokens, heads, size)`."""

    def __init__(self, family, index, positions=POSITIONS):
        model = tiny(family, **TWO_HEADS.get(family, {})).model
        self.attention = model.layers[index].self_attn
        self.attention.register_forward_pre_hook(self._note_input, with_kwargs=True)
        transformers.AttentionInterface.register("noting", self._note_q)
        model.config._attn_implementation = "noting"
        cache = model(inputs_embeds=random(1, 5, 64), position_ids=positions[..., None, :]).cache
        held = cache.layers[index]
        self.k, self.v = (x[0].transpose(0, 1) for x in (held.keys, held.values))
        self.rotary = nr.Rotary.from_config(model.config, layer=index)
        self.options = {"positions": positions, **nr.norm_options(model.config)}

    def _note_input(self, _, arguments, keywords):
        self.x = (arguments[0] if arguments else keywords["hidden_states"])[0]

    def _note_q(self, module, q, k, v, *_, **__):
        if module is self.attention:
            self.q = q[0].transpose(0, 1)
        return v.new_zeros(1, 5, q.shape[1], v.shape[-1]), None

    def arguments(self):
        caches = [torch.zeros(2, 4, *x.shape[1:]) for x in (self.k, self.v)]
        return self.attention, self.x, *caches, SLOTS, self.rotary


def cached(cache):
    return cache.flatten(0, 1)[SLOTS]


@pytest.mark.parametrize(
    ("recipe", "family", "index"),
    [
        ("gpt_oss", "gpt_oss", 0),
        ("qwen3_5", "qwen3_5_text", 1),
        ("gemma4", "gemma4_text", 0),
        ("gemma4", "gemma4_text", 1),  # K is used as V, and the rotation is proportional.
        ("olmo2", "olmo2", 0),
        ("llama4", "llama4_text", 0),
        ("llama4", "llama4_text", 1),  # It does not rotate.
    ],
)
def test_one_call_gives_the_models_q_and_cache(recipes, recipe, family, index, backend):
    three_axes = torch.stack([POSITIONS, POSITIONS.flip(0), POSITIONS + 7])
    layer = Layer(family, index, three_axes if recipe == "qwen3_5" else POSITIONS)
    _, _, k_cache, v_cache, *_ = arguments = layer.arguments()
    q = recipes[recipe](*arguments, **layer.options)
    assert_close((q, cached(k_cache), cached(v_cache)), (layer.q, layer.k, layer.v))


def test_deepseek_fills_one_latent_cache(recipes, backend):
    layer, cache = Layer("deepseek_v3", 0), torch.zeros(2, 4, 1, 128)
    where = cache[..., 64:], cache[..., :64], SLOTS, layer.rotary
    q = recipes["deepseek_v3"](layer.attention, layer.x, *where, **layer.options)

    def in_their_order(x):
        return torch.cat((x[..., :-64], x[..., -64::2], x[..., -63::2]), dim=-1)

    assert_close(in_their_order(q), layer.q)
    assert_close(in_their_order(cached(cache)), torch.cat((layer.k, layer.v), dim=-1))


@pytest.mark.parametrize(
    ("recipe", "family", "path"),
    [
        ("qwen3_5_gated_norm", "qwen3_5_text", "model.layers.0.linear_attn.norm"),
        ("mamba2_gated_norm", "mamba2", "backbone.layers.0.mixer.norm"),
    ],
)
def test_gated_norms(recipes, recipe, family, path, backend):
    norm = tiny(family).get_submodule(path)
    x, gate = random(2, 5, len(norm.weight))
    assert_close(recipes[recipe](norm, x, gate), norm(x, gate))


def test_gemma3s_layer_takes_two_calls_after_its_attention(recipes, backend):
    model, seen = tiny("gemma3_text").model, {}
    layer, next_norm = model.layers[0], model.layers[1].input_layernorm
    layer.input_layernorm.register_forward_pre_hook(lambda _, given: seen.update(residual=given[0]))
    layer.self_attn.register_forward_hook(lambda *call: seen.update(attended=call[2][0]))
    next_norm.register_forward_hook(lambda _, given, y: seen.update(expected=(y, given[0])))
    model(inputs_embeds=random(1, 5, 64))
    given = layer, seen["attended"], seen["residual"], next_norm
    assert_close(recipes["gemma3_layer"](*given, **nr.norm_options(model.config)), seen["expected"])


def test_wan_gives_the_q_and_k_that_its_attention_uses(recipes, backend):
    from diffusers.models.transformers import transformer_wan as wan

    attn, x = (
        wan.WanAttention(128, heads=2, dim_head=64, processor=wan.WanAttnProcessor()),
        random(1, 12, 128),
    )
    attn.norm_q.weight.data, attn.norm_k.weight.data = random(2, 128)
    tables = wan.WanRotaryPosEmbed(64, (1, 1, 1), 8)(torch.zeros(1, 1, 2, 2, 3))
    with mock.patch.object(wan, "dispatch_attention_fn", wraps=wan.dispatch_attention_fn) as attend:
        attn(x, rotary_emb=tables)
    assert_close(recipes["wan"](attn, x, *tables), attend.call_args.args[:2])


def test_shifted_keys_are_those_of_the_earlier_positions(recipes, backend):
    late, early = (Layer("gpt_oss", 0, POSITIONS + start) for start in (30, 0))
    assert late.rotary.scale > 1.3
    blocks = late.k[None].clone()
    recipes["shift_back"](blocks, late.rotary, 30)
    assert_close(blocks[0], early.k)


def test_warm_up_leaves_the_cache_untouched(recipes):
    layer = Layer("gpt_oss", 0)
    _, _, k_cache, v_cache, *_ = arguments = layer.arguments()
    recipes["warm_up"](recipes["gpt_oss"], *arguments, **layer.options)
    assert not k_cache.any()
    assert not v_cache.any()
