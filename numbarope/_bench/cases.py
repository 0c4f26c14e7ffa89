"""The named cases. Each changes one thing in the standard workload."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from numbarope import Rotary, _facts
from numbarope._bench.workloads import CACHE_OP, HEADLINE_OP, Model, Situation


class Case(NamedTuple):
    """The ops that a case runs, and how its workloads differ."""

    ops: tuple[str, ...]
    changes: Mapping[str, Any] = {}
    tokens: tuple[int, ...] = (8192,)
    """Unless others are asked for."""
    trains: bool = True
    """Whether it runs in the modes with gradients."""

    @property
    def needs_torch(self) -> bool:
        return bool(self.changes.get("tensors"))


_ONE = ("rope", HEADLINE_OP)
_TWO = ("rope_qk", "rms_norm_rope_qk")
_SERVED = ("rms_norm", "rms_norm_rope_qk", CACHE_OP)
_QUANTISED = _facts.names(quantizes=True)
_DEEPSEEK = Model(
    heads=16, kv_heads=1, head_dim=64, rotary=Rotary(64, interleaved=True), qk_norm=False
)
"""V3's rotated channels, on one of eight GPUs."""
_LLAMA = Model(width=4096, heads=32)
_NARROW = Model(width=128, heads=2, kv_heads=1)
"""So little work that the cost of a new count shows."""


def _with_heads_of(size: int) -> Case:
    return Case(_ONE, {"model": Model(heads=5120 // size, head_dim=size, rotary=Rotary(size))})


def _served(ops: tuple[str, ...], situation: Situation, model: Model, **changes: Any) -> Case:
    """As an engine calls us: on tensors, with a position for each token."""
    changes |= {"tensors": True, "computed": True, "positioned": True}
    return Case(ops, {"situation": situation, "model": model, **changes}, (1,), trains=False)


CASES = {
    "qk": Case(_TWO),
    "interleaved": Case(_ONE, {"model": Model(rotary=Rotary(128, interleaved=True))}),
    "partial": Case(_ONE, {"model": Model(rotary=Rotary(64))}),
    "computed": Case(_ONE, {"computed": True}),
    "multi-axis": Case(
        _ONE, {"model": Model(rotary=Rotary(128, sections=(16, 24, 24))), "computed": True}
    ),
    "bhsd": Case(_ONE, {"layout": "bhsd"}),
    "transposed": Case((*_ONE, "transpose_heads"), {"transposed": True}),
    **{f"head-{size}": _with_heads_of(size) for size in (64, 80, 96, 256)},
    "packed": Case(_TWO, {"packed": True}),
    "residual": Case(("add_rms_norm",)),
    "wide-residual": Case(("add_rms_norm",), {"wide_residual": True}, trains=False),
    "gate-first": Case(("gated_rms_norm",), {"gate_first": True}),
    "int8": Case(_QUANTISED, {"narrow_dtype": "int8"}),
    "group-128": Case(_QUANTISED, {"group_size": 128}),
    "cache": Case((CACHE_OP,)),
    "float8-cache": Case((CACHE_OP,), {"narrow_dtype": "float8_e4m3fn"}),
    "separate": Case((CACHE_OP,), {"qkv": "separate"}),
    "latent": Case((CACHE_OP,), {"qkv": "latent", "model": _DEEPSEEK}),
    "float64": Case(("rms_norm", *_ONE), {"dtype": "float64"}),
    "torch": Case(("rms_norm", *_ONE), {"tensors": True}),
    "after-matmul": Case(
        ("rms_norm", *_ONE), {"tensors": True, "situation": Situation.AFTER_MATMUL}
    ),
}
"""Uses that should stay near copy speed. `all` stands for these."""

CALL_CASES = {
    "decode": _served(_SERVED, Situation.DECODE, _LLAMA),
    "gradient": _served(("rms_norm",), Situation.GRADIENT, _LLAMA),
    "unseen": _served(_SERVED, Situation.UNSEEN, _NARROW, tokens=128),
    "changing": _served(_SERVED, Situation.CHANGING, _NARROW, tokens=2048),
}
"""What a call costs apart from its kernel. `calls` stands for these."""

SETS = {"all": CASES, "calls": CALL_CASES}
BY_NAME = CASES | CALL_CASES
