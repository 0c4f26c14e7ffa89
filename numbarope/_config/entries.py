"""A config's values: where each came from, and whether it is of the kind that is needed."""

from __future__ import annotations

import math
import reprlib
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")

MAX_COUNT = 2**53  # Every whole number up to here is exact in float64.
MAX_KEYS = 10_000  # Less those of label maps, quantisation and other sub-models.
MAX_ITEMS = 4096


class ConfigError(ValueError):
    """A fault in a config's contents. `files.opened` adds the file's name."""


class ConfigWarning(UserWarning):
    """The rotation or the norm that was read from a config may not be the model's.

    The message names the key that was not read, or the value that was assumed.
    """

    __module__ = "numbarope"


@dataclass(frozen=True)
class Ambiguous:
    """Stands in for a key that has several values. It is an error only if the key is read."""

    reason: str


class Source(NamedTuple):
    """A value that was used, and the key or default that gave it."""

    value: Any
    origin: str


@dataclass(frozen=True)
class Entry:
    """An unchecked value. Each method returns it as one kind, or says why it is not one."""

    value: object
    origin: str
    asked: set[str] = field(default_factory=set, compare=False, repr=False)
    """The origins of the keys that were asked for, shared by all entries of one config."""

    def is_any(self, *values: object) -> bool:
        own = _plain(self.value)
        return any(own == _plain(value) for value in values)

    def refuse(self, expected: str) -> ConfigError:
        return ConfigError(f"{self.origin} is {reprlib.repr(self.value)}, but must be {expected}.")

    def _number(self, expected: str, allowed: Callable[[float], bool]) -> float:
        if isinstance(self.value, bool) or not isinstance(self.value, Real):
            quoted = isinstance(self.value, str)
            raise self.refuse(f"{expected}, without quotes" if quoted else expected)
        try:
            number = float(self.value)
        except OverflowError:
            number = math.inf
        if not (math.isfinite(number) and allowed(number)):
            raise self.refuse(expected)
        return number

    def positive(self) -> float:
        return self._number("a finite number above 0", lambda number: number > 0)

    def not_negative(self) -> float:
        return self._number("a finite number, 0 or more", lambda number: number >= 0)

    def fraction(self) -> float:
        return self._number("a number above 0 and at most 1", lambda number: 0 < number <= 1)

    def count(self, least: int = 1, most: int = MAX_COUNT) -> int:
        expected = f"a whole number from {least} to {'2**53' if most == MAX_COUNT else most}"
        return int(self._number(expected, lambda n: n.is_integer() and least <= n <= most))

    def flag(self) -> bool:
        if not isinstance(self.value, bool | np.bool_):
            raise self.refuse("true or false")
        return bool(self.value)

    def text(self) -> str:
        if not isinstance(self.value, str):
            raise self.refuse("a string")
        return self.value

    def sequence(self) -> Sequence[object]:
        values = self.value.tolist() if isinstance(self.value, np.ndarray) else self.value
        if not isinstance(values, list | tuple):
            raise self.refuse("a list")
        if len(values) > MAX_ITEMS:
            raise self.refuse(f"a list of at most {MAX_ITEMS} entries")
        return values

    def item(self, index: int) -> Entry:
        if index >= len(values := self.sequence()):
            raise self.refuse(f"a list with an entry for layer {index}")
        return Entry(values[index], f"{self.origin}[{index}]", self.asked)

    def items(self) -> list[Entry]:
        return [Entry(value, f"{self.origin}[{n}]") for n, value in enumerate(self.sequence())]

    def holds(self, index: int) -> bool:
        if not all(isinstance(value, Real) for value in self.sequence()):
            raise self.refuse("a list of layers' indices")
        return index in self.sequence()

    def section(self) -> Section:
        if not isinstance(self.value, Mapping):
            raise self.refuse("an object or null")
        return Section.of(self.value, f"{self.origin}.{{}}", self.asked)


def _plain(value: object) -> object:
    """`value` in a form that `==` compares as JSON would be."""
    if isinstance(value, np.ndarray):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


@dataclass(frozen=True)
class Section:
    """The keys of one JSON object. A null counts as absent, and an empty section as false."""

    entries: Mapping[str, Entry]
    nulls: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, values: Mapping[Any, object], origin: str = "{}", asked: set[str] | None = None
    ) -> Section:
        """`origin` names the entries, with its last `{}` standing for the key."""
        if len(values) > MAX_KEYS:
            raise ConfigError(f"it has over {MAX_KEYS:,} keys, too many for a config.")
        asked = set() if asked is None else asked
        before, _, after = origin.rpartition("{}")
        entries = {
            str(key): Entry(value, f"{before}{key}{after}", asked)
            for key, value in values.items()
            if value is not None
        }
        return cls(entries, frozenset(map(str, values)).difference(entries))

    @property
    def asked(self) -> set[str]:
        return next((entry.asked for entry in self.entries.values()), set())

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __or__(self, other: Section) -> Section:
        """Both sections' keys, with `other` winning, as for dicts."""
        nulls = self.nulls | other.nulls if other.nulls else self.nulls
        return Section(ChainMap(other.entries, self.entries), nulls)  # type: ignore[arg-type]

    def get(self, *spellings: str) -> Entry | None:
        """The first of `spellings` that has a value. All of them count as read."""
        present = [self.entries[key] for key in spellings if key in self.entries]
        for each in present:
            each.asked.add(each.origin)
        entry = present[0] if present else None
        if entry and isinstance(entry.value, Ambiguous):
            raise ConfigError(f"{entry.origin} {entry.value.reason}.")
        return entry

    def section(self, key: str) -> Section:
        entry = self.get(key)
        return entry.section() if entry else Section({})

    def only(self, *keys: str) -> Section:
        return Section({key: self.entries[key] for key in keys if key in self.entries})


class Sources(dict[str, Source]):
    """Every value that has been read so far, under its usual name in a config."""

    @cached_property
    def doubts(self) -> list[str]:
        """Sentences on what was assumed, and may be wrong."""
        return []

    def take(self, name: str, check: Callable[[Entry], T], *candidates: Entry | None) -> T:
        """Checks and records the first of `candidates` that is present."""
        entry = next(filter(None, candidates), None)
        if entry is None:
            raise ConfigError(f"{name} is missing, and has no default.")
        value = check(entry)
        self[name] = Source(value, entry.origin)
        return value
