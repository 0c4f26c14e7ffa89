"""Outputs, pairs and caches that do not fit, or that overlap, are refused unwritten."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import numbarope as nr
from support.every_op import noise
from support.refusals import TABLE, assert_refused, cases, read_only, zeros


@pytest.mark.parametrize("op", ["rms_norm", "rope", "rms_norm_rope"])
@cases(
    (TypeError, "x is…None", dict(x=None)),
    (TypeError, "out has dtype float64; expected float32", dict(out=np.zeros((2, 3, 4, 128)))),
    (ValueError, "out is (6, 4, 128); expected (2, 3, 4, 128)", dict(out=zeros(6, 4, 128))),
    (ValueError, "out is read-only", lambda out, **_: dict(out=read_only(out))),
    (ValueError, "out is read-only", lambda x, **_: dict(out=read_only(x))),
    (ValueError, "out overlaps x", lambda x, **_: dict(out=x[::-1])),
    (ValueError, "out overlaps x", lambda x, **_: dict(out=x[..., ::-1])),
    (ValueError, "out overlaps x", lambda x, **_: dict(x=x[:, :2], out=x[:, 1:])),
    (ValueError, "out overlaps x", lambda x, **_: dict(x=x[:, :, :3], out=x.swapaxes(1, 2)[:, :3])),
    (ValueError, "out overlaps x", lambda x, **_: dict(x=np.broadcast_to(x[0], x.shape), out=x)),
    (
        ValueError,
        "may overlap itself",
        lambda out, **_: dict(out=as_strided(out, strides=(0, *out.strides[1:]))),
    ),
    (
        ValueError,
        "may overlap itself",
        lambda out, **_: dict(out=as_strided(out, strides=(*out.strides[:2], 508, 4))),
    ),
)
def test_out_is_checked(op, error, message, changes):
    assert_refused(op, error, message, changes)


def _sharing(view, dtype, shape):
    return view.reshape(-1).view(dtype)[: np.prod(shape, dtype=int)].reshape(shape)


@cases(
    (ValueError, "out overlaps weight", lambda out, **_: dict(weight=out[1, 2, 3])),
    (ValueError, "out overlaps weight", lambda x, **_: dict(weight=x[0, 0, 0], out=x)),
    (ValueError, "out overlaps positions", lambda out, **_: dict(positions=_sharing(out, "i4", 3))),
    (ValueError, "out overlaps offset", lambda out, **_: dict(offset=_sharing(out, "i8", ()))),
    (
        ValueError,
        "out overlaps sin",
        lambda out, **_: dict(
            rotary=nr.Rotary.from_tables(TABLE, _sharing(out, "f4", (8, 64)), dim=128)
        ),
    ),
)
def test_out_may_not_overlap_any_other_input(error, message, changes):
    assert_refused("rms_norm_rope", error, message, changes)


@pytest.mark.parametrize("op", ["rope", "rms_norm_rope", "transpose_heads"])
def test_a_square_transpose_onto_its_own_input_is_refused(op):
    x = noise((2, 3, 3, 128))
    assert_refused(op, ValueError, "out overlaps x", dict(x=x, out=x, out_layout="bhsd"))


@pytest.mark.parametrize("op", ["rope_qk", "rms_norm_rope_qk"])
@cases(
    (TypeError, "k has dtype float16; expected float32", lambda k, **_: dict(k=k.astype("f2"))),
    (TypeError, "k is…None", dict(k=None)),
    (ValueError, "differ only in their number of heads", dict(k=zeros(2, 4, 1, 128))),
    (ValueError, "differ only in their number of heads", dict(k=zeros(1, 3, 1, 128))),
    (ValueError, "differ only in their number of heads", dict(k=zeros(2, 3, 1, 64))),
    (TypeError, "expected a pair", lambda q, **_: dict(out=q)),
    (ValueError, "out has 1 entries", lambda q, **_: dict(out=(q,))),
    (ValueError, "out[1] is read-only", lambda q, k, **_: dict(out=(q, read_only(k)))),
    (ValueError, "out[1] overlaps out[0]", lambda out, **_: dict(out=(out[0], out[0][:, :, 3:]))),
    (ValueError, "out[0] overlaps k", lambda q, **_: dict(k=q, out=(q, q))),
    (ValueError, "out[0] overlaps k", lambda q, **_: dict(k=q[:, :, 3:], out=(q, None))),
    (ValueError, "out[0] overlaps k", lambda q, out, **_: dict(k=out[0], out=(out[0], q))),
)
def test_q_and_k_are_checked_together(op, error, message, changes):
    assert_refused(op, error, message, changes)


@cases(
    (TypeError, "residual has dtype float64", lambda x, **_: dict(residual=x.astype("f8"))),
    (ValueError, "residual is (128,); expected (2, 3, 4, 128)", dict(residual=zeros(128))),
    (ValueError, "out[0] overlaps residual", lambda x, residual, **_: dict(out=(residual, x))),
    (ValueError, "out[1] overlaps x", lambda x, **_: dict(out=(None, x))),
    (ValueError, "out[1] overlaps out[0]", lambda out, **_: dict(out=(out[0], out[0]))),
)
def test_the_residual_is_checked(error, message, changes):
    assert_refused("add_rms_norm", error, message, changes)


@cases(
    (ValueError, "qkv is (3, 500); expected", dict(qkv=zeros(3, 500))),
    (ValueError, "qkv is (3, 128)…kv_heads=1", dict(qkv=zeros(3, 128))),
    (ValueError, "qkv is (3, 4, 128)", dict(qkv=zeros(3, 4, 128))),
    (
        ValueError,
        "v_cache is (2, 3, 1, 128); expected one shape",
        dict(v_cache=zeros(2, 3, 1, 128)),
    ),
    (ValueError, "k_cache is (8, 128)", dict(k_cache=zeros(8, 128), v_cache=zeros(8, 128))),
    (TypeError, "v_cache has dtype int8", dict(v_cache=zeros(2, 4, 1, 128, dtype="i1"))),
    (TypeError, "k_cache is…None", dict(k_cache=None)),
    (ValueError, "v_cache is read-only", lambda v_cache, **_: dict(v_cache=read_only(v_cache))),
    (ValueError, "v_cache overlaps k_cache", lambda k_cache, **_: dict(v_cache=k_cache)),
    (ValueError, "k_cache overlaps qkv", lambda k_cache, **_: _qkv_inside(k_cache)),
    (ValueError, "out overlaps qkv", lambda qkv, **_: dict(out=qkv.reshape(3, 4, 128)[:, 1:3])),
    (ValueError, "out overlaps qkv", lambda qkv, **_: dict(out=qkv.reshape(3, 4, 128)[:, 2:])),
    (ValueError, "slot_mapping is (2,); expected (3,)", dict(slot_mapping=[0, 1])),
    (TypeError, "slot_mapping is…None", dict(slot_mapping=None)),
    (TypeError, "positions is None", dict(positions=None)),
    (ValueError, "positions has 2 entries, but qkv has 3 tokens", dict(positions=[0, 1])),
    (ValueError, "q_weight was given with norm=False", dict(norm=False)),
    (ValueError, "k_weight was given", dict(norm=False, q_weight=None, k_weight=zeros(128))),
    (TypeError, "norm is None", dict(norm=None)),
)
def test_the_paged_cache_is_checked(error, message, changes):
    assert_refused("qkv_rope_to_cache", error, message, changes)


def _qkv_inside(cache):
    return dict(qkv=np.broadcast_to(cache.ravel()[:512], (3, 512)))
