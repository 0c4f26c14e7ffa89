"""Plans for the calls that models make most, whose machine code is checked. None is ever run."""

import math

from numbarope._plan import (
    ITEMSIZE,
    Gradient,
    HeadPlan,
    Norm,
    Operand,
    Part,
    Plan,
    Rotation,
    RowPlan,
    arithmetic_of,
)

_TOKENS, _HEADS, _HEAD_DIM = 8192, 32, 128
_NORM = Norm(1e-6, 0.0, round_before_weight=False)


def rows(dtype: str, width: int, *, residual: bool = False, backward: bool = False) -> RowPlan:
    data = _dense(dtype, _TOKENS, width)
    return RowPlan(
        source=data,
        target=data,
        weight=_dense(dtype, width),
        norm=_NORM,
        residual=data if residual else None,
        summed=data if residual and not backward else None,
        gradient=_gradient(data) if backward else None,
        buffers=(),
    )


def heads(
    dtype: str,
    *,
    tables: str | None = None,
    interleaved: bool = False,
    sections: tuple[int, ...] = (_HEAD_DIM // 2,),
    backward: bool = False,
) -> HeadPlan:
    """Norm and turn. The same kernel serves every head size, and every other op on heads."""
    data, pairs = _dense(dtype, 1, _TOKENS, _HEADS, _HEAD_DIM), sum(sections)
    table = _dense(tables, 1, 1, _TOKENS, pairs) if tables else None
    rotation = Rotation(
        start=0,
        pairs=pairs,
        interleaved=interleaved,
        sections=sections,
        cycle_sections=False,
        turns=None if tables else _dense("int64", pairs),
        cos=table,
        sin=table,
        scale=1.0,
        inverse=backward,
        positions=None,
        offsets=None,
        lowest=0,
        highest=_TOKENS - 1,
    )
    gradient = _gradient(data) if backward else None
    weight = _dense(dtype, _HEAD_DIM)
    part = Part(data, data, norm=True, weight=weight, rotate=True, paged=False, gradient=gradient)
    return HeadPlan((part,), rotation, _NORM, slots=None, buffers=())


def _dense(dtype: str, *shape: int) -> Operand:
    strides = (
        math.prod(shape[axis + 1 :]) * ITEMSIZE[dtype] * (size > 1)
        for axis, size in enumerate(shape)
    )
    return Operand("", dtype, shape, tuple(strides), address=256)


def _gradient(data: Operand) -> Gradient:
    return Gradient(data, _dense(arithmetic_of(data.dtype), 2, data.shape[-1]))


COMMON: dict[str, Plan] = {
    "row, bfloat16": rows("bfloat16", 4096),
    "row, float32": rows("float32", 4096),
    "row + residual, bfloat16": rows("bfloat16", 8192, residual=True),
    "looping row, bfloat16": rows("bfloat16", 65536),
    "head, bfloat16": heads("bfloat16"),
    "head, float16": heads("float16"),
    "head, float32": heads("float32"),
    "head, bfloat16, tables": heads("bfloat16", tables="bfloat16"),
    "head, bfloat16, interleaved float32 tables": heads(
        "bfloat16", tables="float32", interleaved=True
    ),
    "head, bfloat16, three axes": heads("bfloat16", sections=(16, 24, 24)),
    "row + residual backward, bfloat16": rows("bfloat16", 4096, residual=True, backward=True),
    "looping row backward, bfloat16": rows("bfloat16", 65536, backward=True),
    "head backward, bfloat16": heads("bfloat16", backward=True),
}
