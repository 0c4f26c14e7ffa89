"""The `cvt` instruction."""

import numpy as np

from numbarope_cuda.emulator.floats import flush
from numbarope_cuda.emulator.integers import join
from numbarope_cuda.emulator.rounding import TO_INTEGER, float8_bits, odd_sum, round_to, two_sum
from numbarope_cuda.emulator.table import TYPES, Array, Operation, instruction

_INTEGER = "([su](?:8|16|32|64))"
_FLOAT = "(f16|bf16|f32|f64)"


def _widen(value: Array, kind: str, ftz: str | None = None) -> Array:
    """Any float as a float64."""
    if kind == "bf16":
        value = (value.astype(np.uint32) << 16).view(np.float32)
    return (flush(value) if ftz and kind == "f32" else value).astype(np.float64)


def _narrow(value: Array, kind: str, mode: str, ftz: str | None = None) -> Array:
    """Float64 values, rounded once."""
    if kind == "f64":
        return value
    if mode != "rn" or kind == "bf16":
        value = round_to(value, kind, mode)
    if kind == "bf16":
        result = (value.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    else:
        result = value.astype(TYPES[kind])
    if np.count_nonzero(invalid := np.isnan(value)):
        signed = result.view(f"i{result.itemsize}")
        signed[invalid] = np.iinfo(signed.dtype).max  # a GPU's NaN: all ones but the sign
    return flush(result) if ftz and kind == "f32" else result


@instruction(rf"cvt(\.sat)?\.{_INTEGER}\.{_INTEGER}")
def _integer_to_integer(saturate: str | None, target: str, source: str) -> Operation:
    def convert(value: Array) -> Array:
        if saturate:
            old, new = np.iinfo(TYPES[source]), np.iinfo(TYPES[target])
            value = np.clip(value, max(old.min, new.min), min(old.max, new.max))
        return value.astype(TYPES[target])

    return Operation(convert, target, (source,))


@instruction(r"cvt\.pack\.sat\.([su]8)\.s32\.b32")
def _pack_bytes(target: str) -> Operation:
    """Two saturated bytes, the first above the second, and above both the low half of `rest`."""
    saturate = _integer_to_integer(".sat", target, "s32").function

    def convert(high: Array, low: Array, rest: Array) -> Array:
        return join(join(saturate(low), saturate(high)), rest.astype(np.uint16))

    return Operation(convert, "b32", ("s32", "s32", "b32"))


@instruction(rf"cvt\.(r[nzmp])\.{_FLOAT}\.{_INTEGER}")
def _integer_to_float(mode: str, target: str, source: str) -> Operation:
    def convert(value: Array) -> Array:
        if value.itemsize < 8:
            return _narrow(value.astype(np.float64), target, mode)
        high, low = (value >> 32) * 2.0**32, (value & 0xFFFFFFFF).astype(np.float64)
        if target != "f64":
            return _narrow(odd_sum(high, low), target, mode)
        nearest, error = two_sum(high, low)
        way = {"rn": 0, "rz": -np.sign(nearest), "rm": -1, "rp": 1}[mode]
        return np.where(error * way > 0, np.nextafter(nearest, error * np.inf), nearest)

    return Operation(convert, target, (source,))


@instruction(rf"cvt\.(r[nzmp])i(\.ftz)?(?:\.sat)?\.{_INTEGER}\.{_FLOAT}")
def _float_to_integer(mode: str, ftz: str | None, target: str, source: str) -> Operation:
    dtype = TYPES[target]
    limits = np.iinfo(dtype)
    # The ISA turns NaN into 0, or into the top bit alone when either type has 64 bits.
    has_64_bits = source == "f64" or limits.bits == 64
    invalid = np.array(has_64_bits << (limits.bits - 1), np.uint64).astype(dtype)

    def convert(value: Array) -> Array:
        whole = np.maximum(TO_INTEGER[mode](_widen(value, source, ftz)), float(limits.min))
        result = np.where(whole >= float(limits.max), dtype.type(limits.max), whole.astype(dtype))
        return np.where(np.isnan(whole), invalid, result)

    return Operation(convert, target, (source,))


@instruction(rf"cvt(?:\.(r[nzmp])(i)?)?(\.ftz)?(\.sat)?\.{_FLOAT}\.{_FLOAT}")
def _float_to_float(
    mode: str | None, whole: str | None, ftz: str | None, sat: str | None, target: str, source: str
) -> Operation:
    def convert(value: Array) -> Array:
        value = _widen(value, source, ftz)
        if mode and whole:
            value = TO_INTEGER[mode](value)
        if sat:
            value = np.where(value > 0, np.minimum(value, 1), 0)
        return _narrow(value, target, mode or "rn", ftz)

    return Operation(convert, target, (source,))


@instruction(r"cvt\.(rn|rz)\.(f16|bf16)x2\.f32")
def _pack_pair(mode: str, kind: str) -> Operation:
    def convert(high: Array, low: Array) -> Array:
        return join(*(_narrow(half.astype(np.float64), kind, mode) for half in (low, high)))

    return Operation(convert, f"{kind}x2", ("f32", "f32"))


@instruction(r"cvt\.rn\.satfinite\.(e4m3|e5m2)x2\.f32")
def _pack_float8_pair(kind: str) -> Operation:
    def convert(high: Array, low: Array) -> Array:
        return join(*(float8_bits(half.astype(np.float64), kind) for half in (low, high)))

    return Operation(convert, "b16", ("f32", "f32"))
