"""The launchers that Python remembers, and how it finds one for a call.

They are kept twice. An array's *geometry* is its dtype, shape, strides and device, and a call with
known geometries skips all the steps that follow from them. A call's *signature* leaves the counts
out, so a new token count finds its launcher there and needs no new plan.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from numbarope._arrays import INSPECTORS, PLAIN, adapter_of, info_of
from numbarope._arrays.adapter import ArrayInfo
from numbarope._core.bounded import remember
from numbarope._planning.arguments import NUMBERS
from numbarope._planning.table import CALLS
from numbarope._runtime.backends import this_thread
from numbarope._runtime.launcher import Launcher
from numbarope._runtime.program import GuardFailed, Registers

MAX_SIGNATURES, MAX_LAUNCHERS_OF_A_SIGNATURE, MAX_GEOMETRIES = 1024, 16, 256

_by_signature: dict[Hashable, tuple[Launcher, ...]] = {}
_by_geometry: dict[object, tuple[Launcher, Registers]] = {}


def candidates(
    options: tuple[Any, ...], arguments: Sequence[Any]
) -> Iterator[tuple[Launcher, Registers, list[Any]]]:
    """Launchers that fit the shapes, the likeliest first, and last a new one.

    Each comes with its registers, and with each argument's address or value.
    """
    override = this_thread.backend_override
    try:
        geometries, values = _inspect(arguments)
        last = _by_geometry.get((options, override, geometries))
    except Exception:
        last = None  # A new type of array, or else a bad argument, which the planner will name.
    if last:
        yield *last, values

    infos, signature = _describe(options, arguments, override)
    try:
        known = _by_signature.get(signature, ())
    except TypeError:
        known = ()  # An option that can't be hashed, which the planner will name.
    geometries, values = _inspect(arguments)
    for launcher in (*known, None):
        if launcher is None:
            launcher = Launcher(options, arguments, override)
            if launcher.reusable:
                newest = (launcher, *known)[:MAX_LAUNCHERS_OF_A_SIGNATURE]
                remember(_by_signature, signature, newest, MAX_SIGNATURES)
        try:
            sized = launcher.sized(infos)
        except GuardFailed:
            continue
        if launcher.reusable:
            key = options, override, geometries
            remember(_by_geometry, key, (launcher, sized), MAX_GEOMETRIES)
        yield launcher, sized, values.copy()


def forget() -> None:
    _by_signature.clear()
    _by_geometry.clear()


def _inspect(arguments: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """Each argument's geometry or type, and its address or value."""
    geometries: list[object] = []
    values = list(arguments)
    for position, argument in enumerate(arguments):
        geometry: object = type(argument)
        if geometry not in PLAIN:
            geometry, values[position] = INSPECTORS[type(argument)](argument)
        geometries.append(geometry)
    return tuple(geometries), values


def _describe(
    options: tuple[Any, ...], arguments: Sequence[Any], override: object
) -> tuple[list[ArrayInfo | None], Hashable]:
    """Each array's description, and the call's signature."""
    infos: list[ArrayInfo | None] = []
    signature: list[object] = [options, override]
    for name, argument in zip(CALLS[options[0]].arguments, arguments, strict=True):
        if argument is None or type(argument) is NUMBERS.get(name):
            infos.append(None)
            signature.append(type(argument))
        else:
            infos.append(info := info_of(name, argument))
            signature.append((adapter_of(name, argument), info.dtype, len(info.shape), info.device))
    width = infos[0] and infos[0].shape[-1:]
    return infos, (*signature, width)
