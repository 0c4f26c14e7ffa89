"""The compiled entry: a builtin that makes general calls with no Python around the kernel.

At one token, reading the arrays in Python takes longer than the kernel does. So each recipe that
the Python path carries out is noted here, and the builtin replays the recipe's own steps on NumPy
arrays and torch tensors. It refuses nothing: whatever it is unsure of takes the Python path.
"""

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from numbarope._cache import build_lock
from numbarope._recent import remember
from numbarope._recipe import Handed, Recipe

if TYPE_CHECKING:
    from numbarope._entry.builtin import Builtin

VARIABLE = "NUMBAROPE_COMPILED_ENTRY"
MAX_OPTIONS, MAX_NOTES = 256, 32
# A call may be declined for what holds only at that moment, so a recipe gets a few chances.
_REHEARSALS = 3

Repeat = Callable[[tuple[Any, ...], tuple[Any, ...], object], Sequence[Any] | None]


def decline(options: tuple[Any, ...], arguments: tuple[Any, ...], stand_in: object) -> None:
    return None


repeat: Repeat = decline
"""`repeat(options, arguments, stand_in)` gives the results, or None with nothing written."""

notes: dict[tuple[Any, ...], tuple[Any, ...]] = {}
"""By a call's options, the newest first. The builtin tries them in that order."""

_builtin: "Builtin | None" = None
_problem: str | None = None


def problem() -> str | None:
    """Why the entry is off, or None when it is on. It is compiled to find out."""
    global _builtin, _problem, repeat
    if _builtin is None and _problem is None:
        with build_lock:
            try:
                if os.environ.get(VARIABLE, "").strip().lower() in ("0", "off", "false", "no"):
                    raise RuntimeError(f"{VARIABLE} switches it off")
                from numbarope._entry.builtin import Builtin

                _builtin = _builtin or Builtin()
                repeat = _builtin.reading(notes)
            except Exception as error:  # The Python path is whole without it.
                _problem = str(error) or type(error).__name__
    return _problem


def torch_problem() -> str | None:
    """Why it does not take torch tensors, or None when it does. This imports torch."""
    return problem() or (_builtin.meet_torch() if _builtin else None)


def offer(recipe: Recipe, arguments: Sequence[Any], handed: Handed) -> None:
    """Note a recipe that the Python path is about to launch on `arguments`."""
    if not recipe.reusable or recipe.rehearsals == _REHEARSALS or problem():
        return
    assert _builtin
    if recipe.note is None and _builtin.reads(arguments):
        recipe.note = _builtin.rehearsed_note(recipe, arguments, handed)
        recipe.rehearsals += recipe.note is None
    known = notes.get(recipe.options, ())
    if recipe.note and not any(note is recipe.note for note in known):
        remember(notes, recipe.options, (recipe.note, *known)[:MAX_NOTES], MAX_OPTIONS)
