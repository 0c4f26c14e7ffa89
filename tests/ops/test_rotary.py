"""A Rotary describes itself, never changes, travels between processes, and refuses nonsense."""

import copy
import pickle
import re

import numpy as np
import pytest

import numbarope as nr
from numbarope import Rotary
from support.every_op import assert_same_bits, noise

COS, SIN = noise((2, 8, 2))
ATTRIBUTES = ("dim", "interleaved", "start", "sections", "scale", "max_positions")
SAMPLES = {
    "base": (Rotary(4, base=100), (4, False, 0, None, 1.0, None)),
    "pairing": (
        Rotary(4, interleaved=True, start=-6, sections=[1, 1], cycle_sections=True),
        (4, True, -6, (1, 1), 1.0, None),
    ),
    "inv_freq": (Rotary.from_inv_freq([1, 0.1], scale=0.5), (4, False, 0, None, 0.5, None)),
    "tables": (Rotary.from_tables(COS, SIN, dim=4, start=2), (4, False, 2, None, 1.0, 8)),
    "one row": (Rotary.from_tables(COS[0], SIN[0], dim=4, start=2), (4, False, 2, None, 1.0, None)),
    "complex": (Rotary.from_complex(COS + 1j * SIN), (4, True, 0, None, 1.0, 8)),
    "nothing": (Rotary(0), (0, False, 0, None, 1.0, None)),
}
each_sample = pytest.mark.parametrize(("rotary", "attributes"), SAMPLES.values(), ids=SAMPLES)


def attributes_of(rotary):
    return tuple(getattr(rotary, name) for name in ATTRIBUTES)


def rotated(rotary, ops=nr):
    return ops.rope(noise((3, 2, 8)), rotary, layout="shd", offset=2)


@each_sample
def test_attributes_say_what_was_asked_for(rotary, attributes):
    assert attributes_of(rotary) == attributes


def test_inv_freq_is_float64_or_none_for_tables():
    assert_same_bits(Rotary(4, base=100).inv_freq, np.array([1, 0.1]))
    assert_same_bits(Rotary.from_inv_freq(np.float16([1, 0.5])).inv_freq, np.array([1, 0.5]))
    assert Rotary.from_tables(COS, SIN, dim=4).inv_freq is None


@pytest.mark.parametrize("name", [*ATTRIBUTES, "inv_freq", "cycle_sections", "base"])
def test_attributes_cannot_be_set_or_deleted(name):
    with pytest.raises(AttributeError):
        setattr(Rotary(4), name, 2)
    with pytest.raises(AttributeError):
        delattr(Rotary(4), name)


def test_it_keeps_its_own_frequencies_and_sections():
    inv_freq, sections = np.array([1, 0.1]), [1, 1]
    rotary = Rotary.from_inv_freq(inv_freq, sections=sections)
    inv_freq[0], sections[0] = 9, 9
    with pytest.raises(ValueError, match="read-only"):
        rotary.inv_freq[0] = 9
    assert (rotary.inv_freq.tolist(), rotary.sections) == ([1, 0.1], (1, 1))


def test_tables_are_read_where_they_live(backend):
    cos, sin = np.zeros((2, 8, 2), np.float32)
    rotary = Rotary.from_tables(cos, sin, dim=4, start=2)
    assert not rotated(rotary)[..., 2:6].any()
    cos[...] = 1
    assert_same_bits(rotated(rotary), noise((3, 2, 8)))


def test_a_real_table_of_pairs_is_read_as_complex():
    real, complex_table = np.stack([COS, SIN], axis=-1), COS + 1j * SIN
    results = [rotated(Rotary.from_complex(table), nr.reference) for table in (real, complex_table)]
    assert_same_bits(*results)


@each_sample
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_rotates_the_same_way(rotary, attributes, duplicate):
    copied = duplicate(rotary)
    assert attributes_of(copied) == attributes
    assert_same_bits(rotated(copied, nr.reference), rotated(rotary, nr.reference))


def test_it_pickles_after_use_and_outlives_the_original(backend):
    rotary = Rotary(4, start=2)
    before = pickle.dumps(rotary)
    expected = rotated(rotary)
    assert pickle.dumps(rotary) == before
    del rotary
    assert_same_bits(rotated(pickle.loads(before)), expected)


def test_the_repr_is_short_and_shows_what_is_unusual():
    assert repr(Rotary(4, base=100)) == "Rotary(dim=4, base=100.0)"
    assert repr(Rotary(4096, base=5e5, start=8)) == "Rotary(dim=4096, base=500000.0, start=8)"
    assert repr(Rotary.from_inv_freq([5, 4, 3, 2, 1], interleaved=True)) == (
        "Rotary(dim=10, inv_freq=[5, 4, ..., 1], interleaved=True)"
    )
    assert repr(Rotary.from_tables(COS, SIN, dim=4)) == (
        "Rotary(dim=4, tables=float32[8, 2], max_positions=8)"
    )


def test_computed_angles_compare_by_value_and_tables_by_identity():
    plain, tables = Rotary(4, base=4), Rotary.from_tables(COS, SIN, dim=4)
    assert {plain, Rotary.from_inv_freq([1, 0.5]), pickle.loads(pickle.dumps(plain))} == {plain}
    changed = [plain.replace(scale=2), plain.replace(start=2), plain.replace(interleaved=True)]
    others = [Rotary(4), Rotary(4, base=4, sections=(1, 1)), tables, tables.replace(), "rotary"]
    distinct = [plain, *changed, *others]
    assert [distinct.count(each) for each in distinct] == [1] * len(distinct)


def test_replace_changes_only_what_it_is_given():
    rotary = Rotary.from_inv_freq([1, 0.5], scale=2, interleaved=True, start=2, sections=(1, 1))
    assert rotary.replace(scale=1.0, start=0) == Rotary(
        4, base=4, interleaved=True, sections=(1, 1)
    )
    assert attributes_of(rotary) == (4, True, 2, (1, 1), 2.0, None)
    moved = Rotary.from_tables(COS, SIN, dim=4).replace(interleaved=True, start=2)
    expected = Rotary.from_tables(COS, SIN, dim=4, interleaved=True, start=2)
    assert_same_bits(rotated(moved, nr.reference), rotated(expected, nr.reference))


def test_each_axis_of_an_axial_rotary_starts_its_frequencies_again():
    assert Rotary.axial((2, 0, 4), base=16, interleaved=True, start=2) == Rotary.from_inv_freq(
        [1, 1, 0.25], interleaved=True, start=2, sections=(1, 0, 2)
    )


MISTAKES = [
    (ValueError, "dims is (3, 3); expected 1 to 8 even", lambda: Rotary.axial((3, 3))),
    (ValueError, "dims is (-2, 4)", lambda: Rotary.axial((-2, 4))),
    (TypeError, "dims is 8", lambda: Rotary.axial(8)),
    (ValueError, "base is -1.0", lambda: Rotary.axial((2, 2), base=-1)),
    (ValueError, "start is -2", lambda: Rotary(4).replace(start=-2)),
    (ValueError, "carry their own", lambda: Rotary.from_tables(COS, SIN, dim=4).replace(scale=2)),
    (ValueError, "dim is 3; expected an even number", lambda: Rotary(3)),
    (ValueError, "dim is -2", lambda: Rotary(-2)),
    (ValueError, "dim is 4098", lambda: Rotary(4098)),
    (TypeError, "dim is 4.0; expected an int", lambda: Rotary(4.0)),
    (ValueError, "base is 0.0; expected a positive", lambda: Rotary(4, base=0)),
    (ValueError, "base is inf", lambda: Rotary(4, base=np.inf)),
    (TypeError, "base is None", lambda: Rotary(4, base=None)),
    (TypeError, "interleaved is 'half'", lambda: Rotary(4, interleaved="half")),
    (ValueError, "pass start=-4", lambda: Rotary(4, start=-2)),
    (TypeError, "start is 1.5", lambda: Rotary(4, start=1.5)),
    (ValueError, "sum to dim/2 = 2", lambda: Rotary(4, sections=(2, 2))),
    (ValueError, "none negative", lambda: Rotary(4, sections=(3, -1))),
    (ValueError, "1 to 8 counts", lambda: Rotary(18, sections=[1] * 9)),
    (TypeError, "sections is", lambda: Rotary(4, sections=2)),
    (ValueError, "cycle_sections is True without", lambda: Rotary(4, cycle_sections=True)),
    (ValueError, "inv_freq holds NaN", lambda: Rotary.from_inv_freq([1, np.nan])),
    (ValueError, "inv_freq is (1, 2)", lambda: Rotary.from_inv_freq(np.ones((1, 2)))),
    (TypeError, "inv_freq has dtype complex", lambda: Rotary.from_inv_freq([1j])),
    (ValueError, "scale is nan", lambda: Rotary.from_inv_freq([1], scale=np.nan)),
    (ValueError, "cos[..., :dim // 2]", lambda: Rotary.from_tables(COS, SIN, dim=2)),
    (ValueError, "cos[..., ::2]", lambda: Rotary.from_tables(COS, SIN, dim=2)),
    (ValueError, "Is dim 4?", lambda: Rotary.from_tables(COS, SIN, dim=8)),
    (ValueError, "but sin is (7, 2)", lambda: Rotary.from_tables(COS, SIN[1:], dim=4)),
    (TypeError, "cos is a list", lambda: Rotary.from_tables([1.0], [0.0], dim=2)),
    (TypeError, "use Rotary.from_complex", lambda: Rotary.from_tables(COS * 1j, SIN, dim=4)),
    (ValueError, "3 axes", lambda: Rotary.from_tables(*noise((2, 3, 1, 8, 2)), dim=4)),
    (ValueError, "expected (pairs,)", lambda: Rotary.from_tables(*noise((2,) * 6), dim=4)),
    (ValueError, "use Rotary.from_tables", lambda: Rotary.from_complex(noise((8, 3)))),
    (TypeError, "table has dtype int64", lambda: Rotary.from_complex(np.ones((8, 2), int))),
]


@pytest.mark.parametrize(("error", "message", "make"), MISTAKES, ids=[row[1] for row in MISTAKES])
def test_a_mistake_is_named(error, message, make):
    with pytest.raises(error, match=re.escape(message)):
        make()
