"""What a kernel's machine code does, read from NVIDIA's disassembly with no GPU."""

import functools
import re
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]+)([^;]*);")


class Facts(NamedTuple):
    registers: int
    local_bytes: int
    """Of stack and spills, for each thread."""
    preamble: int
    """Instructions before the first load."""
    trips: int
    """Round trips to memory, one after another, before a store."""
    ahead: int
    """Loads that are issued and not yet used when the last shuffle before a store runs."""
    late_loads: int
    """After the first store."""
    narrow: int
    """Loads and stores of less than 16 bytes."""
    float64: int
    divisions: int
    """Of 64-bit numbers."""
    fused: int
    """Multiplies and adds that the assembler joined, or may join, and the emulator does not."""


def facts_of(binary, listing=None):
    listing = listing or disassemble(binary.cubin)
    usage = re.search(rf"{binary.name}:\s+REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", listing)
    code = _INSTRUCTION.findall(listing)
    opcodes = [opcode for _, opcode, _ in code]
    loads, stores = (
        [n for n, op in enumerate(opcodes) if op.startswith(s)] for s in ("LDG", "STG")
    )
    trips, ahead = map(max, zip(*map(_waits, _paths(code)), strict=True))
    packed = sum(op.startswith("FFMA2") for op in opcodes) - binary.ptx.count("fma.rn.f32x2")
    return Facts(
        registers=int(usage[1]),
        local_bytes=int(usage[2]) + int(usage[3]),
        preamble=loads[0],
        trips=trips,
        ahead=ahead,
        late_loads=sum(load > stores[0] for load in loads),
        narrow=sum(_bits(opcodes[n]) < 128 for n in (*loads, *stores)),
        float64=sum(bool(re.search(r"^D(ADD|MUL|FMA|SETP)|\.F64|64H", op)) for op in opcodes),
        # A division becomes a subroutine in SASS, so it is easier to see in the PTX.
        divisions=len(re.findall(r"\b(?:div|rem)\.[\w.]*64\b", binary.ptx)),
        fused=max(packed, 0) + len(re.findall(r"\b(?:mul|add|sub)\.f32", binary.ptx)),
    )


@functools.cache
def disassemble(cubin):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        commands = ("cuobjdump", "--dump-resource-usage"), ("nvdisasm", "--print-code")
        return "".join(
            subprocess.check_output([_tool(tool), option, path], text=True)
            for tool, option in commands
        )


def _paths(code):
    """The listing, cut at each store and wherever it can't run on: each part of a head kernel."""
    path = []
    for guard, opcode, operands in code:
        path.append((opcode, operands))
        if opcode.startswith("STG") or (
            opcode in ("BRA", "EXIT") and not guard and "P" not in operands
        ):
            yield path
            path = []


def _waits(code):
    """A load that follows the use of an earlier one is a trip later than it, and returns later."""
    waited, loads, ahead = 0, [], 0
    for opcode, operands in code:
        named = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        used = [n for n, (registers, _) in enumerate(loads) if not registers.isdisjoint(named)]
        if used:
            waited = max(waited, loads[used[-1]][1])
            loads = [load for n, load in enumerate(loads) if n not in used]
        if opcode.startswith("LDG"):
            loads.append((set(range(named[0], named[0] + max(_bits(opcode) // 32, 1))), waited + 1))
        elif opcode.startswith("SHFL"):
            ahead = len(loads)
    return waited, ahead


def _bits(opcode):
    width = re.search(r"\.[US]?(8|16|64|128|256)\b", opcode)
    return int(width[1]) if width else 32


def _tool(name):
    """From NVIDIA's wheels, or else from a toolkit on the path."""
    wheels = Path(sysconfig.get_path("platlib"), "nvidia").glob("*/bin")
    return next(filter(None, (shutil.which(name, path=path) for path in wheels)), name)
