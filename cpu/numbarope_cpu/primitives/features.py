"""Which instructions the CPU that a kernel is compiled for has."""

import functools
from typing import Any

from llvmlite import binding as llvm

_TO_BFLOAT16 = """
define <4 x bfloat> @probe(<4 x float> %values) {
  %rounded = fptrunc <4 x float> %values to <4 x bfloat>
  ret <4 x bfloat> %rounded
}"""


def has(context: Any, *features: str) -> bool:
    _, _, enabled = context.codegen().magic_tuple()
    return {f"+{feature}" for feature in features} <= set(enabled.split(","))


def is_arm(context: Any) -> bool:
    triple, _, _ = context.codegen().magic_tuple()
    return bool(triple.startswith(("aarch64", "arm64")))


def float16_lanes(context: Any) -> int:
    """How many float16 results fill the register that they are converted into."""
    return 16 if has(context, "avx512f") else 8


@functools.cache
def rounds_bfloat16(context: Any) -> bool:
    """Whether the CPU has an instruction for it, which takes the lanes in order."""
    if is_arm(context):
        # There the CPU's name implies features that are not listed, so see what LLVM makes of it.
        return "bfcvtn" in context.codegen()._tm.emit_assembly(llvm.parse_assembly(_TO_BFLOAT16))
    return has(context, "avx512f", "avx512bw", "avx512vl", "avx512bf16")
