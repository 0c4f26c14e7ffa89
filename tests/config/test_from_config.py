import copy
import subprocess
import sys

import numpy as np
import pytest

import numbarope as nr
from numbarope._config import Source, layer_types, read_model
from support.model_configs import (
    LAYERS,
    LLAMA,
    LLAMA3,
    LONGROPE,
    SAMPLES,
    SMALL,
    assert_same_rotary,
    original,
    scaled,
)

pytestmark = pytest.mark.filterwarnings("error::numbarope.ConfigWarning")

from_config = nr.Rotary.from_config
GEMMA3, GEMMA4 = SAMPLES["gemma3 local base"], SAMPLES["gemma4 global heads"]


@pytest.mark.parametrize("scaling", [None, {}, {"rope_type": "linear", "factor": 1}])
def test_nested_theta_beats_the_top_level_one(scaling):
    config = {**SAMPLES["inner theta"], "head_dim": 8, "rope_scaling": scaling}
    assert from_config(config).inv_freq[1] == pytest.approx(0.03760603, rel=1e-6)


@pytest.mark.parametrize(
    ("truncate", "expected"), [({"truncate": False}, 1.293187e-4), ({}, 2.279478e-4)]
)
def test_yarn_keeps_its_truncate_key(truncate, expected):
    config = scaled("yarn", rope_theta=150000, factor=32, **original(4096), **truncate)
    assert from_config(config).inv_freq[17] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("family", ["llama", "phi3"])
@pytest.mark.parametrize(
    ("seq_len", "inv_freq", "max_positions"),
    [(None, [1, 0.01], 16), (16, [1, 0.01], 16), (17, [0.5, 0.0025], 64), (99, [0.5, 0.0025], 99)],
)
def test_longrope_switches_just_past_the_original_length(family, seq_len, inv_freq, max_positions):
    config = scaled("longrope", short_factor=[1, 1], long_factor=[2, 4], **original(16))
    config |= {"model_type": family, "head_dim": 4, "max_position_embeddings": 64}
    rotary = from_config(config, seq_len=seq_len)
    assert rotary.inv_freq == pytest.approx(inv_freq)
    assert rotary.scale == pytest.approx(1.224745)
    assert rotary.max_positions == max_positions


@pytest.mark.parametrize(("seq_len", "limit"), [(None, 256), (10, 256), (np.int64(300), 300)])
def test_position_past_the_length_asks_for_seq_len(seq_len, limit):
    rotary = from_config(SAMPLES["dynamic"], seq_len=seq_len)
    x = np.ones((1, 1, 1, 64), np.float32)
    assert np.isfinite(nr.rope(x, rotary, layout="bshd", offset=limit - 1)).all()
    with pytest.raises(ValueError, match="seq_len"):
        nr.rope(x, rotary, layout="bshd", offset=limit)


@pytest.mark.parametrize("name", ["null scaling", "type", "yarn", "llama3", "proportional"])
def test_other_rope_types_ignore_the_length(name):
    assert from_config(SAMPLES[name]).max_positions is None
    assert_same_rotary(from_config(SAMPLES[name], seq_len=10**6), from_config(SAMPLES[name]))


@pytest.mark.parametrize("model_type", [{}, {"model_type": None}, {"model_type": "novel"}])
def test_unlisted_family_needs_its_pairing(model_type):
    config = {**SMALL, **model_type, "rope_theta": 500}
    with pytest.raises(ValueError, match=r"model_type .* interleaved="):
        from_config(config)
    rotary = from_config(config, interleaved=True)
    assert rotary.interleaved
    np.testing.assert_allclose(rotary.inv_freq, nr.Rotary(64, base=500).inv_freq)


@pytest.mark.parametrize(
    ("keys", "dim", "start"),
    [
        ({"partial_rotary_factor": 0.25}, 16, 0),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}, "partial_rotary_factor": 0.25}, 32, 0),
        ({"rotary_pct": 0.5}, 32, 0),
        ({"rotary_dim": 24}, 24, 0),
        ({"qk_rope_head_dim": 16, "qk_nope_head_dim": 32}, 16, -16),
    ],
)
def test_unlisted_family_may_use_any_spelling_of_the_slice(keys, dim, start):
    rotary = from_config({**SMALL, **keys, "rope_theta": 1e4}, interleaved=False)
    assert (rotary.dim, rotary.start) == (dim, start)


@pytest.mark.parametrize("cycle", [False, True])
def test_unlisted_family_takes_its_sections_from_the_file(cycle):
    scaling = {"type": "mrope", "mrope_section": [12, 10, 10], "mrope_interleaved": cycle}
    rotary = from_config({**SMALL, "rope_theta": 1e4, "rope_scaling": scaling}, interleaved=False)
    assert (rotary.sections, rotary.cycle_sections) == ((12, 10, 10), cycle)


def test_interleaved_argument_overrides_the_family():
    assert from_config(LLAMA, interleaved=True).interleaved
    assert not from_config({"model_type": "cohere"}, interleaved=False).interleaved


@pytest.mark.parametrize("config", [GEMMA3, GEMMA4, {"model_type": "gemma3"}])
@pytest.mark.parametrize("layer_type", [None, "global"])
def test_layers_that_differ_list_the_layer_types(config, layer_type):
    with pytest.raises(ValueError, match=r"layer_type.*'full_attention', 'sliding_attention'"):
        from_config(config, layer_type=layer_type)


def test_layers_that_share_a_rotation_accept_any_of_their_types():
    config = {"model_type": "llama4_text", "layer_types": ["chunked_attention"]}
    assert layer_types(config) == (None,)
    for layer_type in ("chunked_attention", *LAYERS):
        assert_same_rotary(from_config(config, layer_type=layer_type), from_config(config))
    with pytest.raises(ValueError, match="layer_type is 'chunky'"):
        from_config(config, layer_type="chunky")


def test_gemma3_scaling_may_use_the_old_type_key():
    nested = {"full_attention": {"rope_type": "default"}, "sliding_attention": {}}
    old = {**GEMMA3, "rope_parameters": nested, "rope_scaling": {"type": "linear", "factor": 8}}
    for layer_type in LAYERS:
        assert_same_rotary(*(from_config(c, layer_type=layer_type) for c in (old, GEMMA3)))


def qwen2_vl(**parameters):
    return {**SMALL, "model_type": "qwen2_vl", "rope_scaling": parameters}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (scaled("ntk"), "rope_scaling.rope_type is 'ntk', but must be one of default, linear"),
        (scaled("linear"), "factor is missing"),
        (scaled("yarn", **original(64)), "factor is missing"),
        (scaled("yarn", factor=None), "factor is missing"),
        ({"model_type": "Qwen2.5-VL"}, "spelled 'qwen2_5_vl'"),
        ({**SMALL, "rope_parameters": {"main": {}, "compress": {}}}, "one of 'compress', 'main'"),
        ({**LLAMA, "per_layer_config": {"1": {"rope_theta": 5}}}, "per_layer_config.1.rope_theta"),
        (scaled("llama3", factor=8), "low_freq_factor is missing"),
        (scaled("longrope", long_factor=[1] * 32), "short_factor is missing"),
        (scaled("linear", factor=0), "rope_scaling.factor is 0, but must be a finite number above"),
        (scaled("linear", factor=True), "factor is True"),
        (scaled("linear", factor="8"), "without quotes"),
        (scaled("linear", factor=1e-320), "overflow"),
        (scaled("yarn", factor=2, truncate="false"), "truncate is 'false'"),
        (scaled("yarn", factor=2, beta_fast=1, beta_slow=2), "at least beta_slow"),
        (scaled("yarn", factor=2, rope_theta=1), "base above 1"),
        (scaled("llama3", **LLAMA3 | {"high_freq_factor": 0.5}), "at least low_freq_factor"),
        (scaled("longrope", **LONGROPE | {"long_factor": [1]}), "32 numbers, one per pair, not 1"),
        (scaled("longrope", **LONGROPE | {"long_factor": [0] * 32}), r"long_factor\[0\] is 0"),
        (scaled("mrope"), "mrope_section is missing"),
        ({**LLAMA, "rope_scaling": {"factor": 8}}, "rope_scaling.factor has no rope_type"),
        ({**LLAMA, "rope_scaling": "yarn"}, "rope_scaling is 'yarn', but must be an object"),
        ({**LLAMA, "rope_theta": -1}, "rope_theta is -1"),
        ({**LLAMA, "rope_theta": float("nan")}, "rope_theta is nan"),
        ({**LLAMA, "rope_theta": 10**400}, "rope_theta is 1000"),
        ({**LLAMA, "head_dim": 63}, "head_dim is 63, but must be even"),
        ({**LLAMA, "head_dim": 64.5}, "head_dim is 64.5"),
        ({**LLAMA, "head_dim": 2**40}, "from 2 to 4096"),
        ({**LLAMA, "num_attention_heads": 0}, "num_attention_heads is 0"),
        ({**LLAMA, "partial_rotary_factor": 0.5}, "llama models rotate them all"),
        ({**LLAMA, "per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config.1.head_dim"),
        ({"model_type": "phi3", "partial_rotary_factor": 1.5}, "at most 1"),
        ({"model_type": "phi3", "partial_rotary_factor": 1e-3}, "channels rotate, not 0"),
        ({"model_type": "gptj", "rotary_dim": 512}, "2 to 256 channels"),
        ({"model_type": "gptj", "rotary_dim": 33}, "must be even"),
        (qwen2_vl(), "qwen2_vl default mrope_section .* sum to the 32 pairs"),
        (qwen2_vl(mrope_section=[16, 16]), "three counts"),
        (qwen2_vl(mrope_section=[8, 12, 12], mrope_interleaved=True), "qwen2_vl models ignore"),
        ({**GEMMA4, "rope_parameters": {"rope_theta": 1e4}}, "under full_attention"),
        ({**GEMMA4, "rope_scaling": {"type": "linear", "factor": 2}}, "which layer types"),
        ({"model_type": "novel"}, "head_dim is missing"),
        ({**SMALL, "rope_ratio": 500}, "rope_ratio changes the rotation"),
        ({**SMALL, "rope_scaling": {"type": "dynamic", "alpha": 1e3}}, "rope_scaling.alpha"),
        ({**SMALL, "rope_scaling": {"type": "dynamic", "factor": 2}}, "max_position_embeddings"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(config, message):
    with pytest.raises(ValueError, match=f"^config: .*{message}"):
        from_config(config, interleaved=False)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"config": None}, TypeError),
        ({"config": [LLAMA]}, TypeError),
        ({"seq_len": 1.5}, TypeError),
        ({"seq_len": True}, TypeError),
        ({"seq_len": 0}, ValueError),
        ({"layer_type": 0}, TypeError),
        ({"layer": "0"}, TypeError),
        ({"layer": -1}, ValueError),
        ({"interleaved": "false"}, TypeError),
    ],
)
def test_bad_argument_is_named(arguments, error):
    with pytest.raises(error, match=f"^{next(iter(arguments))} is"):
        from_config(**{"config": LLAMA, **arguments})


def test_keys_that_the_rotation_does_not_use_may_hold_anything():
    assert from_config({**LLAMA, "rms_norm_eps": "small", "num_key_value_heads": -1}).dim == 64


def test_callers_mapping_is_left_alone():
    config = copy.deepcopy(GEMMA3)
    from_config(config, layer_type="full_attention")
    assert config == GEMMA3


def test_each_value_says_where_it_came_from():
    sources = read_model(SAMPLES["qwen3_vl nested"]).sources
    assert sources["rope_theta"] == Source(5e6, "text_config.rope_theta")
    assert sources["mrope_section"].origin == "text_config.rope_scaling.mrope_section"
    assert sources["rms_norm_eps"] == Source(1e-6, "qwen3_vl default rms_norm_eps")
    assert read_model(LLAMA).sources["head_dim"] == Source(64, "hidden_size // num_attention_heads")


def test_unlisted_family_does_not_pretend_to_know_its_norm():
    model = read_model(SMALL, interleaved=False)
    assert (model.norm, model.qk_norm) == ("unknown", "unknown")
    assert model.sources["rms_norm_eps"].origin == "assumed"


def test_reading_a_config_imports_no_framework():
    script = (
        "import sys, numbarope; numbarope.Rotary.from_config({'model_type': 'llama'});"
        "print({'torch', 'transformers', 'numba'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
