"""The one way that a command refuses a name that it does not know."""

import difflib
from collections.abc import Collection, Iterable

_MOST_LISTED = 20


def require_known(flag: str, given: Iterable[str], known: Collection[str]) -> None:
    """The error lists the known names, or the nearest few if there are many."""
    for name in given:
        if name not in known:
            few = difflib.get_close_matches(name, known, 3, 0) if len(known) > _MOST_LISTED else ()
            wanted = f"a name such as {', '.join(few)}" if few else f"one of {', '.join(known)}"
            raise ValueError(f"{flag} is {name!r}; expected {wanted}.")
