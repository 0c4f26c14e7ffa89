"""Faults that other kernels have shipped, each with a small input whose result is known."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import numbarope as nr
from support.every_op import FUSED_OPS, NORM_OPS, ROPE_OPS, ROTATING_OPS, as_heads, through

HALF = [-1.984111, 1.959901, 2.462378, 4.019800]
INTERLEAVED = [-1.142640, 1.922076, 2.959851, 4.029800]


def assert_heads(result, *rows, atol=1e-6):
    """Every head of each token holds that token's row."""
    expected = np.broadcast_to(np.array(rows)[:, None], result.shape)
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=0, atol=atol)


def rotary_from(source, dim, rows=4, **pairing):
    """The same angles, with base 10000, from one of the constructors."""
    inv_freq = 1e4 ** -(np.arange(0, dim, 2) / dim)
    if source == "base":
        return nr.Rotary(dim, **pairing)
    if source == "inv_freq":
        return nr.Rotary.from_inv_freq(inv_freq, **pairing)
    table = np.exp(1j * np.arange(rows)[:, None] * inv_freq).astype(np.complex64)
    if source == "complex":
        return nr.Rotary.from_complex(table)
    return nr.Rotary.from_tables(table.real, table.imag, dim=dim, **pairing)


@pytest.mark.parametrize("op", ROTATING_OPS)
@pytest.mark.parametrize(
    ("source", "interleaved"),
    [(source, False) for source in ("base", "inv_freq", "tables")]
    + [(source, True) for source in ("base", "inv_freq", "tables", "complex")],
)
def test_every_path_follows_the_pairing(ops, op, source, interleaved):
    rotary = rotary_from(source, 4, interleaved=interleaved)
    result = through(op, as_heads([1, 2, 3, 4]), rotary, ops=ops, positions=[1], eps=0.0)
    rms = np.sqrt(7.5) if op in FUSED_OPS else 1
    assert_heads(result, np.array(INTERLEAVED if interleaved else HALF) / rms)


def test_inverse_rotates_back(ops):
    x, place = as_heads(HALF), dict(layout="shd", offset=1, inverse=True)
    for result in (ops.rope(x, nr.Rotary(4), **place), *ops.rope_qk(x, x, nr.Rotary(4), **place)):
        assert_heads(result, [1, 2, 3, 4], atol=2e-6)


@pytest.mark.parametrize("op", FUSED_OPS)
def test_the_tail_is_normalised_and_not_rotated(ops, op):
    result = through(op, as_heads(range(1, 9)), nr.Rotary(4), ops=ops, positions=[1], eps=0.0)
    expected = [-0.392912, 0.388118, 0.487623, 0.796039, 0.990148, 1.188177, 1.386207, 1.584236]
    assert_heads(result, expected)


@pytest.mark.parametrize("op", ROPE_OPS)
@pytest.mark.parametrize("start", [2, -6])
def test_channels_on_both_sides_pass_through(ops, op, start):
    x = as_heads([5, 6, 1, 2, 3, 4, 7, 8])
    result = through(op, x, nr.Rotary(4, start=start), ops=ops, positions=[1])
    assert_heads(result, [5, 6, *HALF, 7, 8])


@pytest.mark.parametrize("op", ROTATING_OPS)
@pytest.mark.parametrize("source", ["base", "tables"])
@pytest.mark.parametrize(
    ("cycle", "each_pair"), [(False, [1, 1, 1, 1, 2, 2, 3, 3]), (True, [1, 2, 3, 1, 2, 3, 1, 1])]
)
def test_each_pair_follows_its_own_axis(ops, op, source, cycle, each_pair):
    rotary = rotary_from(source, 16, sections=(4, 2, 2), cycle_sections=cycle)
    x = as_heads([1] * 8 + [0] * 8)
    result = through(op, x, rotary, ops=ops, positions=[[1], [2], [3]], eps=0.5)
    angles = each_pair * 1e4 ** -(np.arange(8) / 8)
    assert_heads(result, [*np.cos(angles), *np.sin(angles)])


@pytest.mark.parametrize("op", NORM_OPS)
def test_squares_do_not_overflow_float16(ops, op):
    result = through(op, as_heads([60000, -60000], dtype=np.float16), nr.Rotary(2), ops=ops)
    assert_heads(result, [1, -1])


@pytest.mark.parametrize("op", ROTATING_OPS)
def test_a_far_position_has_its_exact_angle(ops, op):
    x, expected = np.zeros((2, 128))
    x[1], expected[[1, 65]] = 1, (-0.978271, -0.207331)
    result = through(op, as_heads(x), nr.Rotary(128), ops=ops, positions=[131071], eps=127 / 128)
    assert_heads(result, expected)


@pytest.mark.parametrize("op", NORM_OPS)
def test_one_plus_weight_is_not_rounded_early(ops, op):
    x, weight = as_heads([3, 4], dtype=bfloat16), np.full(2, 2**-8, bfloat16)
    result = through(op, x, nr.Rotary(2), weight, ops=ops, weight_offset=1, eps=0)
    assert_heads(result.astype(bfloat16), [0.851562, 1.132812])


@pytest.mark.parametrize("op", NORM_OPS)
def test_no_weight_is_a_gain_of_one_whatever_the_offset(ops, op):
    result = through(op, as_heads([3, 4]), nr.Rotary(2), ops=ops, weight_offset=1, eps=0)
    assert_heads(result, [0.848528, 1.131371])


@pytest.mark.parametrize("op", NORM_OPS)
@pytest.mark.parametrize(("early", "expected"), [(False, 1.78125), (True, 1.7890625)])
def test_round_before_weight_rounds_the_normalised_value(ops, op, early, expected):
    """1.131371 rounds to 1.132812, and the gain puts those on two sides of a tie."""
    x, weight = as_heads([3, 4], dtype=bfloat16), np.array([0, 1.5764], np.float32)
    result = through(op, x, nr.Rotary(2), weight, ops=ops, round_before_weight=early, eps=0)
    assert_heads(result.astype(bfloat16), [0, expected])


@pytest.mark.parametrize("op", NORM_OPS)
def test_nan_and_infinity_spread_through_their_own_row_only(ops, op):
    x = as_heads([1, np.nan], [3, 4], [1, np.inf])
    result = through(op, x, nr.Rotary(2), ops=ops, positions=[0, 0, 0], eps=0)
    # A rotation mixes the NaN into its partner.
    last = [np.nan if op in FUSED_OPS else 0, np.nan]
    assert_heads(result, [np.nan, np.nan], [0.848528, 1.131371], last)


@pytest.mark.parametrize("op", ROPE_OPS)
def test_nan_and_infinity_stay_in_their_pair(ops, op):
    x = as_heads([1, np.nan, 3, 4], [np.inf, 2, 3, 4])
    result = through(op, x, nr.Rotary(4), ops=ops, positions=[1, 1])
    assert_heads(result, [HALF[0], np.nan, HALF[2], np.nan], [np.inf, HALF[1], np.inf, HALF[3]])


@pytest.mark.parametrize("op", NORM_OPS)
def test_a_row_of_zeros_is_nan_only_without_eps(ops, op):
    assert_heads(through(op, as_heads([0, 0]), nr.Rotary(2), ops=ops), [0, 0])
    assert_heads(through(op, as_heads([0, 0]), nr.Rotary(2), ops=ops, eps=0), [np.nan, np.nan])


def test_the_norm_sees_the_sum_rounded_to_the_dtype(ops):
    """257 and 255.5 both round to 256. Unrounded, the second channel would fall below 1."""
    x, residual = np.array([[256, 256], [1, -0.5]], bfloat16)
    normalized, summed = ops.add_rms_norm(x, residual, eps=0)
    assert (summed.tolist(), normalized.tolist()) == ([256, 256], [1, 1])


def test_scale_multiplies_cos_and_sin(ops):
    rotary = nr.Rotary.from_inv_freq([1, 0.01], scale=0.5, start=2)
    result = ops.rope(as_heads([5, 6, 1, 2, 3, 4, 7, 8]), rotary, layout="shd", offset=1)
    assert_heads(result, [5, 6, *np.array(HALF) / 2, 7, 8])


def test_a_position_is_the_offset_plus_its_entry(ops):
    x = np.tile(np.float32([1, 0]), (2, 3, 1, 1))
    rows = np.array([[4, 0, 9], [1, 1, -5]])
    for place, expected in [
        (dict(), [[0, 1, 2]]),
        (dict(offset=np.int16(7)), [[7, 8, 9]]),
        (dict(offset=np.array(7, np.uint32)), [[7, 8, 9]]),
        (dict(offset=[-7]), [[-7, -6, -5]]),
        (dict(offset=np.int32([7, -20])), [[7, 8, 9], [-20, -19, -18]]),
        (dict(positions=range(3, 0, -1)), [[3, 2, 1]]),
        (dict(positions=rows[:1].astype(np.uint32), offset=-5), [[-1, -5, 4]]),
        (dict(positions=rows.astype(np.int32), offset=[10, 20]), [[14, 10, 19], [21, 21, 15]]),
        (dict(positions=rows[0] + 2**40, offset=-(2**40)), [[4, 0, 9]]),
    ]:
        result = ops.rope(x, nr.Rotary(2), layout="bshd", **place)[:, :, 0]
        rotated = np.broadcast_to(np.exp(1j * np.array(expected)), (2, 3))
        np.testing.assert_allclose(result[..., 0] + 1j * result[..., 1], rotated, atol=1e-6)
