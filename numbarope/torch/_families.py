"""Names that pickles of models patched by numbarope 0.1.0 hold."""

from typing import NamedTuple


class Family(NamedTuple):
    prefix: str
    qk_norm: bool
    eps_attribute: str
    weight_offset: float
    round_before_weight: bool


class Member(NamedTuple):
    family: Family
    role: str
    cls: type
