"""What a backend is told, and what it answers: plans and launches.

A plan has passed every check and is never empty. Layouts, transposes, broadcasting and working in
place are only strides here. Dtypes, options, widths, head counts and block sizes are plain values.
Every other size, the strides, the addresses and the offset may be a `symbolic.SymInt`, and `eps`,
`weight_offset` and scales a `symbolic.SymFloat`, so that one launch serves every call of a kind.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

ITEMSIZE = {
    "float8_e4m3fn": 1,
    "float8_e5m2": 1,
    "float8_e8m0fnu": 1,
    "int8": 1,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
}
LARGEST = {"float8_e4m3fn": 448.0, "float8_e5m2": 57344.0, "int8": 127.0}
"""The one-byte dtypes, and the magnitude at which each saturates."""
MAX_HEAD_DIM = 4096


def arithmetic_of(dtype: str) -> str:
    """The dtype that kernels compute in, for data of `dtype`."""
    return "float64" if dtype == "float64" else "float32"


class Operand(NamedTuple):
    """An array as a kernel sees it."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes, of any sign. An input's axis of size 1 has stride 0, so it broadcasts."""
    address: int
    """Of its first element, and never 0. A new result's is a multiple of 16."""

    @property
    def dense(self) -> bool:
        """Whether neighbours on the last axis are neighbours in memory."""
        return bool(self.shape[-1] == 1 or self.strides[-1] == ITEMSIZE[self.dtype])


class Buffer(NamedTuple):
    """One of the caller's arrays, as given: the only memory that a kernel may touch."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int
    written: bool
    address: int = 0


class Norm(NamedTuple):
    """The options of every norm in a call."""

    eps: float
    weight_offset: float
    """The gain is `weight_offset + weight`, or exactly 1 without a weight."""
    round_before_weight: bool
    """Round the normalised value to the data's dtype, whatever dtype the result has."""


Scale = float | Operand
"""What a result is divided by before its one rounding: a number, or float32 values in memory."""


class Gradient(NamedTuple):
    """Makes a plan run backward: `source` is the forward input and `target` gets its gradient."""

    upstream: Operand
    """The gradient of the forward result, with the axes of `source` and the data's dtype."""
    partials: Operand | None
    """`(splits, *weight.shape)`, contiguous, in the arithmetic dtype, if the weight needs it.

    It arrives uninitialised. The kernel deals the rows to the splits in a fixed way and
    writes every element, and the caller sums over the splits: no atomics, so no run differs.
    """
    gate: Operand | None = None
    """Receives the gate's gradient, whenever there is a gate."""


class Gate(NamedTuple):
    """`silu(values)` multiplies the norm's input if `first`, and otherwise its result."""

    values: Operand
    first: bool
    sigmoid: bool = False
    """Whether `sigmoid` takes the place of `silu`."""


class Branch(NamedTuple):
    """What is done to the source before the residual is added, with the options of the norm."""

    norm: bool = False
    """Normalise it, and round that to the data's dtype."""
    weight: Operand | None = None
    """Of that norm, in either form that the plan's own weight may have."""
    scale: float | None = None
    """It multiplies the result, within the sum's one rounding."""


class Quantization(NamedTuple):
    """The target has a one-byte dtype, and receives the norm divided by a scale, saturated.

    A computed scale is `max|norm| / LARGEST[dtype]` in float32, at least its smallest normal
    number. All the scales of a row with a NaN are NaN. NaN stays NaN in float8, and is 0 in int8.
    In float8_e8m0fnu, that scale is rounded up to a power of two, and is NaN if there is none.
    """

    given: Scale | None
    """As an array, it is `(1,)`."""
    computed: Operand | None
    """Otherwise this receives the scales: `(*rows, width // group_size)`."""
    group_size: int
    """The width, or a power of two from 32 to 256 that divides it."""


class RowPlan(NamedTuple):
    """RMSNorm over the last axis.

    Data operands share one shape, `(*rows, width)`, with one row axis or more, merged where the
    strides allow. They share the data's dtype too, except as said below. A plan with a gate has
    no residual and no quantization, and a backward plan has no quantization.
    """

    source: Operand
    """Backward, this and `target` have the dtype of the forward sum, which may be float32."""
    target: Operand
    weight: Operand | None
    """`(width,)`, or `(groups, width)` where `groups`, a plain int over 1, is the last row axis."""
    norm: Norm
    residual: Operand | None
    """Forward, this is added to `source` first. Backward, it is added to the result last.

    It may be float32 beside 16-bit data.
    """
    summed: Operand | None
    """Forward, receives `source + residual` in the residual's dtype. The norm sees it so rounded.

    Backward, only when `source` is float32 and the data 16-bit: the result again, in that dtype.
    """
    gradient: Gradient | None
    buffers: tuple[Buffer, ...]
    gate: Gate | None = None
    quantization: Quantization | None = None
    branch: Branch = Branch()
    """Only forward, and with a residual."""


class Rotation(NamedTuple):
    """Which channels of a head are rotated, and by what angles."""

    start: int
    """The first rotated channel, never negative."""
    pairs: int
    """At least 1."""
    interleaved: bool
    sections: tuple[int, ...]
    """Pairs per position axis: `(pairs,)` for ordinary RoPE."""
    cycle_sections: bool
    turns: Operand | None
    """`(pairs,)` int64: each frequency in 2⁻⁶⁴ turns, so `position * turns` wraps to the phase."""
    cos: Operand | None
    """Without `turns`: `(axes, batch, position, pairs)`, where the first three may broadcast."""
    sin: Operand | None
    scale: float
    """Multiplies computed cos and sin. It is 1 for tables, and always a plain float."""
    inverse: bool
    """Negates sin. A backward plan has it set already."""
    positions: Operand | None
    """`(axes, batch, tokens)`, broadcasting. Without it a token's position is its index."""
    offsets: Operand | None
    """`(batch,)`, broadcasting. This and `offset` are added to each position."""
    lowest: int
    highest: int
    """The range of positions, inclusive. The CPU backend is never given one outside it.

    On a GPU, a token that is outside it on any axis, or whose sum overflows, reads no table and
    gets NaN in its rotated channels. A one-row table has no positions or offsets, and any range.
    """
    offset: int = 0


class Part(NamedTuple):
    """One tensor of a head plan: `(batch, tokens, heads, head_dim)`, with at least one head.

    Channels that are not normalised, rotated, scaled or converted are copied bit for bit.
    """

    source: Operand
    target: Operand
    """When `paged`, `(blocks, block_size, heads, head_dim)`, indexed by the token's slot.

    In a plan with slots, it may have a dtype of its own: any float, or float8, which saturates.
    """
    norm: bool
    weight: Operand | None
    rotate: bool
    paged: bool
    gradient: Gradient | None
    scale: Scale | None = None
    """Only in a plan with slots. As an array it is `(heads,)`, broadcasting."""
    across_heads: bool = False
    """Only forward: a token's heads share one mean square, and the weight is `(heads, size)`."""


class HeadPlan(NamedTuple):
    """Optional norm, optional rotation and store, for up to three tensors that share their tokens.

    Their sources share a dtype. Parts that are rotated come first and share a `head_dim`. The last
    part may be V: paged, never rotated, with its own `head_dim`, heads, norm and weight. In a
    backward plan there are one or two parts, each with a norm and a gradient, and none is paged.
    """

    parts: tuple[Part, ...]
    rotation: Rotation | None
    norm: Norm
    slots: Operand | None
    """`(tokens,)`, for paged parts, whose caches share their first two sizes.

    A slot that is negative or past the cache is skipped.
    """
    buffers: tuple[Buffer, ...]


Plan = RowPlan | HeadPlan

Field = tuple[str, int | float]
"""One parameter of a kernel: its `struct` code, which is q, i, d or f, and its value."""


class HostCall(NamedTuple):
    """Whenever `applies` is not 0, `start` only calls the C function `kernel(parameters)`.

    A status other than 0 means that it wrote nothing. `start` then tries again, and raises.
    """

    kernel: int
    applies: int


class DriverCall(NamedTuple):
    """Whenever `context` is current, `start` only calls `cuLaunchKernel`.

    It passes `function`, the launch's six counts as the grid and block, and the parameters.
    """

    get_context: int
    """The address of `cuCtxGetCurrent`."""
    context: int
    launch_kernel: int
    """The address of `cuLaunchKernel`."""
    function: int
    refuse: Callable[[int], None]
    """Raises the error for a status that is not 0."""


class Launch(NamedTuple):
    """How to run a plan. For each call the fields are packed, each at a multiple of its size."""

    fields: Sequence[Field]
    counts: Sequence[int]
    start: Callable[[bytes, Sequence[int], int], None]
    """`start(parameters, counts, stream)`, with plain ints, from any thread.

    It keeps the kernel alive. Anything else that it needs of a call must be among the counts.
    """
    direct: HostCall | DriverCall | None = None
    """What the compiled entry may do in place of `start`."""


class Resident(Protocol):
    """Constants in a backend's memory, which stay there for as long as this object lives."""

    @property
    def address(self) -> int: ...


class Backend(Protocol):
    """One place to run kernels: the CPU, one GPU, or the emulator."""

    def prepare(self, plan: Plan) -> Launch:
        """Choose the kernel, compile or load it, and lay out its parameters."""

    def upload(self, data: bytes, stream: int) -> Resident:
        """Copy constants to 16-byte aligned memory that kernels can read, and wait for the copy."""

    def gradient_splits(self, units: int, width: int) -> int:
        """How many partial gradients to keep of a weight that `units` rows or tokens use.

        From 1 to `units`, which is a count.
        """
