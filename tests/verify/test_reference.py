"""The reference's gated, quantised and cached results, against known values and autograd."""

import ml_dtypes
import numpy as np
import pytest
import torch

from numbarope import Rotary, reference
from numbarope.reference import _backward
from support.every_op import noise

ROW = np.array([[3.0, -4.0, 0.0, 0.0]], np.float32)  # Its rms is 2.5.


def cached(values, dtype, **options):
    """What a cache of `dtype` holds after a write of these float64 values."""
    part = np.asarray(values, np.float64).reshape(1, 1, -1)
    cache = np.zeros((1, *part.shape), dtype)
    reference.qkv_rope_to_cache((part, part, None), cache, None, [0], None, **options)
    return cache.ravel().astype(np.float64)


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16"])
def test_a_cache_is_rounded_once_to_nearest_even(dtype):
    bits = f"u{np.dtype(dtype).itemsize}"
    codes = np.arange(ml_dtypes.finfo(dtype).max.view(bits) + 1, dtype=bits)
    values = codes.view(dtype).astype(np.float64)
    below, above = values[:-1], values[1:]
    ties = (below + above) / 2
    np.testing.assert_array_equal(cached(ties, dtype), np.where(codes[1:] % 2, below, above))
    # Through float32, as `astype` goes, these would become ties.
    np.testing.assert_array_equal(cached(np.nextafter(ties, 0), dtype), below)
    np.testing.assert_array_equal(cached(-np.nextafter(ties, np.inf), dtype), -above)


def test_float8_saturates_after_the_scale_and_other_dtypes_overflow():
    values = [100, 1e6, -np.inf, np.nan]
    e4m3 = cached(values, "float8_e4m3fn", k_scale=0.5)
    np.testing.assert_array_equal(e4m3, [192, 448, -448, np.nan])
    np.testing.assert_array_equal(cached(values, "float8_e5m2"), [96, 57344, -57344, np.nan])
    np.testing.assert_array_equal(cached(values, "float16"), [100, np.inf, -np.inf, np.nan])


def test_separate_parts_are_normalised_rotated_and_scaled_each_as_asked():
    q, k, v, weight = noise((3, 4, 8)), noise((3, 2, 8), seed=1), noise((3, 2, 6)), noise(6)
    k_cache, v_cache = np.zeros((2, 2, 2, 8)), np.zeros((2, 2, 2, 6))
    place = dict(positions=[5, 6, 7])
    options = dict(v_norm=True, v_weight=weight, k_scale=2.0, v_scale=np.float32([4, 8]))
    result = reference.qkv_rope_to_cache(
        (q, k, v), k_cache, v_cache, [2, -1, 3], Rotary(8), **place, **options
    )
    rotated_q, rotated_k = reference.rope_qk(q, k, Rotary(8), layout="shd", **place)
    np.testing.assert_array_equal(result, rotated_q)
    np.testing.assert_array_equal(k_cache[1], rotated_k[::2] / 2)
    np.testing.assert_array_equal(v_cache[1], reference.rms_norm(v, weight)[::2] / [[4], [8]])
    assert not k_cache[0].any()


@pytest.mark.parametrize("dtype", ["int8", np.int8, np.dtype("int8"), torch.int8])
def test_a_computed_scale_takes_the_largest_value_to_the_dtypes(dtype):
    y, scale = reference.rms_norm_quant(ROW, dtype=dtype, eps=0)
    np.testing.assert_allclose(y, [[95.25, -127, 0, 0]])
    np.testing.assert_allclose(scale, [[1.6 / 127]])


def test_a_given_scale_comes_back_and_saturates():
    given = np.float32([0.01])
    y, scale = reference.rms_norm_quant(ROW, dtype="int8", scale=given, eps=0)
    assert scale is given
    np.testing.assert_allclose(y, [[120, -127, 0, 0]], rtol=1e-7)


def test_a_group_of_zeros_gets_the_smallest_scale_and_a_row_with_nan_only_nan():
    x = np.repeat(np.float32([[0, 1], [np.nan, 1]]), 32, axis=1)
    y, scale = reference.rms_norm_quant(x, dtype=ml_dtypes.float8_e4m3fn, group_size=32, eps=0)
    np.testing.assert_allclose(scale, [[2.0**-126, 2**0.5 / 448], [np.nan, np.nan]])
    np.testing.assert_allclose(y[0], np.repeat([0, 448], 32))


def test_a_float32_residual_keeps_the_sums_digits_and_the_norm_rounds_as_x_does():
    x, residual = np.float16([1, 3]), np.float32([2**-15, 0])
    norm, summed = reference.add_rms_norm(x, residual, round_before_weight=True)
    np.testing.assert_array_equal(summed, [1 + 2**-15, 3])
    np.testing.assert_array_equal(norm, reference.rms_norm(summed).astype(np.float16))


@pytest.mark.parametrize("gate_first", [False, True])
def test_the_gated_norm_and_its_gradients_match_autograd_with_grouped_weights(gate_first):
    upstream, x, gate = noise((3, 5, 2, 8), np.float64)
    gate[0, 0, :2], weight = (-200, 200), noise((2, 8), np.float64)
    leaves = [torch.tensor(array, requires_grad=True) for array in (x, gate, weight)]
    silu = torch.nn.functional.silu(leaves[1])
    before, after = (silu, 1) if gate_first else (1, silu)
    y = torch.rms_norm(leaves[0] * before, (8,), eps=0.1) * (1 + leaves[2]) * after
    options = dict(gate_first=gate_first, eps=0.1, weight_offset=1.0)
    ours = [
        reference.gated_rms_norm(x, gate, weight, **options),
        *_backward.gated_rms_norm_backward(upstream, x, gate, weight, **options),
    ]
    theirs = [y.detach(), *torch.autograd.grad(y, leaves, torch.tensor(upstream))]
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-11)
