"""transformers' own modules, built from the same config, are the oracle."""

import copy
import importlib
from dataclasses import asdict

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig

import numbarope as nr
from numbarope._config import layer_types, read_model
from support.model_configs import SAMPLES, SMALL

pytestmark = pytest.mark.filterwarnings("error::numbarope.ConfigWarning")

# These go through the kernels, channel by channel. `test_families` has the whole table.
FAMILIES = [
    *("cohere", "deepseek_v3", "gemma", "gemma3", "gemma4", "glm4", "glm4_moe"),
    *("gpt_neox", "gpt_oss", "gptj", "llama", "llama4", "mixtral", "olmo2"),
    *("phi3", "qwen2", "qwen2_5_vl", "qwen3", "qwen3_5", "qwen3_next", "qwen3_vl"),
]
# With nothing but a model_type, every value is one of the family's defaults.
CONFIGS = {**{family: {"model_type": family} for family in FAMILIES}, **SAMPLES}
SECTIONS = {"rope_parameters": {"mrope_section": [8, 12, 12]}}
HEADS_OF_64 = {
    "deepseek_v3": {"qk_nope_head_dim": 64},
    "gemma4": {"head_dim": 64, "global_head_dim": 64},
    "gptj": {"n_embd": 256, "n_head": 4, "rotary_dim": 32},
    "qwen2_5_vl": {**SMALL, **SECTIONS},
}
OTHER_TOWERS = ("Vision", "Audio", "Gated", "Weightless", "Flash")


class Oracle:
    def __init__(self, raw):
        self.config = AutoConfig.for_model(**copy.deepcopy(raw))
        self.text = self.config.get_text_config()
        name = type(self.text).__module__.replace(".configuration_", ".modeling_")
        self.module = importlib.import_module(name)
        self.family = self.text.model_type.removesuffix("_text")

    def find(self, suffix):
        """The text model's class whose name ends in `suffix`, if it has one."""
        found = [
            value
            for name, value in vars(self.module).items()
            if name.endswith(suffix) and not any(word in name for word in OTHER_TOWERS)
            if getattr(value, "__module__", None) == self.module.__name__
        ]
        assert len(found) <= 1
        return found[0] if found else None

    def attention(self, layer_type):
        layers = getattr(self.text, "layer_types", None)
        with torch.device("meta"):
            return self.find("Attention")(self.text, layers.index(layer_type) if layer_type else 0)

    def head_dim(self, layer_type):
        attention = self.attention(layer_type)
        names = ("qk_head_dim", "head_dim", "head_size")
        return next(getattr(attention, name) for name in names if hasattr(attention, name))

    def rotate(self, q, k, positions, layer_type):
        """Rotates `bhsd` arrays as the family's attention does."""
        q, k, positions = map(torch.from_numpy, (q, k, positions))
        rotary = self.find("RotaryEmbedding")(self.text)
        angles = rotary(q, positions, *filter(None, [layer_type]))
        rotate = getattr(self, f"_rotate_{self.family}", self._rotate_both)
        return [x.numpy() for x in rotate(q, k, angles)]

    def _rotate_both(self, q, k, angles):
        return self.module.apply_rotary_pos_emb(q, k, *angles)

    def _rotate_gemma4(self, q, k, angles):
        return [self.module.apply_rotary_pos_emb(x, *angles) for x in (q, k)]

    def _rotate_llama4(self, q, k, angles):
        rotated = self.module.apply_rotary_emb(q.transpose(1, 2), k.transpose(1, 2), angles)
        return [x.transpose(1, 2) for x in rotated]

    def _rotate_gptj(self, q, k, angles):
        dim = self.text.rotary_dim
        rotate = self.module.apply_rotary_pos_emb  # Takes `bshd`.
        rotated = [rotate(x[..., :dim].transpose(1, 2), *angles).transpose(1, 2) for x in (q, k)]
        return [torch.cat([t, x[..., dim:]], -1) for x, t in zip((q, k), rotated, strict=True)]

    def _rotate_deepseek_v3(self, q, k, angles):
        kept = self.text.qk_nope_head_dim
        tails = q[..., kept:], k[..., kept:]
        if self.text.rope_interleave:
            # transformers leaves the rotated pairs in half-split order, which scores ignore.
            halves = self.module.apply_rotary_pos_emb_interleave(*tails, *angles)
            rotated = [torch.stack(x.chunk(2, -1), -1).flatten(-2) for x in halves]
        else:
            rotated = self._rotate_both(*tails, angles)
        return [torch.cat([x[..., :kept], t], -1) for x, t in zip((q, k), rotated, strict=True)]


def assert_rotations_match(raw, layer_type, *, length, seq_len=None):
    oracle = Oracle(raw)
    rotary = nr.Rotary.from_config(raw, layer_type=layer_type, seq_len=seq_len)
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((2, h, 5, oracle.head_dim(layer_type)), "f4") for h in (3, 1))
    multi_axis = hasattr(oracle.find("RotaryEmbedding"), "recomposition_frequencies")
    positions = rng.integers(7, length, (3, 2, 5) if multi_axis else (2, 5))
    positions.flat[0] = length - 1  # transformers takes the sequence's length from the positions.

    ours = nr.rope_qk(q, k, rotary, layout="bhsd", positions=positions)

    for actual, expected in zip(ours, oracle.rotate(q, k, positions, layer_type), strict=True):
        # transformers' float32 angles are off by about 1e-7 · position, on values of up to 5.
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6 * length)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_rotates_q_and_k_as_in_transformers(family):
    model_type = f"{family}_text" if f"{family}_text" in CONFIG_MAPPING else family
    raw = {"model_type": model_type, **HEADS_OF_64.get(family, {**SMALL, "head_dim": 64})}
    for layer_type in layer_types(raw):
        assert_rotations_match(raw, layer_type, length=60)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_type_and_spelling_rotates_q_and_k_as_in_transformers(name):
    for layer_type in layer_types(SAMPLES[name]):
        assert_rotations_match(SAMPLES[name], layer_type, length=60)


@pytest.mark.parametrize("name", ["dynamic", "longrope", "longrope factor", "phi3 su"])
@pytest.mark.parametrize("length", [64, 65, 256, 257, 1000])
def test_length_picks_the_same_frequencies_as_in_transformers(name, length):
    assert_rotations_match(SAMPLES[name], None, length=length, seq_len=length)


@pytest.mark.parametrize("name", [name for name in CONFIGS if not name.startswith("gptj")])
def test_even_the_slowest_frequencies_match(name):
    """Slow pairs barely move at the small positions where float32 angles can be compared."""
    raw = CONFIGS[name]
    oracle = Oracle(raw)
    theirs = oracle.find("RotaryEmbedding")(oracle.text)
    for layer_type in layer_types(raw):
        prefix = f"{layer_type}_" if layer_type else ""
        rotary = nr.Rotary.from_config(raw, layer_type=layer_type)
        np.testing.assert_allclose(rotary.inv_freq, getattr(theirs, f"{prefix}inv_freq"), rtol=2e-6)
        assert rotary.scale == pytest.approx(getattr(theirs, f"{prefix}attention_scaling"), 1e-12)


@pytest.mark.parametrize("name", CONFIGS)
def test_config_object_and_saved_file_read_as_the_raw_dict(name, tmp_path):
    def read(config, layer_type):
        return asdict(read_model(config, layer_type=layer_type)) | {"sources": None}

    raw = CONFIGS[name]
    config = Oracle(raw).config
    config.save_pretrained(tmp_path)
    for form in (config, config.get_text_config(), tmp_path):
        assert layer_types(form) == layer_types(raw)
        for layer_type in layer_types(raw):
            np.testing.assert_equal(read(form, layer_type), read(raw, layer_type))


@pytest.mark.parametrize("name", CONFIGS)
def test_shapes_and_qk_norm_are_those_of_the_attention_module(name):
    oracle = Oracle(CONFIGS[name])
    for layer_type in layer_types(CONFIGS[name]):
        model = read_model(CONFIGS[name], layer_type=layer_type)
        keys = oracle.text.per_layer_config[layer_type] if layer_type else oracle.text
        assert model.head_dim == oracle.head_dim(layer_type)
        assert (model.hidden_size, model.q_heads) == (keys.hidden_size, keys.num_attention_heads)
        assert model.kv_heads == getattr(keys, "num_key_value_heads", keys.num_attention_heads)
        spellings = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon")
        assert [model.eps] == [getattr(keys, key) for key in spellings if hasattr(keys, key)]
        assert model.qk_norm == qk_norm_of(oracle.attention(layer_type), model.head_dim)


def qk_norm_of(attention, head_dim):
    if hasattr(attention, "qk_norm"):
        return "after_rope"
    if not hasattr(attention, "q_norm"):
        return "none"
    if "LayerNorm" in type(attention.q_norm).__name__:
        return "layer_norm"
    return "per_head" if attention.q_norm.weight.shape == (head_dim,) else "all_heads"
