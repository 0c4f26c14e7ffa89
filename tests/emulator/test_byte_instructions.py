"""Conversions to float8 and int8, and the stores that take their results to memory."""

import ml_dtypes
import numpy as np
import pytest

from numbarope_cuda.emulator.faults import Fault
from support.ptx import evaluate, launch

pytestmark = pytest.mark.filterwarnings("error")

FLOAT8 = {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


def to_float8(kind, values):
    """The codes from the low half of a pair, which must equal those from the high half."""
    values = np.asarray(values, np.float32)
    pairs = evaluate(f"cvt.rn.satfinite.{kind}x2.f32", "b16", values[::-1], values)
    low, high = pairs.view(np.uint8).reshape(-1, 2).T
    assert (low == high[::-1]).all()
    return low


@pytest.mark.parametrize("kind", FLOAT8)
def test_every_float8_value_and_tie_rounds_as_in_ml_dtypes(kind):
    values = np.arange(128, dtype=np.uint8).view(FLOAT8[kind]).astype(np.float32)
    values = values[np.isfinite(values)]
    ties = (values[1:] + values[:-1]) / 2
    marks = np.concatenate([values, ties])
    sizes = np.concatenate([marks, np.nextafter(marks, 0), np.nextafter(marks, np.inf)])
    signed = np.concatenate([sizes, -sizes])
    assert (to_float8(kind, signed) == signed.astype(FLOAT8[kind]).view(np.uint8)).all()


@pytest.mark.parametrize("kind", FLOAT8)
def test_float8_saturates_and_keeps_nan(kind):
    largest = float(ml_dtypes.finfo(FLOAT8[kind]).max)
    beyond = np.append(largest * np.linspace(1, 2, 113), [np.finfo(np.float32).max, np.inf])
    for sign in (1, -1):
        assert (to_float8(kind, sign * beyond).view(FLOAT8[kind]) == sign * largest).all()
    assert to_float8(kind, [np.nan, -np.nan]).tolist() == [0x7F, 0x7F]


def test_floats_become_int8_with_ties_to_even_and_saturate():
    values = np.append(np.arange(-130, 130, 0.25), [np.inf, -np.inf, np.nan]).astype(np.float32)
    expected = np.clip(np.rint(np.nan_to_num(values)), -128, 127)
    assert (evaluate("cvt.rni.sat.s8.f32", "s8", values) == expected).all()
    assert (evaluate("cvt.rni.sat.s8.f32", "s32", values) == expected).all()


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("s8", [0x5678_01FE, 0x5678_7F80]), ("u8", [0x5678_0100, 0x5678_FF00])],
)
def test_packed_bytes_saturate_below_the_low_half_of_the_third_operand(kind, expected):
    high, low, rest = np.array([[1, 300], [-2, -300], [0x1234_5678] * 2], np.int32)
    assert evaluate(f"cvt.pack.sat.{kind}.s32.b32", "b32", high, low, rest).tolist() == expected


def test_narrow_stores_take_the_low_byte_of_each_register():
    x = np.zeros(2, np.uint32).view(np.uint8)
    body = """mov.b16 %h0, 0x101; mov.b16 %h1, 0x202; mov.b32 %r0, 0x303;
        st.global.v4.u8 [%x], {%h0, %h1, %h1, %h0};
        st.global.v2.b8 [%x+4], {%h1, %h0}; st.global.s8 [%x+7], %r0;"""
    launch(body, x=x)
    assert x.tolist() == [1, 2, 2, 1, 2, 1, 0, 3]


def test_neighbouring_bytes_do_not_race_but_the_same_byte_does():
    store = "cvt.u64.u32 %rd0, %r0; add.s64 %rd0, %rd0, %x; st.global.u8 [%rd0], %t;"
    x = np.zeros(4, np.uint8)
    launch("mov.u32 %r0, %t;" + store, block=4, x=x)
    assert x.tolist() == [0, 1, 2, 3]
    with pytest.raises(Fault, match="race in global memory"):
        launch("shr.u32 %r0, %t, 1;" + store, block=4, x=x)
