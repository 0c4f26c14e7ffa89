"""A damaged config gives a usable Rotary or a plain error, and never anything else."""

import copy
import json
from contextlib import contextmanager

import numpy as np
import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

import numbarope as nr
from numbarope._config import layer_types, read_model
from numbarope._config.families import FAMILIES
from numbarope._config.rope_types import ROPE_TYPES
from support.model_configs import LAYERED, LAYERS, SAMPLES, assert_same_rotary

CONFIGS = SAMPLES | {name: config for name, (config, _) in LAYERED.items()}


def places(value):
    """Every `(container, key)` inside `value`."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(min(len(value), 3)):
            yield value, key
            yield from places(value[key])


KEYS = st.sampled_from(
    sorted(
        {key for _, key in places(CONFIGS) if isinstance(key, str) and key not in CONFIGS}
        | {"type", "per_layer_config", "qk_rope_head_dim", "rms_norm_eps", "0", "1"}
    )
)
NUMBERS = st.one_of(
    st.sampled_from([0, 1, 2, 3, -1, 0.5, 4096, 4097, 2**53, 10**400, 5e-324, 1e-300, 1.7e308]),
    st.integers(-4, 130),
    st.floats(),
)
WORDS = st.sampled_from([*FAMILIES, *ROPE_TYPES, *LAYERS, "mrope", "su"]) | st.text(max_size=3)
VALUES = NUMBERS | st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(KEYS, values, max_size=3),
    max_leaves=4,
)
SOUND = st.sampled_from(list(SAMPLES.values())).map(copy.deepcopy)


@st.composite
def damaged_configs(draw):
    config = copy.deepcopy(draw(st.sampled_from(list(CONFIGS.values()))))
    for _ in range(draw(st.integers(1, 3))):
        container, key = draw(st.sampled_from(list(places(config)) or [(config, "model_type")]))
        damage = draw(st.sampled_from(["replace", "add", "remove"]))
        if damage == "remove" and container:
            del container[key]
        elif damage == "add" and isinstance(container, dict):
            container[draw(KEYS)] = draw(VALUES)
        else:
            container[key] = draw(VALUES)
    return config


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("model") / "config.json"


@contextmanager
def refused_by_name(file):
    """Only the reader's own errors start with the file's name; a stray one from NumPy would not."""
    try:
        yield
    except ValueError as error:
        if not str(error).startswith(f"{file}: "):
            raise


def assert_usable_or_refused(file, **options):
    with refused_by_name(file):
        nr.Rotary.from_config(file, layer=1, **options)
    with refused_by_name(file):
        assert 0 <= nr.norm_options(file)["eps"] < np.inf
    models = []
    with refused_by_name(file):
        models = [read_model(file, layer_type=name, **options) for name in layer_types(file)]
    for model in models:
        rotary = nr.Rotary.from_config(file, layer_type=model.layer_type, **options)
        assert rotary.dim <= model.head_dim
        assert (rotary.inv_freq >= 0).all() or model.family == "nanochat"
        assert 0 < rotary.scale < np.inf
        assert rotary.max_positions is None or rotary.max_positions >= (options["seq_len"] or 1)


@seed(0)
@pytest.mark.filterwarnings("error", "ignore::numbarope.ConfigWarning")
@given(damaged_configs(), st.none() | st.integers(1, 2**53), st.none() | st.booleans())
def test_damaged_values_give_a_usable_rotary_or_a_named_error(file, config, seq_len, interleaved):
    file.write_text(json.dumps(config))
    assert_usable_or_refused(file, seq_len=seq_len, interleaved=interleaved)


@seed(0)
@pytest.mark.filterwarnings("ignore::numbarope.ConfigWarning")
@given(SOUND, st.integers(0, 400), st.integers(0, 20), st.binary(max_size=4))
def test_damaged_bytes_give_a_usable_rotary_or_a_named_error(file, config, at, lost, inserted):
    data = json.dumps(config).encode()
    at %= len(data)
    file.write_bytes(data[:at] + inserted + data[at + lost :])
    assert_usable_or_refused(file, seq_len=None)


@seed(0)
@pytest.mark.filterwarnings("ignore::numbarope.ConfigWarning")
@given(SOUND, st.text(max_size=5).map("note_{}".format), VALUES, st.data())
def test_unknown_key_changes_nothing_wherever_it_is(config, key, value, data):
    expected = {
        name: nr.Rotary.from_config(config, layer_type=name) for name in layer_types(config)
    }
    objects = [container for container, _ in places(config) if isinstance(container, dict)]
    data.draw(st.sampled_from(objects))[key] = value
    for name, rotary in expected.items():
        assert_same_rotary(nr.Rotary.from_config(config, layer_type=name), rotary)
