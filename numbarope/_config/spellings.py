"""The keys under which files give one value, the usual one first."""

import re

HIDDEN = ("hidden_size", "n_embd", "n_embed", "d_model", "dim", "model_dim")
HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_num_attention_heads")
KV_HEADS = ("num_key_value_heads", "n_kv_heads", "num_kv_heads", "multi_query_group_num")
HEAD_DIM = ("attention_head_dim", "kv_channels", "head_size", "d_head", "size_per_head")
SIZES = (*HIDDEN, *HEADS, "head_dim")
DEPTH = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_num_hidden_layers")
LENGTH = ("max_position_embeddings", "n_positions", "max_seq_len")
EPS = (
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon"),
    *("norm_eps", "norm_epsilon", "layernorm_epsilon"),
)
# True, or 1, for a norm that multiplies by 1 + weight.
WEIGHT_OFFSET = (
    *("norm_zero_centered_gamma", "layernorm_zero_centered_gamma", "zero_centered_gamma"),
    *("zero_centered", "norm_add_unit_offset", "add_unit_offset", "use_gemma_norm"),
)
NORM_KIND = (
    *("rmsnorm", "rms_norm", "use_rmsnorm", "use_rms_norm"),
    *("norm_type", "layer_norm_type", "normalization"),
)
BASE = (
    *("rope_theta", "rotary_emb_base", "rope_base", "rotary_base", "rotary_embedding_base"),
    *("rope_embedding_base", "rope_freq_base", "rope_freq_constant", "theta"),
)
SHARE = (
    *("partial_rotary_factor", "rotary_pct", "rope_pct", "rope_percent"),
    *("rotary_percent", "rotary_percentage", "rotary_emb_fraction"),
)
INTERLEAVED = (
    *("rope_traditional", "rope_interleave", "rope_interleaved"),
    *("rotary_interleaved", "rotary_emb_interleaved"),
)
HALVED = ("is_neox_style", "rope_is_neox_style")

# Names of what lies beside the text model, and may have a rotation of its own.
SUB_MODEL = re.compile(
    r"(^|_)(vision|visual|vit|image|img|audio|speech|sound|talker|token2wav|code2wav|codec|tts"
    r"|index|indexer|encoder|projector|perceiver|resampler|mtp|draft|eagle|vq)(_|$)"
)
