"""The general calls, which lie below the public ops and know no framework.

A call is a tuple of options, whose first names it, and a tuple of arguments: arrays, numbers and
None. Options choose a plan, and arguments are read anew each time. The results come last, each an
array to write into or None for a new one.
"""

from collections.abc import Callable
from typing import NamedTuple

from numbarope._plan import Plan
from numbarope._planning import heads, paged, rows

NORM = ("eps", "weight_offset")
ANGLES = ("cos", "sin", "frequencies", "max_positions", "limit_hint")
"""What a Rotary adds to a call's arguments."""
PLACE = ("positions", "offset", *ANGLES)
CACHES = ("k_cache", "v_cache")
"""The inputs that a call writes to."""

PLAIN = (type(None), float, int, str)
"""The types of the arguments that are no arrays."""

_ONE, _TWO, _THREE = ("out",), ("out[0]", "out[1]"), ("out[0]", "out[1]", "out[2]")
_QK = ("q", "k", "q_weight", "k_weight")
_PAGES, _SCALES = (*CACHES, "slot_mapping"), ("k_scale", "v_scale")
_CACHE = (*_PAGES, "q_weight", "k_weight", "v_weight", *_SCALES, *NORM, "positions", *ANGLES)


class Call(NamedTuple):
    planner: Callable[..., Plan | None]
    """`planner(arguments, backend, *options)`. None means that there is nothing to compute."""
    inputs: tuple[str, ...]
    results: tuple[str, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return self.inputs + self.results


CALLS = {
    "rms_norm": Call(rows.forward, ("x", "weight", *NORM), _ONE),
    "add_rms_norm": Call(rows.forward, ("x", "residual", "weight", *NORM), _TWO),
    "gated_rms_norm": Call(rows.forward, ("x", "gate", "weight", *NORM), _ONE),
    "rms_norm_quant": Call(rows.forward, ("x", "weight", "scale", *NORM), _TWO),
    "add_rms_norm_quant": Call(rows.forward, ("x", "residual", "weight", "scale", *NORM), _THREE),
    "rope": Call(heads.forward, ("x", *PLACE), _ONE),
    "rope_qk": Call(heads.forward, ("q", "k", *PLACE), _TWO),
    "rms_norm_rope": Call(heads.forward, ("x", "weight", *NORM, *PLACE), _ONE),
    "rms_norm_rope_qk": Call(heads.forward, (*_QK, *NORM, *PLACE), _TWO),
    "transpose_heads": Call(heads.forward, ("x",), _ONE),
    "packed_to_cache": Call(paged.forward, ("qkv", *_CACHE), _ONE),
    "parts_to_cache": Call(paged.forward, ("q", "k", "v", *_CACHE), _ONE),
    "rows_backward": Call(
        rows.backward,
        ("x", "gate", "weight", "upstream", "upstream_sum", *NORM),
        ("gradient of x", "narrow gradient", "gradient of gate", "partials of x"),
    ),
    "heads_backward": Call(
        heads.backward,
        (*_QK, "upstream of q", "upstream of k", *NORM, *PLACE),
        ("gradient of q", "gradient of k", "partials of q", "partials of k"),
    ),
}
