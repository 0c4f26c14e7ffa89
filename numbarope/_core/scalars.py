"""Checks of plain Python arguments. Each returns the value as the exact type that it asks for."""

import math
import numbers

import numpy as np


def integer(name: str, value: object) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} is {describe(value)}; expected an int.")
    return int(value)


def finite(name: str, value: object, at_least: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {describe(value)}; expected a float.")
    try:
        number = float(value)
    except OverflowError:
        number = math.inf
    if not math.isfinite(number):
        raise ValueError(f"{name} is {number}; expected a finite number.")
    if number < at_least:
        raise ValueError(f"{name} is {number}; expected {at_least:g} or more.")
    return number


def flag(name: str, value: object) -> bool:
    if type(value) is bool:
        return value
    # Whatever equals True or False is taken, as it would find the same remembered plan.
    if not isinstance(value, numbers.Real | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name} is {describe(value)}; expected True or False.")
    return bool(value)


def describe(value: object) -> str:
    """What came, for a message: a plain value itself, and anything else by its type."""
    if value is None or isinstance(value, str | numbers.Number):
        return repr(value)
    name = type(value).__name__
    return f"an {name}" if name.lower().startswith((*"aeio", "nd")) else f"a {name}"
