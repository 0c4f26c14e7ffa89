"""The head kernel: optional norm, optional turn and store, for up to three tensors."""

from typing import Any

from numbarope_cpu.arguments import Call
from numbarope_cpu.kernels.calls import Kernel, kernel_of, least, read_index
from numbarope_cpu.kernels.norm import add_square, inverse_rms_of, scales_of
from numbarope_cpu.kernels.tiles import Run, gains_of, part_at, prefetcher, read_job, runs_of, walk
from numbarope_cpu.primitives.jit import Compiled, njit
from numbarope_cpu.primitives.rows import (
    Pairing,
    copy_bits,
    every,
    get,
    rounding_to,
    scratch_of,
    skip,
    window,
)
from numbarope_cpu.primitives.vectors import fma
from numbarope_cpu.variants import HeadVariant, group_of


def build(variant: HeadVariant) -> Kernel:
    group, norm = group_of(variant), variant.weights is not None
    rows_at = runs_of(variant.data, variant.tiling)
    new_gains, new_scales = scratch_of(variant.tiling, 2), scales_of(variant.tiling.arithmetic)
    fill_gains, split_pairs = gains_of(variant.weights, variant.tiling), _pair_splitter(variant)
    inverse_rms = inverse_rms_of(variant.tiling, add_square)
    transform, fetch_ahead = transform_of(variant, norm), prefetcher(variant.tiling, group)
    copy = _pass_through(variant, 0, variant.width, norm=False)
    splits_gains = norm and variant.interleaved

    @njit
    def visit(
        call: Call, addresses: int, index: int, run: Run, cos: Any, sin: Any, gains: Any
    ) -> None:
        part, place = part_at(call, index), run
        if part.block_size:
            slot = read_index(addresses, read_job(call.job).slots, 0, 0, run.token)
            place = Run(slot // part.block_size, slot % part.block_size, 0, run.length)
        length = run.length if place.batch >= 0 else 0
        source = rows_at(addresses, part, part.source, run, False)
        target = rows_at(addresses, part, part.target, place, call.streaming)
        gain, scales = every(gains, index, 0), new_scales()
        if part.copied:
            for row in range(length):
                fetch_ahead(part, part.source, source, run, row)
                copy(source, target, row, 1.0, gain)
            return
        for start in range(0, length, group):
            count = least(group, length - start)
            if norm:
                inverse_rms(skip(source, start), count, call.eps, scales)
            for row in range(count):
                fetch_ahead(part, part.source, source, run, start + row)
                scale = get(scales, row) if norm else 1.0
                transform(source, target, start + row, scale, gain, cos, sin)

    walk_tokens = walk(variant, visit)

    @njit
    def work(call: Call, addresses: int, first: int, last: int) -> None:
        gains = new_gains()
        fill_gains(call, addresses, gains)
        if splits_gains:
            split_pairs(gains)
        walk_tokens(call, addresses, first, last, gains)

    return kernel_of(work)


def transform_of(variant: HeadVariant, norm: bool) -> Compiled:
    """Makes a function that scales one head if `norm`, turns it and stores it.

    The gain's pairs are in halves, whatever the head's pairing.
    """
    start, pairs, after = variant.pieces
    lanes = variant.tiling.lanes
    paired, in_halves = _pairings(variant)
    rounded = rounding_to(variant.data.dtype if variant.round_before_weight else None)
    pass_before = _pass_through(variant, 0, start, norm)
    pass_after = _pass_through(variant, variant.width - after, after, norm)

    @njit
    def transform(
        source: Any, target: Any, row: int, scale: float, gain: Any, cos: Any, sin: Any
    ) -> None:
        if start:
            pass_before(source, target, row, scale, gain)
        for pair in range(0, pairs, lanes):
            a, b = paired(source)[row, pair]
            if norm:
                gain_a, gain_b = in_halves(gain)[0, pair]
                a, b = rounded(a * scale) * gain_a, rounded(b * scale) * gain_b
            c, s = cos[row, pair], sin[row, pair]
            paired(target)[row, pair] = fma(a, c, -(b * s)), fma(b, c, a * s)
        if after:
            pass_after(source, target, row, scale, gain)

    return transform


def _pairings(variant: HeadVariant) -> tuple[Compiled, Compiled]:
    """Makes functions from rows to their turned channels: paired as in a head, and in halves."""
    start, pairs, _ = variant.pieces
    return window(start, pairs, Pairing(variant.interleaved)), window(start, pairs, Pairing(False))


def _pair_splitter(variant: HeadVariant) -> Compiled:
    """Makes a function that moves both gains' pairs into halves, once instead of for each head."""
    pairs, lanes = variant.pairs, variant.tiling.lanes
    new_row, (paired, in_halves) = scratch_of(variant.tiling), _pairings(variant)

    @njit
    def split_pairs(gains: Any) -> None:
        spare = in_halves(new_row())
        for row in range(2):
            for pair in range(0, pairs, lanes):
                spare[0, pair] = paired(gains)[row, pair]
            for pair in range(0, pairs, lanes):
                in_halves(gains)[row, pair] = spare[0, pair]

    return split_pairs


def _pass_through(variant: HeadVariant, start: int, length: int, norm: bool) -> Compiled:
    """Makes a function that stores one head's channels that do not turn."""
    lanes = variant.tiling.lanes
    piece = window(start, length)
    rounded = rounding_to(variant.data.dtype if variant.round_before_weight else None)

    @njit
    def pass_through(source: Any, target: Any, row: int, scale: float, gain: Any) -> None:
        for column in range(0, length, lanes):
            if norm:
                normalized = rounded(piece(source)[row, column] * scale)
                piece(target)[row, column] = normalized * piece(gain)[0, column]
            else:
                copy_bits(piece(source), piece(target), row, column)

    return pass_through
