"""Reads the rotation that a config describes."""

from dataclasses import dataclass
from numbers import Integral

import numpy as np

from numbarope._config.entries import MAX_COUNT, ConfigError, Entry, Section, Source, Sources
from numbarope._config.families import UNLISTED
from numbarope._config.files import ConfigLike, opened
from numbarope._config.heads import read_head
from numbarope._config.layers import Layer, select_layer, type_of_layer
from numbarope._config.rope_types import ROPE_TYPES, Request
from numbarope._config.scaling import Frequencies

# Keys with which families outside the table change their rotation.
_FOREIGN_KEYS = ("rope_ratio", "rotary_base", "rotary_emb_fraction", "rotary_percentage")
_FOREIGN_PARAMETERS = ("alpha", "long_mscale", "short_mscale", "xdrope_section")


@dataclass(frozen=True, eq=False)
class Rotation:
    rope_type: str
    head_dim: int
    inv_freq: Frequencies
    scale: float
    interleaved: bool
    start: int  # Negative counts from the head's end.
    sections: tuple[int, ...] | None
    cycle_sections: bool
    max_positions: int | None
    limit_hint: str  # For the error about a position past max_positions.


def read_rotation(
    config: ConfigLike,
    layer: int | None = None,
    layer_type: str | None = None,
    seq_len: int | None = None,
    interleaved: bool | None = None,
) -> Rotation:
    """The rotation of the config's text model. `Rotary.from_config` documents the arguments."""
    check_arguments(layer_type, seq_len, interleaved)
    with opened(config) as root:
        if layer is not None:
            layer_type = type_of_layer(root, layer)
        return rotation_of(select_layer(root, layer_type), Sources(), seq_len, interleaved)


def check_arguments(layer_type: object, seq_len: object, interleaved: object) -> None:
    if not isinstance(layer_type, str | None):
        raise TypeError(f"layer_type is {layer_type!r}, but must be a string or None.")
    if not isinstance(interleaved, bool | np.bool_ | None):
        raise TypeError(f"interleaved is {interleaved!r}, but must be True, False or None.")
    if seq_len is None:
        return
    if isinstance(seq_len, bool) or not isinstance(seq_len, Integral):
        raise TypeError(f"seq_len is {seq_len!r}, but must be an int or None.")
    if not 1 <= int(seq_len) <= MAX_COUNT:
        raise ValueError(f"seq_len is {seq_len}, but must be a length from 1 to 2**53.")


def rotation_of(
    layer: Layer, sources: Sources, seq_len: int | None, interleaved: bool | None
) -> Rotation:
    interleaved = _pairing(layer, sources, interleaved)
    _refuse_foreign_keys(layer)
    rope_type = _rope_type(layer, sources)
    head = read_head(layer, sources, whole=rope_type == "proportional")
    request = Request(layer, sources, head.dim, _base(layer, sources), seq_len and int(seq_len))
    with np.errstate(all="ignore"):
        angles = ROPE_TYPES[rope_type](request)
    if not np.isfinite(angles.inv_freq).all():
        raise ConfigError(f"rope_theta and the {rope_type} parameters overflow the frequencies.")
    sections, cycle_sections = _sections(layer, sources, angles.inv_freq.size)
    hint = (
        f"This model's {rope_type} frequencies depend on the sequence's length, and these serve "
        f"{angles.max_positions} positions. Pass the total length as seq_len to Rotary.from_config."
    )
    return Rotation(
        rope_type=rope_type,
        head_dim=head.size,
        inv_freq=angles.inv_freq,
        scale=angles.scale,
        interleaved=interleaved,
        start=head.start,
        sections=sections,
        cycle_sections=cycle_sections,
        max_positions=angles.max_positions,
        limit_hint=hint if angles.max_positions else "",
    )


def _pairing(layer: Layer, sources: Sources, interleaved: bool | None) -> bool:
    if interleaved is not None:
        return sources.take("interleaved", Entry.flag, Entry(interleaved, "argument"))
    if layer.family is UNLISTED:
        problem = "is missing" if layer.name is None else f"{layer.name!r} is not a known family"
        raise ConfigError(
            f"model_type {problem}, and a config does not say which channels pair up. Pass "
            "interleaved=False (i with i + dim/2, as Llama) or interleaved=True (2i with 2i + 1). "
            "On the command line, that is --no-interleaved or --interleaved."
        )
    given = layer.get("rope_interleave") if layer.knows("rope_interleave") else None
    usual = Entry(layer.family.interleaved, f"{layer.name} family")
    return sources.take("interleaved", Entry.flag, given, usual)


def _refuse_foreign_keys(layer: Layer) -> None:
    if layer.family is UNLISTED and (
        entry := layer.keys.get(*_FOREIGN_KEYS) or layer.rope.get(*_FOREIGN_PARAMETERS)
    ):
        raise ConfigError(
            f"{entry.origin} changes the rotation in a way that is not supported. "
            "Pass the model's own frequencies to Rotary.from_inv_freq."
        )


def _rope_type(layer: Layer, sources: Sources) -> str:
    aliases = {"mrope": "default", "su": "longrope"}
    if layer.name == "phi3":
        aliases["yarn"] = "longrope"

    def known(entry: Entry) -> str:
        name = aliases.get(entry.text(), entry.text())
        if name not in ROPE_TYPES:
            raise entry.refuse(f"one of {', '.join(ROPE_TYPES)}")
        return name

    given = layer.rope.get("rope_type", "type")
    if not given and (stray := layer.rope.get("factor", "long_factor", "short_factor")):
        raise ConfigError(f"{stray.origin} has no rope_type beside it to say how it scales.")
    return sources.take("rope_type", known, given, Entry("default", "default"))


def _base(layer: Layer, sources: Sources) -> float:
    spellings = ["rope_theta", "rotary_emb_base"]
    if layer.name == "gpt_neox":
        spellings.reverse()
    given = layer.rope.get("rope_theta") or layer.get(*spellings)
    return sources.take("rope_theta", Entry.positive, given)


def _sections(layer: Layer, sources: Sources, pairs: int) -> tuple[tuple[int, ...] | None, bool]:
    keys = layer.defaults.only("mrope_section", "mrope_interleaved") | layer.rope
    entry = keys.get("mrope_section")
    if not entry and not _says_mrope(layer.rope):
        return None, False
    cycle = _cycles(layer, sources)

    def three_counts(entry: Entry) -> tuple[int, ...]:
        counts = tuple(item.count(least=0) for item in entry.items())
        if len(counts) != 3 or not (cycle or sum(counts) == pairs):
            raise entry.refuse(f"three counts (time, height, width) that sum to the {pairs} pairs")
        return counts

    sections = sources.take("mrope_section", three_counts, entry)
    if sum(sections) != pairs:
        # Cycling never reads the first count, and transformers stops at the last pair.
        height, width = (len(range(axis, min(3 * sections[axis], pairs), 3)) for axis in (1, 2))
        sections = (pairs - height - width, height, width)
        origin = sources["mrope_section"].origin
        sources["mrope_section"] = Source(sections, f"{origin}, fitted to {pairs} pairs")
    return sections, cycle


def _says_mrope(rope: Section) -> bool:
    entry = rope.get("rope_type", "type")
    return entry is not None and entry.text() == "mrope"


def _cycles(layer: Layer, sources: Sources) -> bool:
    key = "mrope_interleaved"
    given, usual = layer.rope.get(key), layer.defaults.get(key)
    if given and usual and given.flag() != usual.flag():
        raise given.refuse(f"{usual.value} or absent, since {layer.name} models ignore it")
    return sources.take(key, Entry.flag, given, usual, Entry(False, "default"))
