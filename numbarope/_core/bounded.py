"""Bounded tables, which drop their oldest entry and never all at once."""

import contextlib
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def remember(table: dict[Key, Value], key: Key, value: Value, limit: int) -> Value:
    """Store `value` as the newest entry. Any thread may do so at any time."""
    table.pop(key, None)
    table[key] = value
    while len(table) > limit:
        with contextlib.suppress(RuntimeError, StopIteration):  # Another thread changed it.
            table.pop(next(iter(table)), None)
    return value
