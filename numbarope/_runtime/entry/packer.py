"""Packing a launcher into memory that the builtin can read."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from numbarope._arrays.adapter import HOST, Allocate, Allocator
from numbarope._arrays.streams import handle_of
from numbarope._core.plan import DriverCall, HostCall, Launch
from numbarope._planning.values import FLOAT_RANGES
from numbarope._runtime.entry import records
from numbarope._runtime.entry.records import (
    WORD,
    Expected,
    NewOutput,
    PackedLauncher,
    ParamSlot,
    Start,
    StreamSource,
    Table,
)
from numbarope._runtime.frequencies import uploads_to
from numbarope._runtime.launcher import Launcher
from numbarope._runtime.program import Instruction
from numbarope_cpu.params import fields_of


def pack(*values: object) -> bytes:
    fields = fields_of(*values)
    return struct.pack("".join(code for code, _ in fields), *(value for _, value in fields))


class Packer:
    """Packs one launcher, and keeps alive all that it points to."""

    def __init__(self, launcher: Launcher, has_stream: bool) -> None:
        self._launcher, self._has_stream = launcher, has_stream
        self._owned: list[object] = []

    def pack(
        self,
        tags: Sequence[int],
        array_types: Sequence[type | None],
        allocators: Sequence[Allocator],
        launch: Launch,
        marks_written: bool,
    ) -> tuple[bytes, object]:
        """It raises ValueError or `struct.error` if the builtin has no room for the launcher."""
        launcher, program = self._launcher, self._launcher.program
        too_long = len(launcher.params.image) > records.MAX_PARAMETER_BYTES
        if too_long or len(program.initial) >= records.MAX_REGISTERS:
            raise ValueError("The launcher is too long.")
        written = [position for position, _ in launcher.written]
        expected = [
            Expected(
                tags[position],
                self._keep(array_types[position]) if array_types[position] else 0,
                position in written,
                *FLOAT_RANGES.get(name, (0.0, 0.0)),
            )
            for position, name in enumerate(launcher.op.arguments)
        ]
        tensors = [at for at in written if marks_written and tags[at] & records.TENSOR]
        start = self._start(launch)  # First, as it may add a constant to the program.
        frequencies = launcher.frequencies
        packed = PackedLauncher(
            backend_override=self._keep(launcher.backend_override),
            expected=self._table(expected),
            first_result=len(launcher.op.inputs),
            inputs_size=program.inputs * WORD,
            constants=self._table(program.initial[program.inputs :]),
            early=self._table(map(_encode, program.early)),
            late=self._table(map(_encode, program.late)),
            new_outputs=self._table(self._new_outputs(allocators)),
            uploads=self._keep(uploads_to(launcher.backend)) if frequencies else 0,
            frequencies=frequencies or 0,
            frequencies_register=self._value_register(frequencies or 0),
            stream=self._stream_source(),
            written_tensors=self._table(tensors),
            start=start,
        )
        return pack(packed), self._owned

    def _stream_source(self) -> StreamSource:
        launcher = self._launcher
        if self._has_stream or launcher.device == HOST:
            return StreamSource(self._has_stream, 0, 0)
        find = None
        if _is_of_one_library(launcher):
            if getter := launcher.adapter.stream_getter():
                return StreamSource(False, self._keep(getter), self._keep(launcher.device))
            find = launcher.adapter.stream_finder([position for position, _ in launcher.adapters])
        return StreamSource(False, self._keep(find or launcher.only_stream), 0)

    def _new_outputs(self, allocators: Sequence[Allocator]) -> Iterable[NewOutput]:
        for result, allocator in zip(self._launcher.new_outputs, allocators, strict=True):
            yield NewOutput(
                position=result.position,
                address_register=self._value_register(result.position),
                shape=self._registers(result.operand.shape),
                make=self._keep(allocator.make),
                make_large=self._keep(allocator.make_large or allocator.make),
                large_from=allocator.large_from,
                takes_strides=allocator.takes_strides,
                dtype=0 if allocator.dtype is None else self._keep(allocator.dtype),
                takes_stream=allocator.takes_stream,
            )

    def _start(self, launch: Launch) -> Start:
        params, direct = self._launcher.params, launch.direct
        slots = [ParamSlot(at, ord(code), register * WORD) for at, code, register in params.slots]
        tables = self._bytes(params.image), self._table(slots), self._registers(launch.counts)
        start = Start(*tables, self._keep(launch.start), 0, 0, 0, 0, 0, 0, 0)
        if isinstance(direct, HostCall):
            applies = self._launcher.program.register_of(direct.applies) * WORD
            return start._replace(kernel=direct.kernel, applies_register=applies)
        if isinstance(direct, DriverCall):
            fields = direct._asdict()
            fields["refuse"] = self._keep(direct.refuse)
            return start._replace(**fields)
        return start

    def _value_register(self, position: int) -> int:
        return (self._launcher.handles[position] + 1) * WORD

    def _registers(self, counts: Iterable[Any]) -> Table:
        return self._table(self._launcher.program.register_of(count) * WORD for count in counts)

    def _table(self, values: Iterable[object]) -> Table:
        return self._bytes(pack(*values))

    def _bytes(self, data: bytes | bytearray) -> Table:
        self._keep(memory := ctypes.create_string_buffer(bytes(data)))
        return Table(ctypes.addressof(memory), ctypes.addressof(memory) + len(data))

    def _keep(self, item: object) -> int:
        self._owned.append(item)
        return id(item)


def allocators_of(launcher: Launcher, has_stream: bool) -> list[Allocator]:
    """A library's quick way serves only its current stream. For any other, Python's does."""

    def for_any_stream(allocate: Allocate) -> Allocator:
        return Allocator(
            lambda shape, stream: allocate(shape, handle_of(stream)), takes_stream=True
        )

    # Arrays of several libraries take the entry only when they all use that stream.
    adapter, device = launcher.adapter, launcher.device
    return [
        (None if has_stream else adapter.entry_allocator(each.operand.dtype, device))
        or for_any_stream(each.allocate)
        for each in launcher.new_outputs
    ]


def _is_of_one_library(launcher: Launcher) -> bool:
    return all(type(adapter) is type(launcher.adapter) for _, adapter in launcher.adapters)


def _encode(instruction: Instruction) -> int:
    op, result, first, second = instruction
    return op | result * WORD << 16 | first * WORD << 32 | second * WORD << 48
