"""The ops, called from `@njit`, give the bits and the errors that they give from Python."""

import gc
import inspect
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import numbarope as nr
from numbarope import rms_norm
from support.every_op import assert_same_bits, noise

ROTARY = nr.Rotary(64)
X, WEIGHT = noise((3, 4, 64)), noise((64,), seed=1)


def decode_layer(hidden, residual, weights, k_cache, v_cache, rotary, position):
    """One token's attention, with two query heads on one cached head."""
    norm, head_norm, qkv_matrix = weights
    normed, residual = nr.add_rms_norm(hidden, residual, norm, eps=1e-5)
    qkv = (normed.reshape(-1, 1) * qkv_matrix).sum(axis=0).reshape(1, -1)
    here = np.full(1, position)
    q = nr.qkv_rope_to_cache(
        qkv, k_cache, v_cache, here, rotary, positions=here, norm=True, q_weight=head_norm
    )
    keys, values = k_cache[0, : position + 1, 0], v_cache[0, : position + 1, 0]
    attended = np.empty_like(q)
    for head in range(2):
        scores = np.exp((keys * q[0, head]).sum(axis=1) / 8)
        attended[0, head] = (scores.reshape(-1, 1) * values).sum(axis=0) / scores.sum()
    return rms_norm(attended.reshape(1, -1)), residual


def test_a_decode_layer_runs_compiled():
    weights = noise((128,), seed=1), WEIGHT, noise((128, 256), seed=2) / 11

    def decode(layer):
        caches = np.zeros((2, 1, 8, 1, 64), np.float32)
        state = noise((1, 128)), noise((1, 128), seed=3)
        for position in range(5):
            state = layer(*state, weights, *caches, ROTARY, position)
        return *state, caches

    for actual, expected in zip(
        decode(numba.njit(decode_layer)), decode(decode_layer), strict=True
    ):
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


def every_other_op(x, weight, layout):
    q, k = x[:, :3], x[:, 3:]
    return (
        nr.rms_norm(x, weight=weight, weight_offset=1, round_before_weight=True),
        nr.rope(x, ROTARY, layout=layout, out_layout="hsd", offset=7, inverse=True),
        nr.rms_norm_rope(x, None, rotary=ROTARY, positions=[5, 1, 2], layout="shd"),
        nr.transpose_heads(x, layout="shd", out_layout="hsd"),
        nr.rope_qk(q, k, ROTARY, layout="shd")[1],
        nr.rms_norm_rope_qk(q, k, weight, WEIGHT, ROTARY, layout="shd", out=None)[0],
    )


def test_results_have_the_bits_that_python_gets():
    given = X.astype(np.float64), WEIGHT, "shd"
    compiled = numba.njit(every_other_op)(*given)
    for actual, expected in zip(compiled, every_other_op(*given), strict=True):
        assert_same_bits(actual, expected)


def gated_and_quantised(x, weight, cache):
    y, scales = nr.rms_norm_quant(x, weight, dtype="int8", group_size=32)
    fixed, scale, summed = nr.add_rms_norm_quant(x, x, dtype=np.int8, scale=0.5)
    parts = x[:, :2], x[:, 2:3], None
    q = nr.qkv_rope_to_cache(parts, cache, None, np.arange(3), None)
    return nr.gated_rms_norm(x, x, weight), y, scales, fixed, np.full(1, scale), summed, q, cache


def test_results_may_have_other_dtypes_and_ranks_than_the_inputs():
    compiled, plain = (
        function(X, WEIGHT, np.zeros((1, 3, 1, 64), np.float32))
        for function in (numba.njit(gated_and_quantised), gated_and_quantised)
    )
    for actual, expected in zip(compiled, plain, strict=True):
        assert_same_bits(actual, expected)
    with pytest.raises(numba.TypingError, match="Numba has no float8"):
        numba.njit(lambda x: nr.rms_norm_quant(x, dtype="float8_e5m2"))(X)


def test_every_op_has_a_numba_type():
    ops = [op for op in vars(nr).values() if inspect.isfunction(op) and op.__kwdefaults__]
    assert len(ops) >= 11
    assert all(isinstance(numba.typeof(op), numba.types.Function) for op in ops)


def test_out_may_be_a_view_and_is_returned_with_its_strides():
    @numba.njit
    def in_place(x):
        q, k = nr.rope_qk(x[:, :3], x[:, 3:], ROTARY, layout="shd", out=(x[:, :3], None))
        return q.copy(), k

    x, expected = X.copy(), nr.rope(X, ROTARY, layout="shd")
    assert_same_bits(np.concatenate(in_place(x), axis=1), expected)
    assert_same_bits(x, np.concatenate([expected[:, :3], X[:, 3:]], axis=1))


@numba.njit(nogil=True)
def rotate(x, rotary, layout, out):
    return nr.rope(x, rotary, layout=layout, out=out)


@pytest.mark.parametrize(
    ("x", "rotary", "layout", "out"),
    [
        (X, nr.Rotary(128), "shd", None),
        (X, ROTARY, "bshd", None),
        (X.astype(np.int32), ROTARY, "shd", None),
        (X, ROTARY, "shd", np.broadcast_to(X.copy(), X.shape)),
        (1.5, 64, "shd", None),
    ],
)
def test_errors_are_those_that_python_gets(x, rotary, layout, out):
    with pytest.raises((TypeError, ValueError)) as expected:
        rotate.py_func(x, rotary, layout, out)
    with pytest.raises(expected.type) as actual:
        rotate(x, rotary, layout, out)
    assert str(actual.value) == str(expected.value)


def test_a_wrong_keyword_is_named_when_compiling():
    with pytest.raises(numba.TypingError, match="unexpected keyword argument 'epsilon'"):
        numba.njit(lambda x: nr.rms_norm(x, epsilon=1.0))(X)


def test_threads_that_released_the_gil_can_call():
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: rotate(X, ROTARY, "shd", None), range(200)))
    assert_same_bits(np.stack(results), np.stack([nr.rope(X, ROTARY, layout="shd")] * 200))


def test_a_call_keeps_no_argument_or_result_alive():
    x, rotary = X.copy(), nr.Rotary(64, base=77.0)
    rotate(x, rotary, "shd", None)
    gc.collect()
    before = sys.getrefcount(x), sys.getrefcount(rotary)
    result = weakref.ref(rotate(x, rotary, "shd", None))
    assert (result(), sys.getrefcount(x), sys.getrefcount(rotary)) == (None, *before)


CACHED = """
import {}, {}, numpy as np
rotary = numbarope.Rotary(64)

@numba.njit(cache=True)
def twice(x, other):
    rotated = numbarope.rope(x, rotary, layout="shd")
    return numbarope.rope(rotated, other, layout="shd", inverse=True)

x = np.ones((3, 4, 64), np.float32)
print(np.allclose(twice(x, rotary), x), len(twice.stats.cache_hits))
"""


def test_either_library_may_be_imported_first_and_the_caller_may_be_cached(tmp_path):
    for name, order in enumerate([("numba", "numbarope"), ("numbarope", "numba")]):
        script = tmp_path / f"script_{name}.py"
        script.write_text(CACHED.format(*order))
        assert subprocess.check_output([sys.executable, script], text=True) == "True 0\n"
    assert subprocess.check_output([sys.executable, script], text=True) == "True 1\n"
