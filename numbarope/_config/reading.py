"""Reads the rotation that a caller chose from a config, and says what may be wrong with it."""

import warnings
from contextlib import suppress
from numbers import Integral
from typing import NamedTuple

import numpy as np

from numbarope._config import hints, spellings, unread
from numbarope._config.entries import (
    MAX_COUNT,
    ConfigError,
    ConfigWarning,
    Entry,
    Section,
    Source,
    Sources,
)
from numbarope._config.family import Layer
from numbarope._config.files import ConfigLike, opened
from numbarope._config.layers import listing, rotating_labels, select_layers
from numbarope._config.rotation import Rotation, rotation_of
from numbarope._config.switches import switched_off
from numbarope._config.text_model import text_model

_SPELLINGS = {"rope_theta": spellings.BASE, "partial_rotary_factor": spellings.SHARE}


class Choice(NamedTuple):
    """The arguments of `Rotary.from_config`."""

    layer: int | None = None
    layer_type: str | None = None
    seq_len: int | None = None
    interleaved: bool | None = None

    def check(self) -> None:
        if not isinstance(self.layer_type, str | None):
            raise TypeError(f"layer_type is {self.layer_type!r}, but must be a string or None.")
        if not isinstance(self.interleaved, bool | np.bool_ | None):
            raise TypeError(
                f"interleaved is {self.interleaved!r}, but must be True, False or None."
            )
        for name, value, least in ("layer", self.layer, 0), ("seq_len", self.seq_len, 1):
            if isinstance(value, bool) or not isinstance(value, Integral | None):
                raise TypeError(f"{name} is {value!r}, but must be an int or None.")
            if value is not None and not least <= int(value) <= MAX_COUNT:
                raise ValueError(f"{name} is {value}, but must be from {least} to 2**53.")
        if self.layer is not None and self.layer_type is not None:
            raise ValueError("layer and layer_type are both given; expected one of them at most.")


class Reading(NamedTuple):
    layer: Layer
    rotation: Rotation
    sources: Sources
    unread: tuple[Entry, ...] = ()

    def doubts(self) -> list[str]:
        """Sentences on why the rotation may not be the model's."""
        keys = [unread.describe_unread(self.unread, "the rotation")] if self.unread else []
        return keys + self.sources.doubts


def layer_types(config: ConfigLike) -> tuple[str | None, ...]:
    """Each `layer_type` that has a rotation of its own, or `(None,)` if all layers share one."""
    with opened(config) as (root, _):
        return tuple(rotating_labels(text_model(root)))


def read_rotation(
    config: ConfigLike,
    layer: int | None,
    layer_type: str | None,
    seq_len: int | None,
    interleaved: bool | None,
) -> Rotation:
    """For `Rotary.from_config`, which documents the arguments, and whose caller is warned."""
    choice = Choice(layer, layer_type, seq_len, interleaved)
    choice.check()
    with opened(config) as (root, name):
        reading = read(root, choice)
    if doubts := reading.doubts():
        message = f"{name}: {' '.join(doubts)} Compare the result with the model's own."
        warnings.warn(message, ConfigWarning, stacklevel=3)
    return reading.rotation


def read(root: Section, choice: Choice) -> Reading:
    suspects = unread.rotation_suspects(root)
    model = text_model(root)
    if switch := switched_off(model):
        return _switched_off(model, switch, choice)
    layers = select_layers(model, choice.layer, choice.layer_type)
    if model.family.rotates:
        chosen = _agreed(model, [_read_layer(each, choice) for each in layers if each.rotates])
        readings = _read_every_layer(model, choice)
    else:
        chosen, readings = None, []
    reading = chosen or Reading(layers[0], Rotation(), Sources())
    doubts = reading.sources.doubts
    doubts += unread.defaults_for_nulls(reading.layer, reading.sources.values(), _SPELLINGS)
    if not model.family.listed:
        doubts += hints.about_layers(model) if rotating_labels(model) == [None] else ()
        doubts += hints.about_axes(model)
    found = [(each.rotation, each.sources) for each in [*filter(None, [chosen]), *readings]]
    return reading._replace(unread=tuple(unread.unread(suspects, root, model, found)))


def _read_layer(layer: Layer, choice: Choice) -> Reading:
    sources = Sources()
    return Reading(layer, rotation_of(layer, sources, choice.seq_len, choice.interleaved), sources)


def _read_every_layer(model: Layer, choice: Choice) -> list[Reading]:
    """Keys of the layers that were not chosen count as read, and their faults do not count."""
    readings = []
    with suppress(ConfigError):
        layers = select_layers(model, None, None)
        types = {layer.type for layer in layers}
        for label in set(rotating_labels(model)) - types - {None}:
            layers += select_layers(model, None, label)
        # Layers that differ only in values ask for the same keys.
        kinds = {(each.type, *sorted(each.own.entries)): each for each in layers if each.rotates}
        for layer in kinds.values():
            with suppress(ConfigError):
                readings.append(_read_layer(layer, choice))
    return readings


def _agreed(model: Layer, readings: list[Reading]) -> Reading | None:
    """The one rotation of these layers, or None if there are none."""
    if not readings:
        return None
    first = readings[0]
    for other in readings[1:]:
        # An unknown family's own labels may name other things than layers.
        of_layers = model.family.listed or (other.layer.type or "_attention").endswith("_attention")
        if of_layers and other.rotation.acts_as(first.rotation):
            continue
        labels = rotating_labels(model)
        if other.layer.type != first.layer.type and labels != [None]:
            raise ConfigError(
                "each layer type has its own rotation. Pass a layer's index as layer, or "
                f"layer_type, one of {listing(labels)}."
            )
        own = (first.layer.own | other.layer.own).entries.values()
        keys = ", ".join(entry.origin for entry in list(own)[:4])
        raise ConfigError(
            f"the layers' rotations differ, by {keys}. Pass a layer's index as layer."
        )
    return first


def _switched_off(model: Layer, switch: Entry, choice: Choice) -> Reading:
    """A switch that is off by default may have been forgotten, beside parameters that were not."""
    sources = Sources()
    sources["rotates"] = Source(False, switch.origin)
    key = switch.origin.rpartition(".")[2].rpartition(" ")[2]
    by_default = model.family.listed and switch.is_any(model.family.defaults.get(key, ...))
    bases = (key for key in ("rope_parameters", "rope_theta") if key not in model.family.ignores)
    if by_default and choice.layer is None and (given := model.keys.get(*bases)):
        sources.doubts.append(
            f"{given.origin} is given, but no layer rotates, as {key} is {switch.value!r}."
        )
    return Reading(model, Rotation(), sources)
