"""A patched model keeps our kernels on many ranks, and gets the gradients of one plain process."""

import tempfile

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers.distributed import DistributedConfig
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from numbarope.torch import RMSNorm, patch
from support.patching import assert_close, counting_ops
from support.ranks import counting_collectives, on_meshes
from support.tiny_models import logits_and_gradients, tiny, tokens
from support.torch_ops import random

FUSED = {"rms_norm": 5, "rms_norm_rope_qk": 2}
APART = {"rms_norm": 9, "rope_qk": 2}


def two_headed(**changes):
    return tiny("qwen3", num_key_value_heads=2, **changes)


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def assert_trains_as_one_plain_process(model, ops, ids=None):
    """`ids` are this rank's share of the batch."""
    _, expected = logits_and_gradients(two_headed(), tokens(2, 8), use_cache=False)
    with counting_ops() as counts:
        _, found = logits_and_gradients(
            model, tokens(2, 8) if ids is None else ids, use_cache=False
        )
    assert counts == ops
    assert_close({name: whole(gradient) for name, gradient in found.items()}, expected)


@pytest.mark.parametrize("patch_first", [True, False])
@on_meshes((2,))
def test_fsdp2(mesh, patch_first):
    model = two_headed()
    handle = patch(model) if patch_first else None
    for module in (*model.model.layers, model.model.norm, model):
        fully_shard(module, mesh=mesh)
    handle = handle or patch(model)
    assert_trains_as_one_plain_process(model, FUSED, tokens(2, 8).chunk(2)[mesh.get_rank()])
    assert "but" not in str(handle)


def split_heads(model, mesh, sequence):
    """torch's tensor parallelism, and with `sequence` the norms between blocks split by tokens."""
    between = Shard(1) if sequence else Replicate()
    plan = {
        **{f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"},
        **{
            f"self_attn.{name}_norm": SequenceParallel(sequence_dim=2, use_local_output=True)
            for name in "qk"
        },
        **{f"mlp.{name}_proj": ColwiseParallel() for name in ("gate", "up")},
        "self_attn.o_proj": RowwiseParallel(output_layouts=between),
        "mlp.down_proj": RowwiseParallel(output_layouts=between),
    }
    if sequence:
        gather = dict(use_local_output=True)
        plan |= {
            "input_layernorm": SequenceParallel(),
            "post_attention_layernorm": SequenceParallel(),
            "self_attn": PrepareModuleInput(
                input_kwarg_layouts={"hidden_states": Shard(1)},
                desired_input_kwarg_layouts={"hidden_states": Replicate()},
                **gather,
            ),
            "mlp": PrepareModuleInput(
                input_layouts=Shard(1), desired_input_layouts=Replicate(), **gather
            ),
        }
        ends = {"model.norm": SequenceParallel()}
        ends["lm_head"] = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
        parallelize_module(model, mesh, ends)

        def keep_own_tokens(_, inputs):
            everywhere = DTensor.from_local(inputs[0], mesh, [Replicate()])
            return everywhere.redistribute(placements=[Shard(1)]).to_local()

        model.model.layers[0].register_forward_pre_hook(keep_own_tokens)
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("sequence", [False, True])
@on_meshes((2,))
def test_torchs_tensor_and_sequence_parallelism(mesh, sequence, patch_first):
    model = two_headed()
    handle = patch(model) if patch_first else None
    split_heads(model, mesh, sequence)
    handle = handle or patch(model)
    assert_trains_as_one_plain_process(model, APART)
    assert "apart, as k_norm has a hook" in str(handle)
    assert "own code" not in str(handle)


@on_meshes((2,))
def test_transformers_tensor_parallelism_keeps_the_norm_with_the_rotation(mesh):
    with tempfile.TemporaryDirectory() as folder:
        shared = [folder]
        dist.broadcast_object_list(shared)
        two_headed().save_pretrained(shared[0])
        dist.barrier()
        model = transformers.AutoModelForCausalLM.from_pretrained(
            shared[0], distributed_config=DistributedConfig(tp_size=2)
        )
        handle = patch(model)
        assert isinstance(model.model.layers[0].self_attn.q_proj.weight, DTensor)
        assert_trains_as_one_plain_process(model, FUSED)
        assert "but" not in str(handle)
        dist.barrier()


@on_meshes((2,))
def test_norm_inside_a_wrapper_of_transformers_is_patched_and_restored(mesh):
    norm, x = two_headed().model.norm, random(2, 3, 64, seed=mesh.get_rank())
    expected = norm(x)
    transformers.distributed.tensor_parallel.SequenceParallel().install_forward(norm, mesh)
    wrapper, handle = norm.forward, patch(norm)
    for ops in ({"rms_norm": 1}, {}):
        with counting_ops() as counts:
            assert_close(norm(x), expected)
        assert (counts, norm.forward) == (ops, wrapper)
        handle.undo()


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format))
        return x

    backward = forward


@on_meshes((2,))
def test_context_parallelism(mesh):
    """Each rank has every other token, and gathers K and V."""
    ids, upstream = tokens(2, 8), random(2, 8, 50)
    mine = torch.arange(mesh.get_rank(), 8, 2)

    def attend_to_all(module, q, k, v, mask, **_):
        k, v = (SumOverRanks.apply(x.new_zeros(2, 2, 8, 64).index_copy(2, mine, x)) for x in (k, v))
        causal = mine[:, None] >= torch.arange(8)
        result = nn.functional.scaled_dot_product_attention(q, k, v, causal)
        return result.transpose(1, 2), None

    transformers.AttentionInterface.register("gathering", attend_to_all)
    model, plain = two_headed(attn_implementation="gathering"), two_headed()
    with counting_collectives() as collectives:
        patch(model)
    with counting_ops() as counts:
        logits = model(ids[:, mine], position_ids=mine[None], use_cache=False).logits
    logits.backward(upstream[:, mine])
    plain(ids).logits.backward(upstream)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        dist.all_reduce(ours.grad)
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-4)
    assert (counts, collectives.count) == (FUSED, 0)


@on_meshes((2,))
def test_norm_module_under_sequence_parallelism(mesh):
    def build(norm):
        torch.manual_seed(0)
        return nn.Sequential(norm(64), nn.Linear(64, 64))

    ours, theirs = build(RMSNorm), build(nn.RMSNorm)
    columns = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    parallelize_module(ours, mesh, {"0": SequenceParallel(), "1": columns})
    x, upstream = random(2, 6, 64), random(2, 6, 64, seed=1)
    with counting_ops() as counts:
        ours(distribute_tensor(x, mesh, [Shard(1)])).backward(upstream)
    theirs(x).backward(upstream)
    assert counts == {"rms_norm": 1}
    assert_close(*[[whole(x.grad) for x in model.parameters()] for model in (ours, theirs)])


class SharedNorm(qwen3.Qwen3RMSNorm):
    """Its channels are split between the ranks."""

    def forward(self, x):
        mean = SumOverRanks.apply(x.float().pow(2).mean(-1, keepdim=True)) / 2
        return self.weight * (x * torch.rsqrt(mean + self.variance_epsilon)).to(x.dtype)


class SumsItsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, upstream: SumOverRanks.apply(upstream) / 2)


class SummingNorm(qwen3.Qwen3RMSNorm):
    def forward(self, x):
        return super().forward(SumsItsGradient.apply(x))


@on_meshes((2,))
def test_norm_with_a_collective_is_left_alone_and_patch_runs_none(mesh):
    model = two_headed()
    model.model.layers[0].self_attn.q_norm = shared = SharedNorm(64)
    model.model.norm = SummingNorm(64)
    with counting_collectives() as collectives:
        lines = str(patch(model)).splitlines()
    assert collectives.count == 0
    for name in ("SharedNorm", "SummingNorm", "Qwen3Attention"):
        assert any(f"{name}: left alone" in line and "runs a collective" in line for line in lines)
    value, expected = [(1.0, 0.2), (7.0, 1.4)][mesh.get_rank()]
    assert_close(shared(torch.full((2, 64), value)), torch.full((2, 64), expected))
