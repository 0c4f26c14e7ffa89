"""Model configs, spelled as the files of released models are."""

import numpy as np

SMALL = {"hidden_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA = {"model_type": "llama", **SMALL, "max_position_embeddings": 256}
SHORT = [1 + pair / 64 for pair in range(32)]
LONG = [1 + pair / 4 for pair in range(32)]
LONGROPE = {"short_factor": SHORT, "long_factor": LONG}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LAYERS = ["sliding_attention", "full_attention"]


def original(length):
    return {"original_max_position_embeddings": length}


def scaled(rope_type, **parameters):
    return {**LLAMA, "rope_scaling": {"rope_type": rope_type, **parameters}}


SAMPLES = {
    "null scaling": {**LLAMA, "rope_theta": 100000, "rope_scaling": None, "head_dim": None},
    "empty scaling": {**LLAMA, "rope_theta": 5e5, "rope_scaling": {}},
    "inner theta": {**LLAMA, "rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}},
    "type": {**LLAMA, "rope_scaling": {"type": "linear", "factor": 4}},
    "rope_type over type": scaled("linear", type="dynamic", factor=4.0),
    "dynamic": scaled("dynamic", factor=2.0),
    "llama3": {**scaled("llama3", **LLAMA3, **original(64)), "rope_theta": 5e5},
    "llama3 without a band": scaled("llama3", **{**LLAMA3, "high_freq_factor": 1.0}),
    "yarn": scaled("yarn", factor=4.0, **original(64)),
    "yarn from the maximum length": scaled("yarn", factor=4.0),
    "yarn with a null factor": scaled("yarn", factor=None, **original(64)),
    "yarn untruncated": scaled("yarn", factor=4.0, truncate=False, beta_fast=8, beta_slow=2),
    "yarn attention_factor": scaled("yarn", factor=4.0, attention_factor=0.75),
    "yarn mscale": scaled("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0.5),
    "yarn mscale of 1 alone": scaled("yarn", factor=4.0, mscale=1.0, mscale_all_dim=0),
    "outer original length": {**scaled("yarn", factor=4.0, **original(16)), **original(64)},
    "longrope": scaled("longrope", **LONGROPE, **original(64)),
    "longrope factor": scaled("longrope", **LONGROPE, **original(64), factor=16.0),
    "longrope attention_factor": scaled("longrope", **LONGROPE, attention_factor=1.5),
    "proportional": scaled("proportional", partial_rotary_factor=0.25, factor=2.0),
    **{
        f"phi3 {name}": {
            **LLAMA,
            **original(64),
            "model_type": "phi3",
            "rope_scaling": {"type": name, **LONGROPE},
        }
        for name in ("su", "yarn")
    },
    "phi3 partial": {**SMALL, "model_type": "phi3", "partial_rotary_factor": 0.5},
    "odd share of a head": {**SMALL, "model_type": "phi3", "partial_rotary_factor": 0.49},
    "gpt_neox old keys": {
        "model_type": "gpt_neox",
        "hidden_size": 256,
        "num_attention_heads": 4,
        "rotary_pct": 0.5,
        "rotary_emb_base": 500,
    },
    "gptj old keys": {"model_type": "gptj", "n_embd": 256, "n_head": 4, "rotary_dim": 32},
    "gpt_oss null scaling": {**SMALL, "model_type": "gpt_oss", "rope_scaling": None},
    "gpt_oss empty scaling": {**SMALL, "model_type": "gpt_oss", "rope_scaling": {}},
    "gpt_oss empty parameters": {**SMALL, "model_type": "gpt_oss", "rope_parameters": {}},
    "qwen2_vl flat": {
        **SMALL,
        "model_type": "qwen2_vl",
        "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
    },
    "qwen2_5_vl yarn": {
        **SMALL,
        "model_type": "qwen2_5_vl",
        "rope_scaling": {"type": "yarn", "factor": 4.0, "mrope_section": [8, 12, 12]},
    },
    "qwen3_vl nested": {
        "model_type": "qwen3_vl",
        "text_config": {
            **SMALL,
            "head_dim": 64,
            "rope_theta": 5000000,
            "rope_scaling": {"mrope_section": [12, 10, 10], "mrope_interleaved": True},
        },
    },
    "qwen3_vl long sections": {"model_type": "qwen3_vl", "text_config": {**SMALL, "head_dim": 64}},
    "llava": {"model_type": "llava", "text_config": {**LLAMA, "rope_theta": 1e6}},
    "gemma3 local base": {
        **SMALL,
        "model_type": "gemma3_text",
        "head_dim": 64,
        "rope_theta": 2e6,
        "rope_local_base_freq": 2e4,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    },
    "gemma3 per layer type": {
        "model_type": "gemma3",
        "text_config": {
            "head_dim": 64,
            "rope_parameters": {
                "full_attention": {"rope_type": "yarn", "factor": 4.0, **original(64)},
                "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            },
        },
    },
    "gemma4 global heads": {
        **SMALL,
        "model_type": "gemma4_text",
        "num_hidden_layers": 2,
        "layer_types": LAYERS,
        "head_dim": 64,
        "global_head_dim": 128,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
    },
    "gemma4 equal heads": {"model_type": "gemma4_text", "head_dim": 64, "global_head_dim": 64},
    "deepseek_v3 yarn": {
        "model_type": "deepseek_v3",
        "qk_nope_head_dim": 64,
        "rope_scaling": {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "deepseek_v3 halves": {
        "model_type": "deepseek_v3",
        "qk_nope_head_dim": 64,
        "rope_interleave": False,
    },
    "null kv heads": {**SMALL, "model_type": "qwen2", "num_key_value_heads": None},
    "glm4_moe qk norm": {**SMALL, "model_type": "glm4_moe", "use_qk_norm": True},
    "cohere qk norm": {**SMALL, "model_type": "cohere", "use_qk_norm": True},
    "llama4 without qk norm": {"model_type": "llama4_text", "use_qk_norm": False},
}


def four_layers(model_type, **keys):
    return {"model_type": model_type, **SMALL, "num_hidden_layers": 4, **keys}


YARN = {"rope_type": "yarn", "factor": 4.0, **original(1024)}
TWO_BY_TWO = {"layer_types": LAYERS * 2}

# Models whose layers differ. Layers with one letter share a rotation, and "-" has none.
LAYERED = {
    "gemma3 period": (four_layers("gemma3_text", sliding_window_pattern=3), "aaba"),
    "olmo3 flat scaling": (four_layers("olmo3", rope_theta=5e5, rope_scaling=YARN), "aaab"),
    "modernbert": (four_layers("modernbert", global_rope_theta=2e5, local_rope_theta=500), "abba"),
    "smollm3 flags": (four_layers("smollm3", no_rope_layers=[0, 1, 1, 0]), "-aa-"),
    "smollm3 interval": (four_layers("smollm3", no_rope_layer_interval=2), "a-a-"),
    "llama4 empty flags": (four_layers("llama4_text", no_rope_layers=[]), "aaa-"),
    "cohere2": (four_layers("cohere2", sliding_window_pattern=2), "a-a-"),
    "cohere2_moe dense": (
        four_layers("cohere2_moe", layer_types=LAYERS[::-1] * 2, first_k_dense_replace=1),
        "aa-a",
    ),
    "exaone4": (four_layers("exaone4", **TWO_BY_TWO), "a-a-"),
    "exaone4 without a window": (
        four_layers("exaone4", sliding_window=None, layer_types=["full_attention"] * 4),
        "aaaa",
    ),
    **{
        name: (four_layers(name, **TWO_BY_TWO), "a-a-")
        for name in ("afmoe", "beam", "ergo", "exaone_moe", "flint", "kolibri1", "lara_mini")
    },
    "granite_swa": (four_layers("granite_swa", layer_rope_theta=[1e4, 0, 500.0, 1e4]), "a-ba"),
    "muse_glimmer": (four_layers("muse_glimmer_text"), "aaa-"),
    "molmo2": (four_layers("molmo2_text", rope_scaling=YARN, rope_scaling_layers=[1]), "abaa"),
    "step3p5 lists": (
        four_layers(
            "step3p5",
            rope_theta=[1e4, 5e6] * 2,
            partial_rotary_factors=[1.0, 0.5] * 2,
            sliding_window=8,
            n_routed_experts=8,
            **TWO_BY_TWO,
        ),
        "abab",
    ),
    "qwen3_next": (four_layers("qwen3_next", full_attention_interval=2), "-a-a"),
    "lfm2": (four_layers("lfm2", full_attn_idxs=[2]), "--a-"),
    "bamba": (four_layers("bamba", attn_layer_indices=[1, 2], mamba_n_heads=8), "-aa-"),
    "recurrent_gemma": (four_layers("recurrent_gemma"), "--a-"),
    **{
        f"granitemoehybrid {kind}": (
            four_layers(
                "granitemoehybrid",
                layer_types=["mamba", "attention"] * 2,
                position_embedding_type=kind,
                rope_theta=1e4,
                mamba_n_heads=8,
            ),
            letters,
        )
        for kind, letters in (("rope", "-a-a"), ("nope", "----"))
    },
    "falcon alibi": (four_layers("falcon", alibi=True, rope_theta=1e4), "----"),
    "jamba": (four_layers("jamba", attn_layer_period=2, attn_layer_offset=1), "----"),
}


def assert_same_rotary(actual, expected):
    assert repr(actual) == repr(expected)
    np.testing.assert_array_equal(actual.inv_freq, expected.inv_freq)
