"""Builds any op from a library's own norm and rotation, so that each peer states only those."""

import collections
import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from numbarope._bench.inputs import Array, Inputs
from numbarope._bench.workloads import CACHE_OP, Workload

Function = Callable[..., Any]
"""Takes `Inputs.operands` and returns what the public op does."""
Step = Callable[[Array], Array]


class Unsupported(Exception):
    """A peer has no way to do this workload. The message says why."""


class Formulation(NamedTuple):
    """One way to write an op. The fastest that is right stands for its peer."""

    name: str
    build: Callable[[Inputs], Function]
    """Whatever this does is not timed."""
    context: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    """Entered around each batch of calls."""
    heads_first: bool = False
    """Whether it takes and returns `bhsd` views of the data, as transformers passes them."""
    ours: bool = False
    """Whether it is one of our ops, which takes `out` and is held to our own bound."""


def _write_rows(cache: Array, slots: Array, rows: Array) -> None:
    cache[slots] = rows


class Steps(NamedTuple):
    """A library's parts of the ops."""

    norm: Callable[[Array, Array], Array]
    rotate: Step | None
    transpose: Step
    """From `bshd` to a contiguous `bhsd`."""
    widen: Step | None = None
    """With `narrow`, for libraries that do best by staying in float32 between steps."""
    narrow: Step | None = None
    add: Callable[[Array, Array], Array] = operator.add
    write_rows: Callable[[Array, Array, Array], object] = _write_rows


def reusing(workload: Workload, function: Function) -> Function:
    """With ready results, each call of `function` gets an earlier call's result as its `out`."""
    if not workload.ready:
        return function
    # A step is called for Q and K in turn.
    results: collections.deque[Array] = collections.deque(None for _ in workload.head_counts[:2])

    def call(*args: Any, **kwargs: Any) -> Any:
        results.append(function(*args, **kwargs, out=results.popleft()))
        return results[-1]

    return call


def compose(workload: Workload, inputs: Inputs, steps: Steps) -> Function:
    """The workload's op, made of `steps`."""
    if workload.op == "transpose_heads":
        return steps.transpose
    weights = inputs.weights or (None, None)
    first, *others = [_chain(workload, steps, weight) for weight in weights]
    if workload.op == "add_rms_norm":

        def add_then_norm(x: Array, residual: Array) -> tuple[Array, Array]:
            summed = steps.add(x, residual)
            return first(summed), summed

        return add_then_norm
    if len(workload.head_counts) == 1:
        return first
    (second,) = others
    if workload.op == CACHE_OP:
        return cache_write(workload, inputs, lambda q, k: (first(q), second(k)), steps.write_rows)
    return lambda q, k: (first(q), second(k))


def cache_write(
    workload: Workload,
    inputs: Inputs,
    prepare_qk: Function,
    write_rows: Callable[[Array, Array, Array], object] = _write_rows,
) -> Function:
    """Split QKV, prepare Q and K, and store K and V in caches that are flat over their slots."""
    heads, kv_heads, _ = workload.head_counts
    shape = workload.tokens, -1, workload.model.head_dim
    _, slots = inputs.indices

    def write(qkv: Array, k_cache: Array, v_cache: Array) -> Array:
        parts = qkv.reshape(shape)
        q, k = prepare_qk(parts[:, :heads], parts[:, heads : heads + kv_heads])
        write_rows(k_cache, slots, k)
        write_rows(v_cache, slots, parts[:, heads + kv_heads :])
        return q

    return write


def broadcast_tables(workload: Workload, inputs: Inputs) -> tuple[Array, ...]:
    """cos and sin, shaped to multiply the pairs of every head."""
    return tuple(table if workload.layout == "bhsd" else table[:, None] for table in inputs.tables)


def _chain(workload: Workload, steps: Steps, weight: Array | None) -> Step:
    """One tensor's way through the op."""
    norm = steps.norm
    stages = [
        steps.widen,
        None if weight is None else lambda x: norm(x, weight),
        steps.rotate,
        steps.narrow,
        steps.transpose if workload.transposed else None,
    ]
    chosen = tuple(stage for stage in stages if stage is not None)

    def run(x: Array) -> Array:
        for stage in chosen:
            x = stage(x)
        return x

    return chosen[0] if len(chosen) == 1 else run
