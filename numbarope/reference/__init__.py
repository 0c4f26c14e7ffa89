"""The definition of every op, in plain float64 NumPy.

Each function takes its op's arguments, less `out` and `stream`, on host arrays, and returns
float64 without the final rounding. This is the oracle: it shares no arithmetic or indexing with
the kernels, and it checks little.
"""

from numbarope.reference._cache import qkv_rope_to_cache
from numbarope.reference._heads import (
    rms_norm_rope,
    rms_norm_rope_qk,
    rope,
    rope_qk,
    transpose_heads,
)
from numbarope.reference._rows import (
    add_rms_norm,
    add_rms_norm_quant,
    gated_rms_norm,
    rms_norm,
    rms_norm_quant,
)

__all__ = [
    "add_rms_norm",
    "add_rms_norm_quant",
    "gated_rms_norm",
    "qkv_rope_to_cache",
    "rms_norm",
    "rms_norm_quant",
    "rms_norm_rope",
    "rms_norm_rope_qk",
    "rope",
    "rope_qk",
    "transpose_heads",
]
