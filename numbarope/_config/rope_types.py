"""Reads each rope type's parameters and hands them to its formula."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from numbarope._config import scaling
from numbarope._config.entries import ConfigError, Entry, Sources
from numbarope._config.family import Layer
from numbarope._config.spellings import LENGTH


class Request(NamedTuple):
    layer: Layer
    sources: Sources
    dim: int
    base: float
    seq_len: int | None

    def parameter(self, key: str, default: float | None = None, origin: str = "default") -> float:
        fallback = None if default is None else Entry(default, origin)
        return self.sources.take(key, Entry.positive, self.layer.rope.get(key), fallback)

    def optional(self, key: str) -> float | None:
        """A parameter that transformers takes as unset when it is 0."""
        entry = self.layer.rope.get(key)
        return self.parameter(key) if entry and entry.not_negative() else None

    def _longest(self) -> Entry | None:
        return self.layer.get(*LENGTH)

    def max_length(self) -> int:
        return self.sources.take("max_position_embeddings", Entry.count, self._longest())

    def trained_length(self) -> int:
        key, layer = "original_max_position_embeddings", self.layer
        entry = layer.keys.get(key) or layer.rope.get(key) or layer.defaults.get(key)
        return self.sources.take(key, lambda e: e.count(least=2), entry or self._longest())

    def length_factor(self) -> float:
        """`factor`, or else how far the context was extended."""
        if self.layer.rope.get("factor"):
            return self.parameter("factor")
        ratio = self.max_length() / self.trained_length()
        return self.parameter("factor", ratio, "maximum length / original length")


class Angles(NamedTuple):
    inv_freq: scaling.Frequencies
    scale: float = 1.0
    max_positions: int | None = None


def _default(request: Request) -> Angles:
    return Angles(scaling.plain(request.dim, request.base))


def _linear(request: Request) -> Angles:
    return Angles(scaling.plain(request.dim, request.base) / request.parameter("factor"))


def _dynamic(request: Request) -> Angles:
    if request.layer.knows("alpha") and (alpha := request.optional("alpha")):
        return Angles(scaling.stretched(request.dim, request.base, alpha))
    trained = request.max_length()
    length = max(request.seq_len or 0, trained)
    inv_freq = scaling.dynamic(
        request.dim,
        request.base,
        factor=request.parameter("factor"),
        trained=trained,
        length=length,
    )
    return Angles(inv_freq, max_positions=length)


def _yarn(request: Request) -> Angles:
    rope = request.layer.rope
    if request.base <= 1:
        raise ConfigError(f"rope_theta is {request.base}, but yarn needs a base above 1.")
    # transformers infers a null factor from the two lengths, and refuses an absent one.
    inferred = "factor" in rope.nulls and request.max_length() != request.trained_length()
    factor = request.length_factor() if inferred else request.parameter("factor")
    beta_fast = request.optional("beta_fast") or 32.0
    beta_slow = request.optional("beta_slow") or 1.0
    if beta_fast < beta_slow:
        raise ConfigError(f"beta_fast is {beta_fast}, but must be at least beta_slow, {beta_slow}.")
    inv_freq = scaling.yarn(
        request.dim,
        request.base,
        factor=factor,
        trained=request.trained_length(),
        beta_fast=beta_fast,
        beta_slow=beta_slow,
        truncate=request.sources.take(
            "truncate", Entry.flag, rope.get("truncate"), Entry(True, "default")
        ),
    )
    formula = _yarn_scale(request, factor)
    return Angles(inv_freq, request.parameter("attention_factor", formula, "yarn's formula"))


def _yarn_scale(request: Request, factor: float) -> float:
    """transformers reads `mscale` and `mscale_all_dim` only as a pair, and DeepSeek each alone."""
    rope = request.layer.rope
    mscale, all_dim = request.optional("mscale"), request.optional("mscale_all_dim")
    numerator = scaling.yarn_scale(factor, (mscale or 0.0) if rope.get("mscale") else 1.0)
    deepseeks = numerator / scaling.yarn_scale(factor, all_dim or 0.0)
    scale = deepseeks if mscale and all_dim else scaling.yarn_scale(factor)
    if scale != deepseeks and not rope.get("attention_factor"):
        request.sources.doubts.append(
            "mscale and mscale_all_dim are not both above 0, so transformers reads neither. "
            f"Its scale of {scale:.4g} was used, but DeepSeek's code gives {deepseeks:.4g}."
        )
    return scale


def _longrope(request: Request) -> Angles:
    frequencies = scaling.plain(request.dim, request.base)

    def per_pair(entry: Entry) -> list[float]:
        if len(items := entry.items()) != frequencies.size:
            raise entry.refuse(f"{frequencies.size} numbers, one per pair, not {len(items)}")
        return [item.positive() for item in items]

    short, long = (
        request.sources.take(key, per_pair, request.layer.rope.get(key))
        for key in ("short_factor", "long_factor")
    )
    trained = request.trained_length()
    formula = scaling.longrope_scale(request.length_factor(), trained)
    scale = request.parameter("attention_factor", formula, "longrope's formula")
    short_scale = long_scale = scale
    if request.layer.knows("long_mscale"):
        short_scale, long_scale = (
            request.optional(key) or scale for key in ("short_mscale", "long_mscale")
        )
    if request.seq_len is None or request.seq_len <= trained:
        return Angles(frequencies / np.array(short), short_scale, trained)
    if request.layer.name == "phimoe":
        request.sources.doubts.append(
            "long_factor was used, as in the model's own code; transformers 5 keeps short_factor."
        )
    return Angles(
        frequencies / np.array(long), long_scale, max(request.seq_len, request.max_length())
    )


def _llama3(request: Request) -> Angles:
    factor = request.parameter("factor")
    low, high = request.parameter("low_freq_factor"), request.parameter("high_freq_factor")
    if high < low:
        raise ConfigError(
            f"high_freq_factor is {high}, but must be at least low_freq_factor, {low}."
        )
    trained = request.trained_length()
    return Angles(
        scaling.llama3(
            request.dim, request.base, factor=factor, trained=trained, low=low, high=high
        )
    )


def _proportional(request: Request) -> Angles:
    key, layer = "partial_rotary_factor", request.layer
    share = request.sources.take(
        key, Entry.fraction, layer.rope.get(key), layer.get(key), Entry(1.0, "default")
    )
    inv_freq = scaling.proportional(request.dim, request.base, share=share)
    return Angles(inv_freq / request.parameter("factor", 1.0))


ROPE_TYPES: Mapping[str, Callable[[Request], Angles]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "yarn": _yarn,
    "longrope": _longrope,
    "llama3": _llama3,
    "proportional": _proportional,
}
