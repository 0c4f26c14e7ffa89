"""Round a measurement to the number that someone typed."""


def roundest(value: float, margin: float) -> float:
    """The number with the fewest significant digits within `margin` of `value`."""
    shortened = (float(f"{value:.{count}g}") for count in range(1, 17))
    return next((short for short in shortened if abs(short - value) <= margin), value)


def is_round(value: float, digits: int) -> bool:
    """Whether `value` has at most this many significant digits."""
    return abs(float(f"{value:.{digits}g}") - value) <= 1e-12 * abs(value)
