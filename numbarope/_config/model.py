"""Reads the shapes and the norm that go with a config's rotation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numbarope._config.entries import ConfigError, Entry, Source, Sources
from numbarope._config.family import Layer, QkNorm
from numbarope._config.files import ConfigLike, opened
from numbarope._config.heads import head_size, hidden_size, q_heads
from numbarope._config.reading import Choice, read
from numbarope._config.rotation import Rotation
from numbarope._config.spellings import EPS, KV_HEADS
from numbarope._config.text_model import text_model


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
    unread: Mapping[str, object]  # The keys that seem to concern rotation and were not read.
    doubts: tuple[str, ...]  # Sentences on why the rotation may not be the model's.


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
        norm, eps = layer.family.norm, layer.get(*EPS)
        model = Model(
            family=layer.name,
            layer_type=layer_type,
            hidden_size=hidden_size(layer, sources),
            head_dim=rotation.head_dim or head_size(layer, sources),
            q_heads=q_heads(layer, sources),
            kv_heads=_kv_heads(layer, sources),
            norm=norm.kind,
            eps=sources.take("rms_norm_eps", Entry.not_negative, eps, Entry(1e-6, "assumed")),
            weight_offset=norm.weight_offset,
            round_before_weight=norm.round_before_weight,
            qk_norm=_qk_norm(layer, sources),
            rotation=rotation,
            sources=sources,
            unread={entry.origin: entry.value for entry in unread},
            doubts=tuple(reading.doubts()),
        )
    origin = "assumed" if norm.kind == "unknown" else f"{layer.name} family"
    for name in ("norm", "weight_offset", "round_before_weight", "qk_norm"):
        sources[name] = Source(getattr(model, name), origin)
    return model


def norm_options(config: ConfigLike) -> dict[str, Any]:
    """`eps`, `weight_offset` and `round_before_weight` for a decoder layer's input norm.

    `config` is as for `Rotary.from_config`. A model's gated and latent norms may differ from this
    one. A family that is not known, or that uses LayerNorm, raises `ValueError`.
    """
    with opened(config) as (root, _):
        model = text_model(root)
        kind, weight_offset, round_before_weight = model.family.norm
        if kind == "layer_norm":
            raise ConfigError(f"{model.name} models use LayerNorm, which is not RMSNorm.")
        if kind == "unknown":
            raise ConfigError(
                f"the norm of model_type {model.name!r} is not known. Take eps, weight_offset "
                "and round_before_weight from the model's code, or from numbarope diagnose."
            )
        eps = Sources().take("rms_norm_eps", Entry.not_negative, model.get(*EPS))
    return {"eps": eps, "weight_offset": weight_offset, "round_before_weight": round_before_weight}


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
