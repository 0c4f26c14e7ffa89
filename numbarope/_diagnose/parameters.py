"""Find the one rope parameter whose change gives the frequencies that were measured."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from numbarope._config import Model, Rotation, read_model
from numbarope._diagnose.convention import Rope

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_LONGEST = "max_position_embeddings"
_NUMBERS = (
    "rope_theta",
    "factor",
    _ORIGINAL_LENGTH,
    "beta_fast",
    "beta_slow",
    "low_freq_factor",
    "high_freq_factor",
)
_OTHERS = ("rope_type", "truncate", "short_factor", "long_factor", "mscale", "mscale_all_dim")
_ROUND = [digits * 10.0**power for power in range(-1, 10) for digits in (*range(1, 10), 1.5, 2.5)]


class Change(NamedTuple):
    key: str
    value: Any
    needed: Any
    rotation: Rotation
    """What the model would need with `value`."""


class Parameters:
    """A model's rope parameters, to be read again with one of them changed."""

    def __init__(self, model: Model, seq_len: int) -> None:
        self._dim, self._seq_len = 2 * model.rotation.inv_freq.size, seq_len
        used = {key: source.value for key, source in model.sources.items()}
        if model.rotation.rope_type == "yarn":
            used = {"beta_fast": 32, "beta_slow": 1} | used
        self._rope = {key: used[key] for key in (*_NUMBERS, *_OTHERS) if key in used}
        self._longest = used.get(_LONGEST)
        # A family's own rules, such as pairs that stand still, don't survive being read again.
        again = self._read(self._rope)
        if again is None or not np.array_equal(again.inv_freq, model.rotation.inv_freq):
            self._rope = {}

    def explaining(self, rope: Rope) -> list[Change]:
        """The changes that each give the measured frequencies, of the likeliest kind that does."""
        kinds = [("rope_type", "default")], self._switches(), self._numbers()
        for kind in kinds if self._rope else ():
            found: dict[str, Change] = {}
            for key, value in kind:
                rotation = None if key in found else self._read(self._rope | {key: value})
                if rotation is not None and not rope.pairs_unlike(rotation.inv_freq).size:
                    found[key] = Change(key, value, self._rope[key], rotation)
            if found:
                return list(found.values())
        return []

    def unscaled(self) -> Rotation | None:
        return self._read(self._rope | {"rope_type": "default"}) if self._rope else None

    def _switches(self) -> Iterator[tuple[str, Any]]:
        """What a port gets by ignoring a key, or by reading its neighbour."""
        yield "rope_type", "linear"
        if "truncate" in self._rope:
            yield "truncate", not self._rope["truncate"]
        if length := self._rope.get(_ORIGINAL_LENGTH):
            extended = round(length * self._rope.get("factor", 1))
            yield from ((_ORIGINAL_LENGTH, each) for each in (self._longest, extended) if each)

    def _numbers(self) -> Iterator[tuple[str, Any]]:
        """Values that people type, nearest to the model's first."""
        for key in filter(self._rope.__contains__, _NUMBERS):
            needed = self._rope[key]
            for values in ([2.0**power for power in range(25)], _ROUND):
                for distance, value in sorted((abs(np.log(v / needed)), v) for v in values):
                    if distance < np.log(2000):
                        yield key, int(value) if value.is_integer() else value

    def _read(self, parameters: dict[str, Any]) -> Rotation | None:
        if parameters.get("rope_type") in ("default", "linear"):
            kept = ("rope_type", "rope_theta", *["factor"] * (parameters["rope_type"] == "linear"))
            parameters = {key: parameters[key] for key in kept if key in parameters}
        config = dict(model_type="llama", hidden_size=self._dim, num_attention_heads=1)
        config |= {"rope_parameters": parameters, _LONGEST: self._longest}
        try:
            return read_model(config, seq_len=self._seq_len).rotation
        except ValueError:
            return None
