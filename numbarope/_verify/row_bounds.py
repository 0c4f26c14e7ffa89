"""The bounds of the norms of whole rows."""

from typing import Any

import numpy as np

from numbarope import reference
from numbarope._plan import arithmetic_of
from numbarope._verify.arrays import Array
from numbarope._verify.compare import Expected, exactly, finfo, ulp, within
from numbarope.reference._numbers import LARGEST, dtype_name, exact
from numbarope.reference._rows import by_group, gain, rms, sigmoid

Arguments = dict[str, Any]


def expect_rows(op: str, given: Arguments, strict: bool) -> list[Expected]:
    x, sums = given["x"], []
    values, drift = exact(x), np.zeros(x.shape)
    results = getattr(reference, op)(**given)
    if "residual" in given:
        values = results[-1]
        sums = [exactly("sum", values, given["residual"].dtype.name)]
    factor: Array | float = 1.0
    if "gate" in given:
        values, factor, drift = _gated(values, given, strict)
    room = rounding_room(values, x, given["weight"], given) * np.abs(factor)
    if "dtype" in given:
        return _quantized(results[0], results[1], room, given, strict) + sums
    out = results[0] if sums else results
    dtype = x.dtype.name
    return [within("out", out, dtype, np.abs(out), extra=room, drift=drift, strict=strict), *sums]


def rounding_room(values: Array, data: Array, weight: Array | None, given: Arguments) -> Array:
    """One unit of each normalised value through the gain, if the norm rounds before the weight."""
    if not given["round_before_weight"]:
        return np.zeros(values.shape)
    unit = ulp(values / rms(values, given["eps"]), data.dtype.name)
    return np.asarray(unit * np.abs(gain(weight, given["weight_offset"], data)))


def underflow(data: Array) -> float:
    """What a sigmoid, or a product with one, may lose at the bottom of the arithmetic's range."""
    return 4 * float(finfo(arithmetic_of(data.dtype.name)).smallest_normal)


def _gated(values: Array, given: Arguments, strict: bool) -> tuple[Array, Array | float, Array]:
    """What is normalised, what multiplies the norm, and the error from a sigmoid's underflow."""
    x, gate = given["x"], exact(given["gate"])
    silu = gate * sigmoid(gate)
    weights = np.abs(gain(given["weight"], given["weight_offset"], x))
    # Code that rounds at each step may hold either factor as a subnormal number of the dtype.
    step = 0.0 if strict else max(float(finfo(x.dtype.name).smallest_subnormal), 2.0**-118)
    lost = np.abs(values) * (underflow(x) * np.abs(gate) + step)
    if given["gate_first"]:
        values = values * silu
        return values, 1.0, (lost + underflow(x) + step) / rms(values, given["eps"]) * weights
    in_norm = step * (1 + weights) * np.abs(silu)
    return values, silu, lost / rms(values, given["eps"]) * weights + in_norm


def _quantized(y: Array, scale: Any, room: Array, given: Arguments, strict: bool) -> list[Expected]:
    dtype = dtype_name(given["dtype"])
    data = given["x"].dtype.name
    if given["scale"] is not None:
        drift = room / exact(scale).item()
        return [within("out", y, dtype, np.abs(y), drift=drift, data=data, strict=strict)]
    rooms = by_group(room, given["group_size"])
    scale_room = rooms.max(axis=-1) / LARGEST[dtype]
    for_scale = within("scale", scale, "float32", scale, drift=scale_room, data=data, strict=strict)
    # Whatever the scale is allowed to be off by, the values that it divides are off by too.
    from_scale = np.abs(by_group(y, given["group_size"])) * for_scale.allowed[..., None]
    drift = ((rooms + from_scale) / scale[..., None]).reshape(y.shape)
    return [within("out", y, dtype, np.abs(y), drift=drift, data=data, strict=strict), for_scale]
