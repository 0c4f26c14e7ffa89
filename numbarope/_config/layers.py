"""Finds the keys that apply to one type of layer of a config's text model."""

from collections.abc import Mapping
from typing import NamedTuple

from numbarope._config.entries import Ambiguous, ConfigError, Entry, Section
from numbarope._config.families import FAMILIES, UNLISTED, Family
from numbarope._config.files import ConfigLike, opened

FULL, SLIDING = "full_attention", "sliding_attention"


class Layer(NamedTuple):
    name: str | None  # The model_type, less any "_text".
    family: Family
    keys: Section  # The text model's top level.
    rope: Section  # Its rope_parameters or rope_scaling.
    defaults: Section

    def get(self, *spellings: str) -> Entry | None:
        return self.keys.get(*spellings) or self.defaults.get(*spellings)

    def knows(self, key: str) -> bool:
        """Whether the family's model reads `key`, which other families would ignore."""
        return self.family is UNLISTED or key in self.family.defaults


def layer_types(config: ConfigLike) -> tuple[str | None, ...]:
    """Each `layer_type` that has a rotation of its own, or `(None,)` if all layers share one."""
    with opened(config) as root:
        return tuple(_rope_by_layer_type(_text_model(root)))


def select_layer(root: Section, layer_type: str | None) -> Layer:
    model = _text_model(root)
    ropes = _rope_by_layer_type(model)
    shared = ropes.get(None)
    if shared is None:
        choices = [choice for choice in ropes if choice]
        if layer_type is None:
            raise ConfigError(
                f"each layer type has its own rotation. Pass layer_type, one of {_list(choices)}."
            )
    else:
        choices = [FULL, SLIDING, *(_listed_layer_types(model) if layer_type else [])]
    if layer_type is not None and layer_type not in choices:
        raise ConfigError(f"layer_type is {layer_type!r}, but must be one of {_list(choices)}.")
    layer = model._replace(rope=ropes[layer_type] if shared is None else shared)
    return _with_layer_sizes(layer, layer_type)


def type_of_layer(root: Section, layer: int) -> str:
    types = _listed_layer_types(_text_model(root))
    if not 0 <= layer < len(types):
        raise ConfigError(f"layer is {layer}, but layer_types lists {len(types)} layers.")
    return types[layer]


def _list(choices: list[str]) -> str:
    return ", ".join(map(repr, sorted(set(choices))))


def _text_model(root: Section) -> Layer:
    keys = root.section("text_config") or root
    model_type = keys.get("model_type") or root.get("model_type")
    name = model_type.text().removesuffix("_text") if model_type else None
    family = FAMILIES.get(name or "", UNLISTED)
    if model_type and name and family is UNLISTED:
        # Read as an unlisted family, a misspelt one would lose its defaults.
        tidy = name.strip().lower().replace("-", "_").replace(".", "_").removesuffix("_text")
        if tidy in FAMILIES:
            raise model_type.refuse(f"spelled {tidy!r}")
    owner = "transformers" if family is UNLISTED else name
    return Layer(
        name, family, keys, Section({}), Section.of(family.defaults, f"{owner} default {{}}")
    )


def _listed_layer_types(model: Layer) -> list[str]:
    listed = model.keys.get("layer_types")
    return [entry.text() for entry in listed.items()] if listed else []


def _nested_keys(model: Layer, rope: Section) -> list[str]:
    """The layer types in `rope`. Families outside the table may have other names for them."""
    objects = [key for key, entry in rope.entries.items() if isinstance(entry.value, Mapping)]
    return sorted(
        key
        for key in [*rope.entries, *rope.nulls]
        if key.endswith("_attention") or (model.family is UNLISTED and key in objects)
    )


def _rope_by_layer_type(model: Layer) -> dict[str | None, Section]:
    scaling = model.keys.section("rope_scaling")
    given = model.get("rope_parameters")
    parameters = given.section() if given else Section({})
    if _nested_keys(model, scaling):
        scaling, parameters = Section({}), scaling

    ropes: dict[str | None, Section] = {}
    if nested := _nested_keys(model, parameters):
        ropes = {name: parameters.section(name) for name in nested if parameters.get(name)}
    elif scaling:
        # A rope_scaling added to a file that has rope_parameters must not lose the model's base.
        parameters = parameters.only("rope_theta", "partial_rotary_factor") | scaling

    local_base = model.get("rope_local_base_freq") if model.knows("rope_local_base_freq") else None
    if local_base:
        ropes[FULL] = _rescaled(ropes.get(FULL, Section({})), scaling) if ropes else parameters
        ropes[SLIDING] = Section({"rope_theta": local_base}) | ropes.get(SLIDING, Section({}))
    elif ropes and scaling:
        raise ConfigError(
            "rope_scaling does not say which layer types it scales. "
            "Move its keys under a layer type in rope_parameters."
        )
    elif not ropes and (nested or model.name == "gemma4"):
        raise ConfigError(f"rope_parameters must hold an object under {FULL} or {SLIDING}.")
    return ropes or {None: parameters}


def _rescaled(rope: Section, scaling: Section) -> Section:
    """`rope` updated by `scaling`, whose `type` must beat the `rope_type` that it replaces."""
    rope_type = scaling.get("rope_type", "type")
    return rope | scaling | Section({"rope_type": rope_type} if rope_type else {})


def _with_layer_sizes(layer: Layer, layer_type: str | None) -> Layer:
    """Gemma 4's full-attention layers have heads of their own, spelled in one of two ways."""
    if layer.keys.get("per_layer_config"):
        return layer._replace(keys=layer.keys | _per_layer_keys(layer, layer_type))
    if layer_type != FULL or not layer.knows("global_head_dim"):
        return layer
    k_eq_v = layer.keys.get("attention_k_eq_v")
    sizes = {
        "head_dim": layer.get("global_head_dim"),
        "num_key_value_heads": (
            layer.get("num_global_key_value_heads") if k_eq_v and k_eq_v.flag() else None
        ),
    }
    return layer._replace(keys=layer.keys | Section({k: v for k, v in sizes.items() if v}))


def _per_layer_keys(layer: Layer, layer_type: str | None) -> Section:
    """What `per_layer_config`, which is keyed by layer number, says of the layers of one type."""
    per_layer = layer.keys.section("per_layer_config")
    if not per_layer:
        return per_layer
    by_number = {key.lstrip("0") or "0": per_layer.section(key) for key in per_layer.entries}
    types = _listed_layer_types(layer)
    if types:
        numbers = [str(n) for n, name in enumerate(types) if layer_type in (None, name)]
        overrides = [by_number.get(number, Section({})) for number in numbers]
    elif layer_type is None:
        overrides = [*by_number.values(), Section({})]
    else:
        raise ConfigError("per_layer_config needs layer_types, to tell which layer is which.")

    entries = {key: entry for keys in overrides for key, entry in keys.entries.items()}
    for key, entry in entries.items():
        if key.startswith("rope_"):
            raise ConfigError(f"{entry.origin} is not supported. Move it out of per_layer_config.")
        found = (keys.get(key) or layer.get(key) for keys in overrides)
        if any(other is None or other.value != entry.value for other in found):
            reason = Ambiguous("sets that layer apart from others. Pass one layer's own config")
            entries[key] = Entry(reason, entry.origin)
    return Section(entries)
