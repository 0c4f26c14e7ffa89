"""Optional norm, optional rotation and store, for the heads of up to three tensors.

A thread holds both members of each of its pairs, and writes only channels that it has read. So
pairs need no shuffle, and working in place has no race.
"""

import numpy as np
from numba import cuda

from numbarope_cuda.kernels.indexing import (
    block_number,
    locate,
    member_number,
    moved,
    team_number,
    unsigned,
    write,
)
from numbarope_cuda.kernels.norm import gain_of, inverse_rms, normalize, sum_of_squares
from numbarope_cuda.kernels.quantize import load_scale, quantize
from numbarope_cuda.kernels.rotation import Token, angles_of, read_index, rotate, start_angles
from numbarope_cuda.params import (
    Across,
    Angles,
    Channels,
    Format,
    HeadParams,
    HeadPart,
    Norm,
    Pages,
    Tokens,
)
from numbarope_cuda.primitives.formats import vector_length, widen
from numbarope_cuda.primitives.indexing import Vectors, unravel, vectors_in
from numbarope_cuda.primitives.memory import load
from numbarope_cuda.primitives.threads import start_loads
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values


@device_function
def passing_vector(data: Format, channels: Channels, number: int) -> tuple[int, int]:
    """One of the vectors that are not rotated: those of the front, then those of the back."""
    length = vector_length(data)
    in_front = (channels.front.stop + length - 1) // length
    if number < in_front:
        vectors: Vectors = vectors_in((channels.front,), number * length)
    else:
        vectors = vectors_in((channels.back,), (number - in_front) * length)
    return vectors[0]


@device_function
def head_vectors(channels: Channels, norm: Norm) -> Vectors:
    """The thread's two vectors of a head."""
    data, passing_members = norm.data, norm.team.size - channels.rotating_members
    member = member_number(norm.team)
    passing = member - channels.rotating_members
    if passing < 0:
        vectors: Vectors = vectors_in(channels.rotating, member * vector_length(data))
        return vectors
    low = passing_vector(data, channels, passing)
    return low, passing_vector(data, channels, passing + passing_members)


@device_function
def token_and_head(team: int, per_token_bits: int, tokens: Tokens) -> tuple[Token, int]:
    """Of the part's team with this number. With n teams a token, it takes every nth head."""
    token, head = team >> per_token_bits, unsigned(team & ((1 << per_token_bits) - 1))
    batch, number = unravel(token, (tokens.in_sequence,)) if tokens.batched else (0, token)
    return Token(batch, number, token < tokens.total), head


@device_function
def forward(part: HeadPart, block: int, tokens: Tokens, angles: Angles, pages: Pages) -> None:
    norm, per_token = part.norm, unsigned(1 << part.per_token_bits)
    team = block * norm.team.per_block + team_number(norm.team)
    (batch, number, active), head = token_and_head(team, part.per_token_bits, tokens)
    if not active or head >= part.heads:
        return
    token, member = Token(batch, number, True), member_number(norm.team)
    vectors = head_vectors(part.channels, norm)
    rotating = member < part.channels.rotating_members

    # Only a table's row waits for another load.
    source = locate(part.source, (batch, number, head), True)
    stored, scale = load(source, vectors), load_scale(part.scale, head)
    if part.paged:
        slot = read_index(pages.slots, 0, token)
    if part.normalized:
        weight = load(part.weight, vectors)
    if rotating:
        started = start_angles(angles, token, member)
    start_loads(part.source.first.address)

    if part.normalized:
        gain = gain_of(weight, norm)
    if rotating:
        cos, sin = angles_of(angles, started, token, member)
    if part.paged:
        if np.uint64(slot) >= np.uint64(pages.capacity):
            return
        batch, number = unravel(slot, (pages.block_size,))
    target = locate(part.target, (batch, number, head), True)

    while True:
        values = widen(stored)
        if part.normalized:
            inv_rms = inverse_rms(sum_of_squares(values), norm, head >> part.per_token_bits)
            values = normalize(values, inv_rms, gain, norm)
        if rotating:
            values = rotate(values, cos, sin, angles.interleaved)
        if part.scale.given:
            write(target, vectors, quantize(values, scale))
        elif part.normalized or rotating:
            write(target, vectors, values)
        else:
            write(target, vectors, stored)

        head += per_token
        if head >= part.heads:
            return
        source = moved(source, per_token * part.source.strides[2], True)
        target = moved(target, per_token * part.target.strides[2], True)
        stored, scale = load(source, vectors), load_scale(part.scale, head)


@cuda.jit
def heads(params: HeadParams) -> None:
    """A block works on one part only, so each part has code of its own."""
    block, (first, second, third) = block_number(), params.parts
    if block < first.blocks:
        forward(first, block, params.tokens, params.angles, params.pages)
    elif (block := block - first.blocks) < second.blocks:
        forward(second, block, params.tokens, params.angles, params.pages)
    elif (block := block - second.blocks) < third.blocks:
        forward(third, block, params.tokens, params.angles, params.pages)


@device_function
def load_head(
    part: HeadPart, across: Across, token: Token, head: int, vectors: Vectors
) -> tuple[Values, Values, float]:
    """A head, its own weight and its scale. A team with no head gets zeros."""
    present = head < part.heads
    stored = load(locate(part.source, (token.batch, token.number, head), present), vectors)
    weight = load(moved(part.weight, head * across.weight_stride, present), vectors)
    return stored, weight, load_scale(part.scale, head if present else 0)


@device_function
def forward_across(
    part: HeadPart, across: Across, block: int, tokens: Tokens, angles: Angles, pages: Pages
) -> None:
    """A block takes one token, and a team one head. Only heads past the teams are read twice."""
    norm, member = part.norm, member_number(part.norm.team)
    token, head = token_and_head(block, 0, tokens)[0], team_number(norm.team)
    vectors = head_vectors(part.channels, norm)
    rotating = member < part.channels.rotating_members

    stored, weight, scale = load_head(part, across, token, head, vectors)
    if part.paged:
        slot = read_index(pages.slots, 0, token)
    if rotating:
        started = start_angles(angles, token, member)
    start_loads(part.source.first.address)

    if rotating:
        cos, sin = angles_of(angles, started, token, member)
    squares, later = sum_of_squares(widen(stored)), head + norm.team.per_block
    while across.loops and later < part.heads:
        source = locate(part.source, (token.batch, token.number, later), True)
        squares += sum_of_squares(widen(load(source, vectors)))
        later += norm.team.per_block
    inv_rms = inverse_rms(squares, across.norm, 0)

    batch, number = token.batch, token.number
    if part.paged:
        if np.uint64(slot) >= np.uint64(pages.capacity):
            return
        batch, number = unravel(slot, (pages.block_size,))
    while head < part.heads:
        values = normalize(widen(stored), inv_rms, gain_of(weight, norm), norm)
        if rotating:
            values = rotate(values, cos, sin, angles.interleaved)
        target = locate(part.target, (batch, number, head), True)
        write(target, vectors, quantize(values, scale) if part.scale.given else values)
        if not across.loops:
            return
        head += norm.team.per_block
        stored, weight, scale = load_head(part, across, token, head, vectors)


@device_function
def forward_either(part: HeadPart, across: Across, block: int, params: HeadParams) -> None:
    if across.wanted:
        forward_across(part, across, block, params.tokens, params.angles, params.pages)
    else:
        forward(part, block, params.tokens, params.angles, params.pages)


@cuda.jit
def heads_across(params: HeadParams, across: tuple[Across, Across, Across]) -> None:
    """`heads`, for a call in which the heads of Q, and those of K, share one norm."""
    block, (first, second, third) = block_number(), params.parts
    if block < first.blocks:
        forward_either(first, across[0], block, params)
    elif (block := block - first.blocks) < second.blocks:
        forward_either(second, across[1], block, params)
    elif (block := block - second.blocks) < third.blocks:
        forward_either(third, across[2], block, params)
