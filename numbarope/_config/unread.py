"""Accounts for a config's keys: which of those that seem to matter were not read?"""

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from numbarope._config import spellings
from numbarope._config.entries import MAX_KEYS, ConfigError, Entry, Section, Source, Sources
from numbarope._config.family import Layer
from numbarope._config.rotation import Rotation
from numbarope._config.switches import ON
from numbarope._config.text_model import NESTS, describes_a_model

MAX_DEPTH = 32

_SUSPECT = re.compile(
    r"(?<!p)rope|rotary|theta|yarn|ntk|nope|xpos|alibi|neox_style|mscale|inv_freq|freq_(base|scale)"
    r"|axes_dim|(^|use_|compress_)pos[a-z]*_(emb|enc)[a-z]*$|pos[a-z]*_(emb|enc)[a-z]*_(type|2d)"
    r"|pos(ition)?_(interp|scal)|^use_mla$"
    r"|^(attn_|scaling_|extrapolation_|interpolate_|low_freq_|high_freq_)?factor$"
    rf"|^(beta_fast|beta_slow|alpha_value|freq_allocation|{'|'.join(spellings.HEAD_DIM)})$",
    re.IGNORECASE,
)
_NOT_ABOUT_THE_MODEL = re.compile(
    r"quantiz|compression_config|id2label|label2id|auto_map|task_specific_params|_plan$"
)
# The top level of these describes the rotation of another part than the text model.
_OWN_OUTER_ROTATION = ("molmo3", "musicflamingo")

_OFF_IF_FALSE = re.compile(
    r"^(?!apply_).*(scal|ntk|alibi|no_?r?ope|xpos|yarn|dynamic|mrope|lerope|_2d|learn)"
)
_OFF_IF_ONE = re.compile(
    r"(^|attn_|scaling_|scale_|extrapolation_|interpolate_)factor$|_ratio$|scale(_all_dim)?$"
    r"|compress_pos_emb|alpha_value"
)
_HARMLESS = ("max_position_embeddings", "original_max_position_embeddings", "finetuned")
_SAY_IT_ROTATES = (
    *("rope", "rotary", "use_rope", "use_pos_enc"),
    *("use_rotary_embedding", "use_rotary_pos_emb"),
)


class Suspect(NamedTuple):
    key: str
    entry: Entry


def rotation_suspects(root: Section) -> list[Suspect]:
    """Every value that seems to concern the text model's rotation."""
    model_type = root.entries.get("model_type")
    if model_type and model_type.is_any(*_OWN_OUTER_ROTATION):
        root = root.only(*(key for key in root.entries if key != "rope_parameters"))
    return find_suspects(root, _SUSPECT)


def find_suspects(keys: Section, suspect: re.Pattern[str]) -> list[Suspect]:
    """Every value, at any depth, under a key that matches. Other sub-models are left out."""
    found, budget = [], MAX_KEYS
    waiting = [(key, entry.origin, entry.value, False, 0) for key, entry in keys.entries.items()]
    while waiting:
        key, origin, value, inside, depth = waiting.pop()
        if value is None or (not inside and _is_elsewhere(key, value)):
            continue
        inside = inside or suspect.search(key) is not None
        if isinstance(value, Mapping):
            size, children = len(value), ((str(k), f"{origin}.{k}", v) for k, v in value.items())
        elif isinstance(value, list | tuple) and value and isinstance(value[0], Mapping):
            size, children = len(value), (("", f"{origin}[{n}]", v) for n, v in enumerate(value))
        else:
            found += [Suspect(key, Entry(value, origin))] if inside else []
            continue
        if (budget := budget - size) < 0 or depth == MAX_DEPTH:
            raise ConfigError(
                f"it has over {MAX_KEYS:,} keys or {MAX_DEPTH} levels, too many for a config."
            )
        waiting += [(*child, inside, depth + 1) for child in children]
    return found[::-1]


def _is_elsewhere(key: str, value: object) -> bool:
    if key in ("text_config", *NESTS):
        return False
    if spellings.SUB_MODEL.search(key) or _NOT_ABOUT_THE_MODEL.search(key):
        return True
    # An entry of per_layer_config has sizes too, under a number.
    return key.endswith(("_config", "_cfg")) and key != "attn_config" and describes_a_model(value)


def unread(
    suspects: list[Suspect], root: Section, model: Layer, readings: list[tuple[Rotation, Sources]]
) -> list[Entry]:
    """The suspects that were not asked for, and do not repeat what was found some other way."""
    known: dict[str, list[object]] = {}
    asked = [(key, entry.value) for key, entry in suspects if entry.origin in root.asked]
    for key, value in [*asked, *(fact for each in readings for fact in _facts(model, *each))]:
        known.setdefault(key, []).append(value)
    ignored = (*_HARMLESS, *model.family.ignores)
    return [
        entry
        for key, entry in suspects
        if entry.origin not in root.asked and key not in ignored and not _is_off(key, entry)
        if not entry.is_any(*known.get(key, ())[:64])
    ]


def _is_off(key: str, entry: Entry) -> bool:
    return (
        entry.is_any([], "")
        or (entry.is_any(False) and _OFF_IF_FALSE.search(key) is not None)
        or (entry.is_any(1) and entry.value is not True and _OFF_IF_ONE.search(key) is not None)
    )


def _facts(model: Layer, rotation: Rotation, sources: Sources) -> Iterator[tuple[str, object]]:
    """The keys and values with which a file could say what was found."""
    yield from ((key, source.value) for key, source in sources.items())
    dim = 2 * rotation.inv_freq.size
    # The caller's word beats a known family's keys, but an unknown one's may be the better guide.
    overruled = sources["interleaved"].origin == "argument" and model.family.listed
    pairings = [False, True] if overruled else [rotation.interleaved]
    styles = ["rope_gptj" if pairing else "rope_gpt_neox" for pairing in pairings]
    # Latent attention's rotated channels may count as a head of their own, all of which rotates.
    latent = rotation.start < 0 and model.knows("qk_nope_head_dim")
    for keys, values in [
        (spellings.BASE, [sources["rope_theta"].value]),
        (spellings.SHARE, [dim / rotation.head_dim, *[1.0] * latent]),
        (("use_mla",), [latent]),
        (spellings.HEAD_DIM, [rotation.head_dim]),
        (spellings.INTERLEAVED, pairings),
        (spellings.HALVED, [not pairing for pairing in pairings]),
        (("rotary_dim", "rope_dim", "rotary_emb_dim", "attn_rotary_emb"), [dim]),
        (
            ("rope_type", "type"),
            [rotation.rope_type, "default", *["mrope"] * bool(rotation.sections)],
        ),
        (("position_embedding_type", "positional_embedding_type"), [*ON, *styles]),
        (_SAY_IT_ROTATES, [True]),
        (("yarn_only_types",), [list(model.family.scaled)]),
    ]:
        yield from ((key, value) for key in keys for value in values)


def describe_unread(entries: Sequence[Entry], subject: str) -> str:
    named = [f"{entry.origin[:100]} ({reprlib.repr(entry.value)})" for entry in entries[:20]]
    more = f" and {len(entries) - len(named)} more" if len(entries) > len(named) else ""
    was = "was" if len(entries) == 1 else "were"
    return f"{', '.join(named)}{more} may change {subject}, and {was} not read."


def defaults_for_nulls(
    layer: Layer, used: Iterable[Source], spelled: Mapping[str, tuple[str, ...]]
) -> Iterator[str]:
    """A sentence for each default that stood in for a null, as that may be a value that was lost.

    `spelled` gives the keys for which a default stands, where it has others than its own.
    """
    keys = {entry.origin: key for key, entry in layer.defaults.entries.items()}
    nulls = layer.keys.nulls | layer.rope.nulls
    for value, origin in used:
        if (key := keys.get(origin)) and (null := nulls.intersection(spelled.get(key, [key]))):
            yield f"{min(null)} is null, so the default of {value} was taken."
