"""What is known of each op without running it, for the commands and the tests."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numbarope


class Op(NamedTuple):
    name: str
    summary: str
    """One line, for `--help`."""
    inputs: tuple[str, ...]
    """The arguments that hold activations."""
    weights: tuple[str, ...]
    results: tuple[str, ...]
    rows: bool = False
    """It works on wide rows. The others work on heads."""
    rotates: bool = False
    fused: bool = True
    """It does the work of several plainer calls."""
    gradient: bool = True

    @property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(numbarope, self.name)
        return function

    @property
    def options(self) -> tuple[str, ...]:
        """Its keyword-only arguments."""
        parameters = inspect.signature(self.function).parameters.values()
        return tuple(each.name for each in parameters if each.kind is each.KEYWORD_ONLY)

    @property
    def normalizes(self) -> bool:
        """For the cache write, only when asked."""
        return bool(self.weights)

    @property
    def quantizes(self) -> bool:
        return "scale" in self.results

    def bytes_moved(self, elements: int, itemsize: int, mode: str = "forward") -> int:
        """The fewest bytes of activations and gradients that any implementation moves.

        `elements` counts one input of a row op, or all heads of a head op. Weights, angles and
        scales are left out, and a cache or a residual is taken to have the data's dtype.
        """
        reads = len(self.inputs) if self.rows else 1
        sums = self.results.count("sum")
        forward = (reads + sums) * itemsize + (1 if self.quantizes else itemsize)
        # Backward reads a gradient and writes one for each input, which a norm reads again.
        # After a residual it reads two gradients and the sum, and both inputs share one gradient.
        backward = (4 if sums else 1 + reads * (1 + self.normalizes)) * itemsize
        sizes = {"forward": forward, "backward": backward, "training": forward + backward}
        return elements * sizes[mode]


_WEIGHT, _QK, _QK_WEIGHTS = ("weight",), ("q", "k"), ("q_weight", "k_weight")
_ADDED = ("x", "residual")

# fmt: off
OPS = {op.name: op for op in (
    Op("rms_norm", "normalise rows", ("x",), _WEIGHT, ("out",), rows=True, fused=False),
    Op("add_rms_norm", "add a residual, then normalise", _ADDED, _WEIGHT, ("out", "sum"),
       rows=True),
    Op("gated_rms_norm", "normalise, and multiply by silu(gate)", ("x", "gate"), _WEIGHT, ("out",),
       rows=True),
    Op("rms_norm_quant", "normalise to float8 or int8", ("x",), _WEIGHT, ("out", "scale"),
       rows=True, gradient=False),
    Op("add_rms_norm_quant", "add, then normalise to float8 or int8", _ADDED, _WEIGHT,
       ("out", "scale", "sum"), rows=True, gradient=False),
    Op("rope", "rotate heads", ("x",), (), ("out",), rotates=True, fused=False),
    Op("rope_qk", "rotate Q and K", _QK, (), _QK, rotates=True),
    Op("rms_norm_rope", "normalise heads, then rotate", ("x",), _WEIGHT, ("out",), rotates=True),
    Op("rms_norm_rope_qk", "normalise and rotate Q and K", _QK, _QK_WEIGHTS, _QK, rotates=True),
    Op("transpose_heads", "copy heads to another layout", ("x",), (), ("out",), fused=False),
    Op("qkv_rope_to_cache", "rotate Q and K, and cache K and V", ("qkv",),
       (*_QK_WEIGHTS, "v_weight"), ("q",), rotates=True, gradient=False),
)}
# fmt: on


def names(**facts: bool) -> tuple[str, ...]:
    """The ops of which all these facts hold, such as `names(rows=True, gradient=True)`."""
    return tuple(
        name
        for name, op in OPS.items()
        if all(getattr(op, fact) == value for fact, value in facts.items())
    )
