"""A module that is nearly an RMSNorm or a rotation behaves after `patch` as it did before."""

import copy
import pickle
import random
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from numbarope.torch import patch
from support import torch_ops
from support.patching import assert_close, count_ops, patched
from support.tiny_models import tiny, tokens
from support.torch_ops import compiled


class Norm(nn.Module):
    """An ordinary RMSNorm, with room for one more step before it and one after."""

    rate = 0.0

    def __init__(self, before=None, after=None, **attributes):
        super().__init__()
        self.weight, self.eps = nn.Parameter(1 + torch_ops.random(64) / 4), 1e-6
        self.before, self.after = before, after
        for name, value in attributes.items():
            setattr(self, name, value)

    def unit(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    def forward(self, x):
        y = self.before(self, x) if self.before else x
        y = self.weight * self.unit(y.float()).to(x.dtype)
        return self.after(self, y) if self.after else y


def patch_beside_a_true_norm(norm):
    """The handle's words for `norm`."""
    model = nn.Sequential(norm, nn.RMSNorm(64))
    handle = patch(model)
    return lambda: next(x for x in str(handle).splitlines()[1:] if " RMSNorm: " not in x)


def spiked(*leading, dtype=torch.float32):
    x = torch_ops.random(*leading, 64)
    x[..., 3] = 1e3
    return x.to(dtype)


def test_mask_in_a_buffer_still_zeroes_its_channels():
    mask = nn.Buffer(torch.arange(64) < 4)
    norm = Norm(after=lambda m, y: y.masked_fill(m.mask, 0), mask=mask)
    assert "left alone" in (words := patch_beside_a_true_norm(norm)())
    assert "masks values" in words
    assert not norm(spiked(2))[:, :4].any()


def test_norm_with_an_equal_list_of_its_own_gets_its_own_trial():
    usual = []

    def after(module, y):
        return y if module.options is usual else 2 * y

    model = nn.Sequential(Norm(after=after, options=usual), Norm(after=after, options=[]))
    expected = model(spiked(2))
    assert "1 × Norm: left alone" in str(patch(model))
    assert_close(model(spiked(2)), expected)


def test_clamp_still_holds_a_channel_that_reaches_80():
    norm = Norm(after=lambda m, y: y.clamp(-20, 20))
    norm.weight.data.fill_(10)
    assert "clamps values" in patch_beside_a_true_norm(norm)()
    assert norm(spiked(2)).max() == 20


def test_dropout_raised_after_patching_drops():
    norm = Norm(after=lambda m, y: functional.dropout(y, m.p, m.training), p=0.0)
    assert "draws a random number" in patch_beside_a_true_norm(norm)()
    norm.p = 1.0
    assert not norm(spiked(2)).any()


LOG = []


def noting(note):
    def step(module, x):
        note(module, x)
        return x

    return step


def count_on_the_class(module, x):
    type(module).calls = getattr(module, "calls", 0) + 1


def count_in_a_global(module, x):
    global CALLS
    CALLS += 1


CALLS = 0
TRACES = {
    "largest value": lambda m, x: m.seen.append(x.max().item()),
    "tolist": lambda m, x: m.seen.append(x.tolist()),
    "numpy": lambda m, x: m.seen.append(x.detach().float().numpy()),
    "shape": lambda m, x: m.seen.append(x.shape),
    "attribute": lambda m, x: setattr(m, "last", x),
    "inner object": lambda m, x: setattr(m.stats, "calls", m.stats.calls + 1),
    "global list": lambda m, x: LOG.append(x.detach()),
    "global": count_in_a_global,
    "class": count_on_the_class,
    "buffer": lambda m, x: m.steps.add_(1),
    "tensor in a dict": lambda m, x: m.sums["x"].add_(x.detach().sum()),
    "array": lambda m, x: np.add(m.array, 1, out=m.array),
    "torch's random": lambda m, x: torch.rand(()),
    "Python's random": lambda m, x: random.random(),
    "NumPy's random": lambda m, x: np.random.rand(),
    "own generator": lambda m, x: m.generator.random(),
}


@pytest.mark.parametrize("trace", TRACES)
def test_norm_that_leaves_a_trace_leaves_one_for_each_call_and_none_for_patch(trace):
    norm = type("Noting", (Norm,), {})(
        before=noting(TRACES[trace]),
        seen=[],
        stats=types.SimpleNamespace(calls=0),
        steps=nn.Buffer(torch.zeros((), dtype=torch.int64)),
        sums={"x": torch.zeros(())},
        array=np.zeros(1),
        generator=np.random.default_rng(0),
    )

    def state():
        counts = len(norm.seen), len(LOG), CALLS, norm.stats.calls, getattr(norm, "calls", 0)
        values = norm.steps.item(), norm.sums["x"].item(), norm.array.item(), hasattr(norm, "last")
        generators = random.getstate(), np.random.get_state(), norm.generator.bit_generator.state
        return counts, values, pickle.dumps(generators), torch.get_rng_state().tolist()

    before = state()
    assert "left alone" in patch_beside_a_true_norm(norm)()
    assert state() == before
    norm(spiked(2))
    assert state() != before


def test_soft_cap_made_of_plain_arithmetic_is_left_alone():
    norm = Norm(after=lambda m, y: y * (1 + (y / 1e5) ** 2).rsqrt())
    assert "with a large weight" in patch_beside_a_true_norm(norm)()


def labelled(self, x):
    with torch.profiler.record_function("norm"):
        return Norm.unit(self, x)


@pytest.mark.parametrize(
    "unit",
    [
        lambda m, x: functional.rms_norm(x, (64,), eps=m.eps),
        lambda m, x: x / (x.norm(dim=-1, keepdim=True) ** 2 / 64 + m.eps).sqrt(),
        lambda m, x: x * (torch.einsum("...i,...i", x, x)[..., None] / 64 + m.eps) ** -0.5,
        lambda m, x: x * (-0.5 * (x.abs().square().mean(-1, True) + m.eps).log()).exp(),
        lambda m, x: x * (x * x).sum(-1, True).div_(64).add_(torch.tensor(m.eps)).rsqrt(),
        labelled,
    ],
)
def test_true_norm_is_patched_however_it_is_written(unit):
    norm = type("Written", (Norm,), {"unit": unit})()
    assert patch_beside_a_true_norm(norm)().endswith(": rms_norm")


class ClipsItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: upstream.clamp(-1e9, 1e9))


class PassesItsGradient(ClipsItsGradient):
    backward = staticmethod(lambda ctx, upstream: upstream * 1)


def test_backward_pass_of_the_modules_own_is_judged_too():
    clips, passes = (
        patch_beside_a_true_norm(Norm(after=lambda m, y, step=step: step.apply(y)))()
        for step in (ClipsItsGradient, PassesItsGradient)
    )
    assert "clamps values" in clips
    assert passes.endswith(": rms_norm")


def test_weightless_norm_that_splits_only_wide_rows_is_left_alone():
    class Weightless(nn.Module):
        unit = Norm.unit

        def __init__(self, group):
            super().__init__()
            self.eps, self.group = 1e-6, group

        def forward(self, x):
            return torch.cat([self.unit(y) for y in x.float().split(self.group, -1)], -1).to(x)

    assert "very wide row" in patch_beside_a_true_norm(Weightless(4096))()
    assert patch_beside_a_true_norm(Weightless(2**30))().endswith(": rms_norm")


class Scaled(Norm):
    def forward(self, x):
        y = super().forward(x) * (1 + self.rate + getattr(self, "extra", 0) + sum(self.more))
        return y if self.bias is None else y + self.bias


def scaled():
    norm = Scaled(more=[], scale=1.0)
    norm.after = lambda m, y: y * m.scale
    norm.register_parameter("bias", None)
    return norm


CHANGES = {
    "scale": lambda norm, change: change(norm, "scale", 2.0),
    "rate": lambda norm, change: change(norm, "rate", 1.0),
    "extra": lambda norm, change: change(norm, "extra", 1.0, raising=False),
    "more": lambda norm, change: norm.more.append(1.0),
    "bias": lambda norm, change: change(norm, "bias", nn.Parameter(torch.ones(64))),
    "before": lambda norm, change: change(norm, "before", lambda m, x: x + 1),
    "unit": lambda norm, change: change(Norm, "unit", lambda self, x: x),
    "forward": lambda norm, change: change(Norm, "forward", lambda self, x: x),
}


@pytest.mark.parametrize("name", CHANGES)
def test_change_after_patching_takes_effect_eagerly_and_compiled(name, monkeypatch):
    norm, x = scaled(), spiked(2)
    words = patch_beside_a_true_norm(norm)
    fast, graphs = compiled(norm)
    before = fast(x)
    assert count_ops(norm, x) == {"rms_norm": 1}
    CHANGES[name](norm, monkeypatch.setattr)
    expected = type(norm).forward(norm, x)
    assert not torch.allclose(expected, before)
    assert_close([norm(x), fast(x), copy.deepcopy(norm)(x)], 3 * [expected])
    assert ["numbarope" in code for code in graphs] == [True, False]
    assert f"its own code, as {name} changed" in words()


def test_settings_of_every_kind_compile_whole_with_dynamic_shapes():
    settings = dict(size=torch.Size([64]), dtype=torch.float32, name="a", scale=1.5, sizes={"a": 1})
    norm = Norm(**settings, config=types.SimpleNamespace(), others=[object()], act=functional.silu)
    norm.bound, x = norm.unit, spiked(3, 2).transpose(0, 1)
    patch(norm)
    fast, graphs = compiled(norm, dynamic=True)
    assert_close(fast(x), Norm.forward(norm, x))
    assert "numbarope" in graphs[0]


def test_eps_and_weight_may_change_and_other_libraries_may_leave_marks():
    norm, x = Norm(), spiked(2)
    patch(norm)
    norm.eps, norm.weight, norm.mark = 1e4, nn.Parameter(torch.ones(64)), object()
    assert count_ops(norm, x) == {"rms_norm": 1}
    assert_close(norm(x), Norm.forward(norm, x))


@pytest.mark.parametrize("early", [True, False])
def test_forward_that_a_library_puts_on_torchs_class_runs(early, monkeypatch):
    model = nn.Sequential(Norm(), nn.RMSNorm(64))
    if not early:
        patch(model)
    monkeypatch.setattr(nn.RMSNorm, "forward", lambda self, x: 0 * x)
    if early:
        patch(model)
    assert not model(spiked(2)).any()


def test_pickle_that_is_loaded_beside_other_code_runs_that_code(monkeypatch):
    saved = pickle.dumps(patched("qwen3"))
    monkeypatch.setattr(qwen3.Qwen3RMSNorm, "forward", lambda self, x: x.tanh())
    monkeypatch.setattr(qwen3, "rotate_half", lambda x: x.flip(-1))
    assert_close(pickle.loads(saved)(tokens()).logits, tiny("qwen3")(tokens()).logits)


@pytest.mark.parametrize("after", [None, lambda m, y: y.contiguous()])
@pytest.mark.parametrize(("shape", "axes"), [((2, 64, 5), (1, 2)), ((2, 3, 5, 64), (1, 2))])
def test_result_of_a_transposed_input_lies_in_memory_as_before(shape, axes, after):
    norm, x = Norm(after=after), torch_ops.random(*shape).requires_grad_()

    def results():
        y = norm(x.transpose(*axes))
        return y, y.stride(), torch_ops.gradients([y], [x, norm.weight])

    expected = results()
    patch(norm)
    assert count_ops(norm, x.transpose(*axes)) == {"rms_norm": 1}
    assert_close(results(), expected)


def test_parametrized_weight_is_not_judged():
    norm, x = Norm(), spiked(2)
    nn.utils.parametrize.register_parametrization(norm, "weight", nn.Softplus())
    expected = norm(x)
    patch(norm)
    assert count_ops(norm, x) == {"rms_norm": 1}
    assert_close(norm(x), expected)


STEPS = [
    lambda m, y: y.clamp(max=m.limit),
    lambda m, y: torch.minimum(y, torch.tensor(m.limit, dtype=y.dtype)),
    lambda m, y: torch.where(y > m.limit, 0, y),
    lambda m, y: y * (y.abs() < m.limit),
    lambda m, y: m.limit * torch.tanh(y / m.limit),
    lambda m, y: y * (1 + (y.float() / m.limit) ** 2).rsqrt().to(y.dtype),
    lambda m, y: y.nan_to_num(),
    lambda m, y: y + (y / m.limit).trunc(),
    lambda m, y: y + (y / m.limit).long(),
    lambda m, y: y * (1 - m.flags.to(y.dtype)),
    lambda m, y: y + m.counts,
    lambda m, y: y * m.gains[0],
    lambda m, y: y * m.scale,
    lambda m, y: y + m.shift,
    lambda m, y: y.half().to(y.dtype),
    lambda m, y: y.roll(m.steps, -1),
    lambda m, y: y / 2 if y.abs().max() > m.limit else y,
    lambda m, y: y / 2 if max(y.flatten().tolist()) > m.limit else y,
    lambda m, y: y.flip(-1) if m.eps < 1e-3 else y,
    lambda m, y: y.squeeze(0),
    lambda m, y: y.flip(-1),
]
CONDITIONS = [
    *(4 * [lambda m, y: True]),
    *(lambda m, y, rank=rank: y.ndim == rank for rank in range(1, 6)),
    *(lambda m, y, dtype=dtype: y.dtype == dtype for dtype in (torch.float16, torch.float64)),
    lambda m, y: m.training,
    lambda m, y: not m.training,
    lambda m, y: not torch.is_grad_enabled(),
    lambda m, y: m.switch,
]


def near_miss(rng):
    step, condition = rng.choice(STEPS), rng.choice(CONDITIONS)
    return Norm(
        **{rng.choice(["before", "after"]): lambda m, y: step(m, y) if condition(m, y) else y},
        limit=rng.choice([30.0, 1e4, 6e4]),
        flags=nn.Buffer(torch.zeros(64, dtype=torch.bool)),
        counts=nn.Buffer(torch.zeros(64, dtype=torch.int8)),
        gains=[torch.ones(64)],
        scale=1.0,
        shift=0.0,
        steps=0,
        switch=False,
    )


@pytest.mark.parametrize("seed", range(48))
def test_random_near_miss_is_unchanged_or_left_alone(seed):
    norm = near_miss(random.Random(seed))
    patch_beside_a_true_norm(norm)

    def compare():
        for rank in range(1, 6):
            for dtype in (torch.float32, torch.float16, torch.float64)[: 3 if rank == 3 else 1]:
                x = spiked(*[1, 2, 1, 2][: rank - 1]) * (1 if dtype == torch.float16 else 1e3)
                x, tolerance = x.to(dtype), 2**-8 if dtype == torch.float16 else 1e-5
                for training in (False, True):
                    with torch.set_grad_enabled(training):
                        ours, theirs = norm.train(training)(x), Norm.forward(norm, x)
                    torch.testing.assert_close(
                        ours, theirs, rtol=tolerance, atol=1e-3 * tolerance, equal_nan=True
                    )

    norm.weight.data *= 1e3
    norm.flags[:4], norm.counts[:4], norm.gains[0][:4] = True, 3, 2.0
    compare()
    norm.scale, norm.shift, norm.steps, norm.switch = 2.0, 1.0, 1, True
    compare()


ORIGINAL = qwen3.apply_rotary_pos_emb


def rotation_then(step):
    return lambda q, k, cos, sin: tuple(map(step, ORIGINAL(q, k, cos, sin)))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lambda x: x.clamp(-1e4, 1e4), "clamps values"),
        (lambda x: x.masked_fill(x.isnan(), 0), "runs aten.isnan"),
        (lambda x: LOG.append(x.shape) or x, "changes Python state"),
        (lambda x: x.tolist() and x, "reads a tensor's values"),
    ],
)
def test_rotation_with_one_more_step_is_left_alone(step, reason, monkeypatch):
    monkeypatch.setattr(qwen3, "apply_rotary_pos_emb", rotation_then(step))
    model, entries = tiny("qwen3"), len(LOG)
    assert f"does not compute a rotation that numbarope has: it {reason}" in str(patch(model))
    assert len(LOG) == entries
    assert count_ops(model) == {"rms_norm": 9}


def test_attention_that_keeps_a_log_is_patched_with_no_entry_from_patch(monkeypatch):
    def forward(self, hidden_states, position_embeddings, **_):
        self.log.append(hidden_states.max().item())
        self.sums["calls"] = self.sums["calls"] + 1
        q = self.q_proj(hidden_states).unflatten(-1, (-1, 64)).transpose(1, 2)
        q, _ = apply_rotary_pos_emb(q, q, *position_embeddings)
        self.sums["q"].add_(q.detach().sum())
        return self.o_proj(q.transpose(1, 2).flatten(2)), None

    monkeypatch.setattr(qwen3.Qwen3Attention, "forward", forward)
    model, log, sums = tiny("qwen3"), [], {"calls": 0, "q": torch.zeros(())}
    for layer in model.model.layers:
        layer.self_attn.log, layer.self_attn.sums = log, sums
    patch(model)
    assert (log, sums) == ([], {"calls": 0, "q": 0})
    assert count_ops(model)["rope_qk"] == len(log) == sums["calls"] == 2


apply_rotary_pos_emb = ORIGINAL
ATTEND = qwen3.eager_attention_forward
SWAPS = {
    "eager_attention_forward": lambda m, q, *rest, **options: ATTEND(m, 3 * q, *rest, **options),
    "apply_rotary_pos_emb": lambda q, k, cos, sin: (q, k),
    "rotate_half": lambda x: x.flip(-1),
}


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("name", SWAPS)
def test_another_librarys_swap_takes_effect_before_or_after_patch(name, early, monkeypatch):
    model, twin = (tiny("qwen3", attn_implementation="eager") for _ in range(2))
    before, handle = twin(tokens()).logits, patch(model)
    if early:
        handle.undo()
    monkeypatch.setattr(qwen3, name, SWAPS[name])
    if early:
        handle = patch(model)
    expected = twin(tokens()).logits
    assert not torch.allclose(expected, before)
    assert_close(model(tokens()).logits, expected)
    is_fused = "rms_norm_rope_qk" in count_ops(model)
    assert is_fused == ("rms_norm_rope_qk" in str(handle)) == (name == "eager_attention_forward")


def test_compiled_attention_notices_swaps(monkeypatch):
    model, twin = (make("qwen3", attn_implementation="eager").model for make in (patched, tiny))
    x = torch_ops.random(2, 5, 64)
    arguments = x, model.rotary_emb(x, torch.arange(5)[None]), None
    fast, graphs = compiled(model.layers[0].self_attn)
    with torch.no_grad():
        fast(*arguments)
        for name in ("eager_attention_forward", "rotate_half"):
            monkeypatch.setattr(qwen3, name, SWAPS[name])
            assert_close(fast(*arguments), twin.layers[0].self_attn(*arguments))
    assert [code.count("ops.numbarope.") for code in graphs] == [1, 1, 2]


def test_forward_put_on_the_attentions_class_after_patching_runs(monkeypatch):
    model = patched("qwen3")
    monkeypatch.setattr(qwen3.Qwen3Attention, "forward", lambda _, hidden_states, **__: (0, None))
    assert_close(model(tokens()).logits, tiny("qwen3")(tokens()).logits)
