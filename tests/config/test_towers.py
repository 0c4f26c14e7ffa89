"""The manual's `Rotary.axial` calls for Qwen-VL's towers, which `from_config` points to."""

import importlib

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import numbarope as nr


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
