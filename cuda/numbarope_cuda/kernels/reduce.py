"""What the threads of a team do together: by shuffles in a warp, and shared memory across warps."""

from collections.abc import Callable

import numpy as np
from numba import cuda

from numbarope_cuda.kernels.indexing import member_number, team_number, write
from numbarope_cuda.params import BACKWARD_BLOCK, MAX_TEAM, WARP, Line, Norm, Team
from numbarope_cuda.primitives.indexing import Vectors
from numbarope_cuda.primitives.scalars import larger, like
from numbarope_cuda.primitives.threads import post, posted, shuffle_xor
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values

_MAX_WARPS = MAX_TEAM // WARP
_MAX_LANES = 16
"""Values that a thread of a small team holds."""


def _reductions(combine: Callable[[float, float], float]) -> tuple[Callable[..., float], ...]:
    """Both go pairwise, and give the same bits to every thread."""

    @device_function
    def over_lanes(value: float, lanes: int) -> float:
        for level in range(5):
            if lanes > 1 << level:
                value = combine(value, shuffle_xor(value, 1 << level))
        return value

    @device_function
    def over_team(value: float, team: Team, call: int) -> float:
        """`call` counts a thread's calls. They alternate between two rows of shared memory, so that
        one barrier each keeps a fast warp from overwriting what a slow one has yet to read."""
        value = over_lanes(value, team.size)
        if team.size > WARP:
            by_warp = cuda.shared.array((2, _MAX_WARPS), type(value))
            thread, warps = np.uint32(cuda.threadIdx.x), team.size // WARP
            if thread % WARP == 0:
                by_warp[call & 1, thread >> 5] = value
            cuda.syncthreads()
            warp = thread & ((1 << team.bits) // WARP - 1)
            value = over_lanes(by_warp[call & 1, warp] if warp < warps else like(value, 0), warps)
        return value

    return over_lanes, over_team


@device_function
def _add(left: float, right: float) -> float:
    return left + right


warp_sum, team_sum = _reductions(_add)
warp_max, team_max = _reductions(larger)


@device_function
def add_chunk(total: float, number: int, value: float) -> float:
    """Add one chunk of a looping row to a sum that `team_sum` will finish.

    Each lane keeps the warp's sum of every 32nd chunk, so no running sum grows long.
    """
    value = warp_sum(value, WARP)
    return total + value if (number ^ cuda.threadIdx.x) & (WARP - 1) == 0 else total


@device_function
def write_block_sum(line: Line, vectors: Vectors, values: Values, norm: Norm) -> None:
    """Write the sum of `values` over the block's teams, taken in their order."""
    team = norm.team
    if team.per_block > 1:
        by_thread = cuda.shared.array((_MAX_LANES, BACKWARD_BLOCK), type(norm.eps))
        post(by_thread, cuda.threadIdx.x, values)
        cuda.syncthreads()
        if team_number(team) > 0:
            return
        for other in range(1, team.per_block):
            values += posted(by_thread, other * team.size + member_number(team), values)
    write(line, vectors, values)
