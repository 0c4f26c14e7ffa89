"""The gradients of norm and rotation over heads: the upstream rotates back, then passes the norm.

A block takes one split of a part's teams, and writes one partial weight gradient.
"""

from numba import cuda

from numbarope_cuda.kernels.head import head_vectors, token_and_head
from numbarope_cuda.kernels.indexing import block_number, locate, member_number, team_number, write
from numbarope_cuda.kernels.norm import (
    before_weight,
    input_gradient,
    inverse_rms,
    load_gain,
    mean_overlap,
    sum_of_squares,
)
from numbarope_cuda.kernels.reduce import write_block_sum
from numbarope_cuda.kernels.rotation import Token, angles_of, rotate, start_angles
from numbarope_cuda.params import Angles, HeadParams, HeadPart, Tokens
from numbarope_cuda.primitives.formats import widen
from numbarope_cuda.primitives.indexing import Vectors
from numbarope_cuda.primitives.memory import filled, load
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values, dot, fma


@device_function
def load_head(part: HeadPart, token: Token, head: int, vectors: Vectors) -> tuple[Values, Values]:
    """The input and the upstream. A team with no head gets zeros, and stays for the shuffles."""
    index, active = (token.batch, token.number, head), token.active & (head < part.heads)
    source, upstream = locate(part.source, index, active), locate(part.upstream, index, active)
    return load(source, vectors), load(upstream, vectors)


@device_function
def backward(part: HeadPart, split: int, tokens: Tokens, angles: Angles) -> None:
    norm, per_token, member = part.norm, 1 << part.per_token_bits, member_number(part.norm.team)
    vectors = head_vectors(part.channels, norm)
    rotating = member < part.channels.rotating_members
    gain = load_gain(part.weight, vectors, norm)
    partial = filled(part.weight, vectors, 0)

    first_team = split * norm.team.per_block
    while first_team < tokens.total * per_token:
        team = first_team + team_number(norm.team)
        token, head = token_and_head(team, part.per_token_bits, tokens)
        following = load_head(part, token, head, vectors)
        if rotating:
            cos, sin = angles_of(angles, start_angles(angles, token, member), token, member)

        for _ in range((part.heads + per_token - 1) >> part.per_token_bits):
            values, upstream = widen(following[0]), widen(following[1])
            following = load_head(part, token, head + per_token, vectors)
            if rotating:
                upstream = rotate(upstream, cos, sin, angles.interleaved)
            inv_rms = inverse_rms(sum_of_squares(values), norm, 0)
            normalized, gained = values * inv_rms, upstream * gain
            active = token.active & (head < part.heads)
            if active:  # An absent head is 0/0.
                partial = fma(upstream, before_weight(normalized, norm), partial)
            overlap = mean_overlap(dot(gained, normalized), norm)

            target = locate(part.target, (token.batch, token.number, head), active)
            write(target, vectors, input_gradient(normalized, gained, overlap, inv_rms))
            head += per_token
        first_team += part.blocks * norm.team.per_block

    if part.partials.first.present:
        write_block_sum(locate(part.partials, (split,), True), vectors, partial, norm)


@cuda.jit
def heads(params: HeadParams) -> None:
    block, (first, second, _) = block_number(), params.parts
    if block < first.blocks:
        backward(first, block, params.tokens, params.angles)
    elif block - first.blocks < second.blocks:
        backward(second, block - first.blocks, params.tokens, params.angles)
