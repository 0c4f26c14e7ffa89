"""What sets some families apart, beyond the columns of their row in `families`."""

from typing import Any

from numbarope._config import patterns
from numbarope._config.family import FULL, LINEAR, SLIDING
from numbarope._config.patterns import among, coded, every


def _keys(**defaults: Any) -> dict[str, Any]:
    return {"defaults": defaults}


def _latent(rotated: int, kept: int, **others: Any) -> dict[str, Any]:
    return _keys(qk_rope_head_dim=rotated, qk_nope_head_dim=kept, **others)


def _sections(*counts: int, cycled: bool) -> dict[str, Any]:
    return _keys(mrope_section=counts, mrope_interleaved=cycled)


def _scaling(rope_type: str, factor: float, length: int, **others: Any) -> dict[str, Any]:
    scaling = {"rope_type": rope_type, "factor": factor, "original_max_position_embeddings": length}
    return _keys(rope_parameters=scaling | others)


def _llama3(factor: float, length: int, low: float = 1, high: float = 4) -> dict[str, Any]:
    return _scaling("llama3", factor, length, low_freq_factor=low, high_freq_factor=high)


def _rope(base: float, share: float | None = None, rope_type: str | None = None) -> dict[str, Any]:
    keys = {"rope_theta": base, "partial_rotary_factor": share, "rope_type": rope_type}
    return {key: value for key, value in keys.items() if value is not None}


def _nested(full: dict[str, Any], sliding_base: float = 1e4) -> dict[str, Any]:
    return _keys(rope_parameters={FULL: full, SLIDING: _rope(sliding_base)})


def _split(*scaled: str, **base_keys: str | None) -> dict[str, Any]:
    """A rotation for each label, from the key that gives its base if that is not `rope_theta`."""
    by_label = {label: {"rope_theta": key} if key else {} for label, key in base_keys.items()}
    return {"by_label": by_label, "scaled": scaled}


_GEMMA3 = "gemma3 gemma3n t5gemma2 t5gemma2_decoder"
_GEMMA4 = "gemma4 gemma4_unified diffusion_gemma"
_MODERNBERT = "modernbert modernbert-decoder"
_QWEN3_5 = "qwen3_5 qwen3_5_moe qwen4 qwen4_exp qwen4_moe"
_HUNYUAN = "hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl"
_LFM3 = "lfm3 liquid_codec_decoder liquid_codec_encoder"
_WINDOWS = "sliding_window_pattern"
_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_SWA = ("rope_theta", "qk_rope_head_dim", "qk_nope_head_dim", "num_attention_heads")

# Each line gives fields of `Family` to the families that it names. `defaults` and `ignores` add up.
TRAITS: list[tuple[str, dict[str, Any]]] = [
    # Which channels rotate.
    ("axk1 deepseek_v3 kimi_k2 youtu", _latent(64, 128, rope_interleave=True)),
    ("bailing_hybrid deepseek_v2 deepseek_v32 dots3_note longcat_flash", _latent(64, 128)),
    ("axk2 minicpm3", _latent(32, 64)),
    ("glm_moe_dsa hy_v4 hy_v4_vl", _latent(64, 192)),
    ("glm4_moe_lite", _latent(64, 192, rope_interleave=True)),
    ("mistral4", _latent(64, 64, rope_interleave=True)),
    ("deepseek_v4", _keys(qk_rope_head_dim=64)),
    ("codegen gptj", _keys(rotary_dim=64)),
    ("chatglm jetmoe", _keys(kv_channels=None)),
    (f"zamba2 {_HUNYUAN}", _keys(attention_head_dim=None)),
    ("falcon_perception", _keys(dim=None)),
    ("nanochat", {"direction": -1.0}),
    # Scaling.
    ("apertus apertus1p5", _llama3(8, 8192)),
    ("cwm", _llama3(16, 8192)),
    ("higgs_audio_v2", _llama3(32, 1024, 0.125, 0.5)),
    ("gpt_oss openai_privacy_filter", _scaling("yarn", 32, 4096, truncate=False)),
    ("ministral3", _scaling("yarn", 16, 16384, mscale=1, mscale_all_dim=1)),
    ("mistral4", _scaling("yarn", 128, 8192, mscale=1, mscale_all_dim=1)),
    ("phi3 phi3_v phi4_multimodal phi4mm", _keys(original_max_position_embeddings=4096)),
    ("phimoe", _keys(long_mscale=None)),
    ("chatglm", _keys(rope_ratio=None)),
    (_HUNYUAN, _keys(alpha=None)),
    # Several axes.
    ("paddleocr_vl qwen2_vl qwen2_5_vl", _sections(16, 24, 24, cycled=False)),
    ("qwen2_5_omni qwen2_5_omni_talker", _sections(16, 24, 24, cycled=False)),
    ("glm4v glm4v_moe glm_image glm_ocr", _sections(8, 12, 12, cycled=False)),
    ("cohere_compass cosmos3_edge qwen3_vl qwen3_vl_moe", _sections(24, 20, 20, cycled=True)),
    ("qwen3_omni_moe qwen3_omni_moe_talker", _sections(24, 20, 20, cycled=True)),
    (_QWEN3_5, _sections(11, 11, 10, cycled=True)),
    ("hy_v4_vl", _sections(12, 10, 10, cycled=True)),
    ("neomme", {"axes": "alternating"}),
    ("ernie4_5_vl_moe falcon_perception hunyuan_vl", {"axes": "beyond_rotary"}),
    # A rotation for each layer type.
    (_GEMMA3, _split(FULL, full_attention=None, sliding_attention="rope_local_base_freq")),
    (_GEMMA3, _keys(rope_local_base_freq=1e4)),
    (_GEMMA4, _nested(_rope(1e6, 0.25, "proportional"))),
    ("embedding_gemma2", _nested(_rope(1e6))),
    (f"{_GEMMA4} embedding_gemma2", _keys(global_head_dim=512)),
    ("dory", _nested(_rope(1e7))),
    ("laguna", _nested(_rope(5e5, 0.5))),
    ("lfm3", _nested(_rope(1e6, 0.5, "proportional"))),
    ("mellum", _nested(_rope(5e5))),
    ("neomme", _nested(_rope(1e6, 0.25))),
    ("ultrabert", _nested(_rope(2.56e6))),
    ("zaya", _keys(rope_parameters={"hybrid": _rope(5e6, 0.5), "hybrid_sliding": _rope(1e4, 0.5)})),
    ("olmo3 step3p5", _split(FULL, full_attention=None, sliding_attention=None)),
    ("mimo_v2_flash", _split(full_attention=None, sliding_attention="swa_rope_theta")),
    ("mimo_v2_flash", _keys(swa_rope_theta=1e4)),
    (_MODERNBERT, _keys(global_rope_theta=1.6e5, local_rope_theta=1e4)),
    (
        _MODERNBERT,
        _split(
            FULL, SLIDING, full_attention="global_rope_theta", sliding_attention="local_rope_theta"
        ),
    ),
    ("deepseek_v4", _split("compress", main=None, compress="compress_rope_theta")),
    ("deepseek_v4", _keys(compress_rope_theta=1.6e5, attention_factor=1.0)),
    ("deepseek_v4", {"labels": {SLIDING: "main", _SPARSE: "compress", _HEAVY: "compress"}}),
    ("dots3_note", _keys(swa_rope_theta=5e4, swa_qk_rope_head_dim=64, swa_qk_nope_head_dim=192)),
    (
        "dots3_note",
        {"by_label": {"indexed_attention": {}, FULL: {}, SLIDING: {k: f"swa_{k}" for k in _SWA}}},
    ),
    # Which layer has which type.
    ("gemma3 t5gemma2 t5gemma2_decoder", {"pattern": every(6, _WINDOWS)}),
    ("cohere2 exaone4 exaone_moe", {"pattern": every(4, _WINDOWS)}),
    (f"{_GEMMA4} beam neomme", {"pattern": every(6, last=True)}),
    ("gemma3n kolibri1", {"pattern": every(5)}),
    ("dory olmo3", {"pattern": every(4)}),
    ("afmoe", {"pattern": every(4, "global_attn_every_n_layers")}),
    (_MODERNBERT, {"pattern": every(3, "global_attn_every_n_layers", first=True)}),
    (f"{_QWEN3_5} qwen3_next", {"pattern": every(4, "full_attention_interval", usual=LINEAR)}),
    ("bailing_hybrid", {"pattern": every(6, "layer_group_size", usual=LINEAR)}),
    ("minimax", {"pattern": every(2, usual=FULL, other=LINEAR)}),
    ("bamba", {"pattern": among("attn_layer_indices", FULL, LINEAR)}),
    ("lfm2", {"pattern": among("full_attn_idxs", FULL, "conv", absent=FULL)}),
    ("mllama", {"pattern": among("cross_attention_layers", "cross_attention", FULL)}),
    ("mllama", _keys(cross_attention_layers=tuple(range(3, 40, 5)))),
    ("deepseek_v4", {"pattern": coded("compress_ratios", {0: SLIDING, 4: _SPARSE, 128: _HEAVY})}),
    ("mimo_v2_flash", {"pattern": coded("hybrid_layer_pattern", {0: FULL, 1: SLIDING})}),
    ("recurrent_gemma", {"pattern": patterns.repeated_blocks}),
    ("recurrent_gemma", _keys(block_types=("recurrent", "recurrent", "attention"))),
    ("llama4", {"pattern": patterns.chunked_if_it_rotates}),
    # Layers that do not rotate, or have keys of their own.
    ("afmoe beam cohere2 cohere2_moe ergo exaone4 exaone_moe flint", {"still": (FULL,)}),
    ("kolibri1 kolibri1_1 lara_mini", {"still": (FULL, "indexed_attention")}),
    ("granitemoehybrid olmo_hybrid zamba2", {"still": (LINEAR,)}),
    ("lfm2_moe liquid_codec_decoder liquid_codec_encoder", {"still": ("conv",)}),
    ("exaone4 exaone_moe kolibri1", {"rule": patterns.sliding_unless_none_is}),
    ("cohere2_moe", {"rule": patterns.sliding_or_dense}),
    ("llama4 smollm3", {"rule": patterns.no_rope_layers, **_keys(no_rope_layers=None)}),
    ("granite_swa granitemoe_swa", {"rule": patterns.base_of_each, **_keys(layer_rope_theta=None)}),
    (
        "muse_glimmer muse_spark",
        {"rule": patterns.base_as_a_switch, **_keys(layer_rope_theta=None)},
    ),
    ("molmo2", {"rule": patterns.scaled_if_listed}),
    ("step3p5", {"rule": patterns.lists_of_values}),
    ("nemotron-nas", {"rule": patterns.unless_attention_is_skipped}),
    # Keys that switch a whole model's rotation off.
    ("falcon", _keys(alibi=False)),
    ("zamba2", _keys(use_mem_rope=False)),
    ("esm", _keys(position_embedding_type="absolute")),
    ("granitemoehybrid", _keys(position_embedding_type="none")),
    # Keys that switch the QK-norm on.
    ("cohere glm4_moe", _keys(use_qk_norm=False)),
    ("llama4", _keys(use_qk_norm=True)),
    # Where eps is not rms_norm_eps.
    ("dia_decoder dia_encoder lfm2 lfm2_moe neomme", {"eps_keys": ("norm_eps",)}),
    (_LFM3, {"eps_keys": ("rms_norm_eps", "norm_eps")}),
    ("falcon_mamba mamba mamba2 nemotron_h", {"eps_keys": ("layer_norm_epsilon",)}),
    ("exaone", {"eps_keys": ("layer_norm_epsilon", "rms_norm_eps")}),
    ("chatglm", {"eps_keys": ("layernorm_epsilon",)}),
    ("molmo2", {"eps_keys": ("layer_norm_eps", "rms_norm_eps")}),
    # Keys about other norms than a layer's first, or about where that one stands.
    ("chameleon", {"ignores": ("swin_norm",)}),
    ("chatglm", {"ignores": ("post_layer_norm",)}),
    ("deepseek_v4 hy_v4 hy_v4_vl", {"ignores": ("hc_eps",)}),
    ("falcon_h1", {"ignores": ("mamba_norm_before_gate", "mamba_rms_norm")}),
    ("falcon_mamba", {"ignores": ("mixer_rms_eps",)}),
    ("hyperclovax", {"ignores": ("use_post_norm",)}),
    ("inkling", {"ignores": ("chain_hidden_post_norm",)}),
    (_LFM3, {"ignores": ("use_sandwich_norm",)}),
    ("falcon_mamba mamba mamba2", {"ignores": ("fused_add_norm", "norm_before_gate")}),
    ("molmo2", {"ignores": ("norm_after",)}),
    ("muse_glimmer", {"ignores": ("post_norm_eps",)}),
    # Keys that change nothing, or something else than the rotation.
    ("chatglm", {"ignores": ("original_rope",)}),
    ("ministral3 mistral4", {"ignores": ("llama_4_scaling_beta",)}),
    (_MODERNBERT, {"ignores": ("position_embedding_type",)}),
    ("qwen3_omni_moe qwen3_omni_moe_talker", {"ignores": ("interleaved",)}),
    ("zamba2", {"ignores": ("kv_channels", "rope_theta")}),
    (_HUNYUAN, {"ignores": ("beta_fast", "beta_slow")}),
    (
        "jamba kimi_linear nemotron_h zamba",
        {
            "ignores": (
                *("rope_theta", "rope_type", "partial_rotary_factor", "attention_head_dim"),
                *("qk_rope_head_dim", "qk_nope_head_dim", "mla_use_nope", "rope_interleave"),
            )
        },
    ),
]
