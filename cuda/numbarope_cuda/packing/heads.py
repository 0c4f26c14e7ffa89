"""The arguments of the head kernels."""

import math
from dataclasses import replace
from typing import NamedTuple

from numbarope._core.plan import HeadPlan, Operand, Part, Rotation, arithmetic_of
from numbarope_cuda import shapes
from numbarope_cuda.device import Shape
from numbarope_cuda.packing.common import (
    BY_ONE,
    ZERO,
    Layout,
    all_aligned,
    divisor,
    fixed,
    interval,
    scale,
)
from numbarope_cuda.params import (
    INDEX_DTYPES,
    Across,
    Angles,
    Channels,
    HeadParams,
    HeadPart,
    Indices,
    Interval,
    Pages,
    Positions,
    Sections,
    Strided,
    Team,
    Tokens,
)
from numbarope_cuda.shapes import bits_for, divide_up
from numbarope_cuda.variants import Variant, frozen

_NO_ROTATION = Rotation(0, 0, False, (0,), False, None, None, None, 1.0, False, None, None, 0, 0)


class _Deal(NamedTuple):
    """How a head's channels go to a team, at two vectors a thread."""

    channels: Channels
    team: int


def head_call(
    plan: HeadPlan, capability: tuple[int, int], multiprocessors: int
) -> tuple[Variant, Shape]:
    layout, backward = _layout(plan, capability), plan.parts[0].gradient is not None
    batch, length = plan.parts[0].source.shape[:2]
    tokens, batched = batch * length, plan.slots is None
    deals = [_deal(part, plan.rotation, layout) for part in plan.parts]
    block = _block(plan, deals, backward)
    threads = sum(
        deal.team << bits_for(part.source.shape[2])
        for part, deal in zip(plan.parts, deals, strict=True)
    )
    per_team_bits = shapes.heads_per_team_bits(tokens * threads, multiprocessors, backward=backward)

    def head_part(part: Part, deal: _Deal) -> HeadPart:
        *_, heads, width = part.source.shape
        upstream, partials, _ = part.gradient or (None, None, None)
        per_token_bits = shapes.teams_per_token_bits(heads, per_team_bits)
        norm = layout.norm(plan.norm, part.weight is not None, width, deal.team, block)
        teams = shapes.teams_in(block, deal.team)
        source, target = layout.strided(part.source, 3), layout.strided(part.target, 3)
        sums = layout.strided(partials, 1, arithmetic_of(layout.dtype))
        blocks = partials.shape[0] if partials else divide_up(tokens << per_token_bits, teams)
        if part.across_heads:
            team = Team(*map(fixed, (deal.team, bits_for(deal.team), block // deal.team)))
            blocks, norm = tokens, norm._replace(team=layout.if_aligned(team))
        return HeadPart(
            blocks=blocks,
            per_token_bits=per_token_bits,
            heads=heads,
            channels=deal.channels,
            normalized=fixed(part.norm),
            norm=norm if part.norm else norm._replace(eps=fixed(0.0)),
            paged=fixed(part.paged),
            source=source if batched else _flat(source),
            target=target if batched or part.paged else _flat(target),
            weight=layout.if_aligned(layout.line(part.weight)),
            scale=scale(part.scale),
            upstream=layout.strided(upstream, 3),
            partials=layout.if_aligned(sums) if backward else sums,
        )

    parts = list(map(head_part, plan.parts, deals))
    unused = frozen(parts[0])._replace(blocks=ZERO)
    first, second, third = (*parts, unused, unused)[:3]
    params = HeadParams(
        tokens=Tokens(tokens, fixed(batched), divisor(length) if batched else BY_ONE),
        angles=_angles(plan.rotation, layout),
        pages=_pages(plan, layout),
        parts=(first, second, third),
    )
    heavy = len(params.angles.sections.edges) > 1 or any(
        part.scale is not None for part in plan.parts
    )
    module = "head_backward" if backward else "head"
    bound = shapes.launch_bound(block, backward=backward, heavy=heavy)
    variant = Variant(module, "heads", layout.format(), bound, (params,))
    if plan.parts[0].across_heads:
        across = _across(plan, deals, layout, block)
        variant = variant._replace(function="heads_across", arguments=(params, across))
    return variant, shapes.launch_shape(sum(part.blocks for part in parts), block)


def _block(plan: HeadPlan, deals: list[_Deal], backward: bool) -> int:
    block = shapes.block_of(max(deal.team for deal in deals), backward=backward)
    if not plan.parts[0].across_heads:
        return block
    heads = max(part.source.shape[2] for part in plan.parts if part.across_heads)
    return shapes.block_across(heads, deals[0].team, at_least=block)


def _across(plan: HeadPlan, deals: list[_Deal], layout: Layout, block: int) -> tuple[Across, ...]:
    """One for each of the kernel's three parts. Those that want it come first."""
    wanted = [
        Across(
            wanted=fixed(True),
            norm=layout.norm(plan.norm, False, math.prod(part.source.shape[2:]), block, block),
            loops=layout.if_aligned(fixed(part.source.shape[2] * deal.team > block)),
            weight_stride=part.weight.strides[0] if part.weight else ZERO,
        )
        for part, deal in zip(plan.parts, deals, strict=True)
        if part.across_heads
    ]
    spare = frozen(wanted[0])._replace(wanted=fixed(False))
    return (*wanted, spare, spare)[:3]


def _layout(plan: HeadPlan, capability: tuple[int, int]) -> Layout:
    dtype = plan.parts[0].source.dtype
    lanes, edges = shapes.lanes_of(dtype), [part.source.shape[-1] for part in plan.parts]
    if rotation := plan.rotation:
        edges += [rotation.start, rotation.pairs * (2 if rotation.interleaved else 1)]
    operands = [
        operand
        for part in plan.parts
        for operand in (part.source, part.target, part.weight, *(part.gradient or ()))
    ]
    aligned = all(edge % lanes == 0 for edge in edges) and all_aligned(operands, lanes)
    return Layout(dtype, lanes, aligned, capability)


def _middle(rotation: Rotation, lanes: int) -> int:
    """Where the second vectors of the rotating threads begin, in channels from the start."""
    if rotation.interleaved:
        return min(divide_up(rotation.pairs, lanes) * lanes, 2 * rotation.pairs)
    return rotation.pairs


def _deal(part: Part, rotation: Rotation | None, layout: Layout) -> _Deal:
    rotation = rotation if rotation and part.rotate else _NO_ROTATION
    start, width, lanes = rotation.start, part.source.shape[-1], layout.lanes
    middle, stop = start + _middle(rotation, lanes), start + 2 * rotation.pairs
    rotating = divide_up(rotation.pairs, lanes)
    passing = divide_up(divide_up(start, lanes) + divide_up(width - stop, lanes), 2)
    channels = Channels(
        rotating_members=fixed(rotating),
        rotating=(interval(start, middle), interval(middle, stop)),
        front=interval(0, start),
        back=interval(stop, width),
    )
    channels = layout.if_aligned(channels)
    if not rotating:  # Then the part needs no code for angles.
        channels = channels._replace(rotating_members=fixed(0))
    team = shapes.team_of(rotating + passing)
    # Across heads, a block holds several teams even of many warps, so they must be 2ⁿ threads.
    return _Deal(channels, 1 << bits_for(team) if part.across_heads else team)


def _angles(given: Rotation | None, data: Layout) -> Angles:
    """A strided table, such as a complex one, is read by element without slowing the data."""
    rotation = given or _NO_ROTATION
    sections, offsets = rotation.sections, rotation.offsets
    offsets = offsets and offsets._replace(strides=(ZERO, *offsets.strides, ZERO))
    indices = data.if_aligned((_indices(rotation.positions), _indices(offsets)))
    pairs: tuple[Interval, ...]
    if rotation.interleaved:  # Each of a thread's two vectors holds half as many whole pairs.
        middle, lanes = _middle(rotation, data.lanes) // 2, data.lanes // 2
        pairs = (interval(0, middle), interval(middle, rotation.pairs))
    else:
        pairs, lanes = (interval(0, rotation.pairs),), data.lanes
    aligned = data.aligned and all_aligned((rotation.turns, rotation.cos, rotation.sin), lanes)
    layout = replace(data, lanes=lanes, aligned=aligned)
    cos, sin = layout.strided(rotation.cos, 3), layout.strided(rotation.sin, 3)
    edges = [
        len(sections) * count if rotation.cycle_sections else sum(sections[:axis])
        for axis, count in enumerate(sections)
    ]
    angles = Angles(
        interleaved=fixed(rotation.interleaved),
        pairs=data.if_aligned(pairs),
        turns=layout.line(rotation.turns, "int64"),
        cos=cos if len(sections) > 1 else _flat(cos),
        sin=sin if len(sections) > 1 else _flat(sin),
        cos_scale=float(rotation.scale),
        sin_scale=float(-rotation.scale if rotation.inverse else rotation.scale),
        positions=Positions(*indices, rotation.offset, rotation.lowest, rotation.highest),
        sections=data.if_aligned(
            Sections(fixed(rotation.cycle_sections), tuple(map(fixed, edges)))
        ),
    )
    return angles if given else frozen(angles)


def _pages(plan: HeadPlan, layout: Layout) -> Pages:
    if plan.slots is None:
        return Pages(_indices(None), BY_ONE, ZERO)
    blocks, block_size = plan.parts[-1].target.shape[:2]
    slots = plan.slots._replace(strides=(ZERO, ZERO, *plan.slots.strides))
    return Pages(layout.if_aligned(_indices(slots)), divisor(block_size), blocks * block_size)


def _indices(operand: Operand | None) -> Indices:
    if operand is None:
        return Indices(ZERO, (ZERO,) * 3, fixed(0))
    return Indices(operand.address, operand.strides, fixed(INDEX_DTYPES.index(operand.dtype)))


def _flat(array: Strided) -> Strided:
    """For an array whose index on its first axis is always 0."""
    return array._replace(strides=(ZERO, *array.strides[1:]))
