"""The handle says what runs fused, what runs apart, and what was left alone."""

import diffusers
import pytest
import torch
import transformers

from numbarope.torch import patch
from support.patching import count_ops, counting_ops
from support.tiny_models import tiny
from support.torch_ops import random


def test_hook_and_other_eps_are_named_as_what_keeps_the_norms_apart():
    model = tiny("qwen3")
    handle, (first, second) = patch(model), [layer.self_attn for layer in model.model.layers]
    hook = first.q_norm.register_forward_hook(lambda *_: None)
    second.k_norm.variance_epsilon = 0.5
    assert count_ops(model) == {"rms_norm": 9, "rope_qk": 2}
    assert "runs rms_norm and rope_qk apart, as q_norm has a hook" in str(handle)
    assert "apart, as k_norm and q_norm have different settings" in str(handle)
    hook.remove()
    assert "hook" not in str(handle)


def test_call_that_ran_the_modules_own_code_is_told():
    model = tiny("qwen3")
    handle = patch(model)
    assert count_ops(model.model.norm, random(1, 1, 1, 1, 64)) == {}
    assert "1 × Qwen3RMSNorm: rms_norm, but it ran its own code in a call on 5-D" in str(handle)
    assert "8 × Qwen3RMSNorm: rms_norm\n" in f"{handle}\n"


def test_mlcd_is_said_to_rotate_only_while_its_tables_need_no_gradient():
    sizes = dict(hidden_size=128, intermediate_size=8, image_size=4, patch_size=2)
    config = transformers.MLCDVisionConfig(**sizes, num_attention_heads=2, num_hidden_layers=1)
    model, image = transformers.MLCDVisionModel(config), random(2, 3, 4, 4)
    handle = patch(model)
    assert count_ops(model, image) == {"rope_qk": 1}
    assert "MLCDAttention: rope_qk, unless its tables need a gradient\n" in str(handle)
    with counting_ops() as counts:
        model(image)
    assert counts == {}
    assert "but it ran its own rotation to give its tables a gradient" in str(handle)


@pytest.mark.parametrize(
    ("model", "attention"),
    [
        ("FluxTransformer2DModel", "FluxAttention"),
        ("WanTransformer3DModel", "WanAttention"),
        ("QwenImageTransformer2DModel", "Attention"),
    ],
)
@pytest.mark.filterwarnings("ignore")  # diffusers warns of its own imports.
def test_rotation_in_a_processor_of_diffusers_is_said_to_be_left_alone(model, attention):
    with torch.device("meta"):
        model = getattr(diffusers, model)(num_layers=1)
    lines = str(patch(model)).splitlines()
    (line,) = [line for line in lines if "rotation" in line]
    assert f"× {attention}: left alone" in line
    assert any(line.endswith("RMSNorm: rms_norm") for line in lines)
