"""How a job is laid out as a kernel's parameters. Numba flattens tuples."""

import struct
from collections.abc import Iterator
from typing import Any

from numbarope._counts import Count, Real
from numbarope._plan import Field
from numbarope_cuda.arguments import Job, Small


def blank(value: Any) -> Any:
    """`value` with every number zeroed: all that a kernel's signature depends on."""
    if not isinstance(value, tuple):
        return {Count: int, Real: float, bool: int}.get(type(value), type(value))()
    return getattr(value, "_make", tuple)(map(blank, value))


def fields_of(arguments: tuple[Any, ...], arithmetic: str) -> list[Field]:
    real = "d" if arithmetic == "float64" else "f"
    codes = {float: real, Real: real, Small: "i"}
    return [(codes.get(type(value), "q"), value) for value in _leaves(arguments)]


def layout(job: Job, arithmetic: str) -> tuple[tuple[int, int], ...]:
    """Each parameter's offset and size."""
    places, offset = [], 0
    for code, _ in fields_of((0, 0.0, 0.0, job), arithmetic):
        size = struct.calcsize(code)
        offset += -offset % size
        places.append((offset, size))
        offset += size
    return tuple(places)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value
