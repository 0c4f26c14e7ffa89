"""Write the numbarope call that reproduces a finding, as one expression on NumPy arrays."""

import math

from numbarope._diagnose.axes import Sections, fitting_sections
from numbarope._diagnose.convention import Norm, Rope
from numbarope._diagnose.search import Finding

_HEAD_MAJOR = ("bhsd", "hsd")


def write_call(
    finding: Finding, shape: tuple[int, ...], weight: tuple[int, ...] | None, positioned: bool
) -> str:
    """It uses the names `nr`, `x`, `weight` and `positions`. `shape` and `weight` are shapes."""
    rope, norm, dump = finding.outcome.rope, finding.outcome.norm, finding.dump
    source = "x" if norm is None else _norm(norm, dump.layout, shape, weight)
    if rope is None:
        return source

    # The ops have no layout without a head axis.
    layout = {"sd": "shd", "d": "hd"}.get(dump.layout, dump.layout)
    added, dropped = ("[..., None, :]", "[..., 0, :]") if layout != dump.layout else ("", "")
    source, steps = source + added, _steps(rope)
    for number, (rotary, positions) in enumerate(steps, 1):
        place = [f'layout="{layout}"'] + [f"positions={positions}"] * positioned
        if finding.offsets or rope.offset:
            place.append(f"offset={list(finding.offsets) if finding.offsets else rope.offset}")
        if number == len(steps) and dump.out_layout != dump.layout:
            place.append(f'out_layout="{dump.out_layout}"')
        if number == 1 and norm is not None and _is_plain(norm, shape, weight) and not rope.inverse:
            named = "None" if norm.weight is None else "weight"
            arguments = [f"x{added}", named, rotary, *place, *_options(norm)]
            source = f"nr.rms_norm_rope({', '.join(arguments)})"
        else:
            arguments = [source, rotary, *place] + ["inverse=True"] * bool(rope.inverse)
            source = f"nr.rope({', '.join(arguments)})"
    return source + dropped


def _steps(rope: Rope) -> list[tuple[str, str]]:
    """A Rotary and its positions for each call. Axes that no sections describe take one each."""
    if rope.possible_axes is None:
        return [(_rotary(rope), "positions")]
    if fitting := fitting_sections(rope.possible_axes):
        return [(_rotary(rope, fitting[0]), "positions")]
    return [(_rotary(step), f"positions[{axis}]") for axis, step in rope.by_axis()]


def _rotary(rope: Rope, sections: Sections | None = None) -> str:
    assert rope.inv_freq is not None
    options = ["interleaved=True"] * bool(rope.interleaved)
    options += [f"start={rope.start}"] * bool(rope.start)
    if sections is not None:
        options += [f"sections={sections.counts}"] + ["cycle_sections=True"] * sections.cycle
    if rope.base is not None and rope.scale == 1:
        return f"nr.Rotary({', '.join([f'{rope.dim}', f'base={rope.base!r}', *options])})"
    if rope.base is not None:
        frequencies = f"nr.Rotary({rope.dim}, base={rope.base!r}).inv_freq"
    else:
        frequencies = f"[{', '.join(f'{frequency:.10g}' for frequency in rope.inv_freq)}]"
    options += [f"scale={rope.scale!r}"] * (rope.scale != 1)
    return f"nr.Rotary.from_inv_freq({', '.join([frequencies, *options])})"


def _is_plain(norm: Norm, shape: tuple[int, ...], weight: tuple[int, ...] | None) -> bool:
    """Whether the ops take the input and the weight as they are."""
    fits = norm.weight is None or weight == (norm.width,)
    return fits and norm.width == shape[-1] and not norm.subtracts_mean


def _options(norm: Norm) -> list[str]:
    options = [f"eps={norm.eps!r}"] + ["weight_offset=1.0"] * bool(norm.weight_offset)
    return options + ["round_before_weight=True"] * bool(norm.round_before_weight)


def _norm(norm: Norm, layout: str, shape: tuple[int, ...], weight: tuple[int, ...] | None) -> str:
    size = norm.width if norm.weight is None or weight is None else math.prod(weight)
    rows, restore = "x", ""
    if layout in _HEAD_MAJOR and max(size, norm.width) > shape[-1]:
        rows, restore = "x.swapaxes(-2, -3)", ".swapaxes(-2, -3)"
        shape = (*shape[:-3], shape[-2], shape[-3], shape[-1])
    if norm.width != shape[-1] or size > norm.width:
        rows, restore = f"{rows}.reshape(-1, {norm.width})", f".reshape({shape}){restore}"
    if norm.subtracts_mean:
        rows = f'({rows} - {rows}.mean(-1, keepdims=True, dtype="float32")).astype(x.dtype)'

    flat = "weight" if weight is not None and len(weight) == 1 else "weight.ravel()"
    if size > norm.width:  # Each head has a weight of its own, which the op does not take.
        gain = f'{"1 + " * bool(norm.weight_offset)}{flat}.astype("float32")'
        normalized = f"nr.rms_norm({rows}, eps={norm.eps!r}).reshape(-1, {size})"
        return f"({normalized} * ({gain})).astype(x.dtype){restore}"
    if size < norm.width:
        flat = f"{flat}[None].repeat({norm.width // size}, 0).ravel()"
    arguments = [rows] + [flat] * (norm.weight is not None) + _options(norm)
    return f"nr.rms_norm({', '.join(arguments)}){restore}"
