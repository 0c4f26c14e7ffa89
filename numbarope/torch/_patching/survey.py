"""Finds the modules of a model that may be norms or attentions, and probes each."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import nn

from numbarope.torch._norm import RMSNorm
from numbarope.torch._patching import attention, binding, norms, probe_attention, probe_norm
from numbarope.torch._patching.binding import Weak
from numbarope.torch._patching.guard import Guard
from numbarope.torch._patching.reach import own_classes
from numbarope.torch._patching.state import State
from numbarope.torch._patching.trials import Unverified


class Survey:
    """Probes a model's modules, and what its layers have in common only once."""

    def __init__(self, modules: dict[str, nn.Module]) -> None:
        self.modules = modules
        self._norms: dict[Any, norms.Norm | str] = {}
        self._tables: dict[nn.Module | None, list[Any]] = {}
        self._calls: dict[Any, Any] = {}

    def candidates(self) -> list[str]:
        """The paths of the modules that the handle should speak of, in the model's order."""
        found, above_a_rotation = [], set[str]()
        for path, module in reversed(self.modules.items()):
            # A block that only hands the tables on is not the one that rotates.
            rotates = probe_attention.may_rotate(module) or (
                path not in above_a_rotation and probe_attention.speaks_of_rotation(module)
            )
            if rotates:
                above_a_rotation.update(path[:at] for at, x in enumerate(path) if x == ".")
            if rotates or probe_norm.may_be_norm(module) or "RMSNorm" in type(module).__name__:
                found.append(path)
        return found[::-1]

    def state(self, paths: list[str]) -> State:
        """What the replicas of these modules, and of the rotary embeddings, share with the user."""
        modules = {inner for path in paths for inner in self.modules[path].modules()}
        modules |= set(filter(probe_attention.may_make_tables, self.modules.values()))
        return State(shared for module in modules for shared in _shared_by(module))

    def replacements(self, path: str) -> tuple[str, dict[str, Any]]:
        """The op that a module would use, and the instance attributes that patch it."""
        module = self.modules[path]
        if binding.has_foreign_forward(module):
            raise Unverified("has a forward that something else put on it")
        if _is_torchs_or_ours(type(module).forward):
            guard = Guard(type(module), {})
            forward = functools.partial(norms.normalize_while_torchs, guard, Weak(module))
            return "rms_norm", {"forward": forward}
        if probe_norm.may_be_norm(module):
            if isinstance(norm := self._norm(module), str):
                raise Unverified(norm)
            return norm.op, {"forward": functools.partial(norms.normalize, norm, Weak(module))}
        if "RMSNorm" in type(module).__name__:
            raise Unverified("holds other modules, which are judged on their own")
        children = {
            name: norm
            for name, child in module.named_children()
            if probe_norm.may_be_norm(child)
            and not _is_torchs_or_ours(type(child).forward)
            and not isinstance(norm := self._norm(child), str)
        }
        holder = self._holder_of_embeddings(path)
        found = probe_attention.convention(module, self._tables_of(holder), children, self._calls)
        op = found.op + (", unless its tables need a gradient" if _may_learn_tables(holder) else "")
        return op, attention.replacements(found, module)

    def _norm(self, module: nn.Module) -> norms.Norm | str:
        """Its convention, or why it has none."""
        key = probe_norm.settings(module)
        if key not in self._norms:
            try:
                self._norms[key] = probe_norm.convention(module)
            except Unverified as reason:
                self._norms[key] = str(reason)
        return self._norms[key]

    def _holder_of_embeddings(self, path: str) -> nn.Module | None:
        """The nearest module, going up, that has a rotary embedding."""
        while path:
            if _embeddings_of(self.modules[path]):
                return self.modules[path]
            path = path.rpartition(".")[0]
        return None

    def _tables_of(self, holder: nn.Module | None) -> list[Any]:
        if holder not in self._tables:
            examples = map(probe_attention.tables_of, _embeddings_of(holder))
            self._tables[holder] = [tables for some in examples for tables in some]
        return self._tables[holder]


def _embeddings_of(module: nn.Module | None) -> list[nn.Module]:
    return [] if module is None else [*filter(probe_attention.may_make_tables, module.children())]


def _may_learn_tables(holder: Any) -> bool:
    """Whether an embedding has parameters, or has one beside it that is named for positions."""
    beside = [name for name, _ in holder.named_parameters(recurse=False) if "pos" in name]
    return bool(beside or [x for each in _embeddings_of(holder) for x in each.parameters()])


def _shared_by(module: nn.Module) -> Iterator[Any]:
    yield from binding.own_attributes(module).values()
    yield from own_classes(type(module))


def _is_torchs_or_ours(forward: Any) -> bool:
    """Whether it is `RMSNorm.forward` as it was written, and not another library's in its place."""
    module = getattr(forward, "__globals__", {}).get("__name__")
    is_named = getattr(forward, "__qualname__", None) == "RMSNorm.forward"
    return is_named and module in (nn.RMSNorm.__module__, RMSNorm.__module__)
