"""Patching one model, and taking the patch off again."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from numbarope.torch._patching import attention, binding
from numbarope.torch._patching.attention import Attention
from numbarope.torch._patching.binding import Weak
from numbarope.torch._patching.guard import Guard
from numbarope.torch._patching.norms import Norm
from numbarope.torch._patching.survey import Survey
from numbarope.torch._patching.trials import Unverified, laboratory


class _Finding(NamedTuple):
    """A module that may be a norm or an attention, and the op that it gets or why it gets none."""

    path: str
    class_name: str
    owner: Weak
    op: str | None = None
    reason: str | None = None


class Patch:
    """What `patch` changed, and what it left alone and why. Print it to see what runs now."""

    def __init__(self, model_name: str, sites: list[_Finding]) -> None:
        self._model_name = model_name
        self._sites = sites

    def undo(self) -> None:
        """Give the model its own code back. A second call does nothing."""
        patched = {finding.path: finding.owner.ref() for finding in self._sites if finding.op}
        alive = {path: module for path, module in patched.items() if module is not None}
        for path, module in alive.items():
            if binding.has_foreign_forward(module):
                raise RuntimeError(
                    f"The forward of {path} was replaced after patching. Restore it first."
                )
        for module in alive.values():
            binding.restore(module)
        self._sites = []

    def __repr__(self) -> str:
        return f"numbarope patch of {self._model_name}{_summary(self._sites) or ' (undone)'}"


def _summary(findings: Iterable[_Finding]) -> str:
    alike: dict[tuple[Any, ...], list[_Finding]] = {}
    for finding in sorted(findings, key=lambda finding: finding.op is None):
        runs = finding.op and _what_runs(finding.op, finding.owner.ref())
        alike.setdefault((finding.class_name, runs, finding.reason), []).append(finding)
    return "".join(
        f"\n  {len(same)} × {name}: {runs or f'left alone, as {same[0].path} {reason}'}"
        for (name, runs, reason), same in alike.items()
    )


def _what_runs(op: str, module: nn.Module | None) -> str:
    """The op that a module was given, unless something has got in its way since."""
    if module is None:
        return op
    if (forward := binding.our_forward(module)) is None:
        if binding.has_foreign_forward(module):
            return "a forward that something else put on it after patching"
        return "its own code, as the patch was undone"
    bound: tuple[Any, ...] = (None, *forward.args)  # Older pickles may bind only the owner.
    convention, owner = bound[-2:]
    if (guard := _guard_of(convention)) and (name := guard.change(module)):
        return f"its own code, as {name} changed after it was checked"
    is_attention = guard is not None and isinstance(convention, Attention)
    if is_attention and (reason := attention.why_apart(convention, module)):
        apart = convention._replace(deferred=()).op
        return f"{op}, but it runs rms_norm and {apart} apart, as {reason}"
    note = getattr(owner, "missed", None)
    return f"{op}, but it {note}" if note else op


def _guard_of(convention: Any) -> Guard | None:
    match convention:
        case Guard():
            return convention
        case Attention():
            return convention.guard
        case Norm() if convention.verified:
            return convention.verified.guard
    return None


def patch(model: nn.Module) -> Patch:
    """Make one model use numbarope for each RMSNorm and rotation that it can verify.

    A copy of each such module is run on small examples, and is replaced only if it runs nothing but
    the operations of a norm or a rotation, and gives the values and gradients of one of our ops.
    The others are left alone, and the result says which and why. Other models, the classes and the
    state dict stay as they are, and patching twice is the same as patching once.

    Example:
        >>> import torch
        >>> from numbarope.torch import patch
        >>> model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.RMSNorm(64))
        >>> handle = patch(model)
        >>> print(handle)
        numbarope patch of Sequential
          1 × RMSNorm: rms_norm
        >>> handle.undo()

    Raises:
        ValueError: Nothing could be patched.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    name, findings, changes = type(model).__name__, [], []
    survey = Survey(dict(model.named_modules(prefix=name)))
    paths = survey.candidates()
    with laboratory(), survey.state(paths).kept():
        for path in paths:
            module = survey.modules[path]
            finding = _Finding(path, type(module).__name__, Weak(module))
            try:
                op, attributes = survey.replacements(path)
            except Unverified as reason:
                findings.append(finding._replace(reason=str(reason)))
            except Exception as error:  # The model's code may raise anything.
                findings.append(finding._replace(reason=f"fails on a small example ({error!r})"))
            else:
                findings.append(finding._replace(op=op))
                changes.append((module, attributes))
    if not changes:
        raise ValueError(
            f"{name} has no RMSNorm or rotation that can be patched. "
            f"Call numbarope's ops from its code instead.{_summary(findings)}"
        )
    for module, attributes in changes:
        binding.install(module, attributes)
    return Patch(name, findings)


class _Site:
    """What a pickle of a `Patch` from numbarope 0.1.0 holds in place of a finding."""

    def __new__(cls, path: str, module: nn.Module, member: Any) -> Any:
        rotation = "rms_norm_rope_qk" if member.family.qk_norm else "rope_qk"
        op = "rms_norm" if member.role == "RMSNorm" else rotation
        return _Finding(path, member.cls.__name__, Weak(module), op)
