"""Reads how a rotation's pairs are dealt to several position axes."""

from typing import NamedTuple

from numbarope._config.entries import ConfigError, Entry, Source, Sources
from numbarope._config.family import Layer


class Axes(NamedTuple):
    sections: tuple[int, ...] | None = None
    cycled: bool = False


def read_axes(layer: Layer, sources: Sources, pairs: int) -> Axes:
    if layer.family.axes == "alternating":
        return Axes((pairs - pairs // 2, pairs // 2), cycled=True)
    if layer.family.axes == "beyond_rotary":
        return _for_text_alone(layer, sources)
    entry = layer.rope.get("mrope_section") or layer.defaults.get("mrope_section")
    rope_type = layer.rope.get("rope_type", "type")
    if not entry and not (rope_type and rope_type.is_any("mrope")):
        return Axes()
    cycled = _cycles(layer, sources)

    def three_counts(entry: Entry) -> tuple[int, ...]:
        counts = tuple(item.count(least=0) for item in entry.items())
        if len(counts) != 3 or not (cycled or sum(counts) == pairs):
            raise entry.refuse(f"three counts (time, height, width) that sum to the {pairs} pairs")
        return counts

    sections = sources.take("mrope_section", three_counts, entry)
    if sum(sections) != pairs:
        # Cycling never reads the first count, and transformers stops at the last pair.
        height, width = (len(range(axis, min(3 * sections[axis], pairs), 3)) for axis in (1, 2))
        sections = (pairs - height - width, height, width)
        origin = sources["mrope_section"].origin
        sources["mrope_section"] = Source(sections, f"{origin}, fitted to {pairs} pairs")
    return Axes(sections, cycled)


def _cycles(layer: Layer, sources: Sources) -> bool:
    key = "mrope_interleaved"
    given, usual = layer.rope.get(key), layer.defaults.get(key)
    if given and usual and given.flag() != usual.flag():
        raise given.refuse(f"{usual.value} or absent, since {layer.name} models ignore it")
    if not (given or usual):
        sources.doubts.append(
            "mrope_section does not say in which order pairs follow the axes, and Qwen2-VL's "
            "was assumed."
        )
    return sources.take(key, Entry.flag, given, usual, Entry(False, "default"))


def _for_text_alone(layer: Layer, sources: Sources) -> Axes:
    problem = f"{layer.name} models deal pairs to an image's axes in an order that no Rotary has."
    if entry := layer.rope.get("mrope_section", "xdrope_section"):
        raise ConfigError(
            f"{entry.origin} is not supported: {problem} "
            "Pass the model's own cos and sin to Rotary.from_tables."
        )
    sources.doubts.append(f"{problem} This one is right for text alone.")
    return Axes()
