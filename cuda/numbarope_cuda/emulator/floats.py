"""Float32 and float64 instructions."""

from collections.abc import Callable

import numpy as np

from numbarope_cuda.emulator.integers import COMPARISONS, comparison
from numbarope_cuda.emulator.rounding import fma32, fma64, odd_sum, round_to, unit_in_last_place
from numbarope_cuda.emulator.table import Array, Operation, instruction, literal

_FLOAT = r"(\.ftz(?=\.f32))?\.(f32|f64)"
_NAN = literal("0f7FFFFFFF", np.dtype(np.float32))


def _minimum(a: Array, b: Array) -> Array:
    """A NaN loses to a number, and −0 is below +0."""
    return np.where((a < b) | np.isnan(b) | ((a == b) & np.signbit(a)), a, b)


# Each function, with its number of arguments.
_FUNCTIONS: dict[str, tuple[Callable[..., Array], int]] = {
    "abs": (np.abs, 1),
    "neg": (np.negative, 1),
    "sqrt": (np.sqrt, 1),
    "rcp": (np.reciprocal, 1),
    "rsqrt": (lambda a: 1 / np.sqrt(a), 1),
    "ex2": (np.exp2, 1),
    "add": (np.add, 2),
    "sub": (np.subtract, 2),
    "mul": (np.multiply, 2),
    "div": (np.divide, 2),
    "min": (_minimum, 2),
    "max": (lambda a, b: -_minimum(-a, -b), 2),
    "fma": (lambda a, b, c: (fma32 if a.itemsize == 4 else fma64)(a, b, c), 3),
}

# The largest error that the PTX ISA allows each approximation, given the exact result.
_ERRORS: dict[str, Callable[[Array], Array]] = {
    "rsqrt": lambda exact: np.abs(exact) * 2**-22.9,
    "sqrt": lambda exact: np.abs(exact) * 2**-23,
    "rcp": lambda exact: unit_in_last_place(exact, "f32"),
    "div": lambda exact: 2 * unit_in_last_place(exact, "f32"),
    "ex2": lambda exact: 2 * unit_in_last_place(exact, "f32"),
}


def flush(value: Array) -> Array:
    """Float32 subnormals become zeros of the same sign."""
    return np.where(np.abs(value) < 2.0**-126, value * 0, value)


def _as_on_gpu(function: Callable[..., Array], ftz: str | None) -> Callable[..., Array]:
    """Add `.ftz`, and a GPU's one float32 NaN, which overflows careless rounding by integers."""

    def apply(*arguments: Array) -> Array:
        result = flush(function(*map(flush, arguments))) if ftz else function(*arguments)
        if result.itemsize == 4 and np.count_nonzero(invalid := np.isnan(result)):
            return np.where(invalid, _NAN, result)
        return result

    return apply


@instruction(rf"(abs|neg){_FLOAT}")
@instruction(r"(min|max)()\.(f64)")
@instruction(rf"(add|sub|mul)(?:\.rn)?{_FLOAT}")
@instruction(rf"(fma|mad|div|sqrt|rcp)\.rn{_FLOAT}")
def _arithmetic(name: str, ftz: str | None, kind: str) -> Operation:
    function, count = _FUNCTIONS["fma" if name == "mad" else name]
    return Operation(_as_on_gpu(function, ftz), kind, (kind,) * count)


@instruction(r"(min|max)(\.ftz)?(\.NaN)?(\.xorsign\.abs)?\.f32")
def _extreme(name: str, ftz: str | None, nan_wins: str | None, by_size: str | None) -> Operation:
    choose = _FUNCTIONS[name][0]

    def apply(a: Array, b: Array) -> Array:
        if by_size:
            size = choose(np.abs(a), np.abs(b))
            result = np.where(np.signbit(a) != np.signbit(b), -size, size)
        else:
            result = choose(a, b)
        return np.where(np.isnan(a) | np.isnan(b), _NAN, result) if nan_wins else result

    return Operation(_as_on_gpu(apply, ftz), "f32", ("f32", "f32"))


@instruction(r"(add|sub|mul|fma)\.(r[zmp])(\.ftz)?\.f32")
def _directed(name: str, mode: str, ftz: str | None) -> Operation:
    def apply(*arguments: Array) -> Array:
        a, b, *rest = (argument.astype(np.float64) for argument in arguments)
        if name == "mul":
            exact = a * b
        else:
            a, b = (a * b, rest[0]) if rest else (a, -b if name == "sub" else b)
            # Terms that cancel give −0 when rounding down, and +0 otherwise.
            exact = -odd_sum(-a, -b) if mode == "rm" else odd_sum(a, b)
        return round_to(exact, "f32", mode).astype(np.float32)

    return Operation(_as_on_gpu(apply, ftz), "f32", ("f32",) * _FUNCTIONS[name][1])


@instruction(r"(add|sub|mul)(?:\.rn)?(\.ftz)?\.f32x2")
@instruction(r"(fma)\.rn(\.ftz)?\.f32x2")
def _paired(name: str, ftz: str | None) -> Operation:
    single = _arithmetic(name, ftz, "f32")

    def apply(*pairs: Array) -> Array:
        halves = (pair[:, None].view(np.float32) for pair in pairs)
        return single.function(*halves).view(np.uint64)[:, 0]

    return Operation(apply, "f32x2", ("f32x2",) * len(single.arguments))


@instruction(r"(rsqrt|sqrt|rcp|div|ex2)\.(approx)(\.ftz)?\.f32")
@instruction(r"(div)\.(full)(\.ftz)?\.f32")
def _approximation(name: str, mode: str, ftz: str | None) -> Operation:
    function, count = _FUNCTIONS[name]

    def estimate(skew: int, *arguments: Array) -> Array:
        exact = function(*(argument.astype(np.float64) for argument in arguments))
        if (name, mode) == ("div", "approx"):
            # It multiplies by a reciprocal, which is flushed to zero for so large a divisor.
            a, b = arguments
            exact = np.where(np.abs(b) > 2.0**126, a * (0 / b), exact)
        if skew:
            # The farthest float32 that is still within the allowed error.
            limit = round_to(exact + skew * _ERRORS[name](exact), "f32", "rm" if skew > 0 else "rp")
            exact = np.where(np.isfinite(exact.astype(np.float32)) & (exact != 0), limit, exact)
        return exact.astype(np.float32)

    def apply(skew: int, *arguments: Array) -> Array:
        return _as_on_gpu(lambda *values: estimate(skew, *values), ftz)(*arguments)

    return Operation(apply, "f32", ("f32",) * count, approximate=True)


@instruction(r"rsqrt\.approx\.f64")
def _double_rsqrt() -> Operation:
    """The ISA gives this no bound. CUDA's `rsqrt`, which compiles to it, is within one unit."""

    def apply(skew: int, a: Array) -> Array:
        result = _FUNCTIONS["rsqrt"][0](a)
        ordinary = np.isfinite(result) & (result != 0)
        return np.where(ordinary, result + skew * np.spacing(result), result)

    return Operation(apply, "f64", ("f64",), approximate=True)


@instruction(r"copysign\.(f32|f64)")
def _copy_sign(kind: str) -> Operation:
    return Operation(lambda sign, size: np.copysign(size, sign), kind, (kind, kind))


@instruction(rf"setp\.((?:eq|ne|lt|le|gt|ge)u?|num|nan)(?:\.(and|or|xor))?{_FLOAT}")
def _compare(name: str, logic: str | None, ftz: str | None, kind: str) -> Operation:
    def test(a: Array, b: Array) -> Array:
        unordered: Array = np.isnan(a) | np.isnan(b)
        if name in ("num", "nan"):
            return unordered if name == "nan" else ~unordered
        holds = COMPARISONS[name[:2]](*((flush(a), flush(b)) if ftz else (a, b)))
        return np.where(unordered, name.endswith("u"), holds)

    return comparison(test, logic, kind)
