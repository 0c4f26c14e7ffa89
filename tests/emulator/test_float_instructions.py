"""Float instructions against the PTX ISA's definitions, worked out in rational numbers."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from numbarope_cuda.emulator.table import TYPES
from support.ptx import evaluate

pytestmark = pytest.mark.filterwarnings("error")

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
INF, NAN = math.inf, math.nan


def unit_of(exact, kind):
    info = ml_dtypes.finfo(FLOATS[kind])
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(exact)
    return Fraction(2) ** (max(exponent, info.minexp) - info.nmant)


def rounded(exact, kind, mode="rn"):
    unit, largest = unit_of(exact, kind), float(ml_dtypes.finfo(FLOATS[kind]).max)
    result = MODES[mode](exact / unit) * unit
    if abs(result) <= largest:
        return float(result)
    overflows = mode in ("rn", "rp" if exact > 0 else "rm")
    return (INF if overflows else largest) * (1 if exact > 0 else -1)


def samples(kind, count=300, seed=0):
    """Finite values of every size, half of them with few bits, so that they land on ties."""
    rng, size = np.random.default_rng(seed), np.dtype(FLOATS[kind]).itemsize
    bits = np.frombuffer(rng.bytes(2 * count * size), f"u{size}")
    with np.errstate(all="ignore"):
        anything = bits.view(FLOATS[kind])[np.isfinite(bits.view(FLOATS[kind]))][: count // 2]
        short = np.ldexp(rng.integers(-4096, 4096, count // 2), rng.integers(-30, 4, count // 2))
        return rng.permutation(np.concatenate([anything, short.astype(FLOATS[kind])]))


def values_of(opcode, kind, *arguments, skew=0):
    return evaluate(opcode, kind, *arguments, skew=skew).view(FLOATS[kind]).astype(float).tolist()


def exactly(*columns):
    return zip(*([Fraction(float(x)) for x in column] for column in columns), strict=True)


def spelled(values):
    """Tells the two zeros apart, and lets NaN equal itself."""
    return [str(float(value)) for value in values]


@pytest.mark.parametrize("kind", ["f32", "f64"])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "div"])
def test_arithmetic_is_correctly_rounded(name, kind):
    a, b = samples(kind), samples(kind, seed=1)
    b[b == 0] = 1
    function = operator.truediv if name == "div" else getattr(operator, name)
    expected = [rounded(function(x, y), kind) for x, y in exactly(a, b)]
    assert values_of(f"{name}.rn.{kind}", kind, a, b) == expected


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_roots_and_reciprocals_are_correctly_rounded(kind):
    a = np.abs(samples(kind))
    a = a[a > 0]
    assert values_of(f"rcp.rn.{kind}", kind, a) == [rounded(1 / x, kind) for (x,) in exactly(a)]
    for x, root in exactly(a, values_of(f"sqrt.rn.{kind}", kind, a)):
        assert (root - unit_of(root, kind) / 2) ** 2 < x < (root + unit_of(root, kind) / 2) ** 2


def fma_inputs(kind):
    dtype, info = FLOATS[kind], np.finfo(FLOATS[kind])
    a, b, c = (samples(kind, 1000, seed) for seed in range(3))
    yield a, b, c
    with np.errstate(all="ignore"):
        yield a, b, np.nan_to_num(-(a * b))
    # The product is a hair under half a unit of c, so a first rounding would make a tie.
    odd = 1 + info.eps * np.arange(1, 9, dtype=dtype)
    for scale in (1, -1, 2.0**100, 2.0 ** (info.minexp + 1), 2.0 ** (info.maxexp - 1)):
        for sign in (1, -1):
            factors = sign * scale * (1 + float(info.eps)), info.eps / 2 * (1 - info.eps)
            yield *(np.full(8, factor, dtype) for factor in factors), odd * dtype(scale)
    subnormal = info.smallest_normal / 2 + info.smallest_subnormal * np.arange(8, dtype=dtype)
    factors = info.smallest_normal * (1 + info.eps), info.eps / 2 * (1 - info.eps)
    yield *(np.full(8, factor, dtype) for factor in factors), subnormal


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_fma_rounds_once(kind):
    for a, b, c in fma_inputs(kind):
        expected = [rounded(x * y + z, kind) for x, y, z in exactly(a, b, c)]
        assert values_of(f"fma.rn.{kind}", kind, a, b, c) == expected


@pytest.mark.parametrize("kind", ["f32", "f64"])
def test_fma_of_zeros_infinities_and_nan(kind):
    huge, tiny = np.finfo(FLOATS[kind]).max, np.finfo(FLOATS[kind]).smallest_subnormal
    *columns, expected = np.array(
        [
            (-0.0, 1, -0.0, -0.0),
            (-0.0, 1, 0.0, 0.0),
            (2, 3, -6, 0.0),
            (-tiny, tiny, 0.0, -0.0),
            (INF, 0, 1, NAN),
            (INF, 1, -INF, NAN),
            (huge, huge, -INF, -INF),
            (huge, 2, -huge, huge),
            (huge, -huge, 1, -INF),
            (1, 1, NAN, NAN),
        ],
        FLOATS[kind],
    ).T
    assert spelled(values_of(f"fma.rn.{kind}", kind, *columns)) == spelled(expected)


@pytest.mark.parametrize("mode", ["rz", "rm", "rp"])
def test_directed_arithmetic_rounds_once(mode):
    for a, b, c in fma_inputs("f32"):
        expected = [rounded(x * y + z, "f32", mode) for x, y, z in exactly(a, b, c)]
        assert values_of(f"fma.{mode}.f32", "f32", a, b, c) == expected
    a, b = samples("f32"), samples("f32", seed=1)
    for name in ("add", "sub", "mul"):
        expected = [rounded(getattr(operator, name)(*pair), "f32", mode) for pair in exactly(a, b)]
        assert values_of(f"{name}.{mode}.f32", "f32", a, b) == expected


@pytest.mark.parametrize(("name", "count"), [("add", 2), ("sub", 2), ("mul", 2), ("fma", 3)])
def test_paired_arithmetic_works_on_each_half(name, count):
    columns = [samples("f32", seed=seed) for seed in range(count)]
    paired = evaluate(f"{name}.rn.f32x2", "b64", *(column.view(np.uint64) for column in columns))
    assert paired.tobytes() == evaluate(f"{name}.rn.f32", "f32", *columns).tobytes()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("source", "target"), [*itertools.permutations(FLOATS, 2)])
def test_float_conversions_round_once(source, target, mode):
    a = samples(source, 200)
    if source in ("f32", "f64"):
        a = np.concatenate([a, np.nextafter(a, 0), -np.nextafter(a, np.finfo(a.dtype).max)])
    expected = [rounded(x, target, mode) for (x,) in exactly(a)]
    assert values_of(f"cvt.{mode}.{target}.{source}", target, a) == expected
    special = np.array([0.0, -0.0, INF, -INF, NAN]).astype(FLOATS[source])
    assert spelled(values_of(f"cvt.{mode}.{target}.{source}", target, special)) == spelled(special)


@pytest.mark.parametrize("kind", ["f16", "bf16"])
def test_packed_conversion_takes_its_high_half_first(kind):
    high, low = samples("f32"), samples("f32", seed=1)
    halves = evaluate(f"cvt.rn.{kind}x2.f32", "b32", high, low).view(FLOATS[kind]).astype(float)
    assert halves.tolist() == [rounded(x, kind) for pair in exactly(low, high) for x in pair]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["s32", "u32", "s64", "u64"])
def test_integers_become_floats_with_one_rounding(source, mode):
    limits = np.iinfo(TYPES[source])
    ties = [2**62 + 2**bit + nudge for bit in (9, 38, 54) for nudge in (-1, 0, 1)]
    wanted = [0, 3, 2**24 + 1, limits.min, limits.max, *ties, *(-tie for tie in ties)]
    whole = [n for n in wanted if limits.min <= n <= limits.max]
    for target in FLOATS:
        actual = values_of(f"cvt.{mode}.{target}.{source}", target, np.array(whole, TYPES[source]))
        assert actual == [rounded(Fraction(n), target, mode) for n in whole]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["f32", "f64"])
def test_floats_become_integers_within_range(source, mode):
    a = np.append(samples(source), np.array([0.5, 1.5, -2.5, 2**31, 2**63, 2**64], FLOATS[source]))
    whole = [MODES[mode](x) for (x,) in exactly(a)]
    assert values_of(f"cvt.{mode}i.{source}.{source}", source, a) == whole
    for target in ("s16", "s32", "u32", "s64", "u64"):
        limits = np.iinfo(TYPES[target])
        actual = evaluate(f"cvt.{mode}i.{target}.{source}", target, a).tolist()
        assert actual == [min(max(n, limits.min), limits.max) for n in whole]


@pytest.mark.parametrize(
    ("opcode", "arguments", "expected"),
    [
        ("min.f32", [[NAN, 1, 0.0, -0.0, 2], [1, NAN, -0.0, 0.0, 3]], [1, 1, -0.0, -0.0, 2]),
        ("max.f32", [[NAN, 1, 0.0, -0.0, 2], [1, NAN, -0.0, 0.0, 3]], [1, 1, 0.0, 0.0, 3]),
        ("max.NaN.f32", [[NAN, 1, -0.0, 2], [1, NAN, 0.0, -3]], [NAN, NAN, 0.0, 2]),
        ("min.NaN.f32", [[NAN, 1, -0.0, 2], [1, NAN, 0.0, -3]], [NAN, NAN, -0.0, -3]),
        ("max.xorsign.abs.f32", [[2, -2, -5, NAN], [-3, -3, 3, -1]], [-3, 3, -5, -1]),
        ("max.NaN.xorsign.abs.f32", [[2, NAN, -INF], [-3, 1, -1]], [-3, NAN, INF]),
        ("add.rm.f32", [[1, 0.0, INF], [-1, 0.0, 1]], [-0.0, 0.0, INF]),
        ("sub.rz.f32", [[1, -0.0, INF], [1, 0.0, INF]], [0.0, -0.0, NAN]),
        ("ex2.approx.f32", [[-INF, -0.0, INF, NAN, -140, 128]], [0, 1, INF, NAN, 2**-140, INF]),
        ("ex2.approx.ftz.f32", [[-140]], [0.0]),
        ("abs.f32", [[-0.0, -2]], [0.0, 2]),
        ("neg.f32", [[0.0, -2]], [-0.0, 2]),
        ("copysign.f32", [[-1, 1], [2, -3]], [-2, 3]),
        ("mul.ftz.f32", [[-(2**-127), 2**-100], [2**100, 2**-30]], [-0.0, 0.0]),
        ("cvt.sat.f32.f32", [[-1, 0.5, 2, NAN]], [0, 0.5, 1, 0]),
        ("cvt.ftz.f32.f32", [[-(2**-127), 2**-126]], [-0.0, 2**-126]),
        ("rsqrt.approx.f32", [[-1, -0.0, 0.0, INF, 2**-140]], [NAN, -INF, INF, 0.0, 2**70]),
        ("rsqrt.approx.ftz.f32", [[2**-140]], [INF]),
        ("div.approx.f32", [[2**127, INF], [-(2**127), 2**127]], [-0.0, NAN]),
        ("div.full.f32", [[2**127], [-(2**127)]], [-1]),
    ],
)
def test_corner_cases(opcode, arguments, expected):
    assert spelled(values_of(opcode, "f32", *np.array(arguments, np.float32))) == spelled(expected)


def test_nan_results_have_the_bits_that_a_gpu_gives():
    nan = np.array([-NAN], np.float32)
    assert evaluate("add.f32", "b32", nan, nan) == 0x7FFFFFFF
    assert evaluate("cvt.rn.bf16x2.f32", "b32", nan, nan) == 0x7FFF7FFF
    assert evaluate("cvt.rzi.s32.f32", "s32", nan) == 0
    assert evaluate("cvt.rzi.s64.f32", "s64", nan) == -(2**63)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_only_unordered_comparisons_hold_for_nan(name):
    a, b = np.array([[1, 1, 2, NAN, 1], [1, 2, 1, 1, NAN]], np.float32)
    numbers = getattr(operator, name)(a[:3], b[:3]).tolist()
    assert evaluate(f"setp.{name}.f32", "pred", a, b).tolist() == [*numbers, False, False]
    assert evaluate(f"setp.{name}u.f32", "pred", a, b).tolist() == [*numbers, True, True]
    assert evaluate("setp.nan.f32", "pred", a, b).tolist() == [False] * 3 + [True] * 2


@pytest.mark.parametrize("skew", [-1, 1])
@pytest.mark.parametrize(
    ("opcode", "function", "relative", "units"),
    [
        ("rsqrt.approx.f32", lambda a: a**-0.5, 2**-22.9, 0),
        ("sqrt.approx.f32", lambda a: a**0.5, 2**-23, 0),
        ("rcp.approx.ftz.f32", lambda a: 1 / a, 0, 1),
        ("div.approx.f32", operator.truediv, 0, 2),
        ("div.full.f32", operator.truediv, 0, 2),
        ("ex2.approx.f32", np.exp2, 0, 2),
    ],
)
def test_skew_goes_as_far_as_the_documented_error(opcode, function, relative, units, skew):
    arguments = np.random.default_rng(0).uniform(0.1, 99, (1 + ("div" in opcode), 200)).astype("f4")
    exact = function(*arguments.astype(float))
    allowed = relative * exact + units * np.spacing(exact.astype("f4"))
    actual = evaluate(opcode, "f32", *arguments, skew=skew)
    assert (skew * (actual - exact) <= allowed).all()
    assert (skew * (np.nextafter(actual, np.float32(skew * INF)) - exact) > allowed).all()


def test_skew_moves_the_double_rsqrt_by_one_unit_and_spares_exact_instructions():
    four = np.array([4.0, INF, 0.0])
    assert values_of("rsqrt.approx.f64", "f64", four, skew=1) == [0.5 + 2**-53, 0, INF]
    assert values_of("sqrt.rn.f64", "f64", four, skew=1) == [2, INF, 0]
