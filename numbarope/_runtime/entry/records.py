"""What the builtin reads, as named tuples of 8-byte fields. Objects are given by address."""

from typing import NamedTuple

WORD = 8
HEADER = object.__basicsize__
"""The bytes of an object that come before its own fields. They end with its type."""

MAX_GPUS = 63
MAX_ARGUMENTS, MAX_RANK, MAX_REGISTERS, MAX_PARAMETER_BYTES = 32, 8, 2048, 8192

# An argument's tag says all of it that is not a count. An array's has its rank in the low byte.
NONE, INT, FLOAT, STR = (kind << 8 for kind in range(4))
TENSOR = 1 << 62

WRITEABLE, WARNS_ON_WRITE = 0x400, 1 << 31
"""Of NumPy's flags."""
BYTE_ORDER_AT = HEADER + WORD + 2
"""In NumPy's `PyArray_Descr`."""


class ArrayObject(NamedTuple):
    """NumPy's `PyArrayObject_fields`, after the header. The rank and flags are C ints."""

    data: int
    padded_rank: int
    shape: int
    strides: int
    base: int
    dtype: int
    padded_flags: int


class DLTensor(NamedTuple):
    """DLPack's description of a tensor."""

    data: int
    device: int
    """Its type in the low half, and its number in the high one."""
    rank_and_dtype: int
    """The rank in the low half. Then a byte each for the dtype's code and its bits."""
    shape: int
    strides: int
    """In elements."""
    byte_offset: int


def tensor_tag(tensor: DLTensor) -> int:
    device = (tensor.device & 0xFF) | (tensor.device >> 32 & 0xFFFF) << 8
    return (
        TENSOR
        | device << 24
        | (tensor.rank_and_dtype >> 24 & 0xFFFF00)
        | (tensor.rank_and_dtype & 0xFF)
    )


def array_tag(dtype_class: int, rank: int, device: int) -> int:
    """Of an array with a NumPy dtype. The host is device -1, and an address has at most 48 bits."""
    return (device + 1) << 56 | dtype_class << 8 | rank


class Types(NamedTuple):
    none: int
    false: int
    integer: int
    real: int
    text: int
    ndarray: int
    exception: int
    foreign_byte_order: int


class Torch(NamedTuple):
    """All 0 until torch has been met, and has passed its probe."""

    describe: int
    """DLPack's `dltensor_from_py_object_no_sync`, a C function."""
    is_grad_enabled: int
    dispatch_modes: int
    is_jit_tracing: int
    inside_transform: int
    in_function_mode: int
    tracing_before_dispatch: int
    forward_ad: int
    forward_ad_level: int
    requires_grad: int
    is_neg: int
    storage_offset: int
    increment_versions: int
    tensor: int
    parameter: int


class Context(NamedTuple):
    types: Types
    torch: Torch
    readers: int
    """A dict from each type of device array that has passed its probe to its adapter's `Read`."""
    bare_handle_of: int


class Table(NamedTuple):
    """Records that lie from address `start` up to `end`."""

    start: int
    end: int


class Expected(NamedTuple):
    """One argument."""

    tag: int
    array_type: int
    """Of a device array that is read through Python, since its tag does not tell its library."""
    written: int
    lowest: float
    highest: float
    """The range of a float."""


class NewOutput(NamedTuple):
    """A result to allocate, as its `Allocator` says. Registers are byte offsets."""

    position: int
    address_register: int
    shape: Table
    """Of registers."""
    make: int
    make_large: int
    large_from: int
    """In elements."""
    takes_strides: int
    dtype: int
    takes_stream: int


class ParamSlot(NamedTuple):
    """A parameter that each call fills in."""

    offset: int
    code: int
    register: int


class Start(NamedTuple):
    """A `Launch`. Whatever does not apply is 0."""

    image: Table
    slots: Table
    counts: Table
    start: int
    kernel: int
    applies_register: int
    get_context: int
    context: int
    launch_kernel: int
    function: int
    refuse: int


class StreamSource(NamedTuple):
    """Where a call's stream comes from. It is all 0 for a call on the host with no stream."""

    is_given: int
    find: int
    """Otherwise this gives it, or None for several."""
    device: int
    """What `find` is called with, or 0 for the call's arguments."""


class PackedLauncher(NamedTuple):
    """A `Launcher`."""

    backend_override: int
    expected: Table
    first_result: int
    inputs_size: int
    constants: Table
    """The registers after the inputs, as they start."""
    early: Table
    """Each instruction is one word: 16 bits each for its op, result and operands."""
    late: Table
    new_outputs: Table
    uploads: int
    """The backend's dict of frequencies, if the kernel reads them."""
    frequencies: int
    frequencies_register: int
    stream: StreamSource
    written_tensors: Table
    """Of positions."""
    start: Start
