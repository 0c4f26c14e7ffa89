"""Small transformers models with random weights."""

import torch
import transformers

VOCABULARY = 50
_SIZES = dict(
    vocab_size=VOCABULARY,
    hidden_size=64,
    intermediate_size=32,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=64,
    rms_norm_eps=1e-3,
    initializer_range=0.1,
    pad_token_id=0,
    bos_token_id=None,
    eos_token_id=None,
)
_TWO_KINDS = dict(layer_types=["sliding_attention", "full_attention"])
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
_SETTINGS = {
    "gemma3_text": _TWO_KINDS,
    "gemma4_text": dict(
        **_TWO_KINDS, global_head_dim=64, attention_k_eq_v=True, hidden_size_per_layer_input=0
    ),
    "qwen3_moe": dict(**_EXPERTS, num_experts=4),
    "mixtral": dict(num_local_experts=4),
    "phi3": dict(partial_rotary_factor=0.5),
    "gpt_oss": dict(num_local_experts=4),
    "deepseek_v3": dict(
        **_EXPERTS,
        n_routed_experts=4,
        n_group=1,
        topk_group=1,
        first_k_dense_replace=1,
        num_key_value_heads=2,
        q_lora_rank=64,
        kv_lora_rank=64,
        qk_nope_head_dim=16,
        v_head_dim=16,
    ),
    "deepseek_v4": dict(**_EXPERTS, n_routed_experts=4, q_lora_rank=64, o_groups=1, o_lora_rank=8),
    "llama4_text": dict(
        attn_temperature_tuning=False,
        num_local_experts=2,
        intermediate_size_mlp=32,
        no_rope_layers=[1, 0],
    ),
    "qwen3_5_text": dict(
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=1,
        linear_num_value_heads=2,
        linear_key_head_dim=16,
        linear_value_head_dim=64,
        rope_parameters=dict(rope_type="default", mrope_section=[3, 3, 2], rope_theta=1e4),
    ),
    "qwen3_vl_text": dict(
        rope_parameters=dict(rope_type="default", mrope_section=[12, 10, 10], rope_theta=1e4)
    ),
    "mamba2": dict(expand=2, num_heads=2, n_groups=2, state_size=8, chunk_size=4),
}
_IMAGE_TOKENS = dict(image_token_id=49, video_token_id=48, vision_start_token_id=47)


def config_of(family, **changes):
    if family == "qwen3_vl":
        sizes = dict(hidden_size=64, intermediate_size=32, out_hidden_size=64, patch_size=2)
        vision = dict(**sizes, depth=1, num_heads=1, deepstack_visual_indexes=[0])
        text = config_of("qwen3_vl_text", **changes).to_dict()
        return transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **_IMAGE_TOKENS)
    return transformers.AutoConfig.for_model(family, **_SIZES | _SETTINGS.get(family, {}) | changes)


def tiny(family, **changes):
    """The same model on every call. Its norms' weights are random too, so that they matter."""
    torch.manual_seed(0)
    kind = "AutoModelForImageTextToText" if family == "qwen3_vl" else "AutoModelForCausalLM"
    model = getattr(transformers, kind).from_config(config_of(family, **changes))
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    return model.eval()


def tokens(batch=2, length=7):
    generator = torch.Generator().manual_seed(length)
    return torch.randint(1, VOCABULARY, (batch, length), generator=generator)


def logits_and_gradients(model, ids, **options):
    output = model(ids, labels=ids, **options)
    model.zero_grad()
    output.loss.backward()
    return output.logits, {name: weight.grad for name, weight in model.named_parameters()}
