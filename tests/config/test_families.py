"""Each row of the table of families, against transformers' own code."""

import copy
import importlib
import inspect
import re
from contextlib import suppress
from difflib import SequenceMatcher

import numpy as np
import pytest
import torch
from transformers import CONFIG_MAPPING

import numbarope as nr
from numbarope._config import layer_types, read_model, table
from numbarope._config.families import FAMILIES
from numbarope._config.spellings import EPS

pytestmark = pytest.mark.filterwarnings(
    "error::numbarope.ConfigWarning", "ignore:.*right for text alone:numbarope.ConfigWarning"
)

NAMES = [line.split()[0] for line in table.IN_TRANSFORMERS.strip().splitlines()[1:]]
ROTATING = [name for name in NAMES if FAMILIES[name].rotates]

# Where transformers' defaults make no model that runs, or none that rotates.
NEEDS = {
    "cohere_compass": {"rope_parameters": {"full_attention": {"rope_theta": 1e4}}},
    "esm": {"position_embedding_type": "rotary"},
    "glm4v": {"partial_rotary_factor": 0.5},
    "glm4v_moe": {"head_dim": 128},
    "glm_image": {"partial_rotary_factor": 0.5},
    "granitemoehybrid": {"position_embedding_type": "rope"},
    "minimax_m3_vl": {"partial_rotary_factor": 0.5},
    "qwen3_omni_moe": {"head_dim": 128},
    "voxtral_realtime": {"rope_theta": 1e6, "hidden_size": 256, "num_attention_heads": 4},
    "zamba2": {"use_mem_rope": True},
}
# Where the text model's class is not the one with the likeliest name.
ROTARY_CLASSES = {
    "qwen3_omni_moe_talker_code_predictor": "Qwen3OmniMoeRotaryEmbedding",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerTextRotaryEmbedding",
}


def each(names):
    return pytest.mark.parametrize("name", names)


def config_class(name):
    """Some sub-models are registered nowhere, and are found beside their parent."""
    spellings = (f"{name}_text", f"{name}_text_model", name)
    for parent in [name.rsplit("_", cuts)[0] for cuts in range(name.count("_") + 1)]:
        for registered in filter(CONFIG_MAPPING.__contains__, (f"{parent}_text", parent)):
            module = inspect.getmodule(CONFIG_MAPPING[registered])
            types = {getattr(each, "model_type", None): each for each in vars(module).values()}
            if found := next((types[each] for each in spellings if each in types), None):
                return found
    raise LookupError(name)


class Model:
    def __init__(self, name, **keys):
        self.name, kind = name, config_class(name)
        self.raw = {"model_type": kind.model_type, **NEEDS.get(name, {}), **keys}
        self.config = kind(**copy.deepcopy(self.raw))
        self.module = importlib.import_module(kind.__module__.replace("configuration", "modeling"))

    def classes(self, suffix, mentioning=""):
        """Those whose source has a pattern, with the name nearest to the config's first."""
        stem = type(self.config).__name__.removesuffix("Config")
        found = [
            each
            for name, each in vars(self.module).items()
            if inspect.isclass(each) and each.__module__ == self.module.__name__
            if re.search(f"({suffix})$", name) and re.search(mentioning, code_of(each))
            if not re.search("Vision|ViT|Sam", name) or "Vision" in stem
        ]

        def distance(each):
            shared = SequenceMatcher(None, stem, each.__name__).find_longest_match().size
            return -shared, "Decoder" not in each.__name__, len(each.__name__)

        return sorted(found, key=distance)

    def rotary(self):
        own = getattr(self.module, ROTARY_CLASSES.get(self.name, ""), None)
        return (own or self.classes("RotaryEmbedding|RotaryPositionalEmbedding")[0])(self.config)

    def apply(self, x, tables):
        """Rotates `bhsd` channels with the function that the family's attention calls."""
        attention = self.classes("Attention|MLA", "apply_rot")[0]
        called = re.findall(r"apply_rot\w+", code_of(attention))
        function = getattr(self.module, called[0])
        first = next(iter(inspect.signature(function).parameters))
        if first == "tensor":
            return function(x.transpose(1, 2), *tables).transpose(1, 2)
        if self.name == "llama4":
            return function(x.transpose(1, 2), x.transpose(1, 2), tables)[0].transpose(1, 2)
        tables = [tables] if torch.is_tensor(tables) else tables
        return function(x, *tables) if first == "x" else function(x, x, *tables)[0]


def code_of(cls):
    """The names that a class's own methods use."""
    methods = (inspect.unwrap(each) for each in vars(cls).values() if inspect.isfunction(each))
    codes = [code for each in methods for code in (each.__code__, *each.__code__.co_consts)]
    return " ".join(name for code in codes if inspect.iscode(code) for name in code.co_names)


def labels_of(model):
    """The layer types that transformers builds frequencies for."""
    names = [name for name, _ in model.rotary().named_buffers() if "original" not in name]
    labels = [name.removesuffix("_inv_freq") for name in names if name.endswith("_inv_freq")]
    return labels or [None]


def assert_same_scores(model, label):
    ours = nr.Rotary.from_config(model.raw, layer_type=label)
    theirs = model.rotary()
    generator = torch.Generator().manual_seed(0)
    axes = len(ours.sections or ())
    positions = torch.randint(500, (axes or 1, 1, 6), generator=generator)
    tables = theirs(torch.zeros(1), positions if axes else positions[0], *filter(None, [label]))
    x = torch.randn(1, 1, 6, ours.dim, generator=generator)

    expected = model.apply(x, tables)
    actual = nr.reference.rope(
        x.numpy(), ours, layout="bhsd", positions=(positions if axes else positions[0]).numpy()
    )

    # Scores, since some families leave the rotated channels in another order.
    np.testing.assert_allclose(actual @ actual.mT, expected @ expected.mT, atol=2e-4 * ours.dim)
    multi_axis = hasattr(theirs, "mrope_section") or model.name == "neomme"
    assert bool(axes) == multi_axis or FAMILIES[model.name].axes == "beyond_rotary"


@each([name for name in ROTATING if name != "hunyuan_vl"])
def test_family_rotates_as_its_modules_do(name):
    model = Model(name)
    for label in labels_of(model):
        assert_same_scores(model, label)


@each([name for name in ROTATING if name not in ("codegen", "gptj")])
def test_a_share_is_read_where_the_modules_read_one(name):
    model = Model(name)
    source = inspect.getsource(model.rotary().compute_default_rope_parameters)
    latent = "qk_rope_head_dim" in FAMILIES[name].defaults
    reads = "partial_rotary_factor" in FAMILIES[name].defaults
    assert latent or reads == ("partial_rotary_factor" in source)


@each(ROTATING)
def test_absent_keys_mean_what_transformers_fills_in(name):
    model = Model(name)
    saved = model.config.to_dict()
    for key, value in FAMILIES[name].defaults.items():
        if key in ("hidden_size", "num_attention_heads", "max_position_embeddings"):
            assert value == (saved.get(key) or getattr(model.config, key)), key
        elif key in ("num_hidden_layers", "num_key_value_heads", "rms_norm_eps"):
            assert value == saved.get(key, value), key
    for label in set(layer_types(saved)) & set(layer_types(model.raw)):
        bare, filled = (read_model(each, layer_type=label) for each in (model.raw, saved))
        assert bare.rotation.acts_as(filled.rotation)
        assert bare.head_dim == filled.head_dim
        assert bare.eps == filled.eps or "rms_norm_eps" not in FAMILIES[name].defaults


@each([name for name in ROTATING if FAMILIES[name].pattern or FAMILIES[name].rule])
def test_layers_follow_the_pattern_that_transformers_fills_in(name):
    model = Model(name, num_hidden_layers=14)
    saved = model.config.to_dict()
    types = getattr(model.config, "layer_types", None)
    saved |= {"layer_types": types, "num_hidden_layers": 14}
    for layer in range(14):
        expected = nr.Rotary.from_config(saved, layer=layer)
        try:
            assert nr.Rotary.from_config(model.raw, layer=layer) == expected
        except ValueError as error:
            assert "layer_types is missing" in str(error)  # noqa: PT017


@each([name for name in NAMES if not FAMILIES[name].rotates])
def test_family_that_does_not_rotate_calls_no_rotation(name):
    model = Model(name)
    assert not model.classes("Attention|Layer|Block", "apply_rot")
    assert nr.Rotary.from_config(model.config).dim == 0


@each([name for name in NAMES if FAMILIES[name].norm.kind != "unknown"])
def test_norm_options_round_as_the_layers_norm_does(name):
    model = Model(name)
    layer = model.classes("Layer|Block", r"Norm(1P)?\b")[0]
    named = re.search(r"\w*Norm(1P)?\b", code_of(layer))[0]
    norm_class = getattr(model.module, named, torch.nn.LayerNorm)
    if FAMILIES[name].norm.kind == "layer_norm":
        assert "LayerNorm" in norm_class.__name__
        with pytest.raises(ValueError, match="LayerNorm"):
            nr.norm_options(model.config)
        return
    options = nr.norm_options(model.config)
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(32, 128, generator=generator).bfloat16()
    weight = None
    sized = next(iter(inspect.signature(norm_class).parameters)) != "eps"
    norm = norm_class(*[128] * sized, eps=options["eps"]).bfloat16().requires_grad_(False)
    with suppress(AttributeError):
        weight = norm.weight.normal_(generator=generator).data

    # The other order of rounding changes about a quarter of the elements.
    assert (nr.rms_norm(x, weight, **options) != norm(x)).float().mean() < 0.005


@each([name for name in NAMES if FAMILIES[name].norm.kind == "rms_norm"])
def test_eps_comes_from_the_key_that_the_layer_reads(name):
    """Every spelling is given a value of its own."""
    model = Model(name, **{key: (index + 2) * 1e-4 for index, key in enumerate(EPS)})
    layer = model.classes("Layer|Block", r"Norm(1P)?\b")[0]
    read = next(key for key in code_of(layer).split() if key in EPS)
    with pytest.warns(nr.ConfigWarning, match="may change the norm"):
        assert nr.norm_options(model.raw)["eps"] == getattr(model.config, read)
