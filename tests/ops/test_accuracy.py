"""The error bound where it is hardest to keep: the widest rows and heads, and the far positions."""

from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16

import numbarope as nr
from support.every_op import checked, noise
from support.slow import slow_except

# Fifty digits of π leave thirty after an angle below 1e20 is reduced.
TAU = 2 * Fraction("3.14159265358979323846264338327950288419716939937510")
FAR = [2**31 - 1, 2**31 - 2, 1 - 2**31, 2**30 + 12345, 2**24 + 1, -(2**24) - 1, 1_000_003, 0]


def exact_rotation(position, inv_freq):
    """`exp(i · position · inv_freq)`, with the whole turns dropped in rational arithmetic."""
    return np.exp(1j * float(position * Fraction(inv_freq) % TAU))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, bfloat16])
def test_constant_rows_of_the_greatest_width_are_within_the_bound(backend, dtype):
    """Equal terms round the same way each time, so a running sum would drift."""
    x = np.repeat(np.array([[0.1], [1.7]], dtype), 2**20, axis=1)
    result = nr.rms_norm(x, eps=0).astype(np.float64)
    assert np.abs(result - 1).max() <= 16 * np.finfo("f8" if dtype == np.float64 else "f4").eps


def test_one_large_channel_does_not_swallow_the_rest(backend):
    x = np.full((1, 2**20), 1e-4, np.float32)
    x[0, 0] = 1
    checked.rms_norm(x, eps=0)


def test_a_wide_ragged_row_is_within_the_bound(backend):
    x, residual = noise((2, 1, 70001), np.float16)
    checked.add_rms_norm(x, residual, noise(70001))


def test_the_gradient_of_the_greatest_width_is_within_the_bound(backend):
    x = np.full((1, 2**20), 0.1, np.float32)
    checked.rms_norm_backward(noise(x.shape) + 1, x, noise(2**20, seed=1) + 1)


@pytest.mark.parametrize("dtype", [np.float16, np.float64])
def test_the_greatest_head_is_within_the_bound(backend, dtype):
    x, weight, rotary = noise((2, 2, 4096), dtype), noise(4096, dtype), nr.Rotary(4096)
    x[0] = 0.1
    checked.rms_norm_rope(x, weight, rotary, layout="shd", offset=77)
    checked.rms_norm_rope_backward([x[::-1]], [x], [weight], rotary, layout="shd", offset=77)


@pytest.mark.parametrize("dtype", slow_except([np.float32, np.float64], np.float32))
@pytest.mark.parametrize(
    "inv_freq",
    [nr.Rotary(128).inv_freq, np.geomspace(1e-12, 1e9, 64) * (-1) ** np.arange(64)],
    ids=["usual", "extreme"],
)
def test_far_positions_match_exact_arithmetic(backend, dtype, inv_freq):
    x = np.zeros((len(FAR), 1, 128), dtype)
    x[..., :64] = 1
    result = nr.rope(x, nr.Rotary.from_inv_freq(inv_freq), layout="shd", positions=FAR)[:, 0]
    exact = np.array([[exact_rotation(position, each) for each in inv_freq] for position in FAR])
    allowed = 16 * np.finfo(dtype).eps + np.abs(FAR)[:, None] * 2.0**-50
    assert (np.abs(result[:, :64] + 1j * result[:, 64:] - exact) <= allowed).all()


def test_an_offset_reaches_both_ends_of_the_range(backend):
    x = noise((3, 2, 128))
    for offset in (2**31 - 3, 1 - 2**31):
        checked.rope(x, nr.Rotary(128), layout="shd", offset=offset)


def test_every_octant_of_a_turn_is_within_the_bound(backend):
    """Steps of a 4096th of a turn land on each seam between the polynomials' ranges."""
    x = np.tile(np.float32([1, 0]), (8193, 1, 1))
    checked.rope(x, nr.Rotary.from_inv_freq([np.pi / 2048]), layout="shd", offset=-4096)


@pytest.mark.parametrize("size", [1e-18, 1e17])
def test_rows_near_the_ends_of_float32_are_within_the_bound(backend, size):
    x = (np.abs(noise((2, 2, 128))) + 0.5) * np.float32(size)
    checked.rms_norm(x, noise(128), eps=0)
    checked.rms_norm_rope(x, noise(128), nr.Rotary(128), layout="shd", eps=0)


@pytest.mark.parametrize("dtype", slow_except([np.float32, np.float64], np.float32))
def test_an_offset_that_nearly_cancels_the_weight_is_within_the_bound(backend, dtype):
    """0.1 is no float32, and these gains are so small that its rounding shows."""
    x, weight = noise((2, 2, 128), dtype), noise(128, dtype, seed=1) * dtype(1e-6) - dtype(0.1)
    checked.rms_norm(x, weight, weight_offset=0.1)
    checked.rms_norm_rope(x, weight, nr.Rotary(128), layout="shd", weight_offset=0.1)
    checked.rms_norm_backward(x[::-1], x, weight, weight_offset=0.1)


@pytest.mark.parametrize("dtype", slow_except([np.float32, np.float64], np.float32))
@pytest.mark.parametrize("gate_first", [False, True])
def test_gates_of_every_size_are_within_the_bound(backend, dtype, gate_first):
    """An exponential's argument loses digits as it grows, unless its product is kept whole."""
    sizes = np.concatenate([np.linspace(0, 120, 896), np.geomspace(1e-9, 1e4, 128)])
    gate = np.stack([sizes, -sizes]).astype(dtype).reshape(16, 128)
    x, weight = noise(gate.shape, dtype), noise(128, dtype, seed=1)
    checked.gated_rms_norm(x, gate, weight, gate_first=gate_first)
    checked.gated_rms_norm_backward(x[::-1], x, gate, weight, gate_first=gate_first)


@pytest.mark.parametrize(("dtype", "group_size"), [("float8_e4m3fn", None), ("int8", 32)])
def test_zeros_nan_and_tiny_rows_get_the_scales_of_the_reference(backend, dtype, group_size):
    x = noise((5, 128))
    x[0], x[1, 77], x[2, :32] = 0, np.nan, 0
    x[3] *= 1e-30
    checked.rms_norm_quant(x, noise(128), dtype=dtype, group_size=group_size, equal_nan=True)
