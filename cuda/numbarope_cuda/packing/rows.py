"""The arguments of the row kernels."""

import math
from dataclasses import replace

from numbarope._core.plan import LARGEST, Gradient, Quantization, RowPlan, arithmetic_of
from numbarope_cuda import shapes
from numbarope_cuda.device import Shape
from numbarope_cuda.packing.common import (
    BY_ONE,
    Layout,
    all_aligned,
    divisor,
    fixed,
    interval,
    scale,
)
from numbarope_cuda.params import Branch, Measure, RowGradients, RowParams
from numbarope_cuda.variants import Variant

_UNMERGED_RANK = 3
"""Row axes that did not merge are padded, so that one kernel serves a transposed tensor's sizes."""
_NO_STOP = 2**30
"""For a row that its team covers exactly: NVVM can then drop the test of each vector."""


def row_call(plan: RowPlan, capability: tuple[int, int]) -> tuple[Variant, Shape]:
    *axes, width = plan.source.shape
    layout, backward = _layout(plan, capability), plan.gradient is not None
    if len(axes) > 1 or not layout.aligned:
        axes = [1] * (_UNMERGED_RANK - len(axes)) + axes
    rows, rank, quantization = math.prod(axes), len(axes), plan.quantization
    group_members = _group_members(quantization, width, layout.lanes)
    computed = quantization.computed if quantization else None
    shape = shapes.row_shape(layout.dtype, layout.lanes, width, backward=backward)
    team = max(shape.team, group_members)
    block, covered = shapes.block_of(team, backward=backward), team * layout.lanes
    stop = _NO_STOP if shape.chunks * shape.vectors * covered == width else width
    intervals = tuple(interval(number * covered, stop) for number in range(shape.vectors))
    params = RowParams(
        rows=rows,
        inner_axes=tuple(map(divisor, axes[1:])),
        intervals=layout.if_aligned(intervals),
        chunk=layout.if_aligned(fixed(shape.vectors * covered)),
        chunks=layout.if_aligned(fixed(shape.chunks)),
        norm=layout.norm(plan.norm, plan.weight is not None, width, team, block),
        source=layout.strided(plan.source, rank),
        target=layout.strided(plan.target, rank),
        weight=layout.if_aligned(layout.strided(plan.weight, rank)),
        residual=layout.strided(plan.residual, rank),
        summed=layout.strided(plan.summed, rank),
        gate=layout.strided(plan.gate.values if plan.gate else None, rank),
        gate_first=fixed(plan.gate is not None and plan.gate.first),
        sigmoid=fixed(plan.gate is not None and plan.gate.sigmoid),
        branch=_branch(plan, layout, rank),
        scale=scale(quantization.given if quantization else None),
        measure=Measure(
            scales=replace(layout, aligned=False).strided(computed, rank, "float32"),
            limit=fixed(LARGEST.get(plan.target.dtype, 1.0)),
            group_members=fixed(group_members),
        ),
    )
    kind = "held" if shape.chunks == 1 else "looping"
    heavy = plan.gate is not None if backward else plan.branch.norm
    bound = shapes.launch_bound(block, backward=backward, heavy=heavy)
    if plan.gradient is None:
        variant = Variant("row", f"{kind}_row", layout.format(), bound, (params,))
        return variant, shapes.launch_shape(shapes.divide_up(rows, block // team), block)
    gradients, blocks = _gradients(plan, plan.gradient, layout, params, block // team)
    variant = Variant("row_backward", f"{kind}_rows", layout.format(), bound, (params, gradients))
    return variant, shapes.launch_shape(blocks, block)


def _layout(plan: RowPlan, capability: tuple[int, int]) -> Layout:
    """A quantised result takes eight channels to a vector, so that a warp covers any group."""
    dtype = (plan.gradient.upstream if plan.gradient else plan.source).dtype
    lanes = shapes.lanes_of(plan.target.dtype if plan.quantization else dtype)
    operands = [
        plan.source,
        plan.target,
        plan.weight,
        plan.residual,
        plan.summed,
        plan.branch.weight,
    ]
    operands += [plan.gate.values if plan.gate else None, *(plan.gradient or ())]
    aligned = plan.source.shape[-1] % lanes == 0 and all_aligned(operands, lanes)
    return Layout(dtype, lanes, aligned, capability)


def _branch(plan: RowPlan, layout: Layout, rank: int) -> Branch:
    norm, weight, factor = plan.branch
    return Branch(
        normalized=fixed(norm),
        weight=layout.strided(weight, rank),
        weight_offset=plan.norm.weight_offset if weight else fixed(1.0),
        scaled=fixed(factor is not None),
        scale=fixed(1.0) if factor is None else factor,
    )


def _group_members(quantization: Quantization | None, width: int, lanes: int) -> int:
    size = quantization.group_size if quantization else width
    return size // lanes if size < width else 0


def _gradients(
    plan: RowPlan, gradient: Gradient, layout: Layout, params: RowParams, teams: int
) -> tuple[RowGradients, int]:
    """With the number of blocks."""
    rank, partials = len(params.source.strides), gradient.partials
    grouped = plan.weight is not None and len(plan.weight.shape) == 2
    groups = plan.source.shape[-2] if grouped else 1
    splits = partials.shape[0] if partials else shapes.divide_up(params.rows, groups * teams)
    by_split = layout.strided(partials, 2, arithmetic_of(layout.dtype))
    gradients = RowGradients(
        splits=splits,
        grouped=fixed(grouped),
        groups=divisor(groups) if grouped else BY_ONE,
        upstream=layout.strided(gradient.upstream, rank),
        gate=layout.strided(gradient.gate, rank),
        partials=layout.if_aligned(
            by_split if grouped else by_split._replace(strides=by_split.strides[::-1])
        ),
    )
    return gradients, splits * groups
