"""Reads the norm at a decoder layer's input, and accounts for the config's other norm keys."""

import re
import warnings
from typing import Any, NamedTuple

from numbarope._config import spellings, unread
from numbarope._config.entries import ConfigError, ConfigWarning, Entry, Sources
from numbarope._config.family import Layer
from numbarope._config.files import ConfigLike, opened
from numbarope._config.text_model import text_model

# "normalization" names a kind of norm, but a key such as "normalize" is about something else.
_SUSPECT = re.compile(
    r"norm(?!al(?!ization))|(^|_)(eps|epsilon|ln|rms)(_|$)|zero_centered|unit_offset", re.IGNORECASE
)
# Routers and optimisers have norms and epsilons of their own.
_NOT_A_LAYERS_NORM = re.compile(r"topk|moe_|expert|route|grad_norm|adam|prenorm_residual")
_QK_NORM = re.compile(r"(^|_)(qk|q|k)_")
_OFF_IF_FALSE = re.compile(r"(^|_)(qk|q|k)_|bias|sandwich|post")


class NormDoubts(NamedTuple):
    """Why the norm that was read may not be the model's."""

    unread: tuple[Entry, ...] = ()
    sentences: tuple[str, ...] = ()


def norm_options(config: ConfigLike) -> dict[str, Any]:
    """Read the keywords that make `rms_norm` compute a model's own norm.

    Models compute `x / sqrt(mean(x**2) + eps) * (weight_offset + weight)`, and differ in `eps`,
    in the offset, and in whether they round before they multiply by the weight. `eps` comes from
    the config, and the other two from its `model_type`. They describe the norm at the input of a
    decoder layer, from which a model's gated and latent norms may differ.

    Args:
        config: A mapping, a transformers config, or the path of a config.json or its folder.

    Returns:
        A dict of `eps`, `weight_offset` and `round_before_weight`.

    Raises:
        ValueError: The family is not known or uses LayerNorm, or the config is a vision tower's.

    Warns:
        ConfigWarning: A key about norms was not read, or `eps` is null.

    Example:
        >>> options = nr.norm_options({"model_type": "gemma2", "rms_norm_eps": 1e-5})
        >>> options
        {'eps': 1e-05, 'weight_offset': 1.0, 'round_before_weight': False}
        >>> x, weight = np.ones((2, 64), np.float32), np.zeros(64, np.float32)
        >>> nr.rms_norm(x, weight, **options).shape
        (2, 64)
    """
    with opened(config) as (root, name):
        model = text_model(root)
        kind, weight_offset, round_before_weight = model.family.norm
        if kind == "layer_norm":
            raise ConfigError(f"{model.name} models use LayerNorm, which is not RMSNorm.")
        if kind == "unknown":
            raise ConfigError(
                f"the norm of model_type {model.name!r} is not known. Take eps, weight_offset "
                "and round_before_weight from the model's code, or from numbarope diagnose."
            )
        sources = Sources()
        eps = read_eps(model, sources)
        doubts = norm_doubts(model, sources).sentences
    if doubts:
        message = f"{name}: {' '.join(doubts)} Compare the result with the model's own."
        warnings.warn(message, ConfigWarning, stacklevel=2)
    return {"eps": eps, "weight_offset": weight_offset, "round_before_weight": round_before_weight}


def read_eps(layer: Layer, sources: Sources, last_resort: Entry | None = None) -> float:
    """Another family's spelling is read only where this one's is absent and has no default."""
    given = layer.keys.get(*_eps_keys(layer)) or layer.defaults.get("rms_norm_eps")
    eps = given or layer.keys.get(*spellings.EPS)
    return sources.take("rms_norm_eps", Entry.not_negative, eps, last_resort)


def _eps_keys(layer: Layer) -> tuple[str, ...]:
    known = layer.family.listed and layer.family.norm.kind == "rms_norm"
    return layer.family.eps_keys if known else spellings.EPS


def norm_doubts(layer: Layer, sources: Sources) -> NormDoubts:
    """`sources` holds the eps that was read."""
    if layer.family.norm.kind != "rms_norm":
        return NormDoubts()
    eps = sources["rms_norm_eps"]
    # Around the text model, other keys than these describe a projector or an adapter.
    around = layer.outer.only(*spellings.EPS, *spellings.WEIGHT_OFFSET)
    suspects = [
        each for keys in (layer.keys, around) for each in unread.find_suspects(keys, _SUSPECT)
    ]
    entries = [each.entry for each in suspects if not _is_harmless(layer, eps.value, *each)]
    sentences = [unread.describe_unread(entries, "the norm")] if entries else []
    sentences += unread.defaults_for_nulls(layer, [eps], {"rms_norm_eps": _eps_keys(layer)})
    return NormDoubts(tuple(entries), tuple(sentences))


def _is_harmless(layer: Layer, eps: float, key: str, entry: Entry) -> bool:
    """Whether a key repeats what was read, or is known to describe something else."""
    family = layer.family
    if key in family.ignores or _NOT_A_LAYERS_NORM.search(entry.origin):
        return True
    if key in spellings.WEIGHT_OFFSET:
        return entry.is_any(family.norm.weight_offset)
    if key in spellings.NORM_KIND:
        return entry.is_any(True, "rms", "rmsnorm", "rms_norm", "RMSNorm")
    if _QK_NORM.search(key) and family.qk_norm != "none":
        return True
    if entry.value is False:
        return _OFF_IF_FALSE.search(key) is not None
    return "eps" in key and entry.is_any(eps)
