"""From a plan to the records that its kernel receives."""

import math
import struct
from collections.abc import Sequence

from numbarope._core.plan import ITEMSIZE, MAX_HEAD_DIM, HeadPlan, Operand, Part, Rotation, RowPlan
from numbarope._core.plan import Scale as PlannedScale
from numbarope._core.symbolic import most, where
from numbarope_cpu.params import (
    CACHE_LINE,
    CACHED,
    INDEX_TYPES,
    MIN_STREAMED_BYTES,
    STREAMED,
    STREAMED_NARROW,
    WORD,
    Angles,
    Array,
    HeadParams,
    HeadPart,
    HostMemory,
    RowArray,
    RowParams,
    Scale,
    Strides,
    size_of,
)
from numbarope_cpu.thread_group import Work
from numbarope_cpu.variants import MAX_TILE, head_variant, part_variant

# A tile is as long as its scratch allows only where ranges run along it. Angles then stay in cache.
_SHORT_TILE = 8
# Widening a weight takes a pass of its own, which fewer rows than this do not repay.
_MIN_ROWS_TO_WIDEN = 4
_ZEROS = HostMemory(bytes(MAX_HEAD_DIM * WORD))
"""What a head kernel reads in place of an absent weight."""


def row_params(plan: RowPlan, work: Work, large: int) -> tuple[object, ...]:
    """`large` says whether the results will have left the cache before they are read."""
    (*sizes, _), gradient, quantization = plan.source.shape, plan.gradient, plan.quantization
    partials = gradient.partials if gradient else None
    inputs = dict(
        source=plan.source,
        residual=plan.residual,
        gate=plan.gate.values if plan.gate else None,
        upstream=gradient.upstream if gradient else None,
    )
    results = dict(
        summed=plan.summed, target=plan.target, gate_gradient=gradient.gate if gradient else None
    )
    others = dict(
        weight=plan.weight,
        x_weight=plan.branch.weight,
        partials=partials._replace(strides=partials.strides[1:]) if partials else None,
        scales=quantization.computed if quantization else None,
    )
    stores = _row_stores(results, [operand for operand in inputs.values() if operand], large)
    # Absent arrays share the first record.
    records, offsets = [(RowArray(0, 0, 0), *[0] * len(sizes))], {}
    first, record_size = (
        size_of(RowParams) + WORD * len(sizes),
        size_of(RowArray) + WORD * len(sizes),
    )
    for name, operand in (inputs | results | others).items():
        offsets[name] = first + record_size * len(records) if operand else first
        if operand:
            step, *strides = [*reversed(operand.strides), *[0] * len(sizes)][: len(sizes) + 1]
            records.append((RowArray(operand.address, step, stores.get(name, CACHED)), *strides))
    params = RowParams(
        work=work,
        rows=math.prod(sizes),
        axes=len(sizes),
        groups=sizes[-1] if plan.weight and len(plan.weight.shape) > 1 else 1,
        widens_gain=math.prod(sizes) >= _MIN_ROWS_TO_WIDEN,
        split_stride=math.prod(partials.shape[1:]) * ITEMSIZE[partials.dtype] if partials else 0,
        eps=plan.norm.eps,
        weight_offset=plan.norm.weight_offset,
        x_scale=1.0 if plan.branch.scale is None else plan.branch.scale,
        scale=_scale(quantization.given if quantization else None),
        **offsets,
    )
    return params, *reversed(sizes), *records


def head_params(plan: HeadPlan, work: Work, large: int, pair_axes: int) -> tuple[object, ...]:
    """`pair_axes` is the address of what `axis_of_each_pair` gave."""
    batch, tokens, _, _ = plan.parts[0].source.shape
    parts = [_head_part(plan, part, large) for part in plan.parts]
    along_tokens = most(*(part.along_tokens for part in parts))
    params = HeadParams(
        work=work,
        batch=batch,
        tokens=tokens,
        parts=len(parts),
        tile=where(along_tokens, MAX_TILE, _SHORT_TILE),
        eps=plan.norm.eps,
        slots=_array(plan.slots),
        angles=_angles(plan.rotation, pair_axes),
    )
    return params, *parts


def axis_of_each_pair(rotation: Rotation) -> bytes:
    """As int32."""
    axes = [axis for axis, size in enumerate(rotation.sections) for _ in range(size)]
    if rotation.cycle_sections:
        axes = [0] * rotation.pairs
        for axis, size in enumerate(rotation.sections):
            for pair in range(axis, rotation.pairs, len(rotation.sections))[:size]:
                axes[pair] = axis
    return struct.pack(f"{len(axes)}i", *axes)


def _head_part(plan: HeadPlan, part: Part, large: int) -> HeadPart:
    _, tokens, heads, _ = part.source.shape
    _, token_stride, head_stride, _ = map(abs, part.source.strides)
    own, gradient = part_variant(plan, part), part.gradient
    return HeadPart(
        variant=head_variant(plan).parts.index(own),
        heads=heads,
        source=_array(part.source),
        target=_array(part.target),
        weight=_array(part.weight)
        if part.weight
        else _array(None)._replace(address=_ZEROS.address),
        weight_offset=plan.norm.weight_offset if part.weight else 1.0,
        upstream=_array(gradient.upstream if gradient else None),
        partials=_array(gradient.partials if gradient else None),
        scale=_scale(part.scale),
        block_size=part.target.shape[1] if part.paged else 0,
        # Follow the source through memory, unless that makes ranges very short.
        along_tokens=not (part.paged or part.across_heads)
        and (tokens > 1) & ((head_stride > token_stride) | (heads < 4)),
        streaming=large * _stores(part.target, [part.source], own.data.dense, own.lengths),
        # While the data is in the cache, the sums that run ahead fetch it soon enough.
        prefetches=large | (not own.shares_gain),
    )


def _angles(rotation: Rotation | None, pair_axes: int) -> Angles:
    if rotation is None:
        absent = _array(None)
        return Angles(0, 0, 0, absent, absent, absent, absent, 1.0, 1.0)
    return Angles(
        axes=len(rotation.sections),
        pair_axes=pair_axes,
        offset=rotation.offset,
        positions=_array(rotation.positions),
        offsets=_array(rotation.offsets),
        cos=_array(rotation.turns or rotation.cos),
        sin=_array(rotation.sin),
        cos_scale=rotation.scale,
        sin_scale=-rotation.scale if rotation.inverse else rotation.scale,
    )


def _row_stores(
    results: dict[str, Operand | None], inputs: Sequence[Operand], large: int
) -> dict[str, int]:
    """Of two results, only the first that can be is streamed, and only in whole lines.

    Two streams that start at the same place in their pages can be ten times as slow, and a narrow
    stream gains nothing beside ordinary stores.
    """
    present = {name: operand for name, operand in results.items() if operand}
    dense, stores = all(each.dense for each in (*inputs, *present.values())), {}
    for name, operand in present.items():
        kind = large * _stores(operand, inputs, dense, operand.shape[-1:])
        stores[name] = kind if len(present) == 1 else where(kind == STREAMED, STREAMED, CACHED)
        large &= stores[name] == CACHED
    return stores


def _stores(target: Operand, inputs: Sequence[Operand], dense: bool, lengths: Sequence[int]) -> int:
    """How to store large results, whose rows are written in segments of these lengths.

    Streaming stores fault unless aligned, and are slow unless they soon fill each line. In place,
    each line is in the cache already, and an ordinary store is the cheaper.
    """
    itemsize, (*strides, _) = ITEMSIZE[target.dtype], target.strides
    if not dense or any(length * itemsize % MIN_STREAMED_BYTES for length in lengths):
        return CACHED
    row_bytes, source = target.shape[-1] * itemsize, inputs[0]
    alignment, bits = math.gcd(row_bytes, CACHE_LINE), target.address
    adjacent: int = False
    for stride, source_stride in zip(strides, source.strides, strict=False):
        bits |= stride
        # Rows that end within a line must be written one after another.
        adjacent |= (stride == row_bytes) & (source_stride == source.strides[-1] * source.shape[-1])
    wide = (adjacent | (alignment == CACHE_LINE)) & (bits % alignment == 0)
    narrow = adjacent & (bits % MIN_STREAMED_BYTES == 0)
    stores = where(wide, STREAMED, narrow * STREAMED_NARROW)
    for operand in inputs:
        stores *= target.address != operand.address
    return stores


def _scale(scale: PlannedScale | None) -> Scale:
    if isinstance(scale, Operand):
        return Scale(1.0, scale.address, scale.strides[0])
    return Scale(1.0 if scale is None else scale, 0, 0)


def _array(operand: Operand | None) -> Array:
    if operand is None:
        return Array(0, Strides(0, 0, 0, 0), 0)
    strides = Strides(*(0, 0, 0, *operand.strides)[-4:])
    return Array(operand.address, strides, INDEX_TYPES.get(operand.dtype, 0))
