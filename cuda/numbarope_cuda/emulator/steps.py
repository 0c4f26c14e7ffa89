"""A statement other than a branch, as a function that runs it for the active threads."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

# These modules fill the table of instructions.
from numbarope_cuda.emulator import conversions, floats, integers, sync  # noqa: F401
from numbarope_cuda.emulator.faults import Unsupported
from numbarope_cuda.emulator.memory import WINDOWS, Memory, Transfer
from numbarope_cuda.emulator.operands import Operands, elements
from numbarope_cuda.emulator.races import Use
from numbarope_cuda.emulator.table import TYPES, Array, look_up
from numbarope_cuda.emulator.threads import Threads

Run = Callable[[Threads, Memory], None]
Gate = Callable[[Threads, Array], Array]


class Step(NamedTuple):
    run: Run
    gate: Gate | None = None
    """Given the threads that have reached this step, those that need wait no longer."""


_HINT = r"(?:\.(?:c[agsv]|lu|w[bt]|L1::no_allocate|L[12]::evict_[a-z]+|L2::(?:64|128|256)B))*"
_TRANSFER = re.compile(
    rf"(ld|st)(?:\.weak|\.volatile)?(?:\.({'|'.join(WINDOWS)})(?:::cta|::entry)?)?{_HINT}"
    rf"(\.nc)?{_HINT}(?:\.v([248]))?\.([bsu](?:8|16|32|64)|f32|f64)"
)
_WINDOW = re.compile(rf"cvta(\.to)?\.({'|'.join(WINDOWS)})\.u64")
_SHUFFLE = re.compile(r"shfl\.sync\.(up|down|bfly|idx)\.b32")
_BARRIER = re.compile(r"bar(?:\.cta)?\.sync|barrier(?:\.cta)?\.sync(?:\.aligned)?")


def decode(operands: Operands) -> Step:
    statement = operands.statement
    opcode = statement.opcode
    if match := _TRANSFER.fullmatch(opcode):
        return Step(_transfer(operands, *match.groups()))
    if match := _WINDOW.fullmatch(opcode):
        return Step(_shift_window(operands, -WINDOWS[match[2]] if match[1] else WINDOWS[match[2]]))
    if match := _SHUFFLE.fullmatch(opcode):
        return _shuffle(operands, match[1])
    if _BARRIER.fullmatch(opcode):
        return _barrier(operands)
    if opcode == "bar.warp.sync":
        return _warp_sync(operands)
    if opcode in ("mov.b16", "mov.b32", "mov.b64") and "{" in statement.text:
        return Step(_repack(operands, int(opcode.removeprefix("mov.b"))))
    return Step(_compute(operands))


def _compute(operands: Operands) -> Run:
    function, result, arguments, approximate = look_up(operands.statement.opcode)
    target, *sources = operands.texts(1 + len(arguments))
    reads = list(map(operands.reader, sources, arguments))
    write = operands.writer(target, result)
    if approximate:
        return lambda t, _: write(t, function(t.skew, *[read(t) for read in reads]))
    return lambda t, _: write(t, function(*[read(t) for read in reads]))


def _shift_window(operands: Operands, shift: int) -> Run:
    target, source = operands.texts(2)
    read, write = operands.reader(source, "s64"), operands.writer(target, "s64")
    return lambda threads, _: write(threads, read(threads) + shift)


def _repack(operands: Operands, bits: int) -> Run:
    """A `mov` that joins registers into one, or splits one."""
    targets, sources = map(elements, operands.texts(2))
    reads = [operands.reader(source, f"b{bits // len(sources)}") for source in sources]
    kind = f"b{bits // len(targets)}"
    writes = [operands.writer(target, kind) for target in targets]

    def run(threads: Threads, _: Memory) -> None:
        whole = integers.join(*[read(threads) for read in reads])
        parts = whole.view(TYPES[kind]).reshape(-1, len(writes)).T
        for write, part in zip(writes, parts, strict=True):
            write(threads, part)

    return run


def _transfer(
    operands: Operands, name: str, space: str | None, cached: str | None, lanes: str, kind: str
) -> Run:
    values, place = operands.texts(2)[:: 1 if name == "ld" else -1]
    count, dtype = int(lanes or 1), TYPES[kind]
    if len(elements(values)) != count:
        raise Unsupported(f"{values} is not {count} values")
    use = Use.WRITE if name == "st" else Use.CACHED_READ if cached else Use.READ
    transfer = Transfer(operands.statement, space, use, np.dtype(f"V{count * dtype.itemsize}"))
    address = operands.address(place, WINDOWS[space or "global"])

    if name == "st":
        reads = [operands.reader(value, kind) for value in elements(values)]

        def store(threads: Threads, memory: Memory) -> None:
            rows = np.empty((threads.count, count), dtype)
            for column, read in enumerate(reads):
                rows[:, column] = read(threads)
            items = threads.of_active(rows.view(transfer.item)[:, 0])
            memory.store(transfer, threads.of_active(address(threads)), items)

        return store

    writes = [operands.writer(value, kind) for value in elements(values)]

    def load(threads: Threads, memory: Memory) -> None:
        addresses = address(threads)
        if addresses.size == 1 and space in ("param", "const"):
            items = memory.load(transfer, addresses)
        elif threads.all_active:
            items = memory.load(transfer, threads.of_active(addresses))
        else:
            items = np.zeros(threads.count, transfer.item)
            items[threads.active] = memory.load(transfer, threads.of_active(addresses))
        for write, column in zip(writes, items.view(dtype).reshape(-1, count).T, strict=True):
            write(threads, column)

    return load


def _barrier(operands: Operands) -> Step:
    if not operands.texts(1)[0].isdigit():
        raise Unsupported("the emulator knows only barriers with a constant number")
    return Step(
        lambda threads, _: sync.pass_barrier(threads),
        lambda threads, arrived: sync.block_gate(threads, arrived, math.prod(threads.shape.block)),
    )


def _warp_gate(operands: Operands) -> Gate:
    statement = operands.statement
    members = operands.reader(statement.operands[-1], "b32")
    return lambda threads, arrived: sync.warp_gate(threads, arrived, members(threads), statement)


def _warp_sync(operands: Operands) -> Step:
    members = operands.reader(operands.texts(1)[0], "b32")
    return Step(lambda t, _: sync.pass_warp_sync(t, members(t)), _warp_gate(operands))


def _shuffle(operands: Operands, mode: str) -> Step:
    targets, *sources = operands.texts(5)
    reads = [operands.reader(source, "b32") for source in sources]
    writes = list(map(operands.writer, elements(targets), ("b32", "pred")))

    def run(threads: Threads, _: Memory) -> None:
        results = sync.shuffle(threads, operands.statement, mode, [read(threads) for read in reads])
        for write, result in zip(writes, results, strict=False):
            write(threads, result)

    return Step(run, _warp_gate(operands))
