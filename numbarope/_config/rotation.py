"""Reads the rotation of one layer."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from numbarope._config import hints
from numbarope._config.axes import read_axes
from numbarope._config.entries import ConfigError, Entry, Sources
from numbarope._config.family import Layer
from numbarope._config.heads import read_head
from numbarope._config.rope_types import ROPE_TYPES, Request
from numbarope._config.scaling import Frequencies
from numbarope._config.spellings import BASE

_OWN_FREQUENCIES = "Pass the model's own frequencies to Rotary.from_inv_freq."


@dataclass(frozen=True, eq=False)
class Rotation:
    """The defaults are those of a layer that does not rotate."""

    rope_type: str = "none"
    head_dim: int = 0
    inv_freq: Frequencies = field(default_factory=lambda: np.zeros(0))
    scale: float = 1.0
    interleaved: bool = False
    start: int = 0  # Negative counts from the head's end.
    sections: tuple[int, ...] | None = None
    cycle_sections: bool = False
    max_positions: int | None = None
    limit_hint: str = ""  # For the error about a position past max_positions.

    def acts_as(self, other: "Rotation") -> bool:
        fields = ("scale", "interleaved", "start", "sections", "cycle_sections", "max_positions")
        same = all(getattr(self, name) == getattr(other, name) for name in fields)
        return same and np.array_equal(self.inv_freq, other.inv_freq)


def rotation_of(
    layer: Layer, sources: Sources, seq_len: int | None, interleaved: bool | None
) -> Rotation:
    _refuse_foreign_keys(layer)
    rope_type = _rope_type(layer, sources)
    interleaved = _pairing(layer, sources, interleaved)
    head = read_head(layer, sources, whole=rope_type == "proportional")
    request = Request(layer, sources, head.dim, _base(layer, sources), seq_len and int(seq_len))
    with np.errstate(all="ignore"):
        angles = ROPE_TYPES[rope_type](request)
    if not np.isfinite(angles.inv_freq).all():
        raise ConfigError(f"rope_theta and the {rope_type} parameters overflow the frequencies.")
    axes = read_axes(layer, sources, angles.inv_freq.size)
    hint = (
        f"This model's {rope_type} frequencies depend on the sequence's length, and these serve "
        f"{angles.max_positions} positions. Pass the total length as seq_len to Rotary.from_config."
    )
    return Rotation(
        rope_type=rope_type,
        head_dim=head.size,
        inv_freq=angles.inv_freq * layer.family.direction,
        scale=angles.scale,
        interleaved=interleaved,
        start=head.start,
        sections=axes.sections,
        cycle_sections=axes.cycled,
        max_positions=angles.max_positions,
        limit_hint=hint if angles.max_positions else "",
    )


def _pairing(layer: Layer, sources: Sources, interleaved: bool | None) -> bool:
    if interleaved is not None:
        return sources.take("interleaved", Entry.flag, Entry(interleaved, "argument"))
    if layer.family.interleaved is None:
        problem = "is missing" if layer.name is None else f"{layer.name!r} is not a known family"
        sentences = [
            f"model_type {problem}, and a config does not say which channels pair up.",
            *hints.about_inner_models(layer),
            *hints.about_axes(layer),
            "Look the pairing up in the model's code, and pass interleaved=False (i with "
            "i + dim/2) or interleaved=True (2i with 2i + 1).",
            "On the command line, that is --no-interleaved or --interleaved.",
        ]
        raise ConfigError(" ".join(sentences))
    given = layer.known("rope_interleave")
    # MLX writes its key into files of any family, where false may be only its default.
    traditional = layer.keys.entries.get("rope_traditional")
    if traditional and traditional.is_any(True):
        given = traditional
    usual = Entry(layer.family.interleaved, f"{layer.name} family")
    return sources.take("interleaved", Entry.flag, given, usual)


def _refuse_foreign_keys(layer: Layer) -> None:
    """Keys that are known to change the rotation, in ways that the file does not define."""
    found = layer.keys.only("position_encoding_2d", "lerope")
    if not layer.rope.only("factor", "long_factor"):
        found |= layer.keys.only("yarn", "use_scaled_rope")
    if not layer.family.listed:
        found |= layer.keys.only("rope_ratio")
        found |= layer.rope.only("alpha", "long_mscale", "short_mscale", "xdrope_section")
    for key, entry in found.entries.items():
        if not entry.is_any(1 if key == "rope_ratio" else False):
            raise ConfigError(
                f"{entry.origin} changes the rotation in a way that is not supported. "
                + _OWN_FREQUENCIES
            )


def _rope_type(layer: Layer, sources: Sources) -> str:
    aliases = {"mrope": "default", "su": "longrope"}
    if layer.name in ("phi3", "phi3_v", "phi4_multimodal", "phi4mm"):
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
    usual = BASE[1::-1] if (layer.name or "").startswith("gpt_neox") else BASE[:2]
    inner, top = layer.rope.get("rope_theta"), layer.keys.get(*usual)
    given = inner or top or _base_elsewhere(layer)
    if given is None:
        _doubt_the_default_base(layer, sources)
    base = sources.take("rope_theta", Entry.positive, given, layer.defaults.get("rope_theta"))
    if layer.family.listed and (entry := layer.known("rope_ratio")):
        ratio = sources.take("rope_ratio", Entry.positive, entry)
        # ChatGLM3 and GLM-4 multiply the base, by 50 or more. ChatGLM2 divides the positions.
        if 1 != ratio < 50:
            raise ConfigError(
                f"{entry.origin} may scale the base or the positions. {_OWN_FREQUENCIES}"
            )
        base *= ratio
    return base


def _base_elsewhere(layer: Layer) -> Entry | None:
    places = [layer.keys, layer.outer]
    attention = layer.keys.entries.get("attn_config")
    if attention and isinstance(attention.value, Mapping):
        places.append(attention.section())
    return next(filter(None, (place.get(key) for place in places for key in BASE)), None)


def _doubt_the_default_base(layer: Layer, sources: Sources) -> None:
    if not layer.family.listed:
        sources.doubts.append("rope_theta is missing, so a base of 10000 was assumed.")
    # transformers 5 keeps the base in rope_parameters, so replacing them erases it.
    if not layer.keys.only("rope_parameters") and "rope_parameters" not in layer.keys.nulls:
        return
    problem = "rope_parameters has no rope_theta, so an edit may have erased the model's own"
    if (layer.keys | layer.outer).only("transformers_version"):
        raise ConfigError(f"{problem}. Copy it in from the model's published config.")
    if layer.keys.section("rope_parameters").only("factor", "long_factor"):
        sources.doubts.append(f"{problem}, and a default was used.")
