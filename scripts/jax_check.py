"""The ops on real JAX arrays. `.ci/installed` runs this, so that the tests need no JAX."""

from collections.abc import Callable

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


if __name__ == "__main__":
    check("float32")
    check("bfloat16")
