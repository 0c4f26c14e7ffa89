"""Calls on DTensors. Each rank makes the ordinary call on its own shard.

Axes are named by letters: those of the layout for heads, and for rows `d` for the last axis and `g`
for the one before it. Whichever letters the data is split on, every other argument is cut on too.

torch's own sharding rules would not do. Eager calls go past the custom op that a rule belongs to,
and a rule can't give a rank its positions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from numbarope._autograd.schema import as_tensor
from numbarope._core.scalars import describe
from numbarope._planning.heads import WEIGHTS, HeadOptions
from numbarope._planning.layouts import parse_layouts
from numbarope._planning.table import CALLS, Op
from numbarope._rotary_form import RotaryForm

Options = tuple[Any, ...]
Named = dict[str, Any]
LocalCall = Callable[[Options, tuple[Any, ...]], Sequence[Any]]

_UNCUT = "."
"""The letter of an axis that the data does not have."""


def call(local_call: LocalCall, options: Options, arguments: Sequence[Any]) -> list[DTensor]:
    """Make a call that has a DTensor among its arguments."""
    op = CALLS[options[0]]
    if not op.differentiable:
        raise TypeError(
            f"{op.name} takes no DTensor. Pass plain tensors that hold this rank's own part."
        )
    if any(out is not None for out in arguments[len(op.inputs) :]):
        raise TypeError("out was given in a call with a DTensor. Leave out unset.")
    given = dict(zip(op.inputs, arguments, strict=False))
    model = next(each for each in arguments if isinstance(each, DTensor))
    for name in op.data:
        given[name] = _distributed(name, given[name], model)

    if "k" in given and given["k"].placements != given["q"].placements:
        _check_same_but_for_heads(options, given["q"], given["k"])
        return [_call_on_part(local_call, options, given, part) for part in op.data]

    data = given[op.data[0]]
    source, target = _letters(op, options, data)
    split = _Split(data, source, whole=_whole_axes(op, options, data))
    if split.mesh.get_coordinate() is None:  # A rank outside the mesh holds nothing.
        results: Sequence[Any] = [given[rule.like].to_local() for rule in op.results]
    else:
        results = local_call(options, (*_shards(op, options, given, split), *[None] * len(op.outs)))
    return [
        split.joined(result, given[rule.like].shape, target)
        for result, rule in zip(results, op.results, strict=True)
    ]


class _Split:
    """How a call's data lies on the mesh, once the axes in `whole` are gathered and sums done."""

    def __init__(self, data: DTensor, letters: str, whole: str) -> None:
        self.data, self.letters, self.mesh = data, letters, data.device_mesh
        axes = [letters[each.dim] if _is_shard(each) else None for each in data.placements]
        self.axes = [None if axis is None or axis in whole else axis for axis in axes]
        """For each dimension of the mesh, the letter of the axis that it splits, or None."""

    def size(self, letter: str) -> int:
        return self.data.shape[self.letters.index(letter)]

    def placements(self, letters: str, elsewhere: Placement) -> tuple[Placement, ...]:
        """For a tensor with these axes. It is `elsewhere` where it lacks the axis that is split."""
        found: list[Placement] = []
        for axis, placement in zip(self.axes, self.data.placements, strict=True):
            if axis is None:
                found.append(Replicate())
            elif axis in letters:
                found.append(_on_dim(placement, letters.index(axis)))
            else:
                found.append(elsewhere)
        return tuple(found)

    def shard(self, value: DTensor, letters: str) -> Tensor:
        """This rank's part of a tensor with these axes."""
        wanted = self.placements(letters, Replicate())
        if value.placements != wanted:
            value = _Redistribute.apply(value, wanted)  # type: ignore[no-untyped-call]
        # Ranks that use the same values on different data each find a part of their gradient.
        return value.to_local(grad_placements=self.placements(letters, Partial()))

    def indices(self, letter: str) -> Tensor:
        """The indices that this rank holds of an axis."""
        every = torch.arange(self.size(letter), device=self.data.device)
        return self.shard(_distributed("An index", every, self.data), letter)

    def joined(self, result: Tensor, shape: Sequence[int], letters: str) -> DTensor:
        """The DTensor of all ranks' results, for an input of `shape` whose axes were reordered."""
        sizes = [shape[self.letters.index(letter)] for letter in letters]
        strides = [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        placements = self.placements(letters, Replicate())
        return DTensor.from_local(
            result, self.mesh, placements, shape=torch.Size(sizes), stride=tuple(strides)
        )


class _Redistribute(torch.autograd.Function):
    """`redistribute` whose gradient, like that of torch's ops, is not made replicated again."""

    @staticmethod
    def forward(ctx: Any, value: DTensor, placements: tuple[Placement, ...]) -> DTensor:
        ctx.before = value.placements
        return value.redistribute(value.device_mesh, placements)

    @staticmethod
    def backward(ctx: Any, gradient: DTensor) -> tuple[DTensor, None]:
        pairs = zip(ctx.before, gradient.placements, strict=True)
        placements = [before if _is_shard(before) else now for before, now in pairs]
        return gradient.redistribute(gradient.device_mesh, placements), None


def _shards(op: Op, options: Options, given: Named, split: _Split) -> list[Any]:
    """The inputs of this rank's call."""
    sections = RotaryForm(*HeadOptions(*options).rotary).sections if op.rotates else None
    tables_follow_tokens = op.rotates and _has_a_row_for_each_token(given, split)
    shards = {}
    for name, value in given.items():
        if name in op.data:
            letters = split.letters
        elif name.endswith("weight"):
            letters = "gd"
        elif name in ("cos", "sin"):
            letters = "bsd" if tables_follow_tokens else "b.d"
        elif name == "positions":
            letters = "s" if sections and getattr(as_tensor(value), "ndim", 0) == 2 else "bs"
        else:
            letters = "b" if name == "offset" else ""
        shards[name] = _shard(op, name, value, letters, split)

    if op.rotates and "s" in split.axes and given["positions"] is None and not tables_follow_tokens:
        mine = split.indices("s")  # Otherwise each rank would count its tokens from 0.
        shards["positions"] = mine.expand(len(sections), -1) if sections else mine
    return list(shards.values())


def _shard(op: Op, name: str, value: Any, last_axes: str, split: _Split) -> Any:
    """This rank's part of an argument whose axes, as far as it has them, end in `last_axes`."""
    if any(letter in split.axes for letter in last_axes):
        value = as_tensor(value)
    if not isinstance(value, Tensor):
        return value

    letters = _last(last_axes, value.ndim)
    for letter, size in zip(letters, value.shape, strict=True):
        if letter not in split.axes or size == split.size(letter) or (name, letter) == ("k", "h"):
            continue
        if letter != "b" or size != 1 or name in op.data:
            # The shards' own sizes might fit on some ranks, which would then wait for the others.
            raise ValueError(
                f"{name} is {tuple(value.shape)}, with {size} entries on the axis where "
                f"{op.data[0]}, which is {tuple(split.data.shape)}, has {split.size(letter)}."
            )
        letters = letters.replace("b", _UNCUT)  # All sequences share it.

    is_cut = any(letter in split.axes for letter in letters)
    if not (is_cut or isinstance(value, DTensor) or value.requires_grad):
        return value
    value = _distributed(name, value, split.data)
    is_placed = value.placements == split.placements(letters, Replicate())
    if is_cut and name.endswith("weight") and not is_placed:
        # Cut as a plain tensor, a replicated weight gets a partial gradient like any other.
        whole = split.shard(value, _UNCUT * value.ndim)
        return whole.index_select(letters.index("g"), split.indices("g"))
    return split.shard(value, letters)


def _has_a_row_for_each_token(given: Named, split: _Split) -> bool:
    """Whether the tables can be cut on the token axis, so that sharded ones need no gathering."""
    cos = given["cos"]
    if "s" not in split.axes or given["positions"] is not None or not isinstance(cos, Tensor):
        return False
    return cos.ndim > 1 and cos.shape[-2] == split.size("s")


def _call_on_part(local_call: LocalCall, options: Options, given: Named, part: str) -> DTensor:
    """Q or K alone, so that each keeps its own placements."""
    single = options[0].removesuffix("_qk")
    named = {**given, "x": given[part], "weight": given.get(WEIGHTS[part])}
    arguments = [named.get(name) for name in CALLS[single].arguments]
    return call(local_call, (single, *options[1:]), arguments)[0]


def _check_same_but_for_heads(options: Options, q: DTensor, k: DTensor) -> None:
    letters, _ = _letters(CALLS[options[0]], options, q)
    if k.dtype != q.dtype:
        raise TypeError(f"k has dtype {k.dtype}; expected {q.dtype}, as q has.")
    sizes = zip(letters, q.shape, k.shape, strict=False)
    if k.ndim != q.ndim or any(letter != "h" and one != other for letter, one, other in sizes):
        raise ValueError(
            f"q is {tuple(q.shape)} and k is {tuple(k.shape)}, but they may differ only in their "
            "number of heads. Is the layout right?"
        )


def _letters(op: Op, options: Options, data: DTensor) -> tuple[str, str]:
    """The axes of the data, and those of the results."""
    if op.rows:
        leading = "".join([chr(ord("A") + axis) for axis in range(data.ndim - 2)])
        letters = _last(leading + "gd", data.ndim)
        return letters, letters
    heads = HeadOptions(*options)
    source, target = parse_layouts(heads.layout, heads.out_layout)
    if len(source.letters) != data.ndim:
        raise ValueError(f"{source} does not name each axis of a tensor of {tuple(data.shape)}.")
    return source.letters, target.letters


def _whole_axes(op: Op, options: Options, data: DTensor) -> str:
    """The axes that the op reduces or rotates, of which a rank must hold everything."""
    if op.rows:
        return "d"
    if op.rotates:
        return "hd" if HeadOptions(*options).across_heads else "d"
    # A transpose could copy any part of a head, but the kernel takes none under two channels.
    placements = enumerate(data.placements)
    last = [dim for dim, each in placements if _is_shard(each) and each.dim == data.ndim - 1]
    ranks = math.prod([data.device_mesh.size(dim) for dim in last])
    return "" if data.shape[-1] % ranks == 0 and data.shape[-1] >= 2 * ranks else "d"


def _distributed(name: str, value: Any, model: DTensor) -> DTensor:
    """A DTensor on the mesh of `model`. A plain tensor counts as replicated."""
    mesh, value = model.device_mesh, as_tensor(value)
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is {describe(value)}; expected a tensor, to go with a DTensor.")
    if isinstance(value, DTensor):
        if value.device_mesh != mesh:
            raise ValueError(f"{name} is on {value.device_mesh}, but another DTensor is on {mesh}.")
        return value
    if value.device != model.device:  # `from_local` would move it.
        raise TypeError(
            f"{name} is on {value.device}, but a DTensor is on {model.device}. "
            "Nothing is moved unasked: put them together."
        )
    return DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)


def _last(letters: str, count: int) -> str:
    """The letters of a tensor with `count` axes that end as `letters` do."""
    return (_UNCUT * count + letters)[len(letters) :]


def _is_shard(placement: Placement) -> TypeGuard[Shard]:
    """`is_shard` would miss the strided shards that flattening a sharded tensor gives."""
    return not (placement.is_replicate() or placement.is_partial())


def _on_dim(shard: Any, dim: int) -> Any:
    if shard.dim == dim:
        return shard
    return Shard(dim) if type(shard) is Shard else type(shard)(dim, split_factor=shard.split_factor)
