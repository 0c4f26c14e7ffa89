"""Counts are arguments: a new batch size or token count plans nothing, and leaves nothing."""

import contextlib
import gc
import tracemalloc

import numpy as np
import pytest

import numbarope as nr
from support.entry import only_the_entry, without_planning, without_the_entry
from support.every_op import checked, noise

WEIGHT, ROTARY, TABLES = noise(128), nr.Rotary(128), noise((2, 3, 700, 64))


def norm(ops, batch, tokens):
    ops.add_rms_norm(noise((batch, tokens, 128)), noise((batch, tokens, 128), seed=1), WEIGHT)


def transposed_norm(ops, batch, tokens):
    ops.rms_norm(noise((batch, tokens, 3, 128)).swapaxes(1, 2), WEIGHT)


def rope_by_gathered_tables(ops, batch, tokens):
    rotary = nr.Rotary.from_tables(*TABLES[:, :batch, :tokens].copy(), dim=128)
    ops.rope(noise((batch, 3, tokens, 128)), rotary, layout="bhsd", out_layout="bshd")


def slices_in_place(ops, batch, tokens):
    packed = noise((batch, tokens, 5, 128))
    q, k, positions = packed[:, :, :3], packed[:, :, 3:4], np.arange(batch * tokens)
    given = dict(layout="bshd", positions=positions.reshape(batch, tokens), out=(q, k))
    ops.rms_norm_rope_qk(q, k, WEIGHT, WEIGHT, ROTARY, **given)


def cache_write(ops, batch, tokens):
    slots, cache = np.arange(batch * tokens), noise((batch * tokens, 2, 4, 1, 128))
    qkv = noise((len(slots), 4 * 128))
    ops.qkv_rope_to_cache(qkv, cache[:, 0], cache[:, 1], slots, ROTARY, positions=slots)


def backward(ops, batch, tokens):
    x = noise((batch, tokens, 2, 128))
    checked.rms_norm_backward(x + 1, x, WEIGHT)
    checked.rms_norm_rope_backward([x + 1], [x], [WEIGHT], ROTARY, layout="bshd")


@pytest.mark.parametrize("path", ["entry", "python"])
@pytest.mark.parametrize(
    "step", [norm, transposed_norm, rope_by_gathered_tables, slices_in_place, cache_write, backward]
)
def test_one_plan_serves_every_count(step, path, backend):
    counts = [(1, 1), (3, 1), (1, 3), (2, 2), (3, 3), (1, 700 if backend == "cpu" else 37)]
    with without_the_entry() if path == "python" else contextlib.nullcontext():
        step(nr, 2, 5)
        with only_the_entry() if path == "entry" else without_planning():
            for batch, tokens in counts:
                step(checked, batch, tokens)


def test_a_rotary_made_for_each_length_shares_one_plan():
    scaling = {"rope_type": "dynamic", "factor": 2.0}
    config = dict(model_type="llama", head_dim=128, max_position_embeddings=8, rope_scaling=scaling)
    x = noise((1, 2, 128))
    nr.rope(x, nr.Rotary.from_config(config, seq_len=9), layout="shd", offset=8)
    with without_planning():
        for length in (10, 11):
            checked.rope(x, nr.Rotary.from_config(config, seq_len=length), layout="shd", offset=9)


@pytest.mark.parametrize("path", [contextlib.nullcontext, without_the_entry])
def test_new_counts_leave_no_garbage(path):
    x = noise((4000, 128))

    def held_after(counts):
        for tokens in counts:
            nr.rms_norm(x[:tokens], WEIGHT, out=x[:tokens])
        return tracemalloc.get_traced_memory()[0]

    with path(), contextlib.ExitStack() as stack:
        nr.rms_norm(x, WEIGHT, out=x)
        gc.disable(), stack.callback(gc.enable)
        tracemalloc.start(), stack.callback(tracemalloc.stop)
        # Python's own free lists hold up to 2000 tuples of each size, and take that long to fill.
        settled = held_after(range(300, 2700))
        assert held_after(range(2700, 4000)) - settled < 100_000
