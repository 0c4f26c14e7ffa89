"""A good call of each op, and the check that a spoilt one is refused with nothing written."""

import re

import numpy as np
import pytest

import numbarope as nr
from support.every_op import noise

ROTARY = nr.Rotary(128)
TABLE = np.ones((8, 64), np.float32)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def indices(*shape):
    return np.zeros(shape, np.int64)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


def at_odd_address(array):
    return np.ndarray(array.shape, array.dtype, np.zeros(array.nbytes + 1, np.uint8), 1)


def with_odd_strides(array):
    return np.zeros(array.shape, [("value", array.dtype), ("tag", np.uint8)])["value"]


def good_call(op):
    """Arguments that `op` accepts, with every output given."""
    x, k, weight = noise((2, 3, 4, 128)), noise((2, 3, 1, 128)), noise(128)
    one, two = dict(out=zeros(*x.shape)), dict(out=(zeros(*x.shape), zeros(*k.shape)))
    place = dict(rotary=ROTARY, layout="bshd")
    paged = dict(k_cache=zeros(2, 4, 1, 128), v_cache=zeros(2, 4, 1, 128), out=zeros(3, 2, 128))
    paged |= dict(slot_mapping=np.arange(3), rotary=ROTARY, positions=np.arange(3))
    quantized = dict(dtype="int8", out=(zeros(*x.shape, dtype="i1"), zeros(2, 3, 4, 1)))
    added = dict(residual=x + 1, dtype="int8", out=(*quantized["out"], x * 0))
    return {
        "gated_rms_norm": dict(x=x, gate=x + 1, weight=weight, **one),
        "rms_norm_quant": dict(x=x, weight=weight, **quantized),
        "add_rms_norm_quant": dict(x=x, weight=weight, **added),
        "rms_norm": dict(x=x, weight=weight, **one),
        "add_rms_norm": dict(x=x, residual=x + 1, weight=weight, out=(one["out"], x * 0)),
        "rope": dict(x=x, **place, **one),
        "rope_qk": dict(q=x, k=k, **place, **two),
        "rms_norm_rope": dict(x=x, weight=weight, **place, **one),
        "rms_norm_rope_qk": dict(q=x, k=k, q_weight=weight, k_weight=weight + 1, **place, **two),
        "transpose_heads": dict(x=x, layout="bshd", out_layout="bhsd", out=zeros(2, 4, 3, 128)),
        "qkv_rope_to_cache": dict(qkv=noise((3, 512)), **paged, norm=True, q_weight=weight),
    }[op]


def arrays_in(arguments):
    values = [each for value in arguments.values() for each in _as_tuple(value)]
    return [value for value in values if isinstance(value, np.ndarray)]


def _as_tuple(value):
    return value if isinstance(value, tuple) else (value,)


def assert_refused(op, error, message, changes):
    """`changes` replaces arguments, or is a function of them that gives the replacements.

    The good call runs first, so that the bad one meets a remembered plan.
    """
    getattr(nr, op)(**good_call(op))
    good = good_call(op)
    bad = good | (changes(**good) if callable(changes) else changes)
    watched = [array for array in arrays_in(good) + arrays_in(bad) if array.size < 2**24]
    before = [array.tobytes() for array in watched]
    for _ in range(2):
        with pytest.raises(error, match=".*".join(map(re.escape, message.split("…")))):
            getattr(nr, op)(**bad)
    assert [array.tobytes() for array in watched] == before


def cases(*rows):
    return pytest.mark.parametrize(
        ("error", "message", "changes"), rows, ids=[message for _, message, _ in rows]
    )
