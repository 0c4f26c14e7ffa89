"""The keywords for particular models and formats: known values, and bad combinations."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e8m0fnu

import numbarope as nr
from support.every_op import assert_same_bits, noise
from support.refusals import assert_refused, cases, zeros

ROTARY = nr.Rotary(128)
MXFP8 = dict(dtype="float8_e4m3fn", group_size=32, scale_dtype=float8_e8m0fnu)


def test_a_sandwich_norm_has_the_bits_of_its_two_calls(backend):
    (x, residual), (weight, x_weight) = noise((2, 19, 128), bfloat16), noise((2, 128), bfloat16)
    expected = nr.add_rms_norm(nr.rms_norm(x, x_weight), residual, weight)
    nr.add_rms_norm(x, residual, weight, x_norm=True, x_weight=x_weight, out=(x, residual))
    assert_same_bits(x, expected[0])
    assert_same_bits(residual, expected[1])


@pytest.mark.parametrize("grouped", ["weight", "x_weight"])
def test_either_weight_of_a_sandwich_norm_may_have_groups(backend, grouped):
    x, residual = noise((2, 19, 3, 128), bfloat16)
    weights = dict.fromkeys(["weight", "x_weight"], noise(128, bfloat16))
    weights[grouped] = noise((3, 128), bfloat16)
    expected, _ = nr.add_rms_norm(nr.rms_norm(x, weights["x_weight"]), residual, weights["weight"])
    assert_same_bits(nr.add_rms_norm(x, residual, x_norm=True, **weights)[0], expected)


def test_the_scaled_sum_is_rounded_once(ops):
    x, residual = np.full((2, 1, 128), [[[1 + 2**-12]], [[-1 - 2**-11]]], np.float32)
    _, summed = ops.add_rms_norm(x, residual, x_scale=1 + 2**-12)
    assert (summed == 2**-24).all()


def test_a_sigmoid_gate_keeps_its_limits_and_its_nan(ops):
    gate = np.zeros((1, 128), np.float32)
    gate[0, :4] = -np.inf, np.inf, np.nan, np.log(3)
    result = ops.gated_rms_norm(np.ones_like(gate), gate, noise(128) * 0 + 4, activation="sigmoid")
    np.testing.assert_allclose(result[0, :5], [0, 4, np.nan, 3, 2], rtol=1e-5)


def test_a_power_of_two_scale_is_the_least_that_is_not_below_the_plain_one(ops):
    x, weight = np.ones((3, 128), np.float32), np.repeat(np.float32([0, 440, 450, np.inf]), 32)
    x[1, 5] = np.nan
    y, scales = ops.rms_norm_quant(x, weight, **MXFP8)
    expected = [2.0**-126, 1, 2, np.nan]
    np.testing.assert_array_equal(scales.astype(np.float64), [expected, [np.nan] * 4, expected])
    values = y[0, ::32].astype(float8_e4m3fn).astype(np.float64)
    np.testing.assert_array_equal(values, [0, 448, 224, np.nan])


def test_heads_share_one_mean_square_and_have_their_own_weights(ops):
    x = np.repeat(np.float32([[[1], [7]]]), 128, axis=-1)
    weight = np.repeat(np.float32([10, 1]), 128)
    result = ops.rms_norm_rope(x, weight, ROTARY, layout="shd", across_heads=True, eps=0)
    np.testing.assert_allclose(result[0, :, 5], [2, 1.4], rtol=1e-6)


def test_storage_and_batch_do_not_change_a_token_whose_heads_share_a_norm(backend):
    def fused(x, layout="shd", **options):
        return nr.rms_norm_rope(x, weight, ROTARY, layout=layout, across_heads=True, **options)

    x, weight = noise((19, 2, 128)), noise(256)
    expected, heads_first = fused(x), np.ascontiguousarray(x.swapaxes(0, 1))
    assert_same_bits(fused(heads_first, "hsd", out_layout="shd"), expected)
    assert_same_bits(fused(x[7:8], offset=7), expected[7:8])
    assert_same_bits(fused(x, out=x), expected)
    assert fused(x[:0]).shape == (0, 2, 128)


def test_q_is_scaled_and_stored_as_k_is(backend):
    q, cache = noise((3, 2, 128)) * 300, np.zeros((1, 3, 2, 128), float8_e4m3fn)
    scales, places = np.float32([0.5, 3]), np.arange(3)
    options = dict(positions=places, k_scale=scales, q_scale=scales, q_dtype=float8_e4m3fn)
    result = nr.qkv_rope_to_cache((q, q, None), cache, None, places, ROTARY, **options)
    assert_same_bits(result, cache[0])
    assert result.astype(np.float32).max() == 448


@pytest.mark.parametrize("op", ["add_rms_norm", "add_rms_norm_quant"])
@cases(
    (ValueError, "x_weight was given with x_norm=False", dict(x_weight=zeros(128))),
    (ValueError, "x_weight is (64,)", dict(x_norm=True, x_weight=zeros(64))),
    (TypeError, "x_norm is 'yes'", dict(x_norm="yes")),
    (ValueError, "x_scale is inf", dict(x_scale=np.inf)),
    (TypeError, "x_scale is an ndarray; expected a float", dict(x_scale=zeros(1))),
)
def test_the_norm_and_scale_on_x_are_checked(op, error, message, changes):
    assert_refused(op, error, message, changes)


@pytest.mark.parametrize("activation", ["gelu", None, ["silu"]], ids=str)
def test_the_activation_is_checked(activation):
    assert_refused("gated_rms_norm", ValueError, '"silu" or "sigmoid"', dict(activation=activation))


@cases(
    (TypeError, "scale_dtype is 'float16'", dict(scale_dtype=np.float16)),
    (TypeError, "out[1] has dtype float32", dict(scale_dtype="float8_e8m0fnu")),
    (ValueError, "scale was given with scale_dtype", dict(scale_dtype="float8_e8m0fnu", scale=1.0)),
)
def test_the_scales_dtype_is_checked(error, message, changes):
    assert_refused("rms_norm_quant", error, message, changes)


def test_a_norm_across_heads_needs_a_weight_for_them_all():
    assert_refused("rms_norm_rope", ValueError, "channel of all the heads", dict(across_heads=True))
    with pytest.raises(ValueError, match="at most 65536 channels"):
        nr.rms_norm_rope(zeros(1, 513, 128), None, ROTARY, layout="shd", across_heads=True)


@cases(
    (ValueError, "norm=False", dict(across_heads=True, norm=False, q_weight=None, k_weight=None)),
    (TypeError, "q_dtype is 'int8'", dict(q_dtype="int8")),
    (TypeError, "out has dtype float32; expected float8_e5m2", dict(q_dtype="float8_e5m2")),
    (ValueError, "q_scale is (7,)", dict(q_scale=zeros(7))),
    (ValueError, "q_scale is 0.0", dict(q_scale=0.0)),
)
def test_the_options_for_q_are_checked(error, message, changes):
    assert_refused("qkv_rope_to_cache", error, message, changes)
