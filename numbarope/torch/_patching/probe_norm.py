"""Finds a norm's convention by running a replica of it beside each formula that our ops have."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from numbarope._arrays.torch_private import members
from numbarope.torch._patching.binding import own_attributes
from numbarope.torch._patching.guard import guard_of_norm
from numbarope.torch._patching.norms import Norm, Verified, widens
from numbarope.torch._patching.reach import own_classes
from numbarope.torch._patching.trials import (
    FLOATS,
    LONG_SUM_TOLERANCE,
    Unverified,
    agree,
    attempt,
    replica,
    sample,
    tolerance_of,
)
from numbarope.torch._patching.watch import NORM_OPS, Watch

_NOT_OURS = "does not compute an RMSNorm that numbarope has"
_LARGE_EPS = 0.25  # It shows where eps is added.
# Primes, so that a weightless norm that works in groups can't pass.
_NARROW, _VERY_WIDE = 67, 131071
_LONG_ROW = 2048  # Beyond this, the order of a sum shows in float32.
_LARGE_GAIN = 2.0**20
_LEADING_AXES = {3: (2, 3), 2: (6,), 4: (2, 3, 2)}


def may_be_norm(module: nn.Module) -> bool:
    is_leaf = {name for name, _ in module.named_children()} <= {"parametrizations"}
    return is_leaf and ("norm" in type(module).__name__.lower() or bool(_eps_names(module)))


def _eps_names(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name and type(value) is float]


def settings(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules whose replicas would be alike."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    values = [
        (name, value if _is_number_or_shape(value) else id(value))
        for name, value in own_attributes(module).items()
    ]
    names = [name for named in members(module) for name in named]
    return type(module), repr(values), *names, *[(name, tensor.shape) for name, tensor in tensors]


def _is_number_or_shape(value: Any) -> bool:
    parts = value if type(value) in (tuple, torch.Size) else [value]
    return all(isinstance(part, int | float | str) for part in parts)


class _Trial(NamedTuple):
    """The conditions of one run."""

    leading: tuple[int, ...]
    data: torch.dtype = torch.float32
    weight: torch.dtype = torch.float32
    gate: torch.dtype = torch.float32
    training: bool = False
    gradients: bool = False
    """Whether they are compared too. Such a trial has the large eps, and any other the module's."""
    width: int | None = None
    transposed: bool = False
    autocast: bool = False


class _Outcome(NamedTuple):
    inputs: list[Tensor]
    actual: Any
    """None if the module can't take these inputs."""
    expected: Tensor


class _Subject:
    """A replica of a norm, which runs only under watch."""

    def __init__(self, module: nn.Module, eps_name: str) -> None:
        self.copy, self.own_eps = replica(module), getattr(module, eps_name)
        self.watch = Watch(NORM_OPS, [self.copy, *own_classes(type(module))])

    def run(self, norm: Norm, trial: _Trial, inputs: list[Tensor] | None = None) -> _Outcome:
        copy, eps = self.copy, _LARGE_EPS if trial.gradients else self.own_eps
        setattr(copy.train(trial.training), norm.eps_name, eps)
        for tensor in (*copy.parameters(), *copy.buffers()):  # FSDP's classes take over `to`.
            if tensor.is_floating_point():
                tensor.data = tensor.data.to(trial.weight)
        given = inputs or _inputs(norm, trial)
        with torch.set_grad_enabled(trial.gradients), parametrize.cached():
            weight = copy.weight if norm.weighted else None
            # A parametrization is not part of the norm, so it runs before the watch begins.
            readable = [*given, *copy.parameters(), *([] if weight is None else [weight])]
            with torch.autocast("cpu", enabled=trial.autocast):
                actual = self.watch.run(lambda: copy.forward(*given), readable)
            return _Outcome(given, actual, _formula(norm, eps, weight, *given))

    def passes(self, norm: Norm, trial: _Trial) -> bool | None:
        """None if the module can't take such a call."""
        inputs, actual, expected = self.run(norm, trial)
        if actual is None:
            return None
        tolerance = tolerance_of(torch.bfloat16 if trial.autocast else trial.data, trial.gate)
        if expected.shape[-1] > _LONG_ROW:
            tolerance = max(tolerance, LONG_SUM_TOLERANCE)
        if not agree(actual, expected, tolerance):
            return False
        wanted = [*inputs, *self.copy.parameters()]
        return not trial.gradients or self.watch.gradients_agree(actual, expected, wanted)


def convention(module: nn.Module) -> Norm:
    if len(names := _eps_names(module)) != 1:
        raise Unverified("does not keep one eps in an attribute")
    subject, stopped = _Subject(module, names[0]), ""
    weight = getattr(subject.copy, "weight", None)
    if weight is not None and (weight.ndim != 1 or len(weight) < 2):
        raise Unverified("has a weight that is not one row")
    width = None if weight is None else len(weight)
    takes_two = attempt(inspect.signature(type(module).forward).bind, module, "x", "gate")
    # A gate may be optional, so it is tried first.
    for gate_first in (False, True, None) if takes_two else (None,):
        plain = Norm(names[0], False, 0.0, False, None, width, gate_first=gate_first)
        try:
            for norm in _candidates(subject, plain):
                if ranks := _ranks(subject, norm):
                    return _completed(module, subject, norm, ranks)
        except Unverified as reason:
            stopped = stopped or f": it {reason}"
    raise Unverified(_NOT_OURS + stopped)


def _candidates(subject: _Subject, plain: Norm) -> Iterator[Norm]:
    if plain.width:
        weighted = plain._replace(weighted=True)
        weighted = weighted._replace(groups=_count_groups(subject, weighted, plain.width))
        yield from (weighted, weighted._replace(weight_offset=1.0))
    yield plain


def _count_groups(subject: _Subject, norm: Norm, width: int) -> int:
    """A NaN in one channel spreads to the rest of its group."""
    inputs = _inputs(norm, trial := _Trial((2, 3)))
    inputs[0][..., 0] = torch.nan
    result = subject.run(norm, trial, inputs).actual
    spread = int(result.isnan().sum()) // 6 if isinstance(result, Tensor) else 0
    return width // spread if spread and width % spread == 0 else 1


def _ranks(subject: _Subject, norm: Norm) -> tuple[int, ...]:
    """Those that the module takes, or none if it ever gives another value or gradient."""
    ranks = []
    for rank, leading in _LEADING_AXES.items():
        outcomes = []
        for gradients, training in itertools.product((True, False), repeat=2):
            trial = _Trial(leading, training=training, gradients=gradients)
            outcomes.append(subject.passes(norm, trial))
            if outcomes[-1] is False:
                return ()
        if all(outcomes) and subject.passes(norm, _Trial((1,) * len(leading))):
            ranks.append(rank)
    return tuple(ranks)


def _completed(module: nn.Module, subject: _Subject, norm: Norm, ranks: tuple[int, ...]) -> Norm:
    """With all that the trials in float32 did not show."""
    leading = _LEADING_AXES[ranks[0]]
    few_rows = (2, *[1] * (len(leading) - 1))
    if not norm.weighted:  # It may keep a weight that it does not use, of another width.
        any_width = norm._replace(width=None)
        trials = [_Trial(leading), _Trial(few_rows, width=_VERY_WIDE)]
        if all(subject.passes(any_width, trial) for trial in trials):
            norm = any_width
        elif norm.width is None:
            raise Unverified("does not reduce the whole of a very wide row")
    if not subject.passes(norm, _Trial(leading, autocast=True)):
        raise Unverified("gives another result under autocast")
    if norm.weighted and not _passes_with_a_large_weight(subject, norm, leading):
        raise Unverified("gives another result with a large weight")
    permuted = _order_of_result(subject, norm, leading)
    norm = _with_rounding(subject, norm, leading)
    guard = guard_of_norm(module, free={norm.eps_name, *(["weight"] if norm.weighted else [])})
    dtypes = frozenset(_dtypes(subject, norm, ranks))
    return norm._replace(verified=Verified(guard, frozenset(ranks), dtypes, permuted))


def _passes_with_a_large_weight(subject: _Subject, norm: Norm, leading: tuple[int, ...]) -> bool:
    """This shows a limit on the result that is made of plain arithmetic, such as a soft cap."""
    weight = subject.copy.weight
    weight.data = weight.data * _LARGE_GAIN
    passes = subject.passes(norm, _Trial(leading))
    weight.data = weight.data / _LARGE_GAIN
    return bool(passes)


def _order_of_result(
    subject: _Subject, norm: Norm, leading: tuple[int, ...]
) -> Literal["follows", "contiguous"] | None:
    """How the result of an input with its axes in reverse order lies in memory."""
    (x, *_), actual, expected = subject.run(norm, _Trial(leading, transposed=True))
    if not agree(actual, expected, LONG_SUM_TOLERANCE):
        return None
    if actual.stride() == x.stride():
        return "follows"
    return "contiguous" if actual.is_contiguous() else None


def _with_rounding(subject: _Subject, norm: Norm, leading: tuple[int, ...]) -> Norm:
    """Find where the module rounds bfloat16 data, and what a weight of another dtype does."""
    narrow, wide = torch.bfloat16, torch.float32
    trial = _Trial((*leading[:-1], 12), narrow, narrow, narrow)
    if not subject.passes(norm, trial):
        raise Unverified("gives another result or dtype in bfloat16")
    inputs = _inputs(norm, trial)
    orders = [norm._replace(round_before_weight=rounds) for rounds in (False, True)]
    norm = max(orders, key=lambda one: int(torch.eq(*subject.run(one, trial, inputs)[1:]).sum()))
    for candidate in (norm._replace(mixed="keeps"), norm._replace(mixed="widens")):
        if subject.passes(candidate, _Trial(leading, narrow, wide, narrow)):
            return candidate if subject.passes(candidate, _Trial(leading, wide, narrow)) else norm
    return norm


def _dtypes(
    subject: _Subject, norm: Norm, ranks: tuple[int, ...]
) -> Iterator[tuple[torch.dtype, ...]]:
    """The dtypes of data, weight and gate with which the module follows its convention."""
    for data, weight, gate in itertools.product(FLOATS, repeat=3):
        if weight is not data and not (norm.weighted and norm.mixed):
            continue
        if gate is not data and (norm.gate_first is None or widens(gate, data)):
            continue
        cases = [*itertools.product(ranks, (False, True))]
        if not data is weight is gate:  # These are many, so each is tried only twice.
            cases = [cases[0], cases[-1]]
        trials = [_Trial(_LEADING_AXES[rank], data, weight, gate, mode) for rank, mode in cases]
        if all(subject.passes(norm, trial) for trial in trials):
            yield data, weight, gate


def _inputs(norm: Norm, trial: _Trial) -> list[Tensor]:
    """`x`, in rows from far below eps to huge, and a gate if the norm takes one."""
    leading = trial.leading
    shape = (*leading, trial.width or norm.width or _NARROW)
    low, high = (-1.5, 1) if trial.data is torch.float16 else (-7, 5)
    sizes = torch.logspace(low, high, torch.Size(leading).numel(), dtype=torch.float32)
    x = sample(*shape) * sizes.view(*leading, 1)
    if not trial.gradients and trial.data is not torch.float16:
        x.view(-1)[-1] *= 1e3  # One channel takes the largest value that a norm can give.
    inputs = [x.to(trial.data)]
    if norm.gate_first is not None:
        inputs.append(8 * sample(*shape).to(trial.gate))
    if trial.transposed:
        axes = [*reversed(range(x.ndim))]
        inputs = [each.permute(axes).contiguous().permute(axes) for each in inputs]
    return [each.requires_grad_(trial.gradients) for each in inputs]


def _formula(
    norm: Norm, eps: float, weight: Tensor | None, x: Tensor, gate: Tensor | None = None
) -> Tensor:
    """What the patch would give, in torch's own ops."""
    y, dtype = x.float(), x.dtype
    silu = 1.0 if gate is None else nn.functional.silu(gate.float())
    y = torch.unflatten(y * silu if norm.gate_first else y, -1, (norm.groups, -1))
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).flatten(-2)
    if weight is not None:
        y = y.to(dtype).float() if norm.round_before_weight else y
        y = y * (norm.weight_offset + weight.float())
        if norm.mixed == "widens":
            dtype = torch.promote_types(dtype, weight.dtype)
    return (y if norm.gate_first else y * silu).to(dtype)
