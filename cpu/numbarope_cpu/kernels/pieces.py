"""What is done to one head, piece by piece: its rotated pairs, and the channels around them.

A head's gain is kept in scratch in that order, each piece padded to whole vectors: the channels
before, the first of each pair, the second, and the channels after.
"""

import itertools
from typing import Any

from numbarope_cpu.arguments import Array
from numbarope_cpu.kernels.norm import before_weight_of, load_gain, normalize_of
from numbarope_cpu.kernels.quantize import quantize
from numbarope_cpu.kernels.rotation import rotate
from numbarope_cpu.primitives.jit import Compiled, lru_cache, njit
from numbarope_cpu.primitives.reductions import larger, largest_lane
from numbarope_cpu.primitives.rows import Pairing, copy_bits, rows_of, window
from numbarope_cpu.primitives.scalars import rarely
from numbarope_cpu.primitives.scratch import scratch_of
from numbarope_cpu.primitives.vectors import filled
from numbarope_cpu.variants import Cut, PartVariant, Pieces, tile_of

# A larger gain times a cos could overflow where the result does not.
_MAX_FOLDED_GAIN = 2.0**32


def _gain_columns(cut: Cut, pieces: Pieces) -> list[int]:
    """Where the last three pieces of the gain start, and where it ends."""
    before, pairs, after = (cut._replace(length=piece).padded for piece in pieces)
    return list(itertools.accumulate((before, pairs, pairs, after)))


def _windows(variant: PartVariant, pieces: Pieces) -> tuple[Compiled, Compiled, Compiled]:
    """Makes a function from rows to each of their pieces."""
    (before, _, after), cut = pieces, variant.cut
    return (
        window(0, cut._replace(length=before)),
        window(before, variant.pair_cut, Pairing(variant.interleaved)),
        window(variant.width - after, cut._replace(length=after)),
    )


@lru_cache
def gain_of(variant: PartVariant, pieces: Pieces) -> tuple[Compiled, Compiled]:
    """Makes scratch for the gain, and the function that fills it."""
    (before, pairs, after), lanes = pieces, variant.cut.lanes
    firsts, seconds, rest, end = _gain_columns(variant.cut, pieces)
    leading, paired, trailing = _windows(variant, pieces)
    weight_rows = rows_of(variant.weight or variant.data, variant.cut)

    @njit
    def fill_gain(array: Array, offset: float, gain: Any) -> None:
        if not array.address:
            for column in range(0, end, lanes):
                gain[0, column] = 1.0
            return
        weight = weight_rows((array.address, 0, array.strides.step, 0))
        if before:
            for column in range(0, before, lanes):
                gain[0, column] = load_gain((leading(weight), offset), 0, column)
        for pair in range(0, pairs, lanes):
            a, b = paired(weight)[0, pair]
            gain[0, firsts + pair], gain[0, seconds + pair] = a + offset, b + offset
        if after:
            for column in range(0, after, lanes):
                gain[0, rest + column] = load_gain((trailing(weight), offset), 0, column)

    return scratch_of(variant.cut._replace(length=end)), fill_gain


@lru_cache
def matrices_of(variant: PartVariant) -> tuple[Compiled, Compiled]:
    """Makes scratch for the four entries of a tile's rotations, and the function that fills it.

    That folds the gain into them, which saves each head a quarter of its products. It returns
    whether it could.
    """
    cut, (firsts, seconds, rest, _) = variant.pair_cut, _gain_columns(variant.cut, variant.pieces)
    lanes, pairs, everywhere = cut.lanes, cut.padded, filled(cut.arithmetic, cut.lanes)

    @njit
    def fill_matrices(angles: Any, tokens: int, gain: Any, matrices: Any) -> bool:
        magnitudes = everywhere(0.0)
        for column in range(firsts, rest, lanes):
            magnitudes = larger(magnitudes, abs(gain[0, column]))
        folds: bool = largest_lane(magnitudes) < _MAX_FOLDED_GAIN
        for pair in range(0, pairs, lanes):
            a, b = everywhere(1.0), everywhere(1.0)
            if folds:
                a, b = gain[0, firsts + pair], gain[0, seconds + pair]
            for row in range(tokens):
                cos, sin = angles[row, pair], angles[row, pairs + pair]
                matrices[row, pair], matrices[row, pairs + pair] = a * cos, b * sin
                matrices[row, 2 * pairs + pair], matrices[row, 3 * pairs + pair] = a * sin, b * cos
        return folds

    return scratch_of(cut._replace(length=4 * pairs), tile_of(variant)), fill_matrices


def transform_of(variant: PartVariant) -> Compiled:
    """Makes a function that scales one head if it has a norm, rotates it and stores it.

    Without a norm, `matrix` holds only cos and sin.
    """
    (before, pairs, after), lanes = variant.pieces, variant.cut.lanes
    norm, divides = variant.weight is not None, variant.cache is not None
    firsts, seconds, rest, _ = _gain_columns(variant.cut, variant.pieces)
    entries = (0, 1, 2, 3) if norm else (0, 1, 1, 0)
    aa, ab, ba, bb = (entry * variant.pair_cut.padded for entry in entries)
    leading, paired, trailing = _windows(variant, variant.pieces)
    pass_before, pass_after = _pass_of(variant, before, 0), _pass_of(variant, after, rest)
    before_weight = before_weight_of(variant)

    @njit
    def rotate_pairs(
        source: Any, target: Any, row: int, matrix: Any, factors: Any, folded: bool
    ) -> None:
        inv_rms, gain, scale = factors
        for pair in range(0, pairs, lanes):
            a, b = source[row, pair]
            if norm:
                a, b = before_weight(a * inv_rms), before_weight(b * inv_rms)
                if not folded:
                    a, b = a * gain[0, firsts + pair], b * gain[0, seconds + pair]
            for_a = matrix[row, aa + pair], matrix[row, ab + pair]
            a, b = rotate(a, b, for_a, (matrix[row, ba + pair], matrix[row, bb + pair]))
            target[row, pair] = (quantize(a, scale), quantize(b, scale)) if divides else (a, b)

    @njit
    def transform(
        source: Any, target: Any, row: int, matrix: Any, factors: Any, folded: bool
    ) -> None:
        if before:
            pass_before(leading(source), leading(target), row, factors)
        if pairs:  # Without any, as for V, `matrix` may have another part's lanes.
            # Each call is compiled for its constant. A test inside the loop would cost a tenth.
            if norm and rarely(not folded):
                rotate_pairs(paired(source), paired(target), row, matrix, factors, False)
            else:
                rotate_pairs(paired(source), paired(target), row, matrix, factors, True)
        if after:
            pass_after(trailing(source), trailing(target), row, factors)

    return transform


def _pass_of(variant: PartVariant, length: int, gain_column: int) -> Compiled:
    """Makes a function that stores a piece that is not rotated."""
    norm, divides = variant.weight is not None, variant.cache is not None
    lanes, copies, normalize = variant.cut.lanes, not (norm or divides), normalize_of(variant)

    @njit
    def pass_through(source: Any, target: Any, row: int, factors: Any) -> None:
        inv_rms, gain, scale = factors
        for column in range(0, length, lanes):
            if copies:
                copy_bits(source, target, row, column)
            else:
                values = source[row, column]
                if norm:
                    values = normalize(values, inv_rms, gain[0, gain_column + column])
                target[row, column] = quantize(values, scale) if divides else values

    return pass_through
