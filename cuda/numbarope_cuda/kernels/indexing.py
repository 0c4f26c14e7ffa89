"""Where a thread finds its data."""

from numba import cuda

from numbarope_cuda.params import Line, Strided, Team
from numbarope_cuda.primitives.formats import narrow, widen
from numbarope_cuda.primitives.indexing import Vectors, distance_to
from numbarope_cuda.primitives.memory import load, store
from numbarope_cuda.primitives.toolchain import device_function
from numbarope_cuda.primitives.values import Values

Index = tuple[int, ...]


@device_function
def unsigned(number: int) -> int:
    """The low 32 bits. Numba makes all integers int64, and this tells NVVM which half it needs."""
    return number & 0xFFFFFFFF


@device_function
def block_number() -> int:
    return unsigned(cuda.blockIdx.y) * unsigned(cuda.gridDim.x) + unsigned(cuda.blockIdx.x)


@device_function
def team_number(team: Team) -> int:
    """Which of its block's teams this thread is in."""
    return unsigned(cuda.threadIdx.x) >> team.bits if team.per_block > 1 else 0


@device_function
def member_number(team: Team) -> int:
    number: int = cuda.threadIdx.x & ((1 << team.bits) - 1)
    return number


@device_function
def moved(line: Line, distance: int, wanted: bool) -> Line:
    """The line so many bytes further on, or an absent one."""
    return Line(line.format, line.address + distance, line.step, (line.present != 0) & wanted)


@device_function
def locate(array: Strided, index: Index, wanted: bool) -> Line:
    return moved(array.first, distance_to(index, array.strides), wanted)


@device_function
def read(line: Line, vectors: Vectors) -> Values:
    return widen(load(line, vectors))


@device_function
def write(line: Line, vectors: Vectors, values: Values) -> None:
    store(line, vectors, narrow(line.format, values))
