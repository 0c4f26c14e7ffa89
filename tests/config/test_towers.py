"""Vision towers and diffusion models: their configs are refused, and `Rotary.axial` serves."""

import importlib

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import numbarope as nr
from support.model_configs import LLAMA


@pytest.mark.parametrize(
    ("family", "prefix", "dims"),
    [("qwen2_vl", "Qwen2VL", (40, 40)), ("qwen3_vl", "Qwen3VL", (36, 36))],
)
def test_axial_rotates_as_the_tower_does(family, prefix, dims):
    module = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
    config = AutoConfig.for_model(family).vision_config
    with pytest.raises(ValueError, match=r"Rotary\.axial"):
        nr.Rotary.from_config(config, interleaved=False)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(6, 2, sum(dims), generator=generator)
    positions = torch.randint(40, (6, 2), generator=generator)
    tables = getattr(module, f"{prefix}VisionRotaryEmbedding")(config)(x, positions)

    expected, _ = module.apply_rotary_pos_emb_vision(x, x, *tables)

    rotary = nr.Rotary.axial(dims)
    actual = nr.reference.rope(x.numpy(), rotary, layout="shd", positions=positions.T.numpy())
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("read", [nr.Rotary.from_config, nr.norm_options])
@pytest.mark.parametrize(
    "tower",
    [
        {"model_type": "qwen2_vl", "hidden_size": 1536, "in_chans": 3, "spatial_patch_size": 14},
        {"model_type": "qwen2_5_vl", "hidden_size": 1280, "out_hidden_size": 2048},
        {"model_type": "glm4v", "depth": 24, "rms_norm_eps": 1e-5},
        {"model_type": "gemma4", "patch_size": 16, "image_size": 224, "num_key_value_heads": 12},
        {"model_type": "siglip_vision_model", "patch_size": 14, "vocab_size": 257152},
    ],
    ids=lambda tower: tower["model_type"],
)
def test_towers_config_is_never_read_as_the_text_models(read, tower):
    with pytest.raises(ValueError, match="is a vision model"):
        read(tower)
    whole = {"model_type": "llava", "vision_config": tower, "text_config": LLAMA}
    assert read(whole) == read(LLAMA)


def test_axial_and_sliced_tables_rotate_as_wans_attention_does(monkeypatch):
    """Wan's rotation is a function inside its attention, which the manual's example can't call."""
    from diffusers.models.transformers import transformer_wan as wan

    seen = []
    monkeypatch.setattr(wan, "dispatch_attention_fn", lambda q, *_, **__: seen.append(q) or q)
    attention = wan.WanAttention(256, heads=2, dim_head=128, processor=wan.WanAttnProcessor())
    cos, sin = wan.WanRotaryPosEmbed(128, (1, 2, 2), 16)(torch.empty(1, 16, 2, 6, 8))
    x = torch.randn(1, 24, 256, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        attention(x)
        attention(x, rotary_emb=(cos, sin))
    q, expected = (each.numpy() for each in seen)

    axial = nr.Rotary.axial((44, 42, 42), interleaved=True)
    positions = np.indices((2, 3, 4)).reshape(3, -1)
    sliced = (table[:, :, 0, ::2].numpy() for table in (cos, sin))
    tables = nr.Rotary.from_tables(*sliced, dim=128, interleaved=True)
    for rotary, given in (axial, positions), (tables, None):
        actual = nr.reference.rope(q, rotary, layout="bshd", positions=given)
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", ["FluxTransformer2DModel", "WanTransformer3DModel"])
def test_diffusers_config_points_to_axial(name):
    import diffusers

    with torch.device("meta"):
        config = getattr(diffusers, name)(num_layers=0).config
    public = {key: value for key, value in config.items() if not key.startswith("_")}
    for each in config, public:
        with pytest.raises(ValueError, match=r"Rotary\.axial"):
            nr.Rotary.from_config(each)
