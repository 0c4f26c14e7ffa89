"""Conventions drawn at random are recovered or called inconclusive, and never misnamed."""

from collections import Counter

import numpy as np
import pytest

from numbarope.testing import diagnose
from support.dumps import DTYPES, Rope, arranged, draw_norm, draw_rope, pick
from support.slow import slow_except


def draw_case(seed, op, dtype, tokens):
    """The arguments for `diagnose`, and the truth."""
    rng = np.random.default_rng([seed, len(op), list(DTYPES).index(dtype)])
    layout = pick(rng, "bshd", "bhsd", "sbhd", "shd", "hsd")
    head_dim, heads = pick(rng, 32, 64, 64, 80, 128), pick(rng, 2, 3, 4)
    shape = (pick(rng, 1, 2) if "b" in layout else 1, pick(rng, *tokens), heads, head_dim)
    rope = None if op == "rms_norm" else draw_rope(rng, head_dim)
    norm = None if op == "rope" else draw_norm(rng)

    x, weight = rng.standard_normal(shape), None
    if norm:
        x *= 10 ** rng.uniform(-2.7, -1.5, (*shape[:3], 1))
        weight = rng.uniform(0.3, 1.7, heads * head_dim if norm.across_heads else head_dim)
        weight = (weight - pick(rng, 0, norm.weight_offset)).astype(DTYPES[dtype])
    y = x = x.astype(DTYPES[dtype])
    if norm:
        y = norm.unrounded(x, weight) if rope and not rope.stepwise else norm(x, weight)
    if rope:
        y = rope(y, dtype=x.dtype)
    options = {"op": op, "layout": pick(rng, layout, None), "weight": weight}
    return (arranged(x, layout), arranged(y, layout), options), (rope, norm, layout)


def errors(found, rope, norm, layout):
    """The names of the fields that hold something untrue."""
    exact, close = {}, {}
    if rope:
        exact |= {name: getattr(rope, name) for name in ("interleaved", "dim", "start")}
        exact |= {"inverse": rope.inverse, "offset": rope.offset, "layout": layout}
        close |= {"scale": (rope.scale, 2e-3), "base": (rope.base, 0.01)}
    if norm:
        exact |= {name: value for name, value in vars(norm).items() if name != "eps"}
    wrong = [name for name, value in exact.items() if getattr(found, name) not in (None, value)]
    for name, (value, relative) in close.items():
        if getattr(found, name) not in (None, pytest.approx(value, rel=relative)):
            wrong.append(name)
    if found.inv_freq is not None:
        margin = 8 * np.array(found.inv_freq_error) + 1e-5 * rope.inv_freq[: len(found.inv_freq)]
        if "dim" in wrong or (np.abs(found.inv_freq - rope.inv_freq) > margin).any():
            wrong.append("inv_freq")
    if found.eps_range is not None and not found.eps_range[0] <= norm.eps <= found.eps_range[1]:
        wrong.append("eps")
    if found.verdict == "match":
        required = {*exact, "eps"} if norm else set(exact)
        required -= {"round_before_weight"} if found.dtype == "float32" else set()
        if rope and np.allclose(
            rope.inv_freq, Rope(rope.dim, rope.base).inv_freq, rtol=1e-5, atol=0
        ):
            required.add("base")
        wrong += [name for name in required if getattr(found, name) is None]
    return wrong


def verdicts(op, dtype, tokens, draws):
    counts = Counter()
    for seed in range(draws):
        (x, y, options), truth = draw_case(seed, op, dtype, tokens)
        found = diagnose(x, y, **options)
        assert found.verdict != "unknown", f"seed {seed}: {truth}\n{found}"
        assert not errors(found, *truth), f"seed {seed}: {truth}\n{found}"
        counts[found.verdict] += 1
    return counts


@pytest.mark.parametrize("dtype", slow_except(DTYPES, "bfloat16"))
@pytest.mark.parametrize(("op", "draws"), [("rope", 80), ("rms_norm", 40), ("rms_norm_rope", 40)])
def test_95_percent_are_recovered_from_64_tokens_and_none_is_misnamed(op, draws, dtype):
    assert verdicts(op, dtype, (64, 64, 100), draws)["match"] >= 0.95 * draws


@pytest.mark.parametrize("dtype", slow_except(DTYPES, "bfloat16"))
@pytest.mark.parametrize("op", ["rope", "rms_norm", "rms_norm_rope"])
def test_few_tokens_never_give_a_wrong_match(op, dtype):
    assert verdicts(op, dtype, (1, 2, 3, 5, 8, 16), draws=20)["match"] > 0
