"""Each model_type's `Family`, from its row of the table and its traits."""

from numbarope._config import table
from numbarope._config.family import Family, Norm, QkNorm
from numbarope._config.traits import TRAITS

_DEFAULTS = {
    "base": "rope_theta",
    "share": "partial_rotary_factor",
    "head": "head_dim",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "kv": "num_key_value_heads",
    "layers": "num_hidden_layers",
    "length": "max_position_embeddings",
    "eps": "rms_norm_eps",
}
_NORMS = {
    "once": Norm("rms_norm"),
    "twice": Norm("rms_norm", round_before_weight=True),
    "1+w": Norm("rms_norm", weight_offset=1.0),
    "layer": Norm("layer_norm"),
    "?": Norm("unknown"),
}
_QK_NORMS: dict[str, QkNorm] = {
    "none": "none",
    "head": "per_head",
    "all": "all_heads",
    "after": "after_rope",
    "layer": "layer_norm",
    "?": "unknown",
}


def _parse(text: str) -> dict[str, Family]:
    columns, *lines = map(str.split, text.strip().splitlines())
    rows = (dict(zip(columns, line, strict=True)) for line in lines)
    return {
        row["model_type"]: Family(
            {key: float(row[column]) for column, key in _DEFAULTS.items() if row[column] != "-"},
            rotates=row["pairs"] != "none",
            interleaved=row["pairs"] == "next",
            norm=_NORMS[row["norm"]],
            qk_norm=_QK_NORMS[row["qk"]],
        )
        for row in rows
    }


def _families() -> dict[str, Family]:
    families = _parse(table.IN_TRANSFORMERS) | _parse(table.WITH_OWN_CODE)
    for names, fields in TRAITS:
        for name in names.split():
            family = families[name]
            families[name] = family._replace(**fields)._replace(
                defaults={**family.defaults, **fields.get("defaults", {})},
                ignores=(*family.ignores, *fields.get("ignores", ())),
            )
    return families


FAMILIES = _families()

# Any other model_type, once the caller has named the pairing. The base is transformers' own.
UNLISTED = Family({"rope_theta": 1e4}, listed=False)
# Meta's and Mistral's own format, whose weights pair neighbours.
NATIVE = UNLISTED._replace(interleaved=True, norm=_NORMS["twice"], qk_norm="none")
# With `use_mla` off, DeepSeek's own code builds Llama's attention. transformers saves the latent
# size as `head_dim` even then.
DEEPSEEK_WITHOUT_MLA = FAMILIES["llama"]._replace(
    ignores=("head_dim", "qk_rope_head_dim", "qk_nope_head_dim")
)
