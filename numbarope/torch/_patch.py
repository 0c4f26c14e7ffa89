"""Patching one model, and taking the patch off again."""

import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from numbarope.torch._patching import attention, binding, norms, probe_attention, probe_norm
from numbarope.torch._patching.binding import Weak
from numbarope.torch._patching.trials import Unverified, laboratory


class _Finding(NamedTuple):
    """A module that may be a norm or an attention, and the op that it gets or why it gets none."""

    path: str
    class_name: str
    owner: Weak
    op: str | None = None
    reason: str | None = None


class Patch:
    """What `patch` changed, and what it left alone and why. Print it for a summary."""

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
        alike.setdefault((finding.class_name, finding.op, finding.reason), []).append(finding)
    return "".join(
        f"\n  {len(same)} × {name}: {op or f'left alone, as {same[0].path} {reason}'}"
        for (name, op, reason), same in alike.items()
    )


def patch(model: nn.Module) -> Patch:
    """Make one model use numbarope for each RMSNorm and rotation that it can verify.

    A copy of each such module is run on small examples to find its convention. The others are left
    alone, and the result says which and why. Other models, the classes and the state dict stay as
    they are, and patching twice is the same as patching once.

    Raises:
        ValueError: Nothing could be patched.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, but must be a torch.nn.Module.")
    name, findings, changes = type(model).__name__, [], []
    with laboratory():
        survey = _Survey(dict(model.named_modules(prefix=name)))
        for path, module in survey.modules.items():
            if not (probe_norm.may_be_norm(module) or probe_attention.may_rotate(module)):
                continue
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


class _Survey:
    """Probes a model's modules, and what its layers have in common only once."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self._norms: dict[Any, norms.Norm | str] = {}
        self._tables: dict[nn.Module, list[Any]] = {}
        self._calls: dict[Any, Any] = {}

    def replacements(self, path: str) -> tuple[str, dict[str, Any]]:
        """The op that a module would use, and the instance attributes that patch it."""
        module = self.modules[path]
        if binding.has_foreign_forward(module):
            raise Unverified("has a forward that something else put on it")
        if type(module).forward is nn.RMSNorm.forward:
            forward = functools.partial(norms.normalize_as_torch, Weak(module))
            return "rms_norm", {"forward": forward}
        if probe_norm.may_be_norm(module):
            if isinstance(norm := self._norm(module), str):
                raise Unverified(norm)
            return norm.op, {"forward": functools.partial(norms.normalize, norm, Weak(module))}
        children = {
            name: norm
            for name, child in module.named_children()
            if probe_norm.may_be_norm(child) and not isinstance(norm := self._norm(child), str)
        }
        found = probe_attention.convention(module, self._tables_for(path), children, self._calls)
        return found.op, attention.replacements(found, module)

    def _norm(self, module: nn.Module) -> norms.Norm | str:
        """Its convention, or why it has none."""
        key = probe_norm.settings(module)
        if key not in self._norms:
            try:
                self._norms[key] = probe_norm.convention(module)
            except Unverified as reason:
                self._norms[key] = str(reason)
        return self._norms[key]

    def _tables_for(self, path: str) -> list[Any]:
        """Examples from the rotary embeddings of the nearest module, going up, that has any."""
        while path:
            module = self.modules[path]
            if embeddings := list(filter(probe_attention.may_make_tables, module.children())):
                if module not in self._tables:
                    examples = map(probe_attention.tables_of, embeddings)
                    self._tables[module] = [tables for some in examples for tables in some]
                return self._tables[module]
            path = path.rpartition(".")[0]
        return []


class _Site:
    """What a pickle of a `Patch` from numbarope 0.1.0 holds in place of a finding."""

    def __new__(cls, path: str, module: nn.Module, member: Any) -> Any:
        rotation = "rms_norm_rope_qk" if member.family.qk_norm else "rope_qk"
        op = "rms_norm" if member.role == "RMSNorm" else rotation
        return _Finding(path, member.cls.__name__, Weak(module), op)
