"""A config is read rightly, or with a warning that names the key, or not at all."""

import numpy as np
import pytest
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import numbarope as nr
from numbarope import Rotary
from support.model_configs import LAYERS, LLAMA, LONGROPE, SMALL, YARN, original, scaled

pytestmark = pytest.mark.filterwarnings("error::numbarope.ConfigWarning")

NOVEL = {**SMALL, "model_type": "novel", "rope_theta": 1e4}
QWEN3 = {"model_type": "qwen3", "head_dim": 64, "rope_theta": 1e6}
QWEN3_VL = {"model_type": "qwen3_vl", "text_config": {"head_dim": 128, "rope_theta": 5e6}}
CHATGLM = {**SMALL, "model_type": "chatglm", "kv_channels": 128, "original_rope": True}
MROPE = {"type": "mrope", "mrope_section": [8, 12, 12]}
NO_MLA = dict(model_type="deepseek_v2", use_mla=False, hidden_size=1280, num_attention_heads=10)
HALF_OF_64 = Rotary(64)


def read(config):
    """With the pairing, where a refusal would ask for it."""
    unknown = config.get("model_type", "novel") == "novel"
    return Rotary.from_config(config, interleaved=False if unknown else None)


RIGHT = {
    "MLX's pairing": ({**LLAMA, "rope_traditional": True}, Rotary(64, interleaved=True)),
    "Meta's format": (
        {"model_type": "llama", "dim": 64, "n_heads": 8, "rope_theta": 5e5},
        Rotary(8, base=5e5, interleaved=True),
    ),
    "another key for the head": ({**SMALL, "model_type": "jetmoe", "kv_channels": 32}, Rotary(32)),
    "that key in any family": ({**NOVEL, "kv_channels": 32}, Rotary(32)),
    "another key for the base": ({**LLAMA, "rotary_base": 500}, Rotary(64, base=500)),
    "another key for the share": ({**NOVEL, "rope_pct": 0.25}, Rotary(16)),
    "a base among the attention's keys": (
        {"model_type": "dbrx", "d_model": 64, "n_heads": 2, "attn_config": {"rope_theta": 5e5}},
        Rotary(32, base=5e5),
    ),
    "a base beside text_config": (
        {"model_type": "llava", "rope_theta": 500, "text_config": LLAMA},
        Rotary(64, base=500),
    ),
    "a share in the model's code": (CHATGLM, Rotary(64, interleaved=True)),
    "a ratio on the base": ({**CHATGLM, "rope_ratio": 500}, Rotary(64, base=5e6, interleaved=True)),
    "the opposite direction": (
        {**SMALL, "model_type": "nanochat"},
        Rotary.from_inv_freq(-HALF_OF_64.inv_freq),
    ),
    "sections that cycle unsaid": (
        {"model_type": "cosmos3_edge_text", "rope_scaling": {"mrope_section": [24, 20, 20]}},
        Rotary(128, base=1e8, sections=(24, 20, 20), cycle_sections=True),
    ),
    "a thinker beside a talker": (
        {
            "model_type": "qwen2_5_omni",
            "talker_config": {"head_dim": 128, "rope_theta": 5.0},
            "thinker_config": {"text_config": {**SMALL, "rope_theta": 2e6, "rope_scaling": MROPE}},
        },
        Rotary(64, base=2e6, sections=(8, 12, 12)),
    ),
    "llm_config": (
        {"model_type": "internvl_chat", "llm_config": QWEN3, "vision_config": {"use_rope": True}},
        Rotary(64, base=1e6),
    ),
    "llm_cfg": ({"model_type": "vila", "hidden_size": 256, "llm_cfg": QWEN3}, Rotary(64, base=1e6)),
    "DeepSeek without latent attention": (NO_MLA, Rotary(128)),
    "the same with latent sizes of 0": (
        {**NO_MLA, "qk_rope_head_dim": 0, "qk_nope_head_dim": 0},
        Rotary(128),
    ),
    "the same as transformers saves it": (AutoConfig.for_model(**NO_MLA).to_dict(), Rotary(128)),
    "DeepSeek with latent attention": (
        {**NO_MLA, "use_mla": True},
        Rotary(64, interleaved=True, start=-64),
    ),
    "a share of all the latent channels": (
        {
            "model_type": "glm4_moe_lite",
            "partial_rotary_factor": 1.0,
            "rope_parameters": dict(rope_type="default", rope_theta=1e6, partial_rotary_factor=1.0),
        },
        Rotary(64, base=1e6, interleaved=True, start=-64),
    ),
    "a null base beside the real one": (
        {**LLAMA, "rope_theta": None, "rope_parameters": {"rope_theta": 500}},
        Rotary(64, base=500),
    ),
    "sections beside an added scaling": (
        {
            **SMALL,
            "model_type": "qwen2_vl",
            "rope_parameters": {"rope_type": "default", "rope_theta": 500, **MROPE},
            "rope_scaling": {"type": "linear", "factor": 1},
        },
        Rotary(64, base=500, sections=(8, 12, 12)),
    ),
    "settings repeated outside text_config": (
        {
            "model_type": "qwen2_5_vl",
            "rope_theta": 500,
            "rope_scaling": MROPE,
            "text_config": {
                **SMALL,
                "rope_theta": 500,
                "rope_scaling": MROPE | {"type": "default"},
            },
        },
        Rotary(64, base=500, sections=(8, 12, 12)),
    ),
    **{
        f"{key} changes nothing": ({**LLAMA, key: value}, HALF_OF_64)
        for key, value in {
            "rope_interleaved": False,
            "rope_traditional": False,
            "use_scaled_rope": False,
            "alibi": False,
            "is_neox_style": True,
            "position_embedding_type": "rope",
            "positional_embedding_type": "rope_gpt_neox",
            "use_pos_enc": True,
            "attn_rotary_emb": 64,
            "no_rope_layers": [],
            "kv_channels": 64,
            "interpolate_factor": 1,
            "routed_scaling_factor": 2.5,
            "properties": "many",
            "indexer_rope_interleave": True,
            "id2label": {"rope": 0},
            "quantization": {"model.rotary_emb": {"bits": 4}},
        }.items()
    },
}

WARNED = [
    ("rope_scaling.attn_factor", {**QWEN3, "rope_scaling": YARN | {"attn_factor": 0.87825}}),
    ("rope_scaling.apply_yarn_scaling", scaled(**YARN, apply_yarn_scaling=False)),
    ("rope_scaling.factor", scaled("default", factor=4)),
    ("rope_scaling.factor", {**QWEN3_VL, "rope_scaling": YARN}),
    ("rope_theta", {**QWEN3_VL, "rope_theta": 1e4}),
    ("rope_interleaved", {**LLAMA, "rope_interleaved": True}),
    ("rope_traditional", {"model_type": "glm4", "rope_traditional": False}),
    ("rope_scalling.factor", {**LLAMA, "rope_scalling": YARN}),
    ("ropeTheta", {**LLAMA, "ropeTheta": 5e5}),
    ("factor", {**LLAMA, "factor": 4}),
    ("kv_channels", {**LLAMA, "kv_channels": 128}),
    ("use_rope", {**LLAMA, "use_rope": False}),
    ("no_rope_layers", {**LLAMA, "no_rope_layers": [1, 0]}),
    (r"blocks\[1\].attention.rope", {**LLAMA, "blocks": [{}, {"attention": {"rope": "2d"}}]}),
    ("rotary_dim", {"model_type": "minimax_m3_vl_text", "rotary_dim": 64}),
    ("rope_theta", {"model_type": "gpt2", "rope_theta": 1e4}),
    ("may have erased", {"model_type": "qwen3", "rope_parameters": YARN}),
    ("text alone", {"model_type": "ernie4_5_vl_moe_text"}),
    ("use_dynamic_ntk", {**NOVEL, "use_dynamic_ntk": True}),
    ("rotary_emb_interleaved", {**NOVEL, "rotary_emb_interleaved": True}),
    ("position_embedding_type", {**NOVEL, "position_embedding_type": "absolute"}),
    ("rope_theta is missing", SMALL),
    ("layer_types sets layers apart", {**NOVEL, "layer_types": LAYERS}),
    ("hybrid_override_pattern", {**NOVEL, "hybrid_override_pattern": "M-M*"}),
    ("patch_size suggests several", {**NOVEL, "patch_size": 2}),
    ("family is unknown.*spatial_patch_size", {**NOVEL, "vocab_size": 9, "spatial_patch_size": 16}),
    ("use_mla", {"model_type": "deepseek_v3", "use_mla": False}),
    ("partial_rotary_factor", {"model_type": "glm4_moe_lite", "partial_rotary_factor": 0.5}),
    ("rope_theta is null, so the default of 10000", {**LLAMA, "rope_theta": None}),
    ("rope_theta is null", {**LLAMA, "rope_parameters": {"rope_theta": None}}),
    ("rotary_emb_base is null", {"model_type": "gpt_neox", "rotary_emb_base": None}),
    ("partial_rotary_factor is null", {"model_type": "phi", "partial_rotary_factor": None}),
    ("head_dim is null", {**QWEN3, "head_dim": None}),
    ("mrope_section does not say", {**NOVEL, "rope_scaling": MROPE}),
]

REFUSED = [
    ("yarn changes the rotation", {"dim": 64, "n_heads": 2, "yarn": {"factor": 8, "beta": 32}}),
    ("yarn changes the rotation", {**LLAMA, "yarn": {"factor": 8}}),
    ("use_scaled_rope", {"model_type": "llama", "dim": 64, "n_heads": 8, "use_scaled_rope": True}),
    ("does not say which channels pair up", {"model_type": "qwen3", "dim": 64, "n_heads": 8}),
    ("rope_ratio may scale", {**CHATGLM, "rope_ratio": 16}),
    ("position_encoding_2d", {**CHATGLM, "position_encoding_2d": True}),
    ("no Rotary has", {"model_type": "ernie4_5_vl_moe", "rope_scaling": MROPE}),
    ("learn their frequencies", {"model_type": "mistral_large4_text"}),
    ("the sizes are under model", {"model_type": "llama", "model": SMALL}),
    ("the sizes are under decoder_config", {"hidden_size": 256, "decoder_config": QWEN3}),
    ("diffusion.*Rotary.axial", {"hidden_size": 3072, "num_heads": 24, "axes_dim": [16, 56, 56]}),
    ("dinov3_vit is a vision model.*Rotary.axial", {**NOVEL, "model_type": "dinov3_vit"}),
    ("llama4_vision_model is a vision", {**NOVEL, "model_type": "llama4_vision_model"}),
    ("qwen3_vl is a vision", {"model_type": "qwen3_vl", "depth": 27, "patch_size": 16}),
    ("Flux.* is a diffusion.*Rotary.axial", {"_class_name": "FluxTransformer2DModel", **NOVEL}),
    ("over 10,000 keys", {**LLAMA, **dict.fromkeys(map(str, range(10_000)), 0)}),
    ("over 10,000 keys", {**LLAMA, "notes": [{"a": 0, "b": 0}] * 4000}),
]


@pytest.mark.parametrize("name", RIGHT)
def test_read_rightly_and_in_silence(name):
    config, expected = RIGHT[name]
    assert read(config) == expected


@pytest.mark.parametrize(("named", "config"), WARNED, ids=[row[0] for row in WARNED])
def test_warning_names_the_key_and_points_at_the_caller(named, config):
    with pytest.warns(nr.ConfigWarning, match=f"^config: .*{named}") as caught:
        read(config)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(("message", "config"), REFUSED, ids=[row[0] for row in REFUSED])
def test_refusal_names_the_cause(message, config):
    with pytest.raises(ValueError, match=f"^config: .*{message}"):
        read(config)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("scaling", [YARN, {}, None])
def test_base_that_an_edit_erased_is_not_replaced_by_a_default(scaling):
    config = AutoConfig.for_model(**QWEN3)
    config.rope_scaling = scaling
    with pytest.raises(ValueError, match="an edit may have erased"):
        Rotary.from_config(config)


def test_class_names_the_family_where_model_type_is_missing():
    config = {"architectures": ["MiniCPM3ForCausalLM"], "qk_rope_head_dim": 16}
    assert Rotary.from_config(config) == Rotary(16, start=-16)


def test_mapping_that_holds_itself_is_refused():
    config = dict(LLAMA)
    config["parent"] = config
    with pytest.raises(ValueError, match="32 levels"):
        Rotary.from_config(config)


def test_hunyuans_alpha_stretches_the_base():
    scaling = {"type": "dynamic", "alpha": 1000.0, "factor": 1.0, "beta_fast": 32, "mscale": 1.0}
    rotary = read({**SMALL, "model_type": "hunyuan_v1_dense", "rope_scaling": scaling})
    np.testing.assert_allclose(rotary.inv_freq, Rotary(64, base=1e4 * 1000 ** (64 / 62)).inv_freq)
    assert rotary.max_positions is None


def test_phimoe_has_a_scale_for_each_length():
    config = scaled("longrope", **LONGROPE, **original(64), short_mscale=1.1, long_mscale=1.3)
    config["model_type"] = "phimoe"
    assert read(config).scale == 1.1
    with pytest.warns(nr.ConfigWarning, match="long_factor was used"):
        assert Rotary.from_config(config, seq_len=65).scale == 1.3


@pytest.mark.parametrize(
    ("keys", "deepseeks"),
    [
        ({"mscale": 0.707, "mscale_all_dim": 0}, "1.261"),
        ({"mscale": 0.707}, "1.261"),
        ({"mscale_all_dim": 1.0}, "1"),
    ],
)
def test_yarn_scale_is_transformers_with_a_warning_where_deepseeks_differs(keys, deepseeks):
    parameters = YARN | {"rope_theta": 1e4, "factor": 40.0} | keys
    config = {"model_type": "deepseek_v2", "rope_parameters": parameters}
    with pytest.warns(nr.ConfigWarning, match=rf"mscale.* 1\.369 .* gives {deepseeks}\. "):
        rotary = read(config)
    _, scale = ROPE_INIT_FUNCTIONS["yarn"](AutoConfig.for_model(**config))
    assert rotary.scale == pytest.approx(scale)


def test_falcon_perception_rotates_half_a_head_for_text():
    config = {"model_type": "falcon_perception", "dim": 1024, "n_heads": 16, "head_dim": 128}
    with pytest.warns(nr.ConfigWarning, match="right for text alone"):
        assert Rotary.from_config(config, interleaved=True) == Rotary(64, interleaved=True)


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"decoder_config": QWEN3}, "the one under decoder_config"),
        ({"patch_size": [1, 2, 2], "in_channels": 16}, "Rotary.axial"),
    ],
)
def test_request_for_the_pairing_names_what_may_be_the_real_cause(keys, advice):
    with pytest.raises(ValueError, match=advice):
        Rotary.from_config(NOVEL | keys)
