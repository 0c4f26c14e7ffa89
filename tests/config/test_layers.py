"""`layer=` gives each layer's own rotation, or none."""

import copy
import importlib
from unittest import mock

import numpy as np
import pytest
import torch
from transformers import AutoConfig

import numbarope as nr
from support.model_configs import LAYERED, LAYERS, SMALL, YARN, four_layers

pytestmark = pytest.mark.filterwarnings("error::numbarope.ConfigWarning")

from_config = nr.Rotary.from_config
TINY = {
    "vocab_size": 8,
    "pad_token_id": 0,
    "intermediate_size": 8,
    "moe_intermediate_size": 8,
    "n_group": 1,
    "topk_group": 1,
    "num_experts": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "mamba_chunk_size": 4,
}


def letters_of(rotaries):
    kinds = list(dict.fromkeys(rotary for rotary in rotaries if rotary.dim))
    return "".join("ab"[kinds.index(rotary)] if rotary.dim else "-" for rotary in rotaries)


def cosines_of_each_layer(config):
    """Runs a small model, and notes what each layer's rotation is given for position 1."""
    module = importlib.import_module(type(config).__module__.replace("configuration", "modeling"))
    model, seen = (
        getattr(module, type(config).__name__.replace("Config", "Model"))(config).eval(),
        [],
    )
    layers = next(each for each in model.children() if isinstance(each, torch.nn.ModuleList))
    for layer in layers:
        layer.register_forward_pre_hook(lambda *_: seen.append(None))

    def spy(function):
        def repeated_by_the_entry(*args, **kwargs):
            cos = next(each for each in (*args, *kwargs.values()) if each.ndim == 3)
            seen[-1] = cos.real[0, 1].numpy()
            return function(*args, **kwargs)

        return repeated_by_the_entry

    spies = {name: spy(f) for name, f in vars(module).items() if name.startswith("apply_rot")}
    with mock.patch.dict(vars(module), spies), torch.no_grad():
        model(torch.tensor([[1, 2]]))
    return seen


@pytest.mark.parametrize("name", LAYERED)
def test_each_layer_rotates_as_in_a_running_model(name):
    raw, letters = LAYERED[name]
    config = AutoConfig.for_model(**copy.deepcopy(raw), **TINY)
    rotaries = [from_config(raw, layer=layer) for layer in range(4)]

    assert letters_of(rotaries) == letters
    assert [from_config(config, layer=layer) for layer in range(4)] == rotaries
    for rotary, cos in zip(rotaries, cosines_of_each_layer(config), strict=True):
        assert (cos is None) == (rotary.dim == 0)
        if cos is not None:
            ours = np.repeat(rotary.scale * np.cos(rotary.inv_freq), 2 * cos.size // rotary.dim)
            np.testing.assert_allclose(np.sort(ours), np.sort(cos), rtol=1e-6)


@pytest.mark.parametrize("name", LAYERED)
def test_without_a_layer_the_rotating_ones_must_agree(name):
    raw, letters = LAYERED[name]
    if "b" in letters:
        with pytest.raises(ValueError, match="Pass a layer's index as layer"):
            from_config(raw)
    else:
        assert from_config(raw) == from_config(raw, layer=max(letters.find("a"), 0))


@pytest.mark.parametrize(
    ("name", "layer_type", "layer"),
    [
        ("cohere2", "full_attention", 1),
        ("cohere2", "sliding_attention", 0),
        ("llama4 empty flags", "full_attention", 3),
        ("smollm3 flags", "full_attention", 1),
        ("qwen3_next", "linear_attention", 0),
        ("step3p5 lists", "full_attention", 1),
    ],
)
def test_layer_type_gives_the_rotation_of_its_rotating_layers(name, layer_type, layer):
    raw, _ = LAYERED[name]
    assert from_config(raw, layer_type=layer_type) == from_config(raw, layer=layer)


def test_flat_scaling_spares_olmo3s_sliding_layers():
    raw = four_layers("olmo3", rope_theta=7e5, rope_scaling=YARN)
    assert from_config(raw, layer_type="sliding_attention") == nr.Rotary(64, base=7e5)
    assert from_config(raw, layer_type="full_attention").scale == pytest.approx(1.138629)
    assert from_config(raw | {"rope_scaling": None}) == nr.Rotary(64, base=7e5)


def test_modernbert_has_a_base_for_each_layer_type():
    raw = {**LAYERED["modernbert"][0], "position_embedding_type": "absolute"}
    by_type = [from_config(raw, layer_type=layer_type) for layer_type in LAYERS]
    assert by_type == [nr.Rotary(64, base=500), nr.Rotary(64, base=2e5)]


def test_deepseek_v4_scales_its_compressed_layers_only():
    raw = four_layers("deepseek_v4", compress_ratios=[0, 4, 128, 0], rope_scaling=YARN)
    config = AutoConfig.for_model(**copy.deepcopy(raw))
    rotaries = [from_config(raw, layer=layer) for layer in range(4)]
    assert letters_of(rotaries) == "abba"
    assert rotaries[:2] == [from_config(config, layer_type=name) for name in ("main", "compress")]


@pytest.mark.parametrize(
    ("raw", "letters"),
    [
        (four_layers("mllama_text_model", cross_attention_layers=[2]), "aa-a"),
        (four_layers("exaone4", sliding_window_pattern="LLG"), "aa-a"),
        (four_layers("zamba2", use_mem_rope=False, rope_theta=1e4), "----"),
        (four_layers("olmo_hybrid", rope_parameters={"rope_theta": None}), "----"),
        (four_layers("nemotron_h", rope_theta=1e4), "----"),
        (four_layers("novel", use_rope=False), "----"),
        (
            four_layers(
                "nemotron-nas", block_configs=[{"attention": {"no_op": n == 1}} for n in range(4)]
            ),
            "a-aa",
        ),
    ],
)
def test_a_key_or_the_family_marks_layers_that_do_not_rotate(raw, letters):
    assert letters_of([from_config(raw, layer=layer) for layer in range(4)]) == letters


def test_parameters_beside_a_switch_that_is_off_by_default_are_warned_of():
    raw = four_layers("granitemoehybrid", rope_parameters={"rope_theta": 1e4})
    with pytest.warns(nr.ConfigWarning, match="no layer rotates, as position_embedding_type"):
        assert from_config(raw).dim == 0


@pytest.mark.parametrize(
    ("raw", "arguments", "message"),
    [
        (four_layers("llama"), {"layer": 4}, "layer is 4, but the config describes 4 layers"),
        (four_layers("llama"), {"layer": 0, "layer_type": "full_attention"}, "both given"),
        (four_layers("flint"), {"layer": 0}, "layer_types is missing"),
        ({"model_type": "granite_swa", "layer_rope_theta": list(range(129))}, {}, "at most 128"),
        ({**SMALL, "model_type": "smollm3", "num_hidden_layers": 1025}, {}, "at most 1024"),
        (
            {**SMALL, "rope_parameters": {f"{n}_attention": {} for n in range(1000)}},
            {"interleaved": False},
            "1000 layer types; at most 16",
        ),
        (
            {"model_type": "gemma3", "layer_types": list(map(str, range(1000)))},
            {},
            "1000 layer types; at most 16",
        ),
    ],
)
def test_a_layer_that_cannot_be_told_is_refused(raw, arguments, message):
    with pytest.raises(ValueError, match=message):
        from_config(raw, **arguments)
