"""A statement's operands, as functions that read and write the threads' registers."""

import re
from collections.abc import Callable

import numpy as np

from numbarope_cuda.emulator.faults import Unsupported
from numbarope_cuda.emulator.syntax import Register, Statement, Variable
from numbarope_cuda.emulator.table import TYPES, Array, bits_of, literal
from numbarope_cuda.emulator.threads import Threads

Reader = Callable[[Threads], Array]
Writer = Callable[[Threads, Array], None]


def elements(operand: str) -> list[str]:
    """The parts of `{a, b}` or `a|b`, or else the operand alone."""
    return re.findall(r"[^{},|\s]+", operand)


class Operands:
    """Decodes the operands of one statement, and notes which registers they use."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.reads: set[int] = set()
        self.writes: set[int] = set()

    def texts(self, count: int) -> tuple[str, ...]:
        if len(self.statement.operands) != count:
            raise Unsupported(f"the emulator knows this instruction with {count} operands")
        return self.statement.operands

    def reader(self, text: str, kind: str) -> Reader:
        dtype = TYPES[kind]
        if text.startswith("!"):
            negated = self.reader(text[1:], "pred")
            return lambda threads: ~negated(threads)
        named = self.statement.scope.get(text)
        if not isinstance(named, Register):
            value = literal(str(named.address) if isinstance(named, Variable) else text, dtype)
            return lambda _: value
        number, size = self._register(text, kind)
        self.reads.add(number)
        if size == dtype.itemsize:
            return lambda threads: threads.registers[number].view(dtype)
        low = f"u{dtype.itemsize}"
        return lambda threads: bits_of(threads.registers[number]).astype(low).view(dtype)

    def writer(self, text: str, kind: str) -> Writer:
        if text == "_":
            return lambda _threads, _value: None
        number, size = self._register(text, kind)
        self.writes.add(number)
        dtype = TYPES[kind]
        if size == dtype.itemsize:
            return lambda threads, value: threads.set(number, value)
        # A wider register gets the sign of a signed type, and zeros otherwise.
        sign = "i" if dtype.kind == "i" else "u"
        narrow, wide = f"{sign}{dtype.itemsize}", f"{sign}{size}"
        return lambda threads, value: threads.set(number, value.view(narrow).astype(wide))

    def address(self, text: str, window: int) -> Reader:
        """`[base+offset]`, as a generic address."""
        match = re.fullmatch(r"\[ ?([\w%$]+) ?(?:\+ ?(-?\w+) ?)?\]", text)
        if match is None:
            raise Unsupported(f"the emulator can't read the address {text}")
        offset = literal(match[2] or "0", TYPES["s64"])
        named = self.statement.scope.get(match[1])
        if isinstance(named, Register) and named.dtype.itemsize == 4:
            short, wrapped = self.reader(match[1], "u32"), offset.astype(np.uint32)
            return lambda threads: (short(threads) + wrapped).astype(np.int64) + window
        base, shift = self.reader(match[1], "s64"), offset + window
        return lambda threads: base(threads) + shift

    def _register(self, text: str, kind: str) -> tuple[int, int]:
        """Its number, and its size in bytes."""
        named = self.statement.scope.get(text)
        if not isinstance(named, Register) or named.dtype.itemsize < TYPES[kind].itemsize:
            raise Unsupported(f"{text} is not a register that holds a .{kind}")
        return named.number, named.dtype.itemsize
