"""Finds what a function such as `apply_rotary_pos_emb` does, from a call that a model made."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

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
from numbarope.torch._patching.trials import FLOATS, agree, attempt, tolerance_of
from numbarope.torch._patching.watch import ROTATION_OPS, Watch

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


class _Outcome(NamedTuple):
    heads: list[Tensor]
    tables: list[Tensor]
    results: tuple[Tensor, ...]
    """None of them if the function fails."""


def conventions(
    function: Callable[..., Any], call: Call, arguments: Sequence[Any]
) -> set[Rotation]:
    """Each rotation that gives the function's results and gradients on these arguments.

    Raises:
        Unverified: The function does something that no rotation does.
    """
    heads = [x.detach().requires_grad_() for x in arguments[: call.heads]]
    tables = arguments[call.heads : call.heads + call.tables]
    watch, keywords = Watch(ROTATION_OPS, [function]), dict(call.keywords)

    def run(of_heads: torch.dtype, of_tables: torch.dtype) -> _Outcome:
        xs = [x.to(of_heads) for x in heads]
        cast = [x.to(of_tables.to_complex() if x.is_complex() else of_tables) for x in tables]
        results = watch.run(lambda: function(*xs, *cast, *call.constants, **keywords), xs + cast)
        results = results if call.heads == 2 else (results,)
        is_whole = isinstance(results, tuple) and len(results) == call.heads
        is_whole = is_whole and all(isinstance(y, Tensor) for y in results)
        return _Outcome(xs, cast, results if is_whole else ())

    wide = run(torch.float32, torch.float32)
    if not wide.results:
        return set()
    with torch.no_grad():
        of_tables = (torch.float32, torch.float64) if call.tables == 1 else FLOATS
        outcomes = {pair: run(*pair) for pair in itertools.product(FLOATS, of_tables)}
    widens = any(y.dtype is torch.float32 for y in outcomes[torch.bfloat16, torch.float32].results)
    found = set()
    for rotation in _candidates(call, wide.results, widens):
        if _gives(rotation, wide, torch.float32, torch.float32) and all(
            watch.gradients_agree(y, _formula(rotation, x, wide.tables), [x])
            for x, y in zip(wide.heads, wide.results, strict=True)
        ):
            dtypes = [
                pair for pair, outcome in outcomes.items() if _gives(rotation, outcome, *pair)
            ]
            found.add(rotation._replace(dtypes=frozenset(dtypes)))
    return found


def _candidates(call: Call, results: Sequence[Tensor], widens: bool) -> Iterator[Rotation]:
    """None unless the results lie in memory in a way that the ops can match."""
    swapped = not all(y.is_contiguous() for y in results)
    if swapped and not all(y.transpose(-3, -2).is_contiguous() for y in results):
        return
    choices = (
        _LAYOUTS.get(results[0].ndim, ()),
        get_args(Columns),
        get_args(Pairing),
        (False, True),
    )
    for layout, columns, pairing, at_end in itertools.product(*choices):
        yield Rotation(call, layout, columns, pairing, at_end, widens, swapped)


def _gives(
    rotation: Rotation, outcome: _Outcome, of_heads: torch.dtype, of_tables: torch.dtype
) -> bool:
    dtype = torch.promote_types(of_heads, of_tables) if rotation.widens else of_heads
    for x, actual in itertools.zip_longest(outcome.heads, outcome.results):
        expected = attempt(_formula, rotation, x.detach(), outcome.tables)
        if expected is None:
            return False
        if not agree(actual, expected.to(dtype), tolerance_of(of_heads, of_tables)):
            return False
    return True


def _formula(rotation: Rotation, x: Tensor, tables: Sequence[Tensor]) -> Tensor:
    """What the patch would give, in torch's own ops. It raises if the shapes don't fit."""
    factors = torch.complex(*[table.float() for table in one_column_a_pair(rotation, tables)])
    factors = factors.unsqueeze(rotation.layout.index("h") - x.ndim)
    dim = 2 * factors.shape[-1]
    start = x.shape[-1] - dim if rotation.at_end else 0
    x = in_half_order(x.float()) if rotation.pairing == "interleaved to half" else x.float()
    before, channels, after = torch.split(x, [start, dim, x.shape[-1] - start - dim], dim=-1)
    if rotation.pairing == "interleaved":
        pairs = torch.complex(channels[..., ::2], channels[..., 1::2]) * factors
        channels = torch.view_as_real(pairs).flatten(-2)
    else:
        pairs = torch.complex(*channels.chunk(2, dim=-1)) * factors
        channels = torch.cat((pairs.real, pairs.imag), dim=-1)
    return torch.cat((before, channels, after), dim=-1)
