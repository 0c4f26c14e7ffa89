"""Loads a path, a mapping or a transformers config as a section of keys."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol, TypeAlias, runtime_checkable

from numbarope._config.entries import Ambiguous, ConfigError, Section

MAX_BYTES = 16 * 2**20
MAX_FILE_KEYS = 250_000


@runtime_checkable
class ConfigObject(Protocol):
    def to_dict(self) -> dict[str, Any]: ...


ConfigLike: TypeAlias = Mapping[str, Any] | ConfigObject | str | os.PathLike[str]


@contextmanager
def opened(config: ConfigLike) -> Iterator[tuple[Section, str]]:
    """Yields the config's top level and its name, which starts any `ConfigError` of the block."""
    name = "config"
    try:
        if isinstance(config, str | os.PathLike):
            path = _find(Path(os.path.expanduser(config)))
            name = str(path)
            yield Section.of(_parse(path)), name
        elif isinstance(config, Mapping):
            yield Section.of(config), name
        elif isinstance(config, ConfigObject) and not isinstance(config, type):
            yield Section.of(config.to_dict()), name
        else:
            raise TypeError(
                f"config is a {type(config).__name__}, but must be a mapping, a transformers "
                "config, or the path of a config.json or its folder. For a model, pass its .config."
            )
    except ConfigError as error:
        raise ValueError(f"{name}: {error}") from None


def _find(path: Path) -> Path:
    """Meta's and Mistral's own checkpoints have a params.json in place of a config.json."""
    files = [path / "config.json", path / "params.json"] if path.is_dir() else [path]
    file = next(filter(Path.exists, files), files[0])
    if not file.exists():
        raise FileNotFoundError(
            f"{file} does not exist. Pass a config.json on this machine, or the folder that holds "
            "one: models are not downloaded by name."
        )
    return file


def _parse(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise ConfigError("the file is over 16 MB, too large for a config.json. Is it the weights?")
    # Every key that is read is ASCII, so a stray byte in some other string does no harm.
    text = data.decode(json.detect_encoding(data), errors="replace")
    if not text.strip():
        raise ConfigError("the file is empty.")
    if text.count('":') > MAX_FILE_KEYS:
        raise ConfigError(f"the file has over {MAX_FILE_KEYS:,} keys, too many for a config.json.")
    try:
        values = json.loads(text, object_pairs_hook=_mark_repeats)
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"not valid JSON at line {error.lineno}, column {error.colno}, "
            f"near {text[max(error.pos - 20, 0) : error.pos + 20]!r}: {error.msg}. "
            "JSON allows no comments, trailing commas or text around it."
        ) from None
    except (RecursionError, ValueError) as error:
        raise ConfigError(f"the JSON cannot be read: {error}.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"the file holds a {type(values).__name__}, but must hold a JSON object.")
    return values


def _mark_repeats(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """A `rope_scaling` pasted above the file's own null one would otherwise vanish."""
    if len(values := dict(pairs)) == len(pairs):
        return values
    values = {}
    for key, value in pairs:
        if values.setdefault(key, value) is not value and values[key] != value:
            values[key] = Ambiguous("appears twice, with different values. Remove one")
    return values
