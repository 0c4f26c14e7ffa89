"""The ops on real JAX arrays. `.ci/installed` runs this, so that the tests need no JAX.

With `--time`, it also times the manual's example beside XLA's own code for the same formula.
"""

import functools
import re
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import numbarope as nr


def refusal(call: Callable[[], object]) -> str:
    try:
        call()
    except (TypeError, ValueError) as error:
        return str(error)
    raise AssertionError("The call was not refused.")


def check(dtype: str) -> None:
    x = jax.random.normal(jax.random.key(0), (3, 4, 128), dtype)
    weight, rotary = x[0, 0], nr.Rotary(128)
    for ops in (nr.reference, nr):
        result = ops.rms_norm_rope(x, weight, rotary, layout="shd", positions=jnp.arange(3))
        expected = ops.rms_norm_rope(np.array(x), np.array(weight), rotary, layout="shd")
        np.testing.assert_array_equal(np.array(result), expected, strict=True)
    assert isinstance(result, jax.Array)

    assert "immutable" in refusal(lambda: nr.rms_norm(x, out=x))
    assert "jax.pure_callback" in refusal(lambda: jax.jit(nr.rms_norm)(x))
    like_x = jax.ShapeDtypeStruct(x.shape, x.dtype)
    advised = jax.jit(lambda x: jax.pure_callback(nr.rms_norm, like_x, x))
    assert (advised(x) == nr.rms_norm(x)).all()
    print(f"JAX {jax.__version__}, {dtype}: passed")


def check_the_manual() -> None:
    page = (Path(__file__).parents[1] / "docs/arrays.md").read_text()
    (example,) = re.findall(r"^```py\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    exec(compile(example, "arrays.md", "exec"), names := {})
    print("The manual's example under jax.jit: passed")
    if "--time" in sys.argv:
        time_beside_xla(names["norm_and_rotate"], names["x"], names["weight"], names["rotary"])


def time_beside_xla(ours: Callable[..., Any], x: Any, weight: Any, rotary: nr.Rotary) -> None:
    angles = np.arange(len(x))[:, None, None] * rotary.inv_freq
    cos, sin = (jnp.asarray(function(angles), jnp.float32) for function in (np.cos, np.sin))

    @jax.jit
    def xla(x: Any, weight: Any) -> Any:
        wide = x.astype(jnp.float32)
        normed = wide * jax.lax.rsqrt((wide * wide).mean(-1, keepdims=True) + 1e-6) * weight
        a, b = jnp.split(normed, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    for name, function in {"numbarope": ours, "XLA": xla}.items():
        call = functools.partial(lambda f: f(x, weight).block_until_ready(), function)
        print(f"{name}: {min(timeit.repeat(call, number=20, repeat=50)) / 20 * 1e6:.0f} µs")
    np.testing.assert_allclose(*(np.float32(f(x, weight)) for f in (ours, xla)), 2**-7, 1e-5)


if __name__ == "__main__":
    check("float32")
    check("bfloat16")
    check_the_manual()
