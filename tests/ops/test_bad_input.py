"""Each mistake raises the right type, says what is wrong, and writes nothing."""

import numpy as np
import pytest

import numbarope as nr
from support.every_op import NORM_OPS, OPS, ROTATING_OPS, through
from support.refusals import (
    ROTARY,
    TABLE,
    assert_refused,
    at_odd_address,
    cases,
    good_call,
    indices,
    with_odd_strides,
    zeros,
)

TABLES = nr.Rotary.from_tables(TABLE, TABLE, dim=128)
THREE_AXES = nr.Rotary(128, sections=(32, 16, 16))
PUBLIC_OPS = [op for op in OPS if "+" not in op]
ARRAY_ARGUMENTS = [
    (op, name)
    for op in PUBLIC_OPS
    for name, value in good_call(op).items()
    if isinstance(value, np.ndarray)
]


@pytest.mark.parametrize(("op", "name"), ARRAY_ARGUMENTS)
@pytest.mark.parametrize(
    ("error", "message", "damage"),
    [
        (TypeError, "is…; expected a NumPy array", str),
        (TypeError, "has dtype int16; expected one of", lambda a: a.astype(np.int16)),
        (TypeError, "has dtype complex64", lambda a: a.astype(np.complex64)),
        (TypeError, "has dtype object", lambda a: a.astype(object)),
        (TypeError, "…foreign byte order", lambda a: a.astype(a.dtype.newbyteorder())),
        (TypeError, "is a masked array", np.ma.array),
        (ValueError, "is not aligned…Pass a copy", at_odd_address),
        (ValueError, "has strides…multiples of its item size", with_odd_strides),
    ],
    ids=["str", "int16", "complex", "object", "swapped", "masked", "address", "strides"],
)
def test_every_array_argument_is_checked(op, name, error, message, damage):
    assert_refused(op, error, f"{name} {message}", {name: damage(good_call(op)[name])})


@pytest.mark.parametrize("op", [op.partition("+")[0] for op in NORM_OPS])
@cases(
    (ValueError, "eps is -1e-06; expected 0 or more", dict(eps=-1e-6)),
    (ValueError, "eps is nan; expected a finite", dict(eps=np.nan)),
    (ValueError, "eps is inf", dict(eps=10**400)),
    (TypeError, "eps is None; expected a float", dict(eps=None)),
    (TypeError, "eps is '1e-6'", dict(eps="1e-6")),
    (TypeError, "eps is True", dict(eps=True)),
    (ValueError, "weight_offset is -inf", dict(weight_offset=-np.inf)),
    (TypeError, "round_before_weight is 'no'; expected True", dict(round_before_weight="no")),
    (TypeError, "round_before_weight is a list", dict(round_before_weight=[])),
)
def test_norm_options_are_checked(op, error, message, changes):
    assert_refused(op, error, message, changes)


@pytest.mark.parametrize(("op", "name"), [pair for pair in ARRAY_ARGUMENTS if "weight" in pair[1]])
@pytest.mark.parametrize("shape", [(127,), (1,), (), (1, 128), (5, 128)])
def test_a_weight_has_one_entry_for_each_channel(op, name, shape):
    assert_refused(op, ValueError, f"{name} is {shape}; expected (128,)", {name: zeros(*shape)})


@pytest.mark.parametrize("op", ["rope", "rope_qk", "rms_norm_rope", "rms_norm_rope_qk"])
@cases(
    (TypeError, "rotary is a tuple; expected a Rotary", dict(rotary=(TABLE, TABLE))),
    (ValueError, "dim=130…128 channels", dict(rotary=nr.Rotary(130))),
    (ValueError, "start=65, which does not fit", dict(rotary=nr.Rotary(64, start=65))),
    (ValueError, "start=-129, which does not fit", dict(rotary=nr.Rotary(64, start=-129))),
    (TypeError, "layout is None; expected", dict(layout=None)),
    (ValueError, "layout is 'bsdh'…d last", dict(layout="bsdh")),
    (ValueError, "layout is 'BSHD'", dict(layout="BSHD")),
    (ValueError, "layout is 'bstd'", dict(layout="bstd")),
    (ValueError, "layout is ''", dict(layout="")),
    (ValueError, 'with 4 axes, but layout="shd" names 3', dict(layout="shd")),
    (ValueError, 'out_layout="hsd" must be another order', dict(out_layout="hsd")),
    (ValueError, "out…is (2, 3, 4, 128); expected (2, 4, 3, 128)", dict(out_layout="bhsd")),
    (ValueError, 'has 4 entries…3 tokens. Is the layout "bhsd"?', dict(positions=indices(4))),
    (ValueError, "positions has 1 entries", dict(positions=[0])),
    (ValueError, "positions is (3, 3), for a batch of 3", dict(positions=indices(3, 3))),
    (ValueError, "needs a Rotary with sections", dict(positions=indices(3, 2, 3))),
    (ValueError, "positions is (); expected (S,)", dict(positions=indices())),
    (ValueError, "expected (3, S)", dict(rotary=THREE_AXES, positions=indices(2, 3))),
    (ValueError, "positions is (3,); expected", dict(rotary=THREE_AXES, positions=indices(3))),
    (TypeError, "positions has dtype float32", dict(positions=zeros(3))),
    (TypeError, "positions has dtype uint64", dict(positions=zeros(3, dtype=np.uint64))),
    (TypeError, "positions is…; expected a NumPy array", dict(positions=3)),
    (TypeError, "entry of positions is 1.5", dict(positions=[0, 1.5, 2])),
    (TypeError, "entry of positions is True", dict(positions=[0, True, 2])),
    (ValueError, "positions has rows of different lengths", dict(positions=[[0, 1, 2], [0]])),
    (ValueError, "positions has an entry out of range", dict(positions=[0, 2**63, 0])),
    (TypeError, "offset is 1.0; expected an int", dict(offset=1.0)),
    (TypeError, "offset is None", dict(offset=None)),
    (TypeError, "offset is True", dict(offset=True)),
    (TypeError, "offset has dtype float32", dict(offset=zeros(2))),
    (ValueError, "offset is (3,), for a batch of 3", dict(offset=indices(3))),
    (ValueError, "offset is (2, 3)…use positions", dict(offset=indices(2, 3))),
    (ValueError, "offset is…64-bit integer", dict(offset=2**63, positions=[0, 0, 0])),
    (ValueError, "position 2147483648, which is out of range", dict(offset=2**31 - 2)),
    (ValueError, "position -2147483648", dict(offset=-(2**31))),
    (ValueError, "position 8…8 rows", dict(rotary=TABLES, offset=6)),
    (ValueError, "position -1…8 rows", dict(rotary=TABLES, offset=-1)),
    (
        ValueError,
        "cos and sin are (3, 8, 64), for a batch of 3",
        dict(rotary=nr.Rotary.from_tables(zeros(3, 8, 64), zeros(3, 8, 64), dim=128)),
    ),
    (
        ValueError,
        "sin is not aligned",
        dict(rotary=nr.Rotary.from_tables(TABLE, at_odd_address(TABLE), dim=128)),
    ),
)
def test_the_placement_is_checked(op, error, message, changes):
    assert_refused(op, error, message, changes)


def test_the_error_for_a_wrong_layout_reads_in_full():
    with pytest.raises(ValueError, match="positions") as caught:
        nr.rope(zeros(1, 9, 33, 64), nr.Rotary(64), layout="bshd", positions=indices(33))
    assert str(caught.value) == (
        'positions has 33 entries, but layout="bshd" gives x (1, 9, 33, 64) 9 tokens. '
        'Is the layout "bhsd"?'
    )


def test_layout_has_no_default():
    with pytest.raises(TypeError, match="layout"):
        nr.rope(zeros(1, 2, 128), ROTARY)


def test_transpose_heads_needs_an_out_layout():
    assert_refused("transpose_heads", TypeError, "out_layout is None", dict(out_layout=None))


@pytest.mark.parametrize("op", PUBLIC_OPS)
def test_a_stream_is_refused_with_host_arrays(op):
    assert_refused(op, ValueError, "stream was given with host arrays", dict(stream=0))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (0, 0), (1, 2**20 + 1)])
def test_a_width_past_the_limits_is_refused(backend, shape):
    x = zeros(*shape)
    with pytest.raises(ValueError, match="last axis of 1 to 1048576"):
        nr.rms_norm(x)
    with pytest.raises(ValueError, match="last axis of 1 to 1048576"):
        nr.add_rms_norm(x, x)


@pytest.mark.parametrize("op", [*ROTATING_OPS, "transpose_heads"])
@pytest.mark.parametrize("head_dim", [0, 1, 4097])
def test_a_head_size_past_the_limits_is_refused(backend, op, head_dim):
    with pytest.raises(ValueError, match="head size, of 2 to 4096"):
        through(op, zeros(2, 3, head_dim), nr.Rotary(0))


def test_a_result_too_large_for_memory_is_refused_at_once():
    with pytest.raises(ValueError, match="more than memory can hold"):
        nr.rms_norm(np.broadcast_to(zeros(128), (2**53, 128)))
    with pytest.raises(MemoryError):
        nr.rms_norm(np.broadcast_to(zeros(128), (2**50, 128)))


def test_a_table_reshaped_in_place_is_checked_again():
    table = zeros(8, 64)
    rotary = nr.Rotary.from_tables(table, table, dim=128)
    nr.rope(zeros(8, 1, 128), rotary, layout="shd")
    table.resize((16, 32), refcheck=False)
    with pytest.raises(ValueError, match="32 columns"):
        nr.rope(zeros(8, 1, 128), rotary, layout="shd")
