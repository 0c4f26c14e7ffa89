"""The table of ops. Dispatch, gradients, `@njit`, the command line and the tests all read it.

Below the public functions, a *call* is a tuple of options and a tuple of arguments. The options
choose a plan, and the first of them is the call's key in `CALLS`. The arguments are arrays, numbers
and None, and are read anew each time. They are the op's inputs, and then one `out` for each result,
which is an array to write into or None for a new one.

Exported programs hold the keys of `CALLS`, the names of the inputs, and the options by position.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from numbarope._arrays import PLAIN, adapter_of
from numbarope._core.plan import Backend, Plan
from numbarope._planning import heads, paged, rows
from numbarope._planning.arguments import Arguments
from numbarope._planning.results import Result, Shaped

NORM = ("eps", "weight_offset")
ANGLES = ("cos", "sin", "frequencies", "max_positions", "limit_hint")
"""What a Rotary adds to a call's arguments."""
PLACE = ("positions", "offset", *ANGLES)
CACHES = ("k_cache", "v_cache")
"""The inputs that a call writes to."""

_DATA = ("x", "residual", "gate", "qkv", "q", "k", "v")
_WEIGHTS = ("weight", "q_weight", "k_weight", "v_weight")
_BRANCH = ("x_weight", "x_scale")
_QK = ("q", "k", "q_weight", "k_weight")
_CACHE_WRITE = (
    *(*CACHES, "slot_mapping", "q_weight", "k_weight", "v_weight", "k_scale", "v_scale"),
    *(*NORM, "positions", *ANGLES, "q_scale"),
)


class Planner(NamedTuple):
    plan: Callable[[Arguments, Backend, Any], Plan | None]
    """It checks a call, and gives None if there is nothing to compute."""
    options: Callable[..., Any]
    """The named tuple of its options."""


class NoGradient(NamedTuple):
    reason: str
    train_with: str
    """The nearest op that has a gradient."""


@dataclasses.dataclass(frozen=True)
class Op:
    name: str
    summary: str
    """One line, for `--help`."""
    planner: Planner
    inputs: tuple[str, ...]
    results: tuple[Result, ...]
    gradient: Literal["rows", "rotation", "norm and rotation"] | NoGradient
    """Its rule in `_autograd.gradients`, or why it has none."""
    outs: tuple[str, ...] = ()
    """What errors call the arrays that receive the results. By default, the entries of `out`."""

    def __post_init__(self) -> None:
        entries = tuple(f"out[{number}]" for number in range(len(self.results)))
        object.__setattr__(self, "outs", self.outs or (entries if entries[1:] else ("out",)))

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.inputs + self.outs

    @property
    def data(self) -> tuple[str, ...]:
        """The inputs that hold activations."""
        return tuple(name for name in self.inputs if name in _DATA)

    @property
    def weights(self) -> tuple[str, ...]:
        """Those of the norms that give its results."""
        return tuple(name for name in self.inputs if name in _WEIGHTS)

    @property
    def rows(self) -> bool:
        """Whether it works on wide rows. The others work on heads."""
        return self.planner is _ROWS

    @property
    def normalizes(self) -> bool:
        """The cache write does so only when asked."""
        return "eps" in self.inputs

    @property
    def rotates(self) -> bool:
        return "positions" in self.inputs

    @property
    def quantizes(self) -> bool:
        return "scale" in self.inputs

    @property
    def fused(self) -> bool:
        """Whether it does the work of several plainer calls."""
        return len(self.data) > 1 or self.normalizes + self.rotates + self.quantizes > 1

    @property
    def differentiable(self) -> bool:
        return not isinstance(self.gradient, NoGradient)


_ROWS = Planner(rows.forward, rows.RowOptions)
_HEADS = Planner(heads.forward, heads.HeadOptions)
_PAGED = Planner(paged.forward, paged.CacheOptions)
_QUANTIZED = "a quantised result has no gradient"

_PUBLIC = (
    Op(
        "rms_norm",
        "normalise rows",
        _ROWS,
        inputs=("x", "weight", *NORM),
        results=(rows.NORMALIZED,),
        gradient="rows",
    ),
    Op(
        "add_rms_norm",
        "add a residual, then normalise",
        _ROWS,
        inputs=("x", "residual", "weight", *NORM, *_BRANCH),
        results=(rows.NORMALIZED, rows.SUM),
        gradient="rows",
    ),
    Op(
        "gated_rms_norm",
        "normalise, and multiply by a gate",
        _ROWS,
        inputs=("x", "gate", "weight", *NORM),
        results=(rows.NORMALIZED,),
        gradient="rows",
    ),
    Op(
        "rms_norm_quant",
        "normalise to float8 or int8",
        _ROWS,
        inputs=("x", "weight", "scale", *NORM),
        results=(rows.QUANTIZED, rows.SCALES),
        gradient=NoGradient(_QUANTIZED, train_with="rms_norm"),
    ),
    Op(
        "add_rms_norm_quant",
        "add, then normalise to float8 or int8",
        _ROWS,
        inputs=("x", "residual", "weight", "scale", *NORM, *_BRANCH),
        results=(rows.QUANTIZED, rows.SCALES, rows.SUM),
        gradient=NoGradient(_QUANTIZED, train_with="add_rms_norm"),
    ),
    Op(
        "rope",
        "rotate heads",
        _HEADS,
        inputs=("x", *PLACE),
        results=(heads.X,),
        gradient="rotation",
    ),
    Op(
        "rope_qk",
        "rotate Q and K",
        _HEADS,
        inputs=("q", "k", *PLACE),
        results=(heads.Q, heads.K),
        gradient="rotation",
    ),
    Op(
        "rms_norm_rope",
        "normalise heads, then rotate",
        _HEADS,
        inputs=("x", "weight", *NORM, *PLACE),
        results=(heads.X,),
        gradient="norm and rotation",
    ),
    Op(
        "rms_norm_rope_qk",
        "normalise and rotate Q and K",
        _HEADS,
        inputs=(*_QK, *NORM, *PLACE),
        results=(heads.Q, heads.K),
        gradient="norm and rotation",
    ),
    Op(
        "transpose_heads",
        "copy heads to another layout",
        _HEADS,
        inputs=("x",),
        results=(heads.X,),
        gradient="rotation",
    ),
    Op(
        "qkv_rope_to_cache",
        "rotate Q and K, and cache K and V",
        _PAGED,
        inputs=("qkv", *_CACHE_WRITE),
        results=(paged.PACKED_Q,),
        gradient=NoGradient(
            "a write to the cache can't be differentiated", train_with="rms_norm_rope_qk"
        ),
    ),
)

OPS = {op.name: op for op in _PUBLIC}
"""The public ops."""


def _backward(name: str, plan: Any, inputs: tuple[str, ...], results: tuple[Result, ...]) -> Op:
    planner, outs = Planner(plan, rows.BackwardOptions), tuple(each.name for each in results)
    gradient = NoGradient("a backward kernel has no gradient", train_with="the forward op")
    return Op(name, "", planner, inputs, results, gradient, outs)


_CACHE_OP = OPS["qkv_rope_to_cache"]
CALLS = {
    **{name: op for name, op in OPS.items() if op is not _CACHE_OP},
    "packed_to_cache": _CACHE_OP,
    "parts_to_cache": dataclasses.replace(
        _CACHE_OP, inputs=("q", "k", "v", *_CACHE_WRITE), results=(paged.Q,)
    ),
    "rows_backward": _backward(
        "rows_backward",
        rows.backward,
        inputs=("x", "gate", "weight", "upstream", "upstream_sum", *NORM),
        results=rows.GRADIENTS,
    ),
    "heads_backward": _backward(
        "heads_backward",
        heads.backward,
        inputs=(*_QK, "upstream of q", "upstream of k", *NORM, *PLACE),
        results=heads.GRADIENTS,
    ),
}
"""Every call: the ops, the cache write once for each form of `qkv`, and the backward kernels."""


def op_names(**facts: bool) -> tuple[str, ...]:
    """The ops of which all these facts hold, such as `op_names(rows=True, quantizes=False)`."""
    return tuple(
        name
        for name, op in OPS.items()
        if all(getattr(op, fact) == value for fact, value in facts.items())
    )


def result_shapes(options: tuple[Any, ...], inputs: Sequence[Any]) -> list[Shaped | None]:
    """One for each of the op's results, or None where this call does not have it."""
    op = CALLS[options[0]]
    given = op.planner.options(*options)._asdict()
    for name, value in zip(op.inputs, inputs, strict=True):
        if type(value) not in PLAIN and hasattr(value, "shape"):
            dtype, shape = adapter_of(name, value).dtype_and_shape(value)
            value = Shaped(shape, dtype)
        given[name] = value
    return [result.shaped(given) for result in op.results]
