"""Reads the shapes and the norm that go with a config's rotation."""

from collections.abc import Mapping
from dataclasses import dataclass

from numbarope._config.entries import Entry, Source, Sources
from numbarope._config.family import Layer, QkNorm
from numbarope._config.files import ConfigLike, opened
from numbarope._config.heads import head_size, hidden_size, q_heads
from numbarope._config.norms import norm_doubts, norm_options, read_eps
from numbarope._config.reading import Choice, read
from numbarope._config.rotation import Rotation
from numbarope._config.spellings import KV_HEADS

# Pickles from numbarope 0.2.0 look for `norm_options` in this module.
__all__ = ["Model", "norm_options", "read_model"]


@dataclass(frozen=True, eq=False)
class Model:
    family: str | None  # The model_type, less any "_text".
    layer_type: str | None
    hidden_size: int
    head_dim: int
    q_heads: int
    kv_heads: int
    norm: str  # "rms_norm", "layer_norm", or "unknown" outside the table of families.
    eps: float
    weight_offset: float
    round_before_weight: bool
    qk_norm: QkNorm
    rotation: Rotation
    sources: Mapping[str, Source]  # Each value that was used, and the key or default behind it.
    unread: Mapping[str, object]  # The keys about the rotation or norms that were not read.
    doubts: tuple[str, ...]  # Sentences on why the rotation may not be the model's.
    norm_doubts: tuple[str, ...]  # The same for the norm.


def read_model(
    config: ConfigLike,
    *,
    layer_type: str | None = None,
    seq_len: int | None = None,
    interleaved: bool | None = None,
) -> Model:
    """What the ops need to know of the config's text model, for one layer type. It never warns."""
    choice = Choice(None, layer_type, seq_len, interleaved)
    choice.check()
    with opened(config) as (root, _):
        reading = read(root, choice)
        layer, rotation, sources, unread = reading
        norm, eps = layer.family.norm, read_eps(layer, sources, Entry(1e-6, "assumed"))
        about_norm = norm_doubts(layer, sources)
        model = Model(
            family=layer.name,
            layer_type=layer_type,
            hidden_size=hidden_size(layer, sources),
            head_dim=rotation.head_dim or head_size(layer, sources),
            q_heads=q_heads(layer, sources),
            kv_heads=_kv_heads(layer, sources),
            norm=norm.kind,
            eps=eps,
            weight_offset=norm.weight_offset,
            round_before_weight=norm.round_before_weight,
            qk_norm=_qk_norm(layer, sources),
            rotation=rotation,
            sources=sources,
            unread={entry.origin: entry.value for entry in (*unread, *about_norm.unread)},
            doubts=tuple(reading.doubts()),
            norm_doubts=about_norm.sentences,
        )
    origin = "assumed" if norm.kind == "unknown" else f"{layer.name} family"
    for name in ("norm", "weight_offset", "round_before_weight", "qk_norm"):
        sources[name] = Source(getattr(model, name), origin)
    return model


def _kv_heads(layer: Layer, sources: Sources) -> int:
    key = "num_key_value_heads"
    # transformers reads a null here as one per query head, and an absent key as the default.
    given = layer.keys.get(key) if key in layer.keys.nulls else layer.get(*KV_HEADS)
    one_each = Entry(q_heads(layer, sources), "num_attention_heads")
    return sources.take(key, Entry.count, given, one_each)


def _qk_norm(layer: Layer, sources: Sources) -> QkNorm:
    optional = "use_qk_norm" in layer.family.defaults
    if optional and not sources.take("use_qk_norm", Entry.flag, layer.get("use_qk_norm")):
        return "none"
    return layer.family.qk_norm
