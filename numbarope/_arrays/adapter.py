"""What numbarope needs from an array library."""

import abc
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

HOST = -1
"""The device number of host memory. GPUs have their CUDA ordinals."""

Allocate = Callable[[Sequence[int], int], tuple[Any, int]]
"""`allocate(shape, stream)` gives a new C-contiguous array and its address."""

Read = Callable[[Any], tuple[Any, ...] | None]
"""`read(array)` gives its address, GPU, NumPy dtype, shape and strides, or None to decline it."""


class ArrayInfo(NamedTuple):
    """All that a plan may know about an array."""

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In bytes."""
    device: int


class Allocator(NamedTuple):
    """How the compiled entry gets a new C-contiguous array: `make(shape[, strides][, dtype])`."""

    make: Callable[..., Any]
    dtype: object = None
    takes_strides: bool = False
    make_large: Callable[..., Any] | None = None
    large_from: int = 0
    """The count of elements from which `make_large` is called instead, if there is one."""
    takes_stream: bool = False
    """Whether `make` is instead called with the shape and the stream, as an `Allocate` is."""


def strides_in_use(info: ArrayInfo) -> tuple[int, ...]:
    """Libraries give any number for a stride that is never taken. We make it 0."""
    if not all(info.shape):
        return (0,) * len(info.shape)
    return tuple(stride * (size > 1) for size, stride in zip(info.shape, info.strides, strict=True))


class ArrayAdapter(abc.ABC):
    """One library's arrays."""

    default_stream: int | None = None
    """Where the library queues work on an array that names no stream."""

    @abc.abstractmethod
    def inspect(self, array: Any) -> tuple[Hashable, int]:
        """The array's geometry and its address. This runs on every call, so it must be quick.

        Plans are remembered by geometry. So arrays of equal geometry must get the same answer from
        `info`, refusals included, and no two adapters may give equal geometries. It may raise
        anything for an array that `info` refuses.
        """

    @abc.abstractmethod
    def info(self, name: str, array: Any) -> ArrayInfo:
        """Describe the argument `name`, or say why it can't be used."""

    @abc.abstractmethod
    def python_allocator(self, dtype: str, device: int) -> Allocate:
        """What makes results of this kind."""

    def entry_reader(self) -> Read | None:
        """How the compiled entry reads a device array. It reads NumPy's and torch's by itself."""
        return None

    def entry_allocator(self, dtype: str, device: int) -> Allocator | None:
        """What makes results sooner, on the host or for the library's current stream."""
        return None

    def stream_getter(self) -> Callable[[int], int] | None:
        """What gives the handle of a device's current stream, if the library has such a stream."""
        return None

    def stream_finder(self, positions: Sequence[int]) -> Callable[[Sequence[Any]], Any] | None:
        """A shortcut to the one stream of a call's arrays, when they are all of this library.

        It is given the arguments, and gives what `stream=` takes, or None if they use several.
        """
        return None

    @abc.abstractmethod
    def split_complex(self, array: Any) -> tuple[Any, Any]:
        """Real and imaginary views of a complex array, or of a real one shaped `(..., 2)`."""

    def dtype_and_shape(self, array: Any) -> tuple[str, tuple[int, ...]]:
        """As much of `info` as holds even for an array that a call would refuse."""
        return str(array.dtype.name), tuple(array.shape)

    def to_numpy(self, array: Any) -> NDArray[Any]:
        """A host array as NumPy sees it, without a copy."""
        raise TypeError(f"Expected a host array, but got a {type(array).__name__} on a GPU.")

    def is_writable(self, array: Any) -> bool:
        return True

    def mark_written(self, array: Any) -> None:  # noqa: B027 (most libraries needn't know)
        """Tell the library that a kernel wrote to the caller's array."""

    def named_stream(self, array: Any, device: int) -> int | None:
        """The handle of the CUDA stream that orders work on the array, if there is one."""
        return None

    def lender(self, array: Any) -> Any:
        """What to borrow the array from through DLPack, if nothing else can order work on it."""
        return None


def describe_device(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"
