"""Reads the size of a head, and which of its channels rotate."""

from typing import NamedTuple

from numbarope._config.entries import ConfigError, Entry, Sources
from numbarope._config.family import Layer
from numbarope._config.spellings import HEAD_DIM, HEADS, HIDDEN, SHARE
from numbarope._core.plan import MAX_HEAD_DIM


class Head(NamedTuple):
    size: int
    dim: int  # How many channels rotate. transformers lets a share of a head be odd, and rounds up.
    start: int = 0


def hidden_size(layer: Layer, sources: Sources) -> int:
    return sources.take("hidden_size", Entry.count, layer.get(*HIDDEN))


def q_heads(layer: Layer, sources: Sources) -> int:
    given = layer.get(*HEADS)
    return sources.take("num_attention_heads", Entry.count, given)


def read_head(layer: Layer, sources: Sources, *, whole: bool) -> Head:
    """`whole` is for a rope type that spans the head whatever share of it rotates."""
    if rotated := layer.known("qk_rope_head_dim"):
        dim = sources.take("qk_rope_head_dim", _even_size, rotated)
        rest = layer.get("qk_nope_head_dim") or Entry(0, "default")
        if not layer.knows("qk_nope_head_dim"):
            rest = Entry(head_size(layer, sources) - dim, "head_dim less qk_rope_head_dim")
        kept = sources.take("qk_nope_head_dim", lambda e: e.count(0, MAX_HEAD_DIM - dim), rest)
        return Head(kept + dim, dim, -dim)
    size = head_size(layer, sources)
    dim = size if whole else _rotated_channels(layer, sources, size)
    if dim == size and size % 2:
        raise ConfigError(f"head_dim is {size}, but must be even, since channels rotate in pairs.")
    return Head(size, dim)


def head_size(layer: Layer, sources: Sources) -> int:
    stated = None if "head_dim" in layer.family.ignores else layer.keys.get("head_dim")
    given = stated or layer.known(*HEAD_DIM) or layer.defaults.get("head_dim")
    if not given and not layer.get(*HIDDEN):
        raise ConfigError(
            "head_dim is missing, and so is hidden_size. Is this a text model's config?"
        )
    if not given:
        # Zamba 2's attention sees the hidden state and the embedding side by side.
        width = hidden_size(layer, sources) * (2 if layer.name == "zamba2" else 1)
        given = Entry(width // q_heads(layer, sources), "hidden_size // num_attention_heads")
    return sources.take("head_dim", _size, given)


def _size(entry: Entry) -> int:
    return entry.count(2, MAX_HEAD_DIM)


def _even_size(entry: Entry) -> int:
    if (size := _size(entry)) % 2:
        raise entry.refuse("even, since channels rotate in pairs")
    return size


def _rotated_channels(layer: Layer, sources: Sources, size: int) -> int:
    usual = SHARE[1::-1] if (layer.name or "").startswith("gpt_neox") else SHARE[:2]
    inner, top = layer.rope.get("partial_rotary_factor"), layer.keys.get(*usual)
    share = inner or top or layer.keys.get(*SHARE)
    # MiniMax-M3 has the key, and its code in transformers does not read it.
    if not share and layer.name != "minimax_m3_vl" and (entry := layer.get("rotary_dim")):
        dim = sources.take("rotary_dim", _even_size, entry)
    elif entry := share or layer.defaults.get("partial_rotary_factor"):
        dim = int(size * sources.take("partial_rotary_factor", Entry.fraction, entry))
    else:
        return size
    if not 0 < dim <= size:
        raise entry.refuse(f"such that 2 to {size} channels rotate, not {dim}")
    if dim < size and not (layer.knows("partial_rotary_factor") or layer.knows("rotary_dim")):
        raise ConfigError(
            f"{entry.origin} rotates {dim} of {size} channels, but {layer.name} models rotate them "
            "all in transformers. If the model runs there, remove the key. If it has code of its "
            "own, pass its frequencies to Rotary.from_inv_freq."
        )
    return dim
