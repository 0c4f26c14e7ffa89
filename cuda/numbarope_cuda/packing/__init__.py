"""How a plan becomes a kernel's arguments, and the launch shape that they are laid out for."""

from numbarope._core.plan import Plan, RowPlan
from numbarope_cuda.device import Shape
from numbarope_cuda.packing.heads import head_call
from numbarope_cuda.packing.rows import row_call
from numbarope_cuda.variants import Variant


def call_of(plan: Plan, capability: tuple[int, int], multiprocessors: int) -> tuple[Variant, Shape]:
    if isinstance(plan, RowPlan):
        return row_call(plan, capability)
    return head_call(plan, capability, multiprocessors)
