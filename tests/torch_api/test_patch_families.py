"""No family is named in the library, so each of these is found by its behaviour."""

import pytest
import torch
from transformers.models.mamba2.modeling_mamba2 import Mamba2RMSNormGated
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNormGated

from numbarope.torch import patch
from support.patching import assert_close, count_ops, patched
from support.tiny_models import logits_and_gradients, tiny, tokens
from support.torch_ops import random

LLAMA_LIKE = {"rms_norm": 5, "rope_qk": 2}
QWEN3_LIKE = {"rms_norm": 5, "rms_norm_rope_qk": 2}
OPS_OF = {
    "llama": LLAMA_LIKE,
    "mistral": LLAMA_LIKE,
    "mixtral": LLAMA_LIKE,
    "qwen2": LLAMA_LIKE,
    "granite": LLAMA_LIKE,
    "phi3": LLAMA_LIKE,  # Half of each head is rotated.
    "gpt_oss": LLAMA_LIKE,  # Tables hold each angle once.
    "qwen3": QWEN3_LIKE,
    "qwen3_moe": QWEN3_LIKE,
    "qwen3_vl": QWEN3_LIKE,
    "mamba2": {"rms_norm": 3, "gated_rms_norm": 2},  # In groups, with the gate first.
    "qwen3_5_text": {"rms_norm": 5, "gated_rms_norm": 1, "rms_norm_rope_qk": 1},
    "gemma2": {"rms_norm": 9, "rope_qk": 2},
    "gemma3_text": {"rms_norm": 9, "rms_norm_rope_qk": 2},
    "gemma4_text": {"rms_norm": 11, "rms_norm_rope": 4},  # Q and K are rotated apart.
    "olmo2": QWEN3_LIKE,  # QK-norm comes before the split into heads.
    "glm4": {"rms_norm": 9, "rope_qk": 2},  # Pairs are interleaved, and tables are not.
    "deepseek_v3": {"rms_norm": 9, "rope_qk": 2},  # It reads one pairing and writes the other.
    "deepseek_v4": {"rms_norm": 14, "rms_norm_rope": 4},  # It rotates the last channels.
    "llama4_text": {"rms_norm": 7, "rope_qk": 1},  # The table is complex.
    "cohere": {"rope_qk": 2},  # Its norms are LayerNorms.
}


@pytest.mark.parametrize("family", OPS_OF)
def test_logits_gradients_and_a_decode_step_match_the_plain_model(family):
    model = tiny(family)

    def results():
        positions = torch.stack([torch.arange(7) + 1000, torch.arange(7)])
        whole = logits_and_gradients(model, tokens(), position_ids=positions, use_cache=False)
        with torch.no_grad():
            cache = model(tokens(), use_cache=True).cache
            return whole, model(tokens(length=1), cache=cache).logits

    expected = results()
    patch(model)
    assert count_ops(model) == OPS_OF[family]
    assert_close(results(), expected)


@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("kind", ["qwen3_5", "mamba2"])
def test_gated_norm_keeps_the_models_dtypes(kind, dtype, weight_dtype):
    norm = Qwen3_5RMSNormGated(64) if kind == "qwen3_5" else Mamba2RMSNormGated(128, 64)
    norm.weight.data = random(len(norm.weight), dtype=weight_dtype)
    x, gate = random(2, 3, len(norm.weight), dtype=dtype)
    expected = norm(x, gate.bfloat16())
    patch(norm)
    assert count_ops(norm, x, gate.bfloat16()) == {"gated_rms_norm": 1}
    tolerance = 2**-6 if dtype == torch.bfloat16 else 1e-5  # They round three times, and we twice.
    torch.testing.assert_close(norm(x, gate.bfloat16()), expected, rtol=tolerance, atol=0)


def test_qwen3_vl_matches_with_an_image():
    ids = torch.tensor([[3, 47, 49, 49, 49, 49, 49, 49, 5, 6]])
    image = {
        "pixel_values": torch.randn(24, 24, generator=torch.Generator().manual_seed(0)),
        "image_grid_thw": torch.tensor([[1, 4, 6]]),
        "mm_token_type_ids": (ids == 49).int(),
    }
    model = patched("qwen3_vl")
    assert count_ops(model, ids, **image) == {**QWEN3_LIKE, "rope_qk": 1}
    assert_close(*[logits_and_gradients(m, ids, **image) for m in (model, tiny("qwen3_vl"))])


def test_deepseek_caches_the_keys_in_the_models_own_order():
    with torch.no_grad():
        layers = [make("deepseek_v3")(tokens()).cache.layers[1] for make in (patched, tiny)]
    assert_close(*[(layer.keys, layer.values) for layer in layers])
