"""A norm is read from the keys that the model's code reads, and any other key is warned of."""

import numpy as np
import pytest

import numbarope as nr
from numbarope._config import describe_config
from support.model_configs import LLAMA

pytestmark = pytest.mark.filterwarnings("error::numbarope.ConfigWarning")

GEMMA = {"model_type": "gemma2"}
MAMBA = {"model_type": "mamba2"}
CHATGLM = {"model_type": "chatglm", "layernorm_epsilon": 1e-5}


def test_options_come_from_the_text_model():
    config = {
        "model_type": "gemma3",
        "text_config": {"rms_norm_eps": 1e-5},
        "vision_config": {"rms_norm_eps": 1e-3, "norm_type": "layer_norm"},
        "adapter_layer_norm_eps": 1e-3,
    }
    expected = {"eps": 1e-5, "weight_offset": 1.0, "round_before_weight": False}
    assert nr.norm_options(config) == expected


def test_unknown_family_is_refused():
    with pytest.raises(ValueError, match="'novel' is not known"):
        nr.norm_options({**LLAMA, "model_type": "novel"})


@pytest.mark.parametrize(
    ("config", "eps"),
    [
        ({**MAMBA, "layer_norm_epsilon": 1e-3, "rms_norm": True}, 1e-3),
        ({"model_type": "lfm2", "norm_eps": 1e-3, "block_norm_eps": 1e-3}, 1e-3),
        ({"model_type": "llama", "dim": 64, "n_heads": 2, "norm_eps": 1e-3}, 1e-3),
        ({"model_type": "internlm2", "layer_norm_eps": 1e-3}, 1e-3),
        ({**CHATGLM, "rmsnorm": True, "post_layer_norm": True}, 1e-5),
        ({**LLAMA, "norm_zero_centered_gamma": False, "use_qk_norm": False}, 1e-6),
        ({**LLAMA, "norm_topk_prob": True, "adam_epsilon": 1e-8, "num_steps": 5}, 1e-6),
        ({**LLAMA, "layer_norm_eps": None}, 1e-6),
        ({**GEMMA, "norm_zero_centered_gamma": True}, 1e-6),
        ({"model_type": "minimax_m2", "use_qk_norm": True, "qk_norm_type": "per_layer"}, 1e-6),
    ],
)
def test_keys_that_agree_or_describe_something_else_pass_in_silence(config, eps):
    assert nr.norm_options(config)["eps"] == eps


@pytest.mark.parametrize(
    ("named", "config", "eps"),
    [
        ("norm_zero_centered_gamma", {**LLAMA, "norm_zero_centered_gamma": True}, 1e-6),
        ("zero_centered", {**GEMMA, "zero_centered": False}, 1e-6),
        ("layer_norm_eps", {**LLAMA, "layer_norm_eps": 1e-3}, 1e-6),
        ("rms_norm_eps", {**MAMBA, "rms_norm_eps": 1e-2, "layer_norm_epsilon": 1e-3}, 1e-3),
        ("rms_norm_eps", {"rms_norm_eps": 1e-3, "text_config": LLAMA}, 1e-6),
        ("rmsnorm", {**CHATGLM, "rmsnorm": False}, 1e-5),
        ("norm_type", {**LLAMA, "norm_type": "layernorm"}, 1e-6),
        ("norm_bias", {**LLAMA, "norm_bias": True}, 1e-6),
        ("norm_elementwise_affine", {**LLAMA, "norm_elementwise_affine": False}, 1e-6),
        ("use_qk_norm", {**LLAMA, "use_qk_norm": True}, 1e-6),
        ("blocks.first.eps", {**LLAMA, "blocks": {"first": {"eps": 1e-3}}}, 1e-6),
        ("rms_norm_eps is null, so the default of 1e-06", {**LLAMA, "rms_norm_eps": None}, 1e-6),
        ("layer_norm_epsilon is null", {**MAMBA, "layer_norm_epsilon": None}, 1e-5),
    ],
)
def test_warning_names_the_key_and_points_at_the_caller(named, config, eps):
    with pytest.warns(nr.ConfigWarning, match=f"^config: {named}") as caught:
        assert nr.norm_options(config)["eps"] == eps
    assert [warning.filename for warning in caught] == [__file__]


def test_doubt_about_the_norm_reaches_info_and_diagnose_but_not_the_rotation():
    config = {**LLAMA, "norm_zero_centered_gamma": True}
    assert nr.Rotary.from_config(config) == nr.Rotary(64)
    assert describe_config(config, None)[0]["unread"] == ["norm_zero_centered_gamma"]

    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((16, 256), np.float32), rng.standard_normal(256, np.float32)
    y = nr.reference.rms_norm(x, weight, weight_offset=1.0).astype(np.float32)
    found = nr.testing.diagnose(x, y, op="rms_norm", weight=weight, config=config)
    assert (found.weight_offset, found.differences) == (1.0, ())
    assert "norm_zero_centered_gamma" in found.unchecked[0]
