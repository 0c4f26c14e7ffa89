"""The write to a paged cache."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from numbarope._arrays import to_numpy, to_writable
from numbarope._rotary import Rotary
from numbarope.reference._heads import normalize_heads, rotate
from numbarope.reference._numbers import Exact, as_arithmetic, dtype_name, exact, saturated, stored


@np.errstate(all="ignore")
def qkv_rope_to_cache(
    qkv: Any,
    k_cache: Any,
    v_cache: Any,
    slot_mapping: Any,
    rotary: Rotary | None,
    *,
    positions: Any = None,
    norm: bool = False,
    q_weight: Any = None,
    k_weight: Any = None,
    v_norm: bool = False,
    v_weight: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    across_heads: bool = False,
    q_dtype: Any = None,
    q_scale: Any = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Exact:
    """Split, normalise if asked, rotate, and write K and V over their scales. Returns Q.

    Q is divided by its scale too, and saturates as `q_dtype` would, but is not rounded.
    The caches are written in place, in their own dtype: pass float64 ones to avoid rounding.
    """
    if rotary is not None and positions is None:
        raise TypeError("positions is required with a Rotary.")
    blocks, block_size, *_ = cache_shape = to_numpy(k_cache).shape
    slots = to_numpy(slot_mapping).tolist()
    if any(slot >= blocks * block_size for slot in slots):
        raise ValueError(f"A slot is outside the caches' {blocks} blocks of {block_size}.")
    q, k, v = parts(qkv, cache_shape)

    def normalized(x: Any, asked: bool, weight: Any, across: bool = False) -> Exact:
        if not asked:
            return exact(x)
        return normalize_heads(x, weight, "shd", across, eps, weight_offset, round_before_weight)

    def rotated(heads: Exact) -> Exact:
        return heads if rotary is None else rotate(heads, q, rotary, "shd", positions)

    result = rotated(normalized(q, norm, q_weight, across_heads)) / head_scales(q_scale, like=q)
    new_k = rotated(normalized(k, norm, k_weight, across_heads))
    writes = [(to_writable("k_cache", k_cache), new_k, k_scale)]
    if v is not None:
        writes.append((to_writable("v_cache", v_cache), normalized(v, v_norm, v_weight), v_scale))
    for cache, heads, scale in writes:
        rows = stored(heads / head_scales(scale, like=q), like=cache)
        for token, slot in enumerate(slots):
            if slot >= 0:
                cache[divmod(slot, block_size)] = rows[token]
    return saturated(result, dtype_name(q_dtype))


def parts(qkv: Any, cache_shape: tuple[int, ...]) -> tuple[Any, Any, NDArray[Any] | None]:
    """Q, K and V as `(tokens, heads, size)`, whether they were given packed or apart."""
    if isinstance(qkv, tuple | list) and qkv and to_numpy(qkv[0]).ndim == 3:
        q, k, v = qkv
        return to_numpy(q), to_numpy(k), None if v is None else to_numpy(v)
    packed, (kv_heads, size) = to_numpy(qkv), cache_shape[2:]
    heads = packed.reshape(len(packed), packed.shape[1] // size, size)
    q_heads = heads.shape[1] - 2 * kv_heads
    q, k, v = np.split(heads, [q_heads, q_heads + kv_heads], axis=1)
    return q, k, v


def head_scales(scale: Any, like: Any) -> Exact:
    """`(heads or 1, 1)`."""
    return as_arithmetic(1.0 if scale is None else scale, like).reshape(-1, 1)
