"""What `diagnose` says of particular mistakes, and of data that can't decide."""

import numpy as np
import pytest

from numbarope.testing import diagnose
from support.dumps import DTYPES, Norm, Rope, arranged, randn, weights

SHAPE = (1, 64, 4, 64)


def small(*shape, dtype="float32"):
    return randn(*shape, dtype=dtype, size=0.003)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [1.0, 1.2])
def test_position_zero_alone_is_inconclusive(dtype, scale):
    x = randn(2, 1, 4, 64, dtype=dtype)
    found = diagnose(x, Rope(32, scale=scale)(x), op="rope", layout="bshd")
    assert (found.verdict, found.interleaved, found.base) == ("inconclusive", None, None)
    assert "tokens" in found.advice[0]


def test_arguments_that_rule_out_the_right_op_are_pointed_out():
    x = randn(*SHAPE)
    y = Rope(64)(x)
    assert "If the op may not be rms_norm" in diagnose(x, y, op="rms_norm").advice[-1]
    weighted = diagnose(x, y, weight=np.ones(64))
    assert "Tried: rms_norm, rms_norm_rope." in weighted.findings[0]
    assert "leave out the weight" in weighted.advice[-1]


def test_one_token_shows_the_pairing_but_no_base_or_direction():
    x = randn(1, 1, 8, 64)
    found = diagnose(x, Rope(64, offset=500)(x), layout="bshd")
    assert (found.verdict, found.interleaved, found.dim) == ("inconclusive", False, 64)
    assert (found.base, found.offset, found.inverse, found.call) == (None,) * 4


@pytest.mark.parametrize(
    ("offset", "inverse"), [(-63, False), (0, True), (-63, True), (710, False)]
)
def test_direction_is_not_confused_with_a_negative_or_aliased_offset(offset, inverse):
    x = randn(*SHAPE, dtype="bfloat16")
    found = diagnose(x, Rope(64, offset=offset, inverse=inverse)(x), layout="bshd")
    assert (found.verdict, found.offset, found.inverse) == ("match", offset, inverse)


def test_pairs_too_slow_to_move_are_not_taken_for_pass_through():
    x = randn(1, 16, 2, 128, dtype="bfloat16")
    y = Rope(128, base=3.7e9, interleaved=True)(x)
    assert (y == x)[..., -8:].all()
    found = diagnose(x, y, layout="bshd")
    assert (found.verdict, found.interleaved) == ("inconclusive", True)
    assert (found.dim, found.base) == (None, None)


@pytest.mark.parametrize("heads", [4, 64])
def test_swapped_head_and_token_axes_are_named(heads):
    x = randn(1, 64, heads, 32)
    y = Rope(32)(x.swapaxes(1, 2)).swapaxes(1, 2)
    found = diagnose(x, y, op="rope", layout="bshd")
    assert (found.verdict, found.swapped_axes, found.layout) == ("match", True, "bhsd")
    assert "Head and token axes are swapped" in str(found)


@pytest.mark.parametrize("layout", ["bshd", "bhsd", "sbhd"])
def test_op_and_layout_are_found_and_stated_when_all_axes_are_equal(layout):
    x = randn(8, 8, 8, 32)
    found = diagnose(arranged(x, layout), arranged(Rope(32, offset=3)(x), layout))
    assert (found.verdict, found.op, found.layout, found.offset) == ("match", "rope", layout, 3)
    assert found.swapped_axes is None
    assert f"No layout was given. The data fits {layout}" in str(found)
    assert "No op was given" in str(found)


POSITIONS = {
    "left padded": np.maximum(np.arange(64) - np.array([[0], [9]]), 0),
    "packed": np.concatenate([np.arange(40), np.arange(24)]),
    "scattered": np.random.default_rng(0).integers(0, 131072, (2, 64)),
    "strided": np.arange(64) * 7,
    "far": 2**30 + np.arange(64),
}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", POSITIONS)
def test_given_positions_show_an_off_by_one(name, dtype):
    x = randn(2, 64, 4, 64, dtype=dtype)
    y = Rope(64, base=5e5, offset=1, float32_angles=name != "far")(x, POSITIONS[name])
    found = diagnose(x, y, layout="bshd", positions=POSITIONS[name])
    assert (found.verdict, found.base, found.offset) == ("match", 5e5, 1)


def test_positions_that_were_not_given_are_asked_for():
    x = randn(*SHAPE)
    found = diagnose(x, Rope(64)(x, POSITIONS["packed"]), layout="bshd")
    assert found.verdict == "unknown"
    assert "positions" in found.advice[0]


def test_sparse_positions_do_not_pass_off_aliased_frequencies():
    x, positions = randn(*SHAPE), POSITIONS["strided"]
    y = Rope(64, scaling="yarn")(x, positions)
    assert diagnose(x, y, layout="bshd", positions=positions).verdict == "inconclusive"


def test_each_sequence_may_have_its_own_offset():
    x = randn(3, 32, 4, 64, dtype="float16")
    y = Rope(64)(x, np.array([[0], [17], [4000]]) + np.arange(32))
    found = diagnose(x, y, op="rope", layout="bshd")
    assert (found.verdict, found.offset) == ("match", (0, 17, 4000))


def test_scaled_frequencies_are_described():
    x = randn(*SHAPE)
    found = diagnose(x, Rope(64, base=5e5, scaling="llama3")(x), layout="bshd")
    assert (found.verdict, found.base) == ("match", None)
    assert "Pairs 0 to 14 follow base 500000" in str(found)
    assert "1/8 of that base's frequency" in str(found)


def test_frequencies_cast_to_bfloat16_are_named():
    class Cast(Rope):
        inv_freq = Rope(64).inv_freq.astype(DTYPES["bfloat16"]).astype(np.float32)

    x = randn(*SHAPE, dtype="bfloat16")
    found = diagnose(x, Cast(64, offset=1000)(x), layout="bshd")
    assert (found.verdict, found.base, found.offset) == ("match", None, 1000)
    assert "rounded to bfloat16" in str(found)


def test_bfloat16_widened_for_saving_is_recognised():
    x = randn(*SHAPE, dtype="bfloat16")
    found = diagnose(x.astype(np.float32), Rope(64)(x).astype(np.float32), layout="bshd")
    assert (found.verdict, found.dtype, found.base) == ("match", "bfloat16", 1e4)


@pytest.mark.parametrize("fault", [0.25, np.nan, np.inf])
def test_one_wrong_element_outside_the_sample_is_no_match(fault):
    x = randn(1, 1500, 4, 64)
    y = Rope(64)(x)
    y[0, 1001, 2, 5] += fault
    found = diagnose(x, y, op="rope", layout="bshd")
    assert (found.verdict, found.call) == ("unknown", None)
    assert "not 1 of 384000 elements" in str(found)


def test_nan_in_the_input_does_not_hide_the_convention():
    x = randn(*SHAPE)
    x[0, 7, 1, 3] = np.nan
    assert diagnose(x, Rope(64)(x), layout="bshd").verdict == "match"


def flip_one_sign(x):
    y = Rope(64)(x)
    y[..., :32] = Rope(64, inverse=True)(x)[..., :32]
    return y


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "fault",
    [
        flip_one_sign,
        lambda x: randn(*x.shape, seed=1).astype(x.dtype),
        lambda x: np.full_like(x, np.nan),
        np.zeros_like,
        lambda x: Rope(64)(x)[..., ::-1],
    ],
)
def test_what_no_convention_gives_is_unknown(fault, dtype):
    x = randn(*SHAPE, dtype=dtype)
    found = diagnose(x, fault(x), layout="bshd")
    assert (found.verdict, found.call) == ("unknown", None)


def test_float32_angles_at_ten_million_are_not_called_scaled_frequencies():
    x = randn(1, 64, 4, 128, dtype="bfloat16")
    found = diagnose(x, Rope(128, base=5e5, offset=10**7)(x), op="rope", layout="bshd")
    assert (found.verdict, found.inv_freq) == ("inconclusive", None)


def test_float32_angles_at_ten_million_match_where_one_base_still_fits():
    x = randn(*SHAPE, dtype="bfloat16")
    found = diagnose(x, Rope(64, offset=10**7)(x), op="rope", layout="bshd")
    assert (found.verdict, found.base, found.offset) == ("match", 10000, 10**7)


def test_hidden_states_too_many_to_be_one_tokens_heads_are_all_checked():
    x, weight = small(1, 100, 1024), weights(1024)
    y = Norm()(x, weight)
    assert diagnose(x, y, op="rms_norm", weight=weight).verdict == "match"
    y[0, -1, -1] *= 2
    assert diagnose(x, y, op="rms_norm", weight=weight).verdict != "match"


def test_a_fractional_offset_is_no_match():
    x = randn(*SHAPE, dtype="bfloat16")
    found = diagnose(x, Rope(64, offset=7.5)(x), op="rope", layout="bshd")
    assert (found.verdict, found.offset) == ("inconclusive", None)


@pytest.mark.parametrize("op", ["rope", "rms_norm", "rms_norm_rope"])
def test_zeros_are_inconclusive(op):
    x = np.zeros(SHAPE, np.float32)
    assert diagnose(x, x, op=op).verdict == "inconclusive"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("value", "offset"), [(1, 0.0), (0, 1.0), (1, 1.0)])
def test_weights_that_are_all_alike_are_inconclusive(dtype, value, offset):
    x, weight = small(*SHAPE, dtype=dtype), np.full(64, value, DTYPES[dtype])
    found = diagnose(x, Norm(weight_offset=offset)(x, weight), op="rms_norm", weight=weight)
    assert (found.verdict, found.round_before_weight) == ("inconclusive", None)
    assert "varied weights" in found.advice[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_eps_is_not_reported_from_rows_too_large_to_show_it(dtype):
    x, weight = randn(*SHAPE, dtype=dtype, size=30), weights(64, dtype=dtype)
    found = diagnose(x, Norm(eps=1e-5, weight_offset=1.0)(x, weight), weight=weight)
    assert (found.verdict, found.eps, found.weight_offset) == ("inconclusive", None, 1.0)
    assert found.eps_range[0] <= 1e-5 <= found.eps_range[1]


@pytest.mark.parametrize("dtype", DTYPES)
def test_eps_shows_in_the_last_bits_of_ordinary_rows(dtype):
    x, weight = randn(*SHAPE, dtype=dtype), weights(64, dtype=dtype)
    found = diagnose(x, Norm(eps=1e-5)(x, weight), weight=weight)
    assert (found.verdict, found.eps) == ("match", 1e-5)


def test_float32_has_no_rounding_order():
    x, weight = small(*SHAPE), weights(64)
    found = diagnose(x, Norm(round_before_weight=True)(x, weight), weight=weight)
    assert (found.verdict, found.round_before_weight) == ("match", None)


def test_a_float32_result_of_bfloat16_input_shows_the_early_rounding():
    x, weight = small(*SHAPE, dtype="bfloat16"), weights(64)
    found = diagnose(x, Norm(round_before_weight=True).unrounded(x, weight), weight=weight)
    assert (found.verdict, found.round_before_weight) == ("match", True)


def test_a_norm_that_rounds_every_step_is_recognised():
    x, weight = randn(*SHAPE, dtype="float16", size=0.1), weights(64, dtype="float16")
    y = x / np.sqrt((x * x).mean(-1, keepdims=True) + np.float16(1e-3)) * weight
    found = diagnose(x, y, weight=weight)
    assert (found.verdict, found.round_before_weight, found.eps) == ("match", True, 1e-3)


def test_a_forgotten_weight_is_named():
    x = small(*SHAPE)
    found = diagnose(x, Norm()(x, None), weight=weights(64))
    assert (found.verdict, found.weight_applied) == ("match", False)


def test_a_weight_that_was_not_given_is_asked_for():
    x = small(*SHAPE)
    found = diagnose(x, Norm()(x, weights(64)), op="rms_norm")
    assert (found.verdict, found.advice) == ("inconclusive", ("Give the norm's weight.",))


def test_rows_with_no_mean_do_not_show_whether_it_is_subtracted():
    half, weight = small(64, 32), weights(64)
    x = np.concatenate([half, -half], axis=1)
    found = diagnose(x, Norm()(x, weight), weight=weight)
    assert (found.verdict, found.subtracts_mean) == ("inconclusive", None)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "root", [lambda total: np.sqrt(total / 63), lambda total: np.sqrt(total / 64) + 1e-2]
)
def test_another_formula_is_not_mistaken_for_a_large_eps(root, dtype):
    x = randn(*SHAPE, dtype=dtype)
    wide = x.astype(np.float32)
    y = (wide / root((wide * wide).sum(-1, keepdims=True))).astype(x.dtype)
    assert diagnose(x, y, op="rms_norm").verdict == "unknown"


X = randn(1, 8, 2, 16)


@pytest.mark.parametrize(
    ("y", "options", "error", "message"),
    [
        (X[:, :4], {}, ValueError, r"output is \(1, 4, 2, 16\); expected the input's shape"),
        (X.swapaxes(1, 2), {"op": "rms_norm"}, ValueError, "expected the input's shape"),
        (X[:0], {}, ValueError, "at least one row"),
        (X.astype(np.int32), {}, TypeError, "output has dtype int32"),
        (X, {"op": "layer_norm"}, ValueError, "expected one of rope, rms_norm"),
        (X, {"layout": "shd"}, ValueError, "expected bshd or bhsd or sbhd"),
        (X, {"weight": weights(5)}, ValueError, r"weight is \(5,\)"),
        (X, {"weight": np.full(16, np.nan)}, ValueError, "weight holds NaN"),
        (X, {"weight": weights(16), "op": "rope"}, ValueError, "Is the op rms_norm_rope"),
        (X, {"positions": [0, 1], "layout": "bshd"}, ValueError, r"positions are \(2,\)"),
        (X, {"positions": np.ones(8)}, TypeError, "expected integers"),
        (X, {"positions": np.zeros((9, 1, 8), int)}, ValueError, "does not fit the input"),
        (X, {"positions": np.zeros((1, 3, 1, 8), int)}, ValueError, "one more axis in front"),
        (X, {"layer_type": "full_attention"}, ValueError, "without a config"),
    ],
)
def test_bad_arguments_are_refused(y, options, error, message):
    with pytest.raises(error, match=message):
        diagnose(X, y, **options)
