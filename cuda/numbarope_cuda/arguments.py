"""The named tuples that a kernel receives, and how a plan fills them.

Every kernel is `kernel(offset, eps, weight_offset, job)`. In a job, an int is an int64, a
`Small` is an int32 and a float has the arithmetic dtype. An array at address 0 is absent.
"""

import math
from typing import NamedTuple

from numbarope._plan import HeadPlan, Operand, Part, Plan, Rotation, RowPlan
from numbarope_cuda import shapes
from numbarope_cuda.device import Shape
from numbarope_cuda.shapes import divide_up

INDEX_DTYPES = ("int32", "uint32", "int64")


class Small(int):
    """A flag or a bounded count. A GPU needs two instructions for most of what an int64 does."""


class Line(NamedTuple):
    """One row or head in memory. An absent one reads as zeros and takes no stores."""

    address: int
    step: int
    """Bytes from one channel to the next."""
    present: int


class Strided(NamedTuple):
    """An array of lines."""

    address: int
    strides: tuple[int, ...]
    step: int


class Indices(NamedTuple):
    """An integer array, by `(axis, batch, token)`."""

    address: int
    strides: tuple[int, ...]
    kind: Small
    """Its dtype's place in `INDEX_DTYPES`."""


class Divisor(NamedTuple):
    """Divides any `0 <= n < 2**63` by `size`, as the top half of `2n * magic`, shifted right."""

    size: int
    magic: int
    shift: int


class Norm(NamedTuple):
    inv_width: float
    round_before_weight: Small


class RowJob(NamedTuple):
    rows: int
    inner_axes: tuple[Divisor, ...]
    """The sizes of all row axes but the first."""
    width: Small
    blocks: int
    norm: Norm
    source: Strided
    target: Strided
    residual: Strided
    summed: Strided
    weight: Line
    upstream: Strided
    partials: Strided


class Channels(NamedTuple):
    """How a head is dealt to a team. Channels `start` to `stop` turn, and split at `middle`."""

    start: Small
    middle: Small
    stop: Small
    width: Small
    turning_threads: Small
    front_runs: Small
    """Runs before `start`."""


class Angles(NamedTuple):
    pairs: Small
    turns: Line
    cos: Strided
    sin: Strided
    cos_scale: float
    sin_scale: float
    positions: Indices
    offsets: Indices
    lowest: int
    highest: int
    cycle_sections: Small
    section_edges: tuple[Small, ...]
    """For each axis, its first pair, or with `cycle_sections` the pair at which it stops."""


class HeadPart(NamedTuple):
    """One tensor. Each team takes `rounds` heads of one token, a whole crew of teams apart."""

    first_block: int
    blocks: int
    teams: int
    inner_axes: tuple[Divisor, Divisor]
    """Tokens in a batch, and teams in a token's crew."""
    rounds: int
    last_round: int
    """How many of a crew's teams still have a head in the last round."""
    norm: Small
    turn: Small
    paged: Small
    source: Strided
    target: Strided
    weight: Line
    upstream: Strided
    partials: Strided


class Pages(NamedTuple):
    slots: Indices
    block_size: Divisor
    capacity: int


class HeadJob(NamedTuple):
    channels: Channels
    norm: Norm
    angles: Angles
    pages: Pages
    parts: tuple[HeadPart, ...]
    """Always three. An unused one starts past the last block."""


Job = RowJob | HeadJob

_PAST_EVERY_BLOCK = 2**63 - 1


def job_of(plan: Plan, multiprocessors: int) -> tuple[Job, Shape]:
    """The kernel's last argument, and the launch shape that it was laid out for."""
    return _row_job(plan) if isinstance(plan, RowPlan) else _head_job(plan, multiprocessors)


def _row_job(plan: RowPlan) -> tuple[RowJob, Shape]:
    *axes, width = plan.source.shape
    backward = plan.gradient is not None
    upstream, partials, _ = plan.gradient or (None, None, None)
    team = shapes.row_shape(plan.source.dtype, width, backward=backward).team
    teams = shapes.teams_per_block(team, backward=backward)
    rows, rank = math.prod(axes), len(axes)
    job = RowJob(
        rows=rows,
        inner_axes=tuple(map(divisor, axes[1:])),
        width=Small(width),
        blocks=partials.shape[0] if partials else divide_up(rows, teams),
        norm=Norm(1 / width, Small(plan.norm.round_before_weight)),
        source=_strided(plan.source, rank),
        target=_strided(plan.target, rank),
        residual=_strided(plan.residual, rank),
        summed=_strided(plan.summed, rank),
        weight=_line(plan.weight),
        upstream=_strided(upstream, rank),
        partials=_strided(partials, 1),
    )
    return job, shapes.launch_shape(job.blocks, team, teams)


def _head_job(plan: HeadPlan, multiprocessors: int) -> tuple[HeadJob, Shape]:
    first = plan.parts[0]
    batch, tokens, _, width = first.source.shape
    channels, team = _channels(plan.rotation, width, shapes.lanes_of(first.source.dtype))
    teams = shapes.teams_per_block(team, backward=first.gradient is not None)
    heads = batch * tokens * sum(part.source.shape[2] for part in plan.parts)
    rounds = shapes.heads_per_team(heads * team, multiprocessors)
    parts, blocks = [], 0
    for part in plan.parts:
        parts.append(_head_part(part, blocks, teams, rounds))
        blocks += parts[-1].blocks
    unused = _head_part(first, _PAST_EVERY_BLOCK, teams, rounds)._replace(
        source=_strided(None, 3), target=_strided(None, 3), weight=_line(None)
    )
    job = HeadJob(
        channels=channels,
        norm=Norm(1 / width, Small(plan.norm.round_before_weight)),
        angles=_angles(plan.rotation or _NO_ROTATION),
        pages=_pages(plan),
        parts=(*parts, unused, unused)[:3],
    )
    return job, shapes.launch_shape(blocks, team, teams)


def _channels(rotation: Rotation | None, width: int, lanes: int) -> tuple[Channels, int]:
    """The deal, and the team that it needs at two runs a thread."""
    start, pairs, interleaved = (rotation or _NO_ROTATION)[:3]
    turning_threads, stop = divide_up(pairs, lanes), start + 2 * pairs
    middle = min(start + turning_threads * lanes, stop) if interleaved else start + pairs
    front_runs = divide_up(start, lanes)
    passing_threads = divide_up(front_runs + divide_up(width - stop, lanes), 2)
    channels = Channels(*map(Small, (start, middle, stop, width, turning_threads, front_runs)))
    return channels, shapes.team_of(turning_threads + passing_threads)


def _head_part(part: Part, first_block: int, teams_per_block: int, rounds: int) -> HeadPart:
    batch, tokens, heads, _ = part.source.shape
    upstream, partials, _ = part.gradient or (None, None, None)
    crew = divide_up(heads, rounds)
    teams, rounds = batch * tokens * crew, divide_up(heads, crew)
    return HeadPart(
        first_block=first_block,
        blocks=partials.shape[0] if partials else divide_up(teams, teams_per_block),
        teams=teams,
        inner_axes=(divisor(tokens), divisor(crew)),
        rounds=rounds,
        last_round=heads - (rounds - 1) * crew,
        norm=Small(part.norm),
        turn=Small(part.rotate),
        paged=Small(part.paged),
        source=_strided(part.source, 3),
        target=_strided(part.target, 3),
        weight=_line(part.weight),
        upstream=_strided(upstream, 3),
        partials=_strided(partials, 1),
    )


_NO_ROTATION = Rotation(0, 0, False, (0,), False, None, None, None, 1.0, False, None, None, 0, 0)


def _angles(rotation: Rotation) -> Angles:
    sections = rotation.sections
    edges = [
        len(sections) * pairs if rotation.cycle_sections else sum(sections[:axis])
        for axis, pairs in enumerate(sections)
    ]
    offsets = rotation.offsets
    return Angles(
        pairs=Small(rotation.pairs),
        turns=_line(rotation.turns),
        cos=_strided(rotation.cos, 3),
        sin=_strided(rotation.sin, 3),
        cos_scale=float(rotation.scale),
        sin_scale=float(-rotation.scale if rotation.inverse else rotation.scale),
        positions=_indices(rotation.positions),
        offsets=_indices(offsets and offsets._replace(strides=(0, *offsets.strides, 0))),
        lowest=rotation.lowest,
        highest=rotation.highest,
        cycle_sections=Small(rotation.cycle_sections),
        section_edges=tuple(map(Small, edges)),
    )


def _pages(plan: HeadPlan) -> Pages:
    caches = [part.target.shape[:2] for part in plan.parts if part.paged]
    blocks, block_size = caches[0] if caches else (0, 1)
    slots = plan.slots and plan.slots._replace(strides=(0, 0, *plan.slots.strides))
    return Pages(_indices(slots), divisor(max(int(block_size), 1)), blocks * block_size)


def divisor(size: int) -> Divisor:
    """Granlund and Montgomery's rounded-up reciprocal. A GPU has no divide instruction."""
    shift = (size - 1).bit_length()
    # 2**(63 + shift) // size + 1 as an int64, by long division, so that no step needs more bits.
    high, rest = (1 << 31 + shift) // size, (1 << 31 + shift) % size
    return Divisor(size, (high - 2**32) * 2**32 + (rest << 32) // size + 1, shift)


def _line(operand: Operand | None) -> Line:
    if operand is None:
        return Line(0, 0, Small(False))
    return Line(operand.address, operand.strides[-1], Small(True))


def _strided(operand: Operand | None, rank: int) -> Strided:
    if operand is None:
        return Strided(0, (0,) * rank, 0)
    return Strided(operand.address, operand.strides[:-1], operand.strides[-1])


def _indices(operand: Operand | None) -> Indices:
    if operand is None:
        return Indices(0, (0, 0, 0), Small())
    return Indices(operand.address, operand.strides, Small(INDEX_DTYPES.index(operand.dtype)))
