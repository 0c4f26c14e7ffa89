"""Dumps from transformers' own code are named, and agree with that model's config."""

import pytest
import torch
import transformers
from transformers.models.gemma3 import modeling_gemma3 as gemma3
from transformers.models.glm4 import modeling_glm4 as glm4
from transformers.models.gpt_neox import modeling_gpt_neox as neox
from transformers.models.llama import modeling_llama as llama

from numbarope.testing import diagnose

SIZES = {"hidden_size": 512, "num_attention_heads": 4, "num_hidden_layers": 6}
LONG = {"max_position_embeddings": 131072}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 4.0,
    "original_max_position_embeddings": 32768,
}
LLAMA = transformers.LlamaConfig(**SIZES)
GEMMA3 = transformers.Gemma3TextConfig(**SIZES, head_dim=128)

# The module, its rotary class, the config, the layer type, and (interleaved, dim, base).
MODELS = {
    "llama": (llama, llama.LlamaRotaryEmbedding, LLAMA, None, (False, 128, 1e4)),
    "llama3": (
        llama,
        llama.LlamaRotaryEmbedding,
        transformers.LlamaConfig(**SIZES, **LONG, rope_parameters=LLAMA3),
        None,
        (False, 128, None),
    ),
    "yarn": (
        llama,
        llama.LlamaRotaryEmbedding,
        transformers.LlamaConfig(**SIZES, **LONG, rope_parameters=YARN),
        None,
        (False, 128, None),
    ),
    "glm4": (
        glm4,
        glm4.Glm4RotaryEmbedding,
        transformers.Glm4Config(**SIZES),
        None,
        (True, 64, 1e4),
    ),
    "gpt_neox": (
        neox,
        neox.GPTNeoXRotaryEmbedding,
        transformers.GPTNeoXConfig(**SIZES),
        None,
        (False, 32, 1e4),
    ),
    "gemma3 full": (
        gemma3,
        gemma3.Gemma3RotaryEmbedding,
        GEMMA3,
        "full_attention",
        (False, 128, 1e6),
    ),
    "gemma3 sliding": (
        gemma3,
        gemma3.Gemma3RotaryEmbedding,
        GEMMA3,
        "sliding_attention",
        (False, 128, 1e4),
    ),
}
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])


def heads(dtype=torch.float32, size=1.0):
    return (torch.randn(1, 4, 64, 128, generator=torch.Generator().manual_seed(0)) * size).to(dtype)


def rotate(name, q, offset=0):
    module, rotary, config, layer_type, _ = MODELS[name]
    positions = offset + torch.arange(q.shape[2])[None]
    cos, sin = rotary(config)(q, positions, *filter(None, [layer_type]))
    return module.apply_rotary_pos_emb(q, q, cos, sin)[0]


def norm_of(module, dtype, eps):
    norm = module(128, eps=eps)
    with torch.no_grad():
        norm.weight += 0.3 * torch.randn(128, generator=torch.Generator().manual_seed(1))
    return norm.to(dtype)


@every_dtype
@pytest.mark.parametrize("offset", [0, 100_000])
@pytest.mark.parametrize("name", MODELS)
def test_rope_is_named(name, offset, dtype):
    *_, config, layer_type, expected = MODELS[name]
    q = heads(dtype)
    found = diagnose(q, rotate(name, q, offset), config=config, layer_type=layer_type)
    assert (found.verdict, found.layout, found.differences) == ("match", "bhsd", ()), str(found)
    assert (found.interleaved, found.dim, found.base) == expected
    assert (found.start, found.offset, found.inverse) == (0, offset, False)


@every_dtype
@pytest.mark.parametrize(
    ("module", "name", "expected"),
    [
        (llama.LlamaRMSNorm, "llama", (0.0, True, False)),
        (glm4.Glm4RMSNorm, "glm4", (0.0, True, False)),
        (gemma3.Gemma3RMSNorm, "gemma3 full", (1.0, False, False)),
        (torch.nn.LayerNorm, "gpt_neox", (0.0, False, True)),
    ],
)
def test_norm_is_named(module, name, expected, dtype):
    config = MODELS[name][2]
    eps = getattr(config, "rms_norm_eps", None) or config.layer_norm_eps
    x, norm = heads(dtype, size=0.003), norm_of(module, dtype, eps)
    found = diagnose(x, norm(x), weight=norm.weight, config=config)
    assert (found.verdict, found.op, found.differences) == ("match", "rms_norm", ()), str(found)
    weight_offset, rounds_first, subtracts_mean = expected
    assert (found.weight_offset, found.subtracts_mean) == (weight_offset, subtracts_mean)
    assert found.round_before_weight == (None if dtype == torch.float32 else rounds_first)
    assert found.eps == pytest.approx(eps, rel=0.05)


@every_dtype
def test_gemma3_qk_norm_and_rope_are_named_together(dtype):
    x, norm = heads(dtype, size=0.003), norm_of(gemma3.Gemma3RMSNorm, dtype, 1e-6)
    found = diagnose(x, rotate("gemma3 full", norm(x), 37), weight=norm.weight, config=GEMMA3)
    assert (found.verdict, found.op, found.differences) == ("match", "rms_norm_rope", ())
    assert (found.base, found.offset, found.weight_offset, found.eps) == (1e6, 37, 1.0, 1e-6)
    assert "suits the model's full_attention layers only" in str(found)


@pytest.mark.parametrize(
    ("used", "needed", "phrases"),
    [
        ("llama", "glm4", ["model needs interleaved", "model needs channels 0 to 63"]),
        ("llama", "gemma3 full", ["base is 10000, but the model needs 1000000"]),
        ("gemma3 full", "yarn", ["model needs 1.138629", "the model's yarn scaling needs"]),
        ("llama3", "llama", ["the model's base 10000 needs"]),
    ],
)
def test_another_models_rope_is_told_apart(used, needed, phrases):
    *_, config, layer_type, _ = MODELS[needed]
    q = heads(torch.bfloat16)
    found = diagnose(q, rotate(used, q), config=config, layer_type=layer_type)
    assert found.verdict == "match"
    assert len(found.differences) == len(phrases)
    assert all(phrase in line for phrase, line in zip(phrases, found.differences, strict=True))


def test_a_base_that_suits_no_layer_is_compared_with_each():
    found = diagnose(heads(), rotate("llama3", heads()), config=GEMMA3)
    assert [
        line.split()[-2] for line in sorted(found.differences, key=lambda s: s.split()[-2])
    ] == [
        "full_attention",
        "sliding_attention",
    ]


def test_another_models_norm_is_told_apart():
    x, norm = heads(torch.bfloat16, size=0.003), norm_of(llama.LlamaRMSNorm, torch.bfloat16, 1e-5)
    eps, gain, order = diagnose(x, norm(x), weight=norm.weight, config=GEMMA3).differences
    assert eps == "eps is 1e-05, but the model needs 1e-06."
    assert gain == "The weight is applied as w, but the model needs 1 + w."
    assert order.startswith("The normalised value is rounded before the weight, but")


def test_a_per_head_norm_is_told_from_olmo2s():
    x, norm = heads(size=0.003), norm_of(llama.LlamaRMSNorm, torch.float32, 1e-5)
    config = transformers.Olmo2Config(**SIZES)
    found = diagnose(x, norm(x), layout="bhsd", weight=norm.weight, config=config)
    assert found.differences == ("The norm is per head, but the model's is across all heads.",)


def test_an_unlisted_family_is_checked_for_all_but_its_pairing():
    config = {**SIZES, "model_type": "novel", "rope_theta": 5e5, "rms_norm_eps": 1e-6}
    found = diagnose(heads(), rotate("llama", heads()), config=config)
    assert found.differences == ("The base is 10000, but the model needs 500000.",)
    assert "family is not known" in str(found)
