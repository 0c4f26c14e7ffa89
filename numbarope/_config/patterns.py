"""How families set their layers apart: `Family.pattern` and `Family.rule`."""

import re
from collections.abc import Callable
from typing import TypeAlias

from numbarope._config.entries import Entry, Section
from numbarope._config.family import FULL, SLIDING, Layer

Pattern: TypeAlias = Callable[[Layer, int], str | None]

ROTATES = Section({})


def every(
    period: int,
    key: str = "",
    *,
    usual: str = SLIDING,
    other: str = FULL,
    first: bool = False,
    last: bool = False,
) -> Pattern:
    """One `other` ends each period, or starts it if `first`. With `last`, one ends the model."""

    def pattern(model: Layer, index: int) -> str:
        entry = model.keys.get(key, f"_{key}") if key else None
        if entry and isinstance(entry.value, str) and re.fullmatch("[LG]+", entry.value):
            return usual if entry.value[index % len(entry.value)] == "L" else other
        length = entry.count() if entry else period
        periodic = (index + (not first)) % length == 0
        return other if periodic or (last and index == model.depth - 1) else usual

    return pattern


def among(key: str, inside: str, outside: str, absent: str | None = None) -> Pattern:
    """`key` lists the indices of the layers of one type."""

    def pattern(model: Layer, index: int) -> str:
        entry = model.get(key)
        if entry is None:
            return absent or outside
        return inside if entry.holds(index) else outside

    return pattern


def coded(key: str, types: dict[int, str]) -> Pattern:
    """`key` has a number for each layer."""

    def pattern(model: Layer, index: int) -> str | None:
        entry = model.keys.get(key)
        return types.get(entry.item(index).count(least=0)) if entry else None

    return pattern


def repeated_blocks(model: Layer, index: int) -> str | None:
    blocks = model.get("block_types")
    return blocks.item(index % (len(blocks.sequence()) or 1)).text() if blocks else None


def chunked_if_it_rotates(model: Layer, index: int) -> str:
    chunked = "attention_chunk_size" not in model.keys.nulls
    return "chunked_attention" if chunked and no_rope_layers(model, index) is not None else FULL


def no_rope_layers(layer: Layer, index: int) -> Section | None:
    """Despite the key's name, a 1 marks a layer that rotates."""
    flags = layer.keys.get("no_rope_layers")
    interval = layer.keys.get("no_rope_layer_interval", "nope_layer_interval")
    if flags and flags.sequence():
        return None if flags.item(index).is_any(0) else ROTATES
    return ROTATES if (index + 1) % (interval.count() if interval else 4) else None


def base_of_each(layer: Layer, index: int) -> Section | None:
    """`layer_rope_theta` gives each layer's base, with 0 for none."""
    if not (bases := layer.keys.get("layer_rope_theta")):
        return ROTATES
    base = bases.item(index)
    return Section({"rope_theta": base}) if base.not_negative() else None


def base_as_a_switch(layer: Layer, index: int) -> Section | None:
    """`layer_rope_theta` says only which layers rotate. By default, three in four from the last."""
    if bases := layer.keys.get("layer_rope_theta"):
        return ROTATES if bases.item(index).not_negative() else None
    return ROTATES if (layer.depth - 1 - index) % 4 else None


def lists_of_values(layer: Layer, index: int) -> Section:
    """`rope_theta` and `partial_rotary_factors` may hold a value for each layer."""
    lists = {
        "rope_theta": layer.keys.get("rope_theta"),
        "partial_rotary_factor": layer.keys.get("partial_rotary_factors"),
    }
    return Section(
        {key: of.item(index) for key, of in lists.items() if of and isinstance(of.value, list)}
    )


def scaled_if_listed(layer: Layer, index: int) -> Section:
    scaled = layer.keys.get("rope_scaling_layers")
    if scaled is None or scaled.holds(index):
        return ROTATES
    return Section({"rope_type": Entry("default", scaled.origin)})


def sliding_unless_none_is(layer: Layer, index: int) -> Section | None:
    return ROTATES if layer.type != FULL or "sliding_window" in layer.keys.nulls else None


def sliding_or_dense(layer: Layer, index: int) -> Section | None:
    if layer.type != FULL:
        return ROTATES
    if kinds := layer.keys.get("mlp_layer_types"):
        dense = kinds.item(index).text() == "dense"
    else:
        prefix = layer.keys.get("first_k_dense_replace")
        dense = prefix is not None and index < prefix.count(least=0)
    period = layer.keys.get("prefix_dense_sliding_window_pattern")
    return ROTATES if dense and (period is None or period.count() == 1) else None


def unless_attention_is_skipped(layer: Layer, index: int) -> Section | None:
    if not (blocks := layer.keys.get("block_configs")):
        return ROTATES
    attention = blocks.item(index).section().section("attention")
    flags = filter(None, map(attention.get, ("no_op", "replace_with_linear")))
    return None if any(flag.flag() for flag in flags) else ROTATES
