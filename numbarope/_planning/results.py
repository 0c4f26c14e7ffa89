"""The rules for the shapes and dtypes of results, for a compiler that has no data yet."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

Shape = Sequence[Any]
"""Its sizes may be symbolic."""

Given = Mapping[str, Any]
"""A call's options and inputs by name. An array is there as its `Shaped`."""


class Shaped(NamedTuple):
    shape: Shape
    dtype: str


def _unchanged(value: T, given: Given) -> T:
    return value


class Result(NamedTuple):
    """One result of an op. The rules check little, as the planner checks all when the call runs."""

    name: str
    like: str
    """The input whose shape and dtype the rules start from. Without it there is no such result."""
    shape: Callable[[Shape, Given], Shape] = _unchanged
    dtype: Callable[[str, Given], str | None] = _unchanged
    """It gives None for a call that does not have this result."""
    rank: int | None = None
    """How many axes it has, if that is not as many as `like` has."""

    def shaped(self, given: Given) -> Shaped | None:
        model = given[self.like]
        dtype = None if model is None else self.dtype(model.dtype, given)
        return None if dtype is None else Shaped(self.shape(model.shape, given), dtype)
