"""The bounds of the ops on heads, and of what they write to a cache."""

from typing import NamedTuple

import numpy as np

from numbarope import Rotary, reference
from numbarope._facts import OPS
from numbarope._verify.arrays import Array
from numbarope._verify.compare import Expected, exactly, within
from numbarope._verify.pairs import angle_error, carried_through_rotation, pair_magnitude
from numbarope._verify.row_bounds import Arguments, rounding_room
from numbarope.reference._cache import head_scales, parts
from numbarope.reference._numbers import exact, stored

_PLACE = ("layout", "positions", "offset", "out_layout")


class _Part(NamedTuple):
    name: str
    source: Array
    norm: bool
    weight: Array | None
    rotary: Rotary | None


class _Terms(NamedTuple):
    """What `within` takes, for each element."""

    magnitude: Array
    extra: Array
    drift: Array


def expect_heads(op: str, given: Arguments, strict: bool) -> list[Expected]:
    facts, results = OPS[op], getattr(reference, op)(**given)
    if not facts.rotates:
        return [exactly("out", results, given["x"].dtype.name)]
    expected = []
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        weight = given[facts.weights[number]] if facts.normalizes else None
        source = given[facts.inputs[number]]
        part = _Part(facts.results[number], source, facts.normalizes, weight, given["rotary"])
        expected.append(_bound(part, result, given, strict))
    return expected


def expect_cache_write(given: Arguments, strict: bool) -> list[Expected]:
    q, k, v = parts(given["qkv"], given["k_cache"].shape)
    sources = {"k": k} if v is None else {"k": k, "v": v}
    # Caches with one row for each token, so that large real ones need not be copied.
    rows = {name: np.zeros((len(q), 1, *source.shape[1:])) for name, source in sources.items()}
    private: Arguments = dict(k_scale=None, v_scale=None)
    private |= dict(k_cache=rows["k"], v_cache=rows.get("v"), slot_mapping=np.arange(len(q)))
    exact_q = reference.qkv_rope_to_cache(**given | private)

    given = given | {"layout": "shd"}
    norm, rotary = given["norm"], given["rotary"]
    expected = [_bound(_Part("q", q, norm, given["q_weight"], rotary), exact_q, given, strict)]
    cached, _ = cached_rows(np.asarray(given["slot_mapping"]), given["k_cache"].shape)
    for name, source in sources.items():
        cache, scale, result = given[f"{name}_cache"], given[f"{name}_scale"], rows[name][:, 0]
        part = _Part(f"cached {name}", source, norm, given[f"{name}_weight"], rotary)
        if name == "v":
            part = part._replace(norm=given["v_norm"], rotary=None)
        if not part.norm and part.rotary is None and scale is None:
            expected.append(exactly(part.name, stored(result[cached], cache), cache.dtype.name))
            continue
        scales = head_scales(scale, like=source)
        terms = _Terms(*((term / scales)[cached] for term in _terms(part, result, given, strict)))
        expected.append(_within(part, (result / scales)[cached], cache.dtype.name, terms, strict))
    return expected


def cached_rows(slots: Array, cache_shape: tuple[int, ...]) -> tuple[Array, tuple[Array, Array]]:
    """Which tokens are cached, and the block and row that each of them goes to."""
    blocks, block_size = cache_shape[:2]
    slots = slots.astype(np.int64)
    cached = (slots >= 0) & (slots < blocks * block_size)
    return cached, np.divmod(slots[cached], block_size)


def _bound(part: _Part, result: Array, given: Arguments, strict: bool) -> Expected:
    dtype = part.source.dtype.name
    if not part.norm and part.rotary is None:
        return exactly(part.name, result, dtype)
    return _within(part, result, dtype, _terms(part, result, given, strict), strict)


def _terms(part: _Part, result: Array, given: Arguments, strict: bool) -> _Terms:
    _, source, norm, weight, rotary = part
    rounds = norm and given["round_before_weight"]
    nothing = np.zeros(result.shape)
    extra = rounding_room(exact(source), source, weight, given) if rounds else nothing
    if rotary is None:
        return _Terms(np.abs(result), extra, nothing)
    place = {key: given[key] for key in _PLACE if key in given}
    if rounds:
        extra = carried_through_rotation(extra, rotary, place)
    magnitude = pair_magnitude(result, rotary)
    drift = magnitude * angle_error(source.shape, rotary, place, strict=strict)
    return _Terms(magnitude, extra, drift)


def _within(part: _Part, result: Array, dtype: str, terms: _Terms, strict: bool) -> Expected:
    magnitude, extra, drift = terms
    data = part.source.dtype.name
    if dtype != data:  # The limit on NMSE for this dtype says nothing of a rounding to another.
        extra, drift = np.zeros(result.shape), drift + extra
    return within(
        part.name, result, dtype, magnitude, extra=extra, drift=drift, data=data, strict=strict
    )
