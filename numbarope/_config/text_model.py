"""Finds a config's text model and its family, and refuses a model that has none."""

import re
from collections.abc import Iterator, Mapping

from numbarope._config.entries import ConfigError, Entry, Section
from numbarope._config.families import DEEPSEEK_WITHOUT_MLA, FAMILIES, NATIVE, UNLISTED
from numbarope._config.family import Family, Layer
from numbarope._config.spellings import HEAD_DIM, HEADS, SIZES, SUB_MODEL

NESTS = ("thinker_config", "llm_config", "llm_cfg", "language_config")
_TOWER = re.compile(
    r"(vision|vit)(_model|_encoder)?$|^(pixtral|sapiens2|efficientloftr|eomt_dinov3|vjepa2)$"
    r"|^(sam[23]|edgetam).*_video$"
)
# A text model has none of the first, and may have one of the second.
_TOWER_KEYS = (
    *("depth", "in_chans", "spatial_patch_size", "temporal_patch_size", "out_hidden_size"),
    *("fullatt_block_indexes", "deepstack_visual_indexes"),
)
_IMAGE_KEYS = ("patch_size", "image_size", "img_size", "num_channels", "spatial_merge_size")
_DIFFUSION_KEYS = (
    *("_diffusers_version", "_class_name", "_use_default_values", "joint_attention_dim"),
    *("axes_dim", "axes_dims", "axes_dims_rope", "axes_dim_rope", "rope_axes_dim"),
)
_ON_AXES = (
    "whose positions have several axes that its config does not describe. If it rotates, build "
    "that with Rotary.axial; docs/configs.md has the calls for common models."
)
_BEYOND_A_CONFIG = {
    "mistral_large4": "learn their frequencies. Pass each layer's own to Rotary.from_inv_freq",
    "qwen2_5_omni_dit": "rotate their first head only. Build a Rotary for that slice",
    "clvp": "rotate V too, in a size of their own. Pass their frequencies to Rotary.from_inv_freq",
}
_BEYOND_A_CONFIG["clvp_encoder"] = _BEYOND_A_CONFIG["clvp"]


def text_model(root: Section) -> Layer:
    keys, outer = root, Section({})
    while inner := _inner(keys):
        keys, outer = inner, outer | keys
    name, family = _family(keys.get("model_type") or outer.get("model_type") or _by_class(keys))
    _refuse_other_models(name, family, keys)
    family = _variant(name, family, keys)
    owner = name if family.listed else "transformers"
    return Layer(name, family, keys, outer, Section.of(family.defaults, f"{owner} default {{}}"))


def _inner(keys: Section) -> Section | None:
    if text := keys.section("text_config"):
        return text
    if keys.only(*HEADS, "head_dim"):
        return None
    nests = (keys.get(key) for key in NESTS)
    return next((e.section() for e in nests if e and isinstance(e.value, Mapping)), None)


def _by_class(keys: Section) -> Entry | None:
    """The model_type of a file that names only its class, such as MiniCPM3ForCausalLM."""
    classes = keys.entries.get("architectures")
    if not (classes and isinstance(classes.value, list) and len(classes.value) == 1):
        return None
    stem = str(classes.value[0]).removesuffix("ForCausalLM").lower()
    names = (name for name in FAMILIES if name.replace("_", "") == stem)
    return next((Entry(name, classes.origin) for name in names), None)


def _family(model_type: Entry | None) -> tuple[str | None, Family]:
    if model_type is None or not model_type.text():
        return None, UNLISTED
    name = _without_suffix(model_type.text())
    # Read as an unlisted family, a misspelt one would lose its defaults.
    tidy = _without_suffix(re.sub("[-.]", "_", name.strip().lower()))
    if name not in FAMILIES and tidy in FAMILIES:
        raise model_type.refuse(f"spelled {tidy!r}")
    return name, FAMILIES.get(name, UNLISTED)


def _without_suffix(name: str) -> str:
    return name if name in FAMILIES else re.sub("_(text|text_model|thinker)$", "", name)


def _variant(name: str | None, family: Family, keys: Section) -> Family:
    """Some files carry the model_type of a family whose code does not run them."""
    if name == "deepseek_v2" and (mla := keys.get("use_mla")) and not mla.flag():
        return DEEPSEEK_WITHOUT_MLA
    usual_keys = "dim" in family.defaults or keys.get("hidden_size") or not keys.only("dim")
    if family.listed and not usual_keys:
        # Neither transformers' defaults nor its order of the weights' rows holds for such a file.
        return NATIVE if name in ("llama", "mistral", "mixtral") else UNLISTED
    return family


def _refuse_other_models(name: str | None, family: Family, keys: Section) -> None:
    if name in _BEYOND_A_CONFIG:
        raise ConfigError(f"{name} models {_BEYOND_A_CONFIG[name]}.")
    if not family.listed and keys.only(*_DIFFUSION_KEYS):
        called = keys.get("_class_name")
        raise ConfigError(f"{called.text() if called else 'it'} is a diffusion model, {_ON_AXES}")
    if _is_tower(name, family, keys):
        raise ConfigError(f"{name or 'it'} is a vision model, {_ON_AXES}")
    # A wrapper often repeats the hidden size, which says too little of an unknown family.
    sizes = SIZES if family.listed else (*HEADS, *HEAD_DIM, "head_dim", "qk_rope_head_dim")
    if not keys.only(*sizes) and (entry := next(inner_models(keys), None)):
        raise ConfigError(
            f"the sizes are under {entry.origin}, which is not known to be the text model. "
            "If it is, pass that object as the config."
        )


def inner_models(keys: Section) -> Iterator[Entry]:
    """The objects among `keys` that may be a text model."""
    for key, entry in keys.entries.items():
        if describes_a_model(entry.value) and not SUB_MODEL.search(key):
            yield entry


def describes_a_model(value: object) -> bool:
    return isinstance(value, Mapping) and any(key in value for key in ("model_type", *SIZES))


def _is_tower(name: str | None, family: Family, keys: Section) -> bool:
    rope = keys.entries.get("rope_parameters")
    if rope and isinstance(rope.value, Mapping) and str(rope.value.get("rope_type")) == "axial":
        return True
    marks = len(keys.only(*_TOWER_KEYS, *_IMAGE_KEYS).entries)
    if not family.listed and _TOWER.search(name or ""):
        return marks > 0 or not keys.only("vocab_size")
    if keys.only("vocab_size", "vision_config"):
        return False
    # Qwen-VL's towers carry the model_type of the whole model, and may leave out nearly every key.
    return marks > 1 or (family.listed and bool(keys.only(*_TOWER_KEYS)))
