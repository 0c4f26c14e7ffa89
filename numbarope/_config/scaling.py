"""The rope types' formulas, in float64. Frequencies are in radians per position, one per pair."""

import math
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Frequencies: TypeAlias = NDArray[np.float64]


def plain(dim: int, base: float) -> Frequencies:
    """`base^(−2i/dim)`. An odd `dim` gives the pairs of the next even one."""
    return np.power(base, -np.arange(0, dim, 2, dtype=np.float64) / dim)


def dynamic(dim: int, base: float, *, factor: float, trained: int, length: int) -> Frequencies:
    """NTK scaling: past the trained length, the base grows with the sequence."""
    return stretched(dim, base, 1 + factor * max(length - trained, 0) / trained)


def stretched(dim: int, base: float, stretch: float) -> Frequencies:
    """The base grows by `stretch^(dim/(dim − 2))`, which leaves pair 0 alone even if dim is 2."""
    return plain(dim, base) * np.power(stretch, -np.arange(0, dim, 2) / max(dim - 2, 1))


def yarn(
    dim: int,
    base: float,
    *,
    factor: float,
    trained: int,
    beta_fast: float,
    beta_slow: float,
    truncate: bool,
) -> Frequencies:
    """Keeps pairs that made `beta_fast` turns in training, and slows those under `beta_slow`."""
    turns = np.array([beta_fast, beta_slow])
    first, last = dim * np.log(trained / (2 * np.pi * turns)) / (2 * np.log(base))
    if truncate:
        first, last = np.floor(first), np.ceil(last)
    first, last = max(first, 0), min(last, dim - 1)
    frequencies = plain(dim, base)
    ramp = (np.arange(frequencies.size) - first) / (last - first or 0.001)
    return _slow_down(frequencies, factor, ramp)


def yarn_scale(factor: float, mscale: float = 1.0) -> float:
    return 1 + 0.1 * mscale * math.log(factor) if factor > 1 else 1.0


def llama3(
    dim: int, base: float, *, factor: float, trained: int, low: float, high: float
) -> Frequencies:
    """Keeps pairs that made `high` turns in training, and slows those under `low`."""
    frequencies = plain(dim, base)
    turns = trained * frequencies / (2 * np.pi)
    ramp = (high - turns) / (high - low) if high > low else np.where(turns < low, 1.0, 0.0)
    return _slow_down(frequencies, factor, ramp)


def longrope_scale(factor: float, trained: int) -> float:
    return math.sqrt(1 + math.log(factor) / math.log(trained)) if factor > 1 else 1.0


def proportional(head_dim: int, base: float, *, share: float) -> Frequencies:
    """The whole head's frequencies, with all but the first `share` of the pairs standing still."""
    frequencies = plain(head_dim, base)
    frequencies[int(share * head_dim // 2) :] = 0
    return frequencies


def _slow_down(frequencies: Frequencies, factor: float, ramp: Frequencies) -> Frequencies:
    """Blends each frequency from itself, at a ramp of 0, to itself over `factor`, at 1."""
    slowed = np.clip(ramp, 0, 1)
    return frequencies * (1 - slowed + slowed / factor)
