"""The disk cache of compiled kernels, shared by the backends. It is disposable and never raises."""

import ast
import contextlib
import functools
import hashlib
import logging  # noqa: F401 (see `_lock`)
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from numbarope import _interrupts

_DIGEST_SIZE = hashlib.sha256().digest_size

# Held while a backend is imported and while a kernel is built or loaded. A fork waits for it, so
# that no child inherits import or compiler locks from a thread that it does not have. A fork takes
# the latest registered lock first, and Numba needs that of `logging`, so ours must come after it.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


class _BuildLock(threading.local):
    """Its holder is interrupted by neither a fork nor Ctrl-C."""

    def __init__(self) -> None:
        self._holds: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        with contextlib.ExitStack() as hold:
            hold.enter_context(_lock)
            hold.enter_context(_interrupts.postponed())
            self._holds.append(hold.pop_all())

    def __exit__(self, *error: object) -> None:
        self._holds.pop().close()


build_lock = _BuildLock()


def folder() -> Path:
    """Where the cache should be. It may be unusable: see `problem`."""
    if chosen := os.environ.get("NUMBAROPE_CACHE_DIR"):
        return Path(os.path.expanduser(chosen))
    variable, default = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    return Path(os.path.expanduser(os.environ.get(variable) or default), "numbarope")


def problem() -> str | None:
    """Why kernels can't be saved, or None when they can."""
    try:
        with _new_file():
            return None
    except OSError as error:
        return error.strerror or str(error)


def fetch(key: object, build: Callable[[], bytes]) -> bytes:
    """The bytes stored under `repr(key)`. A missing or damaged entry is built and stored."""
    name = hashlib.sha256(repr(key).encode()).hexdigest()
    with build_lock:
        data = _read(name)
        if data is None:
            data = build()
            with contextlib.suppress(OSError):
                _write(name, data)
        return data


@functools.cache
def source_digest(package: Path, *skipped: str) -> str:
    """A digest of the code under `package`, so that editing any helper misses the cache.

    Comments, docstrings and layout don't count, nor do the files and folders named in `skipped`.
    """
    paths = [p for p in package.rglob("*.py") if p.relative_to(package).parts[0] not in skipped]
    paths = [*sorted(paths), Path(__file__).with_name("_plan.py")]
    # Editors leave dangling links, such as `.#norm.py`, as their locks.
    sources = [path.read_bytes() for path in paths if path.is_file()]
    # Parsing takes a hundred times as long as hashing, so its result is an entry too.
    texts = [hashlib.sha256(source).digest() for source in sources]
    return fetch(texts, lambda: hashlib.sha256(b"".join(map(_code_of, sources))).digest()).hex()


def _code_of(source: bytes) -> bytes:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return ast.dump(tree).encode()


def _is_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _seal(name: str, data: bytes) -> bytes:
    """The checksum covers the name too, so an entry copied over another is a miss."""
    return hashlib.sha256(name.encode() + data).digest()


def _read(name: str) -> bytes | None:
    try:
        with (folder() / name).open("rb") as file:
            if not _is_private(os.fstat(file.fileno())):
                return None
            seal, data = file.read(_DIGEST_SIZE), file.read()
    except OSError:
        return None
    return data if seal == _seal(name, data) else None


def _is_private(status: os.stat_result) -> bool:
    """Entries are machine code, so one that another user could have written is not trusted."""
    return not hasattr(os, "geteuid") or (
        status.st_uid == os.geteuid() and not status.st_mode & 0o022
    )


def _write(name: str, data: bytes) -> None:
    with _new_file() as path:
        path.write_bytes(_seal(name, data) + data)
        path.replace(path.with_name(name))


@contextlib.contextmanager
def _new_file() -> Iterator[Path]:
    """An empty file in the cache that only this user can open, removed unless it is renamed."""
    if folder().parts[:1] == ("~",):
        # As in a container run under a bare user ID. Going on would make a folder named `~`.
        raise OSError("This user has no home folder")
    folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, name = tempfile.mkstemp(dir=folder(), suffix=".partial")
    os.close(descriptor)
    try:
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)
