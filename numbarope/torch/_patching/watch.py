"""Watches the torch operations that a model's code runs, and stops it before any that it may not.

Samples can't show that code has no clamp, mask or collective, but its operations can.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from numbarope._arrays.torch_private import EagerDispatchMode
from numbarope.torch._patching.state import State
from numbarope.torch._patching.trials import LONG_SUM_TOLERANCE, Unverified, agree, attempt, sample

# Names of ATen's operators, without the underscores around them.
_SHARED = {
    *("to_copy", "clone", "copy", "contiguous", "detach", "alias", "lift_fresh", "lift_fresh_copy"),
    *("view", "unsafe_view", "reshape_alias", "expand", "squeeze", "unsqueeze"),
    *("permute", "transpose", "t", "split", "split_with_sizes", "unbind", "cat", "stack"),
    *("slice", "select", "empty", "empty_like", "new_empty", "empty_strided", "scalar_tensor"),
    *("ones", "ones_like", "new_ones", "zeros", "zeros_like", "new_zeros", "full", "full_like"),
    *("add", "sub", "rsub", "mul", "div", "neg", "addcmul", "addcdiv", "sum", "mm", "bmm"),
    *("mv", "dot", "as_strided", "fill", "zero"),
}
NORM_OPS = _SHARED | {
    *("mean", "pow", "abs", "sqrt", "rsqrt", "reciprocal", "exp", "log", "hypot", "repeat"),
    *("linalg_vector_norm", "norm", "rms_norm", "fused_rms_norm", "fused_rms_norm_backward"),
    *("silu", "sigmoid", "silu_backward", "sigmoid_backward"),
}
ROTATION_OPS = _SHARED | {
    *("view_as_real", "view_as_complex", "complex", "conj", "conj_physical"),
    *("flip", "roll", "repeat", "repeat_interleave", "arange", "index", "index_select", "gather"),
    *("slice_backward", "select_backward"),
}
_READS = "reads a tensor's values into Python"
_RANDOM = "draws a random number"
_EXPLAINED = {
    "local_scalar_dense": _READS,
    **dict.fromkeys(("clamp", "clamp_min", "clamp_max", "hardtanh"), "clamps values"),
    **dict.fromkeys(("masked_fill", "where", "index_put", "index_fill"), "masks values"),
}
# These reach no operator, or not always.
_UNSEEN = {
    **dict.fromkeys(("tolist", "numpy", "__array__", "__dlpack__", "data_ptr"), _READS),
    **dict.fromkeys(("__repr__", "__format__", "__reduce_ex__"), _READS),
    **dict.fromkeys(("register_hook", "retain_grad"), "hooks a gradient"),
}


class Fence(EagerDispatchMode):
    """Stops whatever would be felt outside: a collective, or a write to a tensor of the user's.

    Args:
        scratch: The tensors that may be written, besides new ones.
    """

    def __init__(self, scratch: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.reason: str | None = None
        self._scratch = _memory_of(scratch)

    def stop(self, reason: str) -> NoReturn:
        """The reason is kept, since the model's code may catch the exception."""
        self.reason = self.reason or reason
        raise Unverified(reason)

    def check(self, op: Any, name: str, tensors: list[Tensor], keywords: dict[str, Any]) -> None:
        if "c10d" in op.namespace or op.namespace == "_dtensor":
            self.stop(f"runs a collective ({name.strip('_')})")
        written = tensors[:1] if name.endswith("_") else _tensors_in([keywords.get("out")])
        if not _memory_of(written).keys() <= self._scratch.keys():
            self.stop("writes to its input or to a tensor that it keeps")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords, name = kwargs or {}, op.overloadpacket.__name__
        tensors = _tensors_in([*args, *keywords.values()])
        self.check(op, name, tensors, keywords)
        result = op(*args, **keywords)
        given = {} if name == "lift_fresh" else _memory_of(tensors)
        for key, memory in _memory_of(_tensors_in([result])).items():
            if key not in given:
                self._scratch[key] = memory
        return result


class _Judge(Fence):
    """Also stops every operator that is not accepted, and reads of tensors that were not given."""

    def __init__(self, accepted: set[str], given: Iterable[Tensor] | None) -> None:
        super().__init__()
        self._accepted, self._given = accepted, None if given is None else _memory_of(given)

    def check(self, op: Any, name: str, tensors: list[Tensor], keywords: dict[str, Any]) -> None:
        super().check(op, name, tensors, keywords)
        if op.namespace == "profiler":  # `record_function` only labels the operations inside it.
            return
        name = name.strip("_")
        if op.namespace != "aten" or name not in self._accepted:
            is_random = torch.Tag.nondeterministic_seeded in op.tags
            self.stop(_RANDOM if is_random else _EXPLAINED.get(name, f"runs {op.overloadpacket}"))
        if keywords.get("rounding_mode") or (name == "to_copy" and _truncates(tensors, keywords)):
            self.stop("rounds to whole numbers")
        is_constant = name.startswith("lift_fresh") and tensors[0].numel() <= 2
        if self._given is not None and not is_constant:
            for key in _memory_of(tensors):
                if key not in self._given and key not in self._scratch:
                    self.stop("reads a buffer or another tensor that can change")


class _PythonSide(TorchFunctionMode):
    def __init__(self, judge: _Judge) -> None:
        self._judge = judge

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if reason := _RANDOM if "dropout" in name else _UNSEEN.get(name):
            self._judge.stop(reason)
        return func(*args, **kwargs or {})


class Watch:
    """Runs the code of one norm or rotation, and raises `Unverified` if it does anything else.

    Args:
        accepted: `NORM_OPS` or `ROTATION_OPS`.
        roots: The code, and the objects that it must not change.
    """

    def __init__(self, accepted: set[str], roots: Iterable[Any]) -> None:
        self._accepted, self._state = accepted, State(roots)

    def run(self, function: Callable[[], Any], given: Iterable[Tensor]) -> Any:
        """The result, or None if the code fails. It may read only the `given` tensors."""
        with self._judging(given) as judge, _PythonSide(judge):
            return attempt(function)

    def gradients_agree(self, actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> bool:
        """A backward pass of the model's own making is judged as its forward pass is."""
        upstream = sample(*expected.shape)

        def gradients(result: Tensor) -> Any:
            return attempt(torch.autograd.grad, result, inputs, upstream, retain_graph=True)

        with self._judging(None) if _has_own_backward(actual) else contextlib.nullcontext():
            theirs = gradients(actual)
        if theirs is None or (ours := gradients(expected)) is None:
            return False
        return all(agree(a, b, LONG_SUM_TOLERANCE) for a, b in zip(theirs, ours, strict=True))

    @contextlib.contextmanager
    def _judging(self, given: Iterable[Tensor] | None) -> Iterator[_Judge]:
        judge = _Judge(self._accepted, given)
        with self._state.kept() as changes, judge:
            yield judge
        if judge.reason or changes:
            raise Unverified(judge.reason or changes[0])


def _has_own_backward(result: Tensor) -> bool:
    level = {result.grad_fn}
    while nodes := [node for node in level if node is not None]:
        if any(isinstance(node, BackwardCFunction) for node in nodes):
            return True
        level = {earlier for node in nodes for earlier, _ in node.next_functions}
    return False


def _truncates(tensors: list[Tensor], keywords: dict[str, Any]) -> bool:
    dtype = keywords.get("dtype") or tensors[0].dtype
    return tensors[0].is_floating_point() and not (dtype.is_floating_point or dtype.is_complex)


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    flat = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in flat if isinstance(x, Tensor)]


def _memory_of(tensors: Iterable[Tensor]) -> dict[int, Any]:
    """Views share an entry. It holds their storage, so that its id is not used again."""
    return {id(storage): storage for storage in (x.untyped_storage() for x in tensors)}
