"""The shapes and dtypes of a general call's results, for a compiler that has no data yet."""

import operator
from collections.abc import Sequence
from typing import Any, SupportsIndex

from numbarope._arrays import kind_of
from numbarope._calls import CALLS
from numbarope._plan import arithmetic_of
from numbarope._planning import heads, paged, rows
from numbarope._planning.layouts import parse_layouts

Shaped = tuple[Sequence[Any], str]


def result_shapes(options: tuple[Any, ...], inputs: Sequence[Any]) -> dict[str, Shaped]:
    """By the name of each result that applies. Sizes may be symbolic, and little is checked."""
    call = CALLS[options[0]]
    given = dict(zip(call.inputs, inputs, strict=True))

    def like(name: str) -> Shaped:
        dtype, shape = kind_of(name, given[name]).dtype_and_shape(given[name])
        return shape, dtype

    (shape, dtype), results = like(call.inputs[0]), call.results
    if call.planner is rows.forward:
        shapes = {results[0]: (shape, dtype)}
        if "residual" in given:
            shapes[results[-1]] = shape, like("residual")[1]
        if "scale" in given:
            chosen = rows.RowOptions(*options)
            shapes[results[0]] = shape, rows.quantized_dtype(chosen.dtype)
            if given["scale"] is None:
                size = chosen.group_size
                # A symbolic one chooses the kernel, so the graph is made to depend on its value.
                size = operator.index(size) if isinstance(size, SupportsIndex) else size
                groups = shape[-1] // rows.checked_group_size(size, shape[-1])
                shapes[results[1]] = (*shape[:-1], groups), "float32"
        return shapes
    if call.planner is heads.forward:
        layouts = heads.HeadOptions(*options)[2:4]
        pairs = zip(call.inputs, results, strict=False)
        return {result: (_transposed(like(name)[0], *layouts), dtype) for name, result in pairs}
    if call.planner is paged.forward:
        return {"out": (_q_of(shape, like("k_cache")[0]) if "qkv" in given else shape, dtype)}

    present = [name for name in ("x", "gate", "q", "k") if given.get(name) is not None]
    shapes = {f"gradient of {name}": like(name) for name in present}
    for name, weight in heads.WEIGHTS.items():
        if options[2] and given.get(weight) is not None:
            shapes[f"partials of {name}"] = like(weight)[0], arithmetic_of(dtype)
    if "upstream" in given and like("upstream")[1] != dtype:
        shapes["narrow gradient"] = like("upstream")
    return shapes


def _transposed(shape: Sequence[Any], layout: Any, out_layout: Any) -> list[Any]:
    source, target = parse_layouts(layout, out_layout)
    if len(source.letters) != len(shape):
        raise ValueError(f"{source} does not name each axis of a tensor of {tuple(shape)}.")
    return [shape[source.letters.index(axis)] for axis in target.letters]


def _q_of(qkv: Sequence[Any], k_cache: Sequence[Any]) -> Sequence[Any]:
    if len(qkv) != 2 or len(k_cache) != 4:
        raise ValueError(
            f"qkv is {tuple(qkv)} and k_cache is {tuple(k_cache)}; expected "
            "(tokens, channels) and (blocks, block_size, kv_heads, head_dim)."
        )
    (tokens, channels), (kv_heads, head_dim) = qkv, k_cache[2:]
    return tokens, channels // head_dim - 2 * kv_heads, head_dim
