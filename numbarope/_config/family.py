"""What is known of a family of models, and the view of a config that one of its layers has."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from numbarope._config.entries import Entry, Section

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

# Per head before RoPE; over all heads at once; weightless after RoPE; or a LayerNorm.
QkNorm: TypeAlias = Literal["none", "per_head", "all_heads", "after_rope", "layer_norm", "unknown"]


class Norm(NamedTuple):
    kind: Literal["rms_norm", "layer_norm", "unknown"]
    weight_offset: float = 0.0
    round_before_weight: bool = False


class Family(NamedTuple):
    defaults: Mapping[str, Any]
    """Stands in for absent keys, and is spelled as a config is. None marks a key that is read."""
    listed: bool = True
    """False for a model whose code is not known, so that any key may count."""
    rotates: bool = True
    interleaved: bool | None = None
    norm: Norm = Norm("unknown")
    qk_norm: QkNorm = "unknown"
    eps_keys: tuple[str, ...] = ("rms_norm_eps",)
    """The keys from which its code reads an RMSNorm's eps. The first that is present wins."""
    ignores: tuple[str, ...] = ()
    """Keys of published files that seem to change the rotation or the input norm, and do not."""
    direction: float = 1.0
    axes: Literal["sections", "alternating", "beyond_rotary"] = "sections"

    pattern: Callable[[Layer, int], str | None] | None = None
    """The type of the layer with an index, for a file that has no `layer_types`."""
    still: tuple[str, ...] = ()
    """Layer types that do not rotate."""
    rule: Callable[[Layer, int], Section | None] | None = None
    """The keys that set one layer apart, or None if it does not rotate. It overrules `still`."""
    labels: Mapping[str, str] = {}
    """The name of a layer type in `rope_parameters`, where that is not its own."""
    by_label: Mapping[str, Mapping[str, str]] = {}
    """For each such name, the keys that it reads in place of the usual ones."""
    scaled: tuple[str, ...] = ()
    """Those of `by_label` that a flat `rope_scaling` applies to."""


class Layer(NamedTuple):
    """A text model's keys, or those of them that apply to one layer."""

    name: str | None  # The model_type, less any "_text".
    family: Family
    keys: Section  # The text model's top level.
    outer: Section  # The levels around it.
    defaults: Section
    rope: Section = Section({})  # Its rope_parameters or rope_scaling.
    own: Section = Section({})  # Those of `keys` that other layers may not share.
    type: str | None = None
    depth: int = 0  # How many layers the model has, or 0 if that is not known.
    rotates: bool = True

    def get(self, *spellings: str) -> Entry | None:
        return self.keys.get(*spellings) or self.defaults.get(*spellings)

    def knows(self, key: str) -> bool:
        """Whether the family's model reads `key`, which other families would ignore."""
        return not self.family.listed or key in self.family.defaults

    def known(self, *spellings: str) -> Entry | None:
        return self.get(*filter(self.knows, spellings))
