"""`Diagnosis`: what `diagnose` returns."""

import re
from dataclasses import dataclass, fields

from numbarope._diagnose.convention import Verdict

_LONG_LIST = re.compile(r"(?<=from_inv_freq\()\[([^,\]]+,){8}[^\]]*\]")


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """What `diagnose` found. `str()` gives it in sentences, and `to_dict()` as JSON types.

    `verdict` is "match" if one convention reproduces the output, "unknown" if none does, and
    "inconclusive" if the data can't decide. The other fields hold that convention, under the names
    that `Rotary` and the ops use. A field is None if it does not apply or the data does not decide
    it. docs/diagnose.md describes each. They are also the keys of `numbarope diagnose --json`.

    Example:
        >>> x = np.random.default_rng(0).standard_normal((1, 64, 2, 32), np.float32)
        >>> y = nr.reference.rope(x, nr.Rotary(16), layout="bshd", offset=7)
        >>> found = nr.testing.diagnose(x, y, op="rope", layout="bshd")
        >>> found.dim, found.offset, found.eps
        (16, 7, None)
    """

    verdict: Verdict
    op: str | None = None
    dtype: str
    layout: str | None = None
    out_layout: str | None = None
    swapped_axes: bool | None = None

    interleaved: bool | None = None
    dim: int | None = None
    start: int | None = None
    base: float | None = None
    inv_freq: tuple[float, ...] | None = None
    inv_freq_error: tuple[float, ...] | None = None
    offset: int | tuple[int, ...] | None = None
    inverse: bool | None = None
    scale: float | None = None
    sections: tuple[int, ...] | None = None
    cycle_sections: bool | None = None
    pair_axes: tuple[int | None, ...] | None = None

    weight_applied: bool | None = None
    weight_offset: float | None = None
    eps: float | None = None
    eps_range: tuple[float, float] | None = None
    round_before_weight: bool | None = None
    subtracts_mean: bool | None = None
    norm_width: int | None = None
    across_heads: bool | None = None

    max_error: float | None = None
    findings: tuple[str, ...] = ()
    advice: tuple[str, ...] = ()
    call: str | None = None
    differences: tuple[str, ...] | None = None
    unchecked: tuple[str, ...] | None = None

    def to_dict(self) -> dict[str, object]:
        """The fields, as JSON types."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {key: list(v) if isinstance(v, tuple) else v for key, v in values.items()}

    def __str__(self) -> str:
        call, shortened = _LONG_LIST.subn("[...]", self.call or "")
        whole = ["The JSON's call has the frequencies in full."] * bool(shortened)
        sections = {
            "Differs from the model:": self.differences,
            f"{self.verdict}: {_MEANINGS[self.verdict]}": self.findings,
            "Not checked against the model:": self.unchecked,
            "Next:": self.advice,
            "The same in numbarope, with x as the input:": call and (call, *whole),
        }
        return "\n\n".join(
            "\n  ".join([title, *lines]) for title, lines in sections.items() if lines
        )


_MEANINGS = {
    "match": "one convention reproduces the output.",
    "inconclusive": "this data can't decide.",
    "unknown": "no convention reproduces the output.",
}
