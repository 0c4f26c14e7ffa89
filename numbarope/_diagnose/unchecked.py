"""What a model needs that a dump does not show."""

from collections.abc import Iterator

import numpy as np

from numbarope._config import Model
from numbarope._diagnose.convention import Rope
from numbarope._diagnose.parameters import Parameters
from numbarope._diagnose.report import Diagnosis
from numbarope._diagnose.search import Finding


def unchecked_parts(found: Diagnosis, finding: Finding, model: Model, seq_len: int) -> list[str]:
    """One sentence for each, with what to capture instead. Only a fit leaves any."""
    rope, parts = finding.outcome.rope, []
    if finding.outcome.reproduces and rope is not None:
        parts += [*_of_axes(found, model), *_of_frequencies(rope, model, seq_len)]
    if finding.outcome.reproduces and finding.outcome.norm is not None:
        parts += _of_norm(found, finding, model)
    return parts


def _of_axes(found: Diagnosis, model: Model) -> Iterator[str]:
    if model.rotation.sections is None:
        return
    pairs = model.rotation.inv_freq.size
    unseen = pairs if found.pair_axes is None else found.pair_axes.count(None)
    if unseen >= pairs:
        yield (
            "The sections, which are unchecked where the position axes agree, as in text. "
            "Capture an image's tokens too, and give positions as (axes, batch, tokens)."
        )
    elif unseen:
        yield (
            f"The position axes of {unseen} slow pairs. "
            "Capture float32 data, or positions whose axes lie further apart."
        )


def _of_frequencies(rope: Rope, model: Model, seq_len: int) -> Iterator[str]:
    needed = model.rotation
    if needed.max_positions is not None:
        yield f"The {needed.rope_type} frequencies at other lengths than {seq_len}."
        return
    unscaled = Parameters(model, seq_len).unscaled()
    if unscaled is None or rope.dim != 2 * needed.inv_freq.size:
        return
    scaled = not np.array_equal(unscaled.inv_freq, needed.inv_freq)
    if scaled and not any(rope.pairs_unlike(each.inv_freq).size for each in (needed, unscaled)):
        yield (
            f"The {needed.rope_type} scaling, which moves no angle by more than rounding does. "
            "Capture later positions."
        )


def _of_norm(found: Diagnosis, finding: Finding, model: Model) -> Iterator[str]:
    if found.weight_applied is None:
        yield "How the weight is applied. Give the norm's weight, with varied values."
    if model.sources["rms_norm_eps"].origin == "assumed":
        yield "eps, which the config does not state."
    heads, last = finding.dump.x.shape[2:]
    if model.qk_norm in ("per_head", "all_heads") and heads == 1 and last == model.head_dim:
        yield "Whether the norm is per head or across heads. Capture several heads."
