"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

SHORT_DTYPES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32", "float64": "f64"}
"""The names that head a report's columns."""


def _in_full(dtypes: list[str] | None) -> list[str]:
    full = {short: name for name, short in SHORT_DTYPES.items()}
    return [full.get(dtype, dtype) for dtype in dtypes or ()]


Dtypes = Annotated[
    list[str] | None,
    Option(
        "--dtype",
        metavar="DTYPE",
        callback=_in_full,
        help="float16, bfloat16, float32 or float64, or for short f16, bf16, f32 or f64.",
    ),
]
Config = Annotated[
    Path | None,
    Option(
        "--config",
        metavar="PATH",
        help="Use the shapes, rotation and norm of this config.json, or the one in this folder.",
    ),
]
Interleaved = Annotated[
    bool | None,
    Option(
        "--interleaved/--no-interleaved",
        help="Whether neighbouring channels rotate together, for a --config of an unknown family.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print the report as one JSON object.")]
