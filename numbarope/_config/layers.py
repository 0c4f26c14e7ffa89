"""Finds the keys that apply to each layer of a text model."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

from numbarope._config.entries import ConfigError, Section
from numbarope._config.family import FULL, LINEAR, SLIDING, Layer
from numbarope._config.spellings import DEPTH

MAX_LAYERS = 1024
MAX_LAYER_TYPES = 16
MAX_DIFFERENT_LAYERS = 128

# Each label's rope parameters, or None if it does not rotate. Flat ones have the label None.
Ropes: TypeAlias = dict[str | None, Section | None]

_NO_SELF_ATTENTION = (LINEAR, "mamba", "recurrent", "conv", "mlp", "moe", "cross_attention")
# What stays of `rope_parameters` when a `rope_scaling` is added, or does not apply.
_NOT_SCALING = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_GEMMA3_BASES = {FULL: {}, SLIDING: {"rope_theta": "rope_local_base_freq"}}


def rotating_labels(model: Layer) -> list[str | None]:
    """Each `layer_type` that has a rotation of its own, or `[None]` if all layers share one."""
    return [label for label, rope in _ropes(model).items() if rope is not None]


def select_layers(model: Layer, index: int | None, layer_type: str | None) -> list[Layer]:
    """The different layers that have this index or type, or that the model has at all."""
    ropes = _ropes(model)
    flat = None in ropes
    per_layer = model.keys.section("per_layer_config")
    by_index = {key.lstrip("0") or "0": per_layer.section(key) for key in per_layer.entries}
    if len(by_index) > MAX_LAYERS:
        raise ConfigError(f"per_layer_config has over {MAX_LAYERS} layers, the most that are read.")
    if flat and index is None and layer_type is None and not (model.family.rule or by_index):
        return [_layer(model, ropes, None)]

    types = _types(model)
    model = model._replace(depth=len(types))
    untyped = not types or None in types
    if index is not None:
        if types and index >= len(types):
            raise ConfigError(f"layer is {index}, but the config describes {len(types)} layers.")
        if untyped and (not flat or model.family.still):
            raise ConfigError(
                f"layer_types is missing, so the type of layer {index} is not known. "
                "Pass layer_type in place of layer."
            )
        chosen = {index: types[index] if types else None}
    else:
        _check_layer_type(model, ropes, types, layer_type)
        if untyped and by_index and not flat:
            raise ConfigError("per_layer_config needs layer_types, to tell which layer is which.")
        chosen = {
            n: kind or layer_type
            for n, kind in enumerate(types or [None] * (MAX_LAYERS if by_index else 0))
            if (layer_type in (None, kind, model.family.labels.get(kind)) if kind else flat)
        }

    layers = [_layer(model, ropes, kind, n, by_index.get(str(n))) for n, kind in chosen.items()]
    return _distinct(
        layers or [_layer(model, ropes, kind) for kind in ([layer_type] if layer_type else ropes)]
    )


def listing(choices: Iterable[str | None]) -> str:
    return ", ".join(map(repr, sorted(set(filter(None, choices)))))


def _check_layer_type(
    model: Layer, ropes: Ropes, types: list[str | None], layer_type: str | None
) -> None:
    choices = {*ropes, *types, *model.family.labels, *model.family.still, None}
    choices |= {FULL, SLIDING} if None in ropes else set()
    if layer_type not in choices:
        raise ConfigError(f"layer_type is {layer_type!r}, but must be one of {listing(choices)}.")


def _distinct(layers: list[Layer]) -> list[Layer]:
    def traits(layer: Layer) -> str:
        own = {key: entry.value for key, entry in layer.own.entries.items()}
        return repr((layer.type, layer.rotates, own))

    distinct: dict[str, Layer] = {}
    for layer in layers:
        distinct.setdefault(traits(layer), layer)
    if len(distinct) > MAX_DIFFERENT_LAYERS:
        raise ConfigError(
            f"{len(distinct)} layers differ; at most {MAX_DIFFERENT_LAYERS} are compared. "
            "Pass a layer's index as layer."
        )
    return list(distinct.values())


def _types(model: Layer) -> list[str | None]:
    """One for each layer that the config describes, and None where it gives no type."""
    listed = model.keys.get("layer_types", "layers_block_type")
    lists = filter(None, [listed, model.known("no_rope_layers", "layer_rope_theta")])
    depths = [len(entry.sequence()) for entry in lists if entry.sequence()]
    if stated := model.keys.get(*DEPTH) if depths else model.get(*DEPTH):
        depths.append(stated.count(least=0))
    depth = min(depths, default=0)
    if depth > MAX_LAYERS:
        raise ConfigError(f"the model has {depth} layers; at most {MAX_LAYERS} are read.")
    if listed and listed.sequence():
        types = [listed.item(index).text() for index in range(depth)]
        _check_count(listed.origin, set(types))
        # Dory's files count a layer's two halves, and its model counts layers.
        return [kind for kind in types if (model.name, kind) != ("dory", "mlp")]
    pattern, model = model.family.pattern, model._replace(depth=depth)
    return [pattern(model, index) if pattern else None for index in range(depth)]


def _check_count(origin: str, types: set[str]) -> None:
    if len(types) > MAX_LAYER_TYPES:
        raise ConfigError(
            f"{origin} names {len(types)} layer types; at most {MAX_LAYER_TYPES} are read."
        )


def _layer(
    model: Layer,
    ropes: Ropes,
    layer_type: str | None,
    index: int | None = None,
    configured: Section | None = None,
) -> Layer:
    """`configured` is the layer's entry in `per_layer_config`."""
    family, layer = model.family, model._replace(type=layer_type)
    label = None if None in ropes else family.labels.get(layer_type or "", layer_type)
    if label not in ropes and layer_type not in _NO_SELF_ATTENTION:
        raise ConfigError(f"rope_parameters has nothing for the layer type {layer_type!r}.")
    rope = ropes.get(label)
    if family.rule and index is not None:
        ruled = family.rule(layer, index)
    else:
        ruled = None if label is None and layer_type in family.still else Section({})
    if rope is None or ruled is None or (label is None and layer_type in _NO_SELF_ATTENTION):
        return layer._replace(rotates=False)

    own = _own_keys(model, label) | ruled | (configured or Section({}))
    for key, entry in (configured or Section({})).entries.items():
        if key.startswith("rope_"):
            raise ConfigError(f"{entry.origin} is not supported: give it under a layer type.")
    return layer._replace(keys=model.keys | own, own=own, rope=rope | ruled)


def _by_label(model: Layer) -> tuple[Mapping[str, Mapping[str, str]], tuple[str, ...]]:
    if not model.family.listed and model.keys.only("rope_local_base_freq"):
        return _GEMMA3_BASES, (FULL,)
    return model.family.by_label, model.family.scaled


def _own_keys(model: Layer, label: str | None) -> Section:
    """What the layers with a label read in place of the usual keys."""
    spelled = dict(_by_label(model)[0].get(label or "", {}))
    if label == FULL and model.knows("global_head_dim") and not model.keys.only("per_layer_config"):
        spelled["head_dim"] = "global_head_dim"
        k_eq_v = model.keys.get("attention_k_eq_v")
        if k_eq_v and k_eq_v.flag():
            spelled["num_key_value_heads"] = "num_global_key_value_heads"
    return Section({usual: entry for usual, key in spelled.items() if (entry := model.get(key))})


def _nested(model: Layer, rope: Section) -> Ropes:
    """The entries of `rope` that are named after a layer type."""
    labels = {
        key
        for key, entry in rope.entries.items()
        if key.endswith("_attention") or isinstance(entry.value, Mapping)
        if key.endswith("_attention") or not model.family.listed or key in _own_labels(model)
    }
    labels |= {key for key in rope.nulls if key.endswith("_attention")}
    _check_count("rope_parameters", labels)
    return {key: rope.section(key) if rope.get(key) else None for key in sorted(labels)}


def _own_labels(model: Layer) -> list[str]:
    return [*model.family.by_label, *model.family.defaults.get("rope_parameters", ())]


def _ropes(model: Layer) -> Ropes:
    scaling = model.keys.section("rope_scaling")
    given = model.get("rope_parameters")
    parameters = given.section() if given else Section({})
    if _nested(model, scaling):
        scaling, parameters = Section({}), scaling
    nested = _nested(model, parameters)
    flat = Section({}) if nested else parameters
    if scaling:
        # A rope_scaling added to a file that has rope_parameters must not lose the model's base.
        flat = flat.only(*_NOT_SCALING) | scaling

    by_label, scaled = _by_label(model)
    if scaling and not scaled and (nested or by_label):
        raise ConfigError(
            "rope_scaling does not say which layer types it scales. "
            "Move its keys under a layer type in rope_parameters."
        )
    if nested and model.keys.only("layer_types"):
        # A saved file has no entry for a type that no layer has, and none is made up for it.
        used = {model.family.labels.get(kind or "", kind) for kind in _types(model)}
        by_label = {label: keys for label, keys in by_label.items() if label in {*used, *nested}}
    for label in by_label:
        rope = nested.get(label)
        if rope is None:
            shared = flat if label in scaled else flat.only(*_NOT_SCALING)
            own_base = _own_keys(model, label).only("rope_theta")
            nested[label] = model.defaults.only("attention_factor") | shared | own_base
        elif label in scaled:
            nested[label] = _rescaled(rope, scaling)
    needs_labels = nested or _nested(model, model.defaults.section("rope_parameters"))
    if needs_labels and all(rope is None for rope in nested.values()):
        raise ConfigError(
            f"rope_parameters must hold an object under {FULL}, {SLIDING} or another layer type."
        )
    return nested or {None: flat}


def _rescaled(rope: Section, scaling: Section) -> Section:
    """`rope` updated by `scaling`, whose `type` must beat the `rope_type` that it replaces."""
    rope_type = scaling.get("rope_type", "type")
    return rope | scaling | Section({"rope_type": rope_type} if rope_type else {})
