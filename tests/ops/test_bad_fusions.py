"""Bad input to the gated and quantised norms, and to the general cache write."""

import numpy as np
import pytest
import torch
from ml_dtypes import float8_e4m3fn

import numbarope as nr
from support.every_op import assert_same_bits, noise
from support.refusals import assert_refused, cases, read_only, zeros

SHAPE = (2, 3, 4, 128)


def parts(**changes):
    """The packed call's Q, K and V as separate arrays."""
    given = dict(q=noise((3, 2, 128)), k=noise((3, 1, 128)), v=noise((3, 1, 128))) | changes
    return dict(qkv=tuple(given.values()))


@cases(
    (ValueError, "gate is (2, 3, 4, 64); expected (2, 3, 4, 128)", dict(gate=zeros(2, 3, 4, 64))),
    (TypeError, "gate has dtype float16", dict(gate=zeros(*SHAPE, dtype="f2"))),
    (TypeError, "gate is None", dict(gate=None)),
    (TypeError, "gate_first is 'yes'", dict(gate_first="yes")),
    (ValueError, "out overlaps gate", lambda gate, **_: dict(out=gate)),
    (ValueError, "weight is (3, 128)…(4, 128)", dict(weight=zeros(3, 128))),
    (ValueError, "weight is (3, 4, 128)", dict(weight=zeros(3, 4, 128))),
)
def test_the_gated_norm_is_checked(error, message, changes):
    assert_refused("gated_rms_norm", error, message, changes)


@pytest.mark.parametrize("op", ["rms_norm_quant", "add_rms_norm_quant"])
@cases(
    (TypeError, "dtype is 'float16'; expected one of float8_e4m3fn", dict(dtype=np.float16)),
    (TypeError, "dtype is None", dict(dtype=None)),
    (TypeError, "out[0] has dtype int8; expected float8_e5m2", dict(dtype="float8_e5m2")),
    (ValueError, "out[1] is (2, 3, 4, 1); expected (2, 3, 4, 4)", dict(group_size=32)),
    *[(ValueError, f"group_size is {n}", dict(group_size=n)) for n in (0, 16, 48, 256, 32.5)],
    (TypeError, "group_size is '32'", dict(group_size="32")),
    (ValueError, "out[1] was given with scale", dict(scale=0.5)),
    (ValueError, "scale and group_size were both", dict(scale=0.5, group_size=32, out=None)),
    *[
        (ValueError, f"scale is {scale}", dict(scale=scale, out=None))
        for scale in (0.0, -1.0, np.inf, np.nan, 1e-60)
    ],
    (TypeError, "scale is True", dict(scale=True, out=None)),
    (TypeError, "scale has dtype float64", dict(scale=np.ones(1), out=None)),
    (ValueError, "scale is (2,); expected one element", dict(scale=zeros(2), out=None)),
    (ValueError, "out has 1 entries", dict(out=(None,))),
    (
        ValueError,
        "out[1] is read-only",
        lambda out, **_: dict(out=(None, read_only(out[1]), *out[2:])),
    ),
    (
        ValueError,
        "out[0] overlaps x",
        lambda x, out, **_: dict(out=(x.view(np.int8)[..., :128], *out[1:])),
    ),
)
def test_the_quantised_norms_are_checked(op, error, message, changes):
    assert_refused(op, error, message, changes)


@pytest.mark.parametrize("op", ["add_rms_norm", "add_rms_norm_quant"])
def test_only_a_float32_residual_may_differ_from_16_bit_data(op):
    assert_refused(op, TypeError, "residual has dtype float64", dict(residual=np.zeros(SHAPE)))
    half = dict(x=zeros(*SHAPE, dtype="f2"), residual=np.zeros(SHAPE), out=None)
    assert_refused(op, TypeError, "residual has dtype float64; expected float16", half)


@cases(
    (ValueError, "qkv has 2 entries", dict(qkv=(zeros(3, 2, 128),) * 2)),
    (ValueError, "q is (3, 256); expected (tokens, q_heads, 128)", parts(q=zeros(3, 256))),
    (ValueError, "k is (2, 1, 128); expected (3, 1, 128)", parts(k=zeros(2, 1, 128))),
    (ValueError, "v is (3, 1, 64); expected (3, 1, 128)", parts(v=zeros(3, 1, 64))),
    (TypeError, "v has dtype float16", parts(v=zeros(3, 1, 128, dtype="f2"))),
    (TypeError, "k is None", parts(k=None)),
    (TypeError, "v is None but v_cache is not", parts(v=None)),
    (TypeError, "v_cache is None but v is not", parts() | dict(v_cache=None)),
    (ValueError, "there is no V", parts(v=None) | dict(v_cache=None, v_norm=True)),
    (TypeError, "v_cache is None, but packed", dict(v_cache=None)),
    (ValueError, "For a V of its own size", dict(v_cache=zeros(2, 4, 1, 64))),
    (ValueError, "v_weight was given with v_norm=False", dict(v_weight=zeros(128))),
    (ValueError, "v_weight is (64,)", dict(v_weight=zeros(64), v_norm=True)),
    (ValueError, "k_scale is 0.0", dict(k_scale=0)),
    (ValueError, "v_scale is (2,)", dict(v_scale=zeros(2))),
    (TypeError, "k_scale has dtype float16", dict(k_scale=zeros(1, dtype="f2"))),
    (TypeError, "k_scale is a list", dict(k_scale=[1.0])),
    (TypeError, "positions is None", dict(positions=None)),
    (
        TypeError,
        "k_cache has dtype uint8…k_cache.view(",
        dict(k_cache=zeros(2, 4, 1, 128, dtype="B")),
    ),
    (ValueError, "slot_mapping is (2,)…slice qkv and positions", dict(slot_mapping=[0, 1])),
    (ValueError, "out overlaps k", lambda out, **_: parts(k=out[:, :1])),
)
def test_the_general_cache_write_is_checked(error, message, changes):
    assert_refused("qkv_rope_to_cache", error, message, changes)


@pytest.mark.parametrize(("shape", "helps"), [((2, 1, 4, 128), True), ((2, 8, 4, 128), False)])
@pytest.mark.parametrize("qkv", [noise((3, 512)), parts()["qkv"]], ids=["packed", "parts"])
def test_a_transpose_is_advised_only_where_it_would_help(qkv, shape, helps):
    with pytest.raises(ValueError, match="expected") as caught:
        nr.qkv_rope_to_cache(qkv, zeros(*shape), zeros(*shape), [0, 1, 2], None)
    assert ("transposed" in str(caught.value)) == helps


@pytest.mark.parametrize("dtype", [float8_e4m3fn, np.dtype(float8_e4m3fn), torch.float8_e4m3fn])
def test_a_dtype_may_have_any_librarys_name(dtype):
    x = noise((2, 128))
    found, expected = (nr.rms_norm_quant(x, dtype=each)[0] for each in (dtype, "float8_e4m3fn"))
    assert_same_bits(found, expected)


@pytest.mark.parametrize("scale", [2, 0.5, np.float32(0.5), np.full((), 0.5, "f"), zeros(1, 1) + 1])
def test_a_given_scale_is_returned_as_it_was_given(scale):
    assert nr.rms_norm_quant(noise((2, 128)), dtype="int8", scale=scale)[1] is scale


def test_a_quantised_norm_says_that_it_has_no_gradient():
    with pytest.raises(ValueError, match="no gradient"):
        nr.rms_norm_quant(torch.ones(2, 128, requires_grad=True), dtype="int8")
