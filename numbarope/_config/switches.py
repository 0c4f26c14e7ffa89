"""Finds the key, if there is one, by which a whole model does not rotate."""

from numbarope._config.entries import Entry
from numbarope._config.family import Layer

ON = ("rope", "rotary")  # As a position_embedding_type.

_OFF = {
    "alibi": True,
    "use_alibi": True,
    "mla_use_nope": True,
    "rotary": False,
    "use_rope": False,
    "use_mem_rope": False,
}


def switched_off(model: Layer) -> Entry | None:
    for key, off in _OFF.items():
        if (entry := model.known(key)) and entry.is_any(off):
            return entry
    if model.family.listed:
        kind = model.known("position_embedding_type")
        if kind and not kind.is_any(*ON):
            return kind
    # "absolute" lingers in the files of models that do rotate, so it is left to be warned of.
    elif (kind := model.keys.entries.get("position_embedding_type")) and kind.is_any(
        "nope", "alibi"
    ):
        return kind
    if model.name == "olmo_hybrid":
        parameters = model.keys.section("rope_parameters")
        if "rope_theta" in (parameters.nulls if parameters.nulls else model.keys.nulls):
            return Entry(None, "rope_theta")
    return None
