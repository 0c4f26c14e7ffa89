"""Finds what a function such as `apply_rotary_pos_emb` does, from a call that a model made."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from numbarope.torch._patching.rotations import (
    Call,
    Columns,
    Pairing,
    Rotation,
    in_half_order,
    one_column_a_pair,
)
from numbarope.torch._patching.trials import agree, attempt, gradients_agree

_LAYOUTS = {4: ("bhsd", "bshd"), 3: ("shd", "hsd")}


def call_of(name: str, arguments: Sequence[Any], keywords: dict[str, Any]) -> Call | None:
    """None unless the arguments are one or two arrays of heads, then tables, then constants."""
    tensors = list(itertools.takewhile(lambda x: isinstance(x, Tensor), arguments))
    constants = tuple(arguments[len(tensors) :])
    if not tensors or not all(isinstance(x, int | None) for x in (*constants, *keywords.values())):
        return None
    table, tables = tensors[-1], 1 if tensors[-1].is_complex() else 2
    heads = len(tensors) - tables
    if heads not in (1, 2) or tensors[0].ndim not in _LAYOUTS or table.ndim not in (2, 3):
        return None
    widths = (tensors[0].shape[-1], table.shape[-1])
    return Call(name, heads, tables, constants, tuple(keywords.items()), table.ndim, widths)


def conventions(
    function: Callable[..., Any], call: Call, arguments: Sequence[Any]
) -> set[Rotation]:
    """Each rotation that gives the function's results and gradients on these arguments."""
    heads = [x.detach().requires_grad_() for x in arguments[: call.heads]]
    tables = arguments[call.heads : call.heads + call.tables]

    def run(heads: Sequence[Tensor], tables: Sequence[Tensor]) -> Any:
        results = attempt(function, *heads, *tables, *call.constants, **dict(call.keywords))
        results = results if call.heads == 2 else (results,)
        is_whole = isinstance(results, tuple) and len(results) == call.heads
        return results if is_whole and all(isinstance(y, Tensor) for y in results) else ()

    def dtypes(of_heads: torch.dtype, of_tables: torch.dtype) -> set[torch.dtype]:
        cast = [table if table.is_complex() else table.to(of_tables) for table in tables]
        return {y.dtype for y in run([x.to(of_heads) for x in heads], cast)}

    narrow, wide, results = torch.bfloat16, torch.float32, run(heads, tables)
    mixed = dtypes(narrow, wide)
    if len(mixed) != 1 or (dtypes(narrow, narrow), dtypes(wide, narrow)) != ({narrow}, {wide}):
        return set()
    return {
        rotation
        for rotation in _candidates(call, heads[0].ndim, results[0], mixed == {wide})
        if all(_gives(rotation, x, tables, y) for x, y in zip(heads, results, strict=True))
    }


def _candidates(call: Call, rank: int, result: Tensor, widens: bool) -> Iterator[Rotation]:
    choices = (_LAYOUTS[rank], get_args(Columns), get_args(Pairing), (False, True))
    for layout, columns, pairing, at_end in itertools.product(*choices):
        tokens_outermost = layout == "bhsd" and not result.is_contiguous()
        yield Rotation(call, layout, columns, pairing, at_end, widens, tokens_outermost)


def _gives(rotation: Rotation, x: Tensor, tables: Sequence[Tensor], actual: Tensor) -> bool:
    expected = attempt(_formula, rotation, x, tables)
    return (
        expected is not None and agree(actual, expected) and gradients_agree(actual, expected, [x])
    )


def _formula(rotation: Rotation, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """What the patch would give, in torch's own ops. It raises if the shapes don't fit."""
    factors = torch.complex(*one_column_a_pair(rotation, tables))
    factors = factors.unsqueeze(rotation.layout.index("h") - x.ndim)
    dim = 2 * factors.shape[-1]
    start = x.shape[-1] - dim if rotation.at_end else 0
    x = in_half_order(x) if rotation.pairing == "interleaved to half" else x
    before, channels, after = torch.split(x, [start, dim, x.shape[-1] - start - dim], dim=-1)
    if rotation.pairing == "interleaved":
        pairs = torch.complex(channels[..., ::2], channels[..., 1::2]) * factors
        channels = torch.view_as_real(pairs).flatten(-2)
    else:
        pairs = torch.complex(*channels.chunk(2, dim=-1)) * factors
        channels = torch.cat((pairs.real, pairs.imag), dim=-1)
    return torch.cat((before, channels, after), dim=-1)
