"""Results in a dtype of their own, against NumPy and `ml_dtypes`."""

import ml_dtypes
import numpy as np
import pytest

import numbarope as nr
from support.cuda_kernels import assert_same_bits, emulated, placed

FLOAT8 = [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
SIZE = 64


def edges(dtype, source):
    """Every value of `dtype`, every tie, their neighbours in `source`, overflow and NaN."""
    if dtype == np.int8:
        values = np.arange(-129.0, 130)
    else:
        with np.errstate(invalid="ignore"):
            every = np.arange(256 ** np.dtype(dtype).itemsize).astype(
                f"u{np.dtype(dtype).itemsize}"
            )
            values = every.view(dtype).astype(np.float64)
        values = np.unique(values[np.isfinite(values)])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2]).astype(source)
    beside = [np.nextafter(points, source(way)) for way in (-np.inf, np.inf)]
    extremes = np.array([-0.0, 480, 61440, 65536, 3e38, -3e38, np.inf, -np.inf, np.nan], source)
    found = np.concatenate([extremes, points, *beside])
    return np.resize(found, -(-len(found) // SIZE) * SIZE)


def cached(values, dtype, capability=(9, 0), past_aligned=0, scale=None):
    """Through K of a cache write that does nothing else."""
    k = placed(values.reshape(1, -1, SIZE), past_aligned)
    cache = placed(np.zeros((1, *k.shape), dtype))
    with emulated(capability=capability):
        nr.qkv_rope_to_cache((k[:, :0], k, None), cache, None, np.arange(1), None, k_scale=scale)
    return cache.ravel()


def rounded_once(values, dtype):
    """`ml_dtypes` goes through float32, so float64 is first rounded to odd there."""
    with np.errstate(over="ignore"):
        if np.dtype(dtype).itemsize == 1:
            limit = float(ml_dtypes.finfo(dtype).max)
            values = np.clip(values, -limit, limit)
        near = values.astype(np.float32)
        near = np.where(abs(near) > abs(values), np.nextafter(near, np.float32(0)), near)
        odd = near.view(np.uint32) | (abs(near) < abs(values))
        return odd.view(np.float32).astype(dtype)


def assert_same_numbers(actual, expected):
    is_nan = np.isnan(expected.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), is_nan)
    assert_same_bits(actual[~is_nan], expected[~is_nan])


@pytest.mark.parametrize("dtype", FLOAT8)
def test_float8_has_the_same_bits_with_and_without_its_instruction(dtype):
    values = edges(dtype, np.float32)
    native = cached(values, dtype, (8, 9))
    assert_same_numbers(native, rounded_once(values, dtype))
    assert_same_bits(cached(values, dtype, (8, 0)), native)
    assert_same_bits(cached(values, dtype, (7, 5), past_aligned=1), native)


@pytest.mark.parametrize("dtype", [FLOAT8[0], np.float16, ml_dtypes.bfloat16])
def test_float64_is_rounded_once(dtype):
    values = edges(dtype, np.float64)
    assert_same_numbers(cached(values, dtype), rounded_once(values, dtype))


@pytest.mark.parametrize("scale", [3.0, 7 / 64, 11.0, 2.0**-100, 2.0**127])
def test_division_by_a_scale_keeps_ties_zeros_and_infinity(scale):
    with np.errstate(over="ignore"):
        values = (edges(FLOAT8[0], np.float32).astype(np.float64) * scale).astype(np.float32)
        quotients = values / np.float32(scale)
    assert_same_numbers(cached(values, FLOAT8[0], scale=scale), rounded_once(quotients, FLOAT8[0]))


def test_zero_over_a_subnormal_scale_is_zero():
    values = np.resize(np.array([0, 1, -1], np.float32), SIZE)
    scale = np.array(1e-42, np.float32)
    assert cached(values, FLOAT8[0], scale=scale)[:3].astype(float).tolist() == [0, 448, -448]


def test_int8_rounds_to_even_and_spans_127_both_ways():
    weight = placed(edges(np.int8, np.float32))
    with emulated():
        x = placed(np.ones_like(weight))
        result, _ = nr.rms_norm_quant(x, weight, dtype="int8", scale=1.0, eps=0.0)
    np.testing.assert_array_equal(result, np.nan_to_num(np.rint(weight).clip(-127, 127)))
