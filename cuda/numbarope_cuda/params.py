"""The named tuples that a kernel receives.

In them, an int is an int64, a `Small` is an int32 and a float has the arithmetic dtype. Any of
them may be `Fixed`: it is then compiled into the kernel, and the branches that it decides vanish.
"""

from dataclasses import dataclass
from typing import NamedTuple

WARP = 32
MAX_TEAM = 1024
"""CUDA's limit on a block. A kernel that allows it gets at most 64 registers a thread."""
BACKWARD_BLOCK = 128
"""The threads in a backward block of small teams, which add up their weight gradients."""
ALIGNMENT = 16
"""Bytes in the widest load or store."""
INDEX_DTYPES = (None, "int32", "uint32", "int64")


class Small(int):
    """A flag or a bounded size. A GPU needs two instructions for most of what an int64 does."""


@dataclass(frozen=True)
class Fixed:
    """A number that the kernel is compiled for, and that takes no parameter."""

    value: float


@dataclass(frozen=True)
class Format:
    """How an array's elements are stored. It is all in its Numba type, and takes no parameter."""

    dtype: str
    arithmetic: str
    lanes: int
    """Channels in a vector."""
    aligned: bool
    """Whether every vector is whole and can move at once. If not, it moves by element."""
    native: bool
    """Whether this GPU has an instruction that rounds two floats to the dtype."""


class Line(NamedTuple):
    """One row or head in memory. An absent one reads as zeros and takes no stores."""

    format: Format
    address: int
    step: int
    """Bytes from one channel to the next."""
    present: int


class Strided(NamedTuple):
    """An array of lines."""

    first: Line
    strides: tuple[int, ...]


class Indices(NamedTuple):
    """An integer array, by `(axis, batch, token)`."""

    address: int
    strides: tuple[int, ...]
    kind: int
    """Its dtype's place in `INDEX_DTYPES`: 0 if there is no array."""


class Divisor(NamedTuple):
    """Divides any `0 <= n < 2**63` by `size`, as the top half of `2n * magic`, shifted right."""

    size: int
    magic: int
    shift: int


class Team(NamedTuple):
    """The threads that share a row or a head: 2ⁿ lanes of a warp, or the whole block."""

    size: int
    bits: int
    """Enough to number its members."""
    per_block: int


class Interval(NamedTuple):
    """Channels that a team covers with one vector each, in the order of its members."""

    start: int
    stop: int


class Norm(NamedTuple):
    data: Format
    team: Team
    inv_width: float
    eps: float
    weight_offset: float
    """1 without a weight, which reads as zeros."""
    round_before_weight: int


class Scale(NamedTuple):
    """What results are divided by, if `given`: a float32 in memory, or else `number`."""

    given: int
    number: float
    in_memory: int
    address: int
    stride: int
    """From one head's to the next."""


class Measure(NamedTuple):
    """The scales that a kernel works out, if that array is present."""

    scales: Strided
    limit: float
    """The largest value of the target's dtype."""
    group_members: int
    """The threads whose vectors make a group, or 0 for one scale a row."""


class Branch(NamedTuple):
    """What is done to the source before the residual is added."""

    normalized: int
    weight: Strided
    weight_offset: float
    scaled: int
    scale: float


class RowParams(NamedTuple):
    rows: int
    inner_axes: tuple[Divisor, ...]
    """The sizes of all row axes but the first."""
    intervals: tuple[Interval, ...]
    """What the team holds at once: all of the row, or a looping kernel's first chunk of it."""
    chunk: int
    """Channels in those intervals."""
    chunks: int
    norm: Norm
    source: Strided
    target: Strided
    weight: Strided
    residual: Strided
    summed: Strided
    gate: Strided
    gate_first: int
    sigmoid: int
    branch: Branch
    scale: Scale
    measure: Measure


class RowGradients(NamedTuple):
    """What the backward pass needs beside a `RowParams`. A block takes one split of one group."""

    splits: int
    grouped: int
    groups: Divisor
    upstream: Strided
    gate: Strided
    partials: Strided
    """By `(split, group)`."""


class Channels(NamedTuple):
    """How a head is dealt to a team. Its first members rotate, and the others pass channels on."""

    rotating_members: int
    rotating: tuple[Interval, Interval]
    front: Interval
    """The channels before those that rotate."""
    back: Interval


class Positions(NamedTuple):
    given: Indices
    offsets: Indices
    offset: int
    lowest: int
    highest: int


class Sections(NamedTuple):
    cycled: int
    edges: tuple[int, ...]
    """For each axis, its first pair, or if `cycled` the pair at which it stops."""


class Angles(NamedTuple):
    interleaved: int
    pairs: tuple[Interval, ...]
    """The pairs in `Channels.rotating`."""
    turns: Line
    cos: Strided
    sin: Strided
    cos_scale: float
    sin_scale: float
    positions: Positions
    sections: Sections


class Pages(NamedTuple):
    slots: Indices
    block_size: Divisor
    capacity: int


class HeadPart(NamedTuple):
    """One tensor. Each token has 2ⁿ teams, which deal its heads among them."""

    blocks: int
    per_token_bits: int
    heads: int
    channels: Channels
    normalized: int
    norm: Norm
    paged: int
    source: Strided
    target: Strided
    weight: Line
    scale: Scale
    upstream: Strided
    partials: Strided


class Tokens(NamedTuple):
    total: int
    batched: int
    in_sequence: Divisor


class HeadParams(NamedTuple):
    tokens: Tokens
    angles: Angles
    pages: Pages
    parts: tuple[HeadPart, HeadPart, HeadPart]
    """Their blocks follow one another. An unused part has none."""


class Across(NamedTuple):
    """What a part needs if its heads share one norm. A block then takes one token."""

    wanted: int
    norm: Norm
    """Its team is the whole block."""
    loops: int
    """Whether the token has more heads than the block has teams."""
    weight_stride: int
    """From one head's weight to the next."""
