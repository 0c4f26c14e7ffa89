"""Finds a norm's convention by running a replica of it beside each formula that our ops have."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from numbarope.torch._patching.norms import Norm
from numbarope.torch._patching.trials import (
    Unverified,
    agree,
    attempt,
    close,
    gradients_agree,
    own_attributes,
    replica,
    sample,
)

_EPS = 0.25  # Large enough to show where it is added.
_ANY_WIDTH = 67  # A prime, so that a weightless norm that works in groups can't pass.


def may_be_norm(module: nn.Module) -> bool:
    is_leaf = {name for name, _ in module.named_children()} <= {"parametrizations"}
    return is_leaf and ("norm" in type(module).__name__.lower() or bool(_eps_names(module)))


def _eps_names(module: nn.Module) -> list[str]:
    return [name for name, value in vars(module).items() if "eps" in name and type(value) is float]


def settings(module: nn.Module) -> tuple[Any, ...]:
    """Equal for modules whose replicas would be alike."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    values = [
        (name, value if isinstance(value, int | float | str | tuple) else id(value))
        for name, value in own_attributes(module).items()
    ]
    return type(module), repr(values), *[(name, tensor.shape) for name, tensor in tensors]


def convention(module: nn.Module) -> Norm:
    if len(names := _eps_names(module)) != 1:
        raise Unverified("does not keep one eps in an attribute")
    copy = replica(module)
    setattr(copy, names[0], _EPS)
    weight = getattr(copy, "weight", None)
    if weight is not None and (weight.ndim != 1 or len(weight) < 2):
        raise Unverified("has a weight that is not one row")
    for norm in _candidates(copy, names[0], None if weight is None else len(weight)):
        if _computes(copy, norm):
            return _with_rounding(copy, norm)
    raise Unverified("does not compute an RMSNorm that numbarope has")


def _candidates(copy: Any, eps_name: str, width: int | None) -> Iterator[Norm]:
    for gate_first in (False, True, None):  # A gate may be optional, so it is tried first.
        plain = Norm(eps_name, False, 0.0, False, None, width, gate_first=gate_first)
        if width:
            weighted = plain._replace(weighted=True, groups=_count_groups(copy, plain, width))
            yield from (weighted, weighted._replace(weight_offset=1.0))
        yield plain


def _count_groups(copy: Any, norm: Norm, width: int) -> int:
    """A NaN in one channel spreads to the rest of its group."""
    x, *gate = _inputs(norm, (2, 3))
    x[..., 0] = torch.nan
    result = attempt(copy.forward, x, *gate)
    spread = int(result.isnan().sum()) // 6 if isinstance(result, Tensor) else 0
    return width // spread if spread and width % spread == 0 else 1


def _inputs(norm: Norm, leading: Sequence[int]) -> list[Tensor]:
    """`x`, in rows from tiny to huge that show any clamp, and a gate if the norm takes one."""
    shape = (*leading, norm.width or _ANY_WIDTH)
    sizes = torch.logspace(-3, 5, torch.Size(leading).numel(), dtype=torch.float32)
    x = sample(*shape) * sizes.view(*leading, 1)
    return [x] if norm.gate_first is None else [x, 8 * sample(*shape)]


def _formula(norm: Norm, copy: Any, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """What the patch would give, in torch's own ops."""
    y, dtype = x.float(), x.dtype
    silu = 1.0 if gate is None else nn.functional.silu(gate.float())
    y = torch.unflatten(y * silu if norm.gate_first else y, -1, (norm.groups, -1))
    y = (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + _EPS)).flatten(-2)
    if norm.weighted:
        y = y.to(dtype).float() if norm.round_before_weight else y
        y = y * (norm.weight_offset + copy.weight.float())
        if norm.mixed == "widens":
            dtype = torch.promote_types(dtype, copy.weight.dtype)
    return (y if norm.gate_first else y * silu).to(dtype)


def _computes(copy: Any, norm: Norm) -> bool:
    """In float32, training or not, at each rank that the module takes: values and gradients."""
    verified = False
    for training, leading in itertools.product((False, True), ((2, 3), (6,), (2, 3, 2))):
        inputs = [x.requires_grad_() for x in _inputs(norm, leading)]
        actual = attempt(copy.train(training).forward, *inputs)
        if actual is None:
            continue
        expected = _formula(norm, copy, *inputs)
        wanted = [*inputs, *copy.parameters()]
        if not (agree(actual, expected) and gradients_agree(actual, expected, wanted)):
            return False
        verified = True
    return verified


def _with_rounding(copy: Any, norm: Norm) -> Norm:
    """Find where the module rounds bfloat16 data, and what a weight of another dtype does."""
    inputs = _inputs(norm, (8, 8))

    def run(data: torch.dtype, weight: torch.dtype, norm: Norm) -> tuple[Any, Tensor]:
        cast = [x.to(data) for x in inputs]
        return attempt(copy.to(weight).forward, *cast), _formula(norm, copy, *cast)

    narrow, wide = torch.bfloat16, torch.float32
    if not agree(*run(narrow, narrow, norm)):
        raise Unverified("gives another result or dtype in bfloat16")
    orders = [norm._replace(round_before_weight=rounds) for rounds in (False, True)]
    norm = max(orders, key=lambda order: int(torch.eq(*run(narrow, narrow, order)).sum()))
    for candidate in (norm._replace(mixed="keeps"), norm._replace(mixed="widens")):
        actual, expected = run(narrow, wide, candidate)
        if getattr(actual, "dtype", None) == expected.dtype and close(actual, expected, 2**-5):
            return candidate if agree(*run(wide, narrow, candidate)) else norm
    return norm
