"""Reads the shapes and the norm that go with a config's rotation."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from numbarope._config.entries import ConfigError, Entry, Source, Sources
from numbarope._config.families import UNLISTED, QkNorm
from numbarope._config.files import ConfigLike, opened
from numbarope._config.heads import hidden_size, q_heads
from numbarope._config.layers import Layer, _text_model, select_layer
from numbarope._config.rotation import Rotation, check_arguments, rotation_of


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


def read_model(
    config: ConfigLike,
    *,
    layer_type: str | None = None,
    seq_len: int | None = None,
    interleaved: bool | None = None,
) -> Model:
    """What the ops need to know of the config's text model, for one layer type."""
    check_arguments(layer_type, seq_len, interleaved)
    with opened(config) as root:
        layer, sources = select_layer(root, layer_type), Sources()
        rotation = rotation_of(layer, sources, seq_len, interleaved)
        norm = layer.family.norm
        origin = "assumed" if layer.family is UNLISTED else f"{layer.name} family"
        eps = layer.get("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps")
        model = Model(
            family=layer.name,
            layer_type=layer_type,
            hidden_size=hidden_size(layer, sources),
            head_dim=rotation.head_dim,
            q_heads=q_heads(layer, sources),
            kv_heads=_kv_heads(layer, sources),
            norm=norm.kind,
            eps=sources.take("rms_norm_eps", Entry.not_negative, eps, Entry(1e-6, "assumed")),
            weight_offset=norm.weight_offset,
            round_before_weight=norm.round_before_weight,
            qk_norm=_qk_norm(layer, sources),
            rotation=rotation,
            sources=sources,
        )
    for name in ("norm", "weight_offset", "round_before_weight", "qk_norm"):
        sources[name] = Source(getattr(model, name), origin)
    return model


def norm_options(config: ConfigLike) -> dict[str, Any]:
    """`eps`, `weight_offset` and `round_before_weight` of a decoder layer's input norm."""
    with opened(config) as root:
        layer = _text_model(root)
        kind, weight_offset, round_before_weight = layer.family.norm
        if kind != "rms_norm":
            raise ConfigError(f"{layer.name} is not a family that is known to use RMSNorm.")
        eps = Sources().take("rms_norm_eps", Entry.not_negative, layer.get("rms_norm_eps"))
    return {"eps": eps, "weight_offset": weight_offset, "round_before_weight": round_before_weight}


def _kv_heads(layer: Layer, sources: Sources) -> int:
    key = "num_key_value_heads"
    # transformers reads a null here as one per query head, and an absent key as the default.
    given = layer.keys.get(key) if key in layer.keys.nulls else layer.get(key)
    one_each = Entry(q_heads(layer, sources), "num_attention_heads")
    return sources.take(key, Entry.count, given, one_each)


def _qk_norm(layer: Layer, sources: Sources) -> QkNorm:
    optional = "use_qk_norm" in layer.family.defaults
    if optional and not sources.take("use_qk_norm", Entry.flag, layer.get("use_qk_norm")):
        return "none"
    return layer.family.qk_norm
