"""Writing a recipe out as a note that the builtin can read."""

import ctypes
import struct
from collections.abc import Iterable, Sequence
from typing import Any

from numbarope._arrays.kind import HOST, Maker
from numbarope._entry import records
from numbarope._entry.records import WORD, Blank, Expected, Fresh, Note, Start, Table
from numbarope._plan import DriverCall, HostCall, Launch
from numbarope._recipe import Recipe
from numbarope._replay import Instruction
from numbarope._turns import uploads_to
from numbarope._values import FLOAT_RANGES
from numbarope_cpu.arguments import fields_of


def pack(*values: object) -> bytes:
    fields = fields_of(*values)
    return struct.pack("".join(code for code, _ in fields), *(value for _, value in fields))


class Writer:
    """Makes one note, and keeps alive all that it points to."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._owned: list[object] = []

    def note(
        self, tags: Sequence[int], makers: Sequence[Maker], launch: Launch, marks_written: bool
    ) -> tuple[bytes, object]:
        """It raises ValueError or `struct.error` for a recipe that the builtin has no room for."""
        recipe, program = self._recipe, self._recipe.program
        too_long = len(recipe.block.image) > records.MAX_PARAMETER_BYTES
        if too_long or len(program.initial) >= records.MAX_REGISTERS:
            raise ValueError("The recipe is too long.")
        written = [position for position, _ in recipe.written]
        expected = [
            Expected(tag, position in written, *FLOAT_RANGES.get(name, (0.0, 0.0)))
            for position, (name, tag) in enumerate(zip(recipe.call.names, tags, strict=True))
        ]
        tensors = [at for at in written if marks_written and tags[at] & records.TENSOR]
        start = self._start(launch)  # First, as it may add a constant to the program.
        frequencies, on_gpu = recipe.frequencies, recipe.device != HOST
        note = Note(
            stand_in=self._keep(recipe.stand_in),
            expected=self._table(expected),
            first_result=len(recipe.call.inputs),
            inputs_size=program.inputs * WORD,
            constants=self._table(program.initial[program.inputs :]),
            early=self._table(map(_encode, program.early)),
            late=self._table(map(_encode, program.late)),
            fresh=self._table(self._fresh(makers)),
            uploads=self._keep(uploads_to(recipe.backend)) if frequencies else 0,
            frequencies=frequencies or 0,
            frequencies_register=self._value_register(frequencies or 0),
            current_stream=self._keep(recipe.kind.stream_getter()) if on_gpu else 0,
            device=self._keep(recipe.device),
            written_tensors=self._table(tensors),
            start=start,
        )
        return pack(note), self._owned

    def _fresh(self, makers: Sequence[Maker]) -> Iterable[Fresh]:
        for result, maker in zip(self._recipe.fresh, makers, strict=True):
            yield Fresh(
                position=result.position,
                address_register=self._value_register(result.position),
                shape=self._registers(result.operand.shape),
                make=self._keep(maker.make),
                make_large=self._keep(maker.make_large or maker.make),
                large_from=maker.large_from,
                takes_strides=maker.takes_strides,
                dtype=0 if maker.dtype is None else self._keep(maker.dtype),
            )

    def _start(self, launch: Launch) -> Start:
        block, direct = self._recipe.block, launch.direct
        blanks = [Blank(at, ord(code), register * WORD) for at, code, register in block.blanks]
        tables = self._bytes(block.image), self._table(blanks), self._registers(launch.counts)
        start = Start(*tables, self._keep(launch.start), 0, 0, 0, 0, 0, 0, 0)
        if isinstance(direct, HostCall):
            applies = self._recipe.program.register_of(direct.applies) * WORD
            return start._replace(kernel=direct.kernel, applies_register=applies)
        if isinstance(direct, DriverCall):
            fields = direct._asdict()
            fields["refuse"] = self._keep(direct.refuse)
            return start._replace(**fields)
        return start

    def _value_register(self, position: int) -> int:
        return (self._recipe.handles[position] + 1) * WORD

    def _registers(self, counts: Iterable[Any]) -> Table:
        return self._table(self._recipe.program.register_of(count) * WORD for count in counts)

    def _table(self, values: Iterable[object]) -> Table:
        return self._bytes(pack(*values))

    def _bytes(self, data: bytes | bytearray) -> Table:
        self._keep(memory := ctypes.create_string_buffer(bytes(data)))
        return Table(ctypes.addressof(memory), ctypes.addressof(memory) + len(data))

    def _keep(self, item: object) -> int:
        self._owned.append(item)
        return id(item)


def _encode(instruction: Instruction) -> int:
    op, result, first, second = instruction
    return op | result * WORD << 16 | first * WORD << 32 | second * WORD << 48
