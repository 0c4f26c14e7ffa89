"""DTensors and the results of collectives, on real ranks, against one process."""

import copy
import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import numbarope as nr
import numbarope.torch
from support.ranks import counting_collectives, on_meshes
from support.torch_ops import BASE, OPS, assert_close, call, compiled, inputs_of, random

ROTARY = nr.Rotary(64, base=BASE)
FUSED = "rms_norm_rope_qk"
WHOLE = Replicate()
both_meshes = on_meshes((2,), (2, 2))


def spread(tensor, mesh, placements=None):
    """A leaf DTensor, made with no collective. Each rank has one half of a Partial."""
    placements = placements or [WHOLE] * mesh.ndim
    cut = [WHOLE if each.is_partial() else each for each in placements]
    found = distribute_tensor(tensor.detach(), mesh, cut, src_data_rank=None)
    if cut != list(placements):
        local = found.to_local() / 2 ** sum(each.is_partial() for each in placements)
        found = DTensor.from_local(
            local, mesh, placements, shape=found.shape, stride=found.stride()
        )
    return found.requires_grad_(tensor.requires_grad)


def spread_data(inputs, mesh, placements):
    """Data has four axes. Weights are replicated."""
    return [spread(each, mesh, placements if each.ndim == 4 else None) for each in inputs]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_like_one_process(step, inputs, sharded, sharded_step=None):
    """Returns the results, the gradients, and how many collectives both passes ran."""
    expected = step(inputs)
    upstreams = [random(*each.shape, seed=7).to(each.dtype) for each in expected]
    with counting_collectives() as seen:
        results = (sharded_step or step)(sharded)
        cut = [
            spread(upstream, result.device_mesh, result.placements)
            for upstream, result in zip(upstreams, results, strict=True)
        ]
        gradients = torch.autograd.grad(results, sharded, cut)
    torch.testing.assert_close([whole(each) for each in results], expected, rtol=0, atol=0)
    wanted = torch.autograd.grad(expected, inputs, upstreams)
    for gradient, one in zip(gradients, wanted, strict=True):
        # A weight's gradient is summed in another order.
        tolerance = 0 if one.ndim == 4 else 1e-5
        torch.testing.assert_close(whole(gradient), one, rtol=tolerance, atol=tolerance)
    return results, gradients, seen.count


def splits(mesh):
    """Every way to split the batch, tokens and heads."""
    return itertools.product([WHOLE, Shard(0), Shard(1), Shard(2)], repeat=mesh.ndim)


@both_meshes
@pytest.mark.parametrize("op", OPS)
def test_a_split_of_batch_tokens_or_heads_is_kept_with_no_collective(mesh, op):
    # Three tokens split unevenly, and K's one head leaves a rank with none.
    inputs = inputs_of(op)
    options = {"offset": 70_000} if "rope" in op else {}
    moved = {Shard(1): Shard(2), Shard(2): Shard(1)} if "rope" in op or "heads" in op else {}
    for placements in splits(mesh):
        results, gradients, count = assert_like_one_process(
            lambda inputs: call(op, inputs, ROTARY, **options),
            inputs,
            spread_data(inputs, mesh, placements),
        )
        assert count == 0
        for result in results:
            assert result.placements == tuple(moved.get(each, each) for each in placements)
        of_weights = tuple(WHOLE if each == WHOLE else Partial() for each in placements)
        for gradient in gradients:
            assert gradient.placements == (placements if gradient.ndim == 4 else of_weights)


@both_meshes
def test_a_split_row_is_gathered_and_a_pending_sum_is_finished(mesh):
    for op, last in itertools.product(OPS, (Shard(3), Partial())):
        inputs, others = inputs_of(op), [Shard(0)] * (mesh.ndim - 1)
        results, _, count = assert_like_one_process(
            lambda inputs, op=op: call(op, inputs, ROTARY),
            inputs,
            spread_data(inputs, mesh, [*others, last]),
        )
        kept = op == "transpose_heads" and last == Shard(3)
        assert results[0].placements == (*others, last if kept else WHOLE)
        assert count == (0 if kept else sum(each.ndim == 4 for each in inputs))


def tables(*shape, **options):
    return nr.Rotary.from_tables(random(*shape, 32), random(*shape, 32, seed=1), dim=64, **options)


def ways_to_place_tokens():
    positions = torch.tensor([[4, 0, 2], [1, 6, 3]])
    sections = {"sections": (16, 8, 8)}
    three_axes = nr.Rotary(64, **sections)
    return [
        (ROTARY, {"positions": positions, "offset": torch.tensor([7, 70])}),
        (ROTARY, {"positions": positions[:1], "offset": torch.tensor(7)}),
        (ROTARY, {"positions": [4, 0, 2], "offset": np.array([7, 70])}),
        (ROTARY, {"offset": [7]}),
        (three_axes, {}),
        (three_axes, {"positions": torch.arange(9).view(3, 3)}),
        (three_axes, {"positions": torch.arange(18).view(3, 2, 3)}),
        (tables(), {}),
        (tables(3), {}),
        (tables(3), {"positions": [2, 0, 1]}),
        (tables(9), {"offset": 4}),
        (tables(1, 3), {}),
        (tables(2, 3), {}),
        (tables(2, 9), {"positions": positions}),
        (tables(3, 2, 3, **sections), {}),
    ]


@on_meshes((2, 2))
def test_positions_offsets_and_tables_are_cut_as_the_data_is(mesh):
    inputs = inputs_of("rope")
    for (rotary, place), placements in itertools.product(
        ways_to_place_tokens(), [(Shard(0), Shard(1)), (Shard(1), Shard(1)), (Shard(0), Shard(0))]
    ):
        *_, count = assert_like_one_process(
            lambda inputs, rotary=rotary, place=place: call("rope", inputs, rotary, **place),
            inputs,
            spread_data(inputs, mesh, placements),
        )
        assert count == 0


@on_meshes((2, 2))
def test_sharded_tables_and_positions_are_gathered_only_if_they_must_be(mesh):
    inputs, placements = inputs_of("rope"), (Shard(0), Shard(1))
    cos, sin = random(2, 3, 32), random(2, 3, 32, seed=1)
    positions = torch.tensor([[2, 0, 1], [1, 1, 0]])

    def step(inputs, tables, positions, cut=lambda tensor: tensor):
        rotary = nr.Rotary.from_tables(cut(cos), cut(sin), dim=64) if tables else ROTARY
        return call("rope", inputs, rotary, positions=None if positions is None else cut(positions))

    for *how, gathers in [(True, None, 0), (False, positions, 0), (True, positions, 2)]:
        *_, count = assert_like_one_process(
            lambda inputs, how=how: step(inputs, *how),
            inputs,
            spread_data(inputs, mesh, placements),
            lambda inputs, how=how: step(inputs, *how, lambda t: spread(t, mesh, placements)),
        )
        assert count == gathers


@on_meshes((2, 2))
def test_a_grouped_weight_is_cut_with_the_groups(mesh):
    for groups in (3, 1):
        inputs = [random(2, 3, groups, 64).requires_grad_(), random(groups, 64).requires_grad_()]
        for given, expected in [(WHOLE, Partial()), (Shard(0), Shard(0))]:
            x = spread(inputs[0], mesh, (Shard(0), Shard(2)))
            _, gradients, count = assert_like_one_process(
                lambda inputs: call("rms_norm", inputs, None),
                inputs,
                [x, spread(inputs[1], mesh, (WHOLE, given))],
            )
            assert (gradients[1].placements, count) == ((Partial(), expected), 0)


@on_meshes((2, 2))
def test_a_sandwich_norm_cuts_both_its_weights(mesh):
    def step(inputs):
        *others, x_weight = inputs
        return call("add_rms_norm", others, None, x_norm=True, x_weight=x_weight, x_scale=0.25)

    inputs = [*inputs_of("add_rms_norm"), random(2, 64).requires_grad_()]
    sharded = spread_data(inputs, mesh, (Shard(1), Shard(2)))
    _, gradients, count = assert_like_one_process(step, inputs, sharded)
    assert (gradients[-1].placements, count) == ((Partial(), Partial()), 0)


@on_meshes((2, 2))
def test_a_norm_across_heads_gathers_heads_and_nothing_else(mesh):
    inputs = [*inputs_of("rope_qk"), random(128).requires_grad_(), random(64).requires_grad_()]
    for last, kept, gathers in [(Shard(1), Shard(2), 0), (Shard(2), WHOLE, 2)]:
        results, _, count = assert_like_one_process(
            lambda inputs: call(FUSED, inputs, ROTARY, across_heads=True),
            inputs,
            spread_data(inputs, mesh, (Shard(0), last)),
        )
        assert (results[0].placements, count) == ((Shard(0), kept), gathers)


@on_meshes((2,))
def test_a_rank_outside_the_mesh_gets_an_empty_shard(mesh):
    x, first_rank = random(3, 64), DeviceMesh("cpu", [0])
    found = nr.rms_norm(distribute_tensor(x, first_rank, [Shard(0)]))
    assert found.shape == x.shape
    assert torch.equal(found.to_local(), torch.empty(0) if mesh.get_rank() else nr.rms_norm(x))


@on_meshes((2,))
def test_arguments_may_be_placed_differently(mesh):
    tokens, heads, plain = [Shard(1)], [Shard(2)], None
    for op, given, expected, collectives_needed in [
        ("add_rms_norm", [tokens, [WHOLE], [WHOLE]], [tokens, tokens], False),
        ("add_rms_norm", [tokens, heads, [WHOLE]], [tokens, tokens], True),
        ("gated_rms_norm", [tokens, plain, plain], [tokens], True),
        ("rms_norm", [plain, [WHOLE]], [[WHOLE]], False),
        ("rms_norm", [tokens, [Shard(0)]], [tokens], True),
        ("rope_qk", [tokens, [Shard(0)]], [heads, [Shard(0)]], False),
        (FUSED, [heads, [WHOLE], [WHOLE], [WHOLE]], [tokens, [WHOLE]], False),
    ]:
        inputs = inputs_of(op)
        results, gradients, count = assert_like_one_process(
            lambda inputs, op=op: call(op, inputs, ROTARY),
            inputs,
            [
                x if how is plain else spread(x, mesh, how)
                for x, how in zip(inputs, given, strict=True)
            ],
        )
        assert [list(each.placements) for each in results] == expected
        assert [not isinstance(each, DTensor) for each in gradients] == [x is plain for x in given]
        assert bool(count) == collectives_needed


@on_meshes((2,))
def test_tokens_that_were_flattened_into_the_batch_stay_where_they_are(mesh):
    inputs = inputs_of("rms_norm_rope", tokens=4)

    def step(inputs):
        flat = inputs[0].view(8, 2, 64)
        return call("rms_norm_rope", (flat, inputs[1]), ROTARY, layout="thd", out_layout="htd")

    *_, count = assert_like_one_process(step, inputs, spread_data(inputs, mesh, [Shard(1)]))
    assert count == 0


@on_meshes((2,))
def test_second_derivatives_are_those_of_one_process(mesh):
    def second(x, weight):
        y = nr.rms_norm_rope(x, weight, ROTARY, layout="bshd")
        (first,) = torch.autograd.grad((y * x).sum(), x, create_graph=True)
        return [whole(each) for each in torch.autograd.grad((first * x).sum(), (x, weight))]

    inputs = inputs_of("rms_norm_rope", tokens=4)
    assert_close(second(*spread_data(inputs, mesh, [Shard(1)])), second(*inputs))


@on_meshes((2,))
def test_bad_calls_are_refused_on_every_rank(mesh):
    plain = random(3, 2, 64)
    x, cache = spread(plain, mesh, [Shard(0)]), torch.zeros(1, 4, 2, 64)
    for bad, error, message in [
        (lambda: nr.rms_norm(x, out=x), TypeError, "out was given"),
        (lambda: nr.rms_norm(plain, out=x), TypeError, "out was given"),
        (lambda: nr.rms_norm_quant(x, dtype="int8"), TypeError, "takes no DTensor"),
        (
            lambda: nr.qkv_rope_to_cache((x, x, None), cache, None, [0, 1, 2], None),
            TypeError,
            "takes no DTensor",
        ),
        (lambda: nr.add_rms_norm(x, None), TypeError, "residual is None"),
        (lambda: nr.add_rms_norm(x, random(4, 2, 64)), ValueError, "4 entries .* has 3"),
        (lambda: nr.rope(x, ROTARY, layout="shd", positions=range(4)), ValueError, "4 entries"),
        (lambda: nr.rope(x, ROTARY, layout="bshd"), ValueError, "does not name each axis"),
        (lambda: nr.rope_qk(x, random(4, 2, 64), ROTARY, layout="shd"), ValueError, "may differ"),
        (lambda: nr.gated_rms_norm(x, plain.to("meta")), TypeError, "Nothing is moved"),
    ]:
        with pytest.raises(error, match=message):
            bad()
    assert not cache.any()


def layer(inputs):
    x, residual, weight, grouped = inputs
    y, summed = nr.add_rms_norm(x, residual, grouped)
    q, k = nr.rms_norm_rope_qk(
        y, summed, weight, None, ROTARY, layout="bshd", out_layout="bhsd", offset=5
    )
    return q, k


@pytest.mark.slow
@on_meshes((2, 2))
def test_a_compiled_graph_runs_no_collective_either(mesh):
    inputs = [*inputs_of("add_rms_norm", tokens=5), random(2, 64).requires_grad_()]
    sharded = spread_data(inputs, mesh, (Shard(1), Shard(2)))
    fast, graphs = compiled(layer)
    _, gradients, count = assert_like_one_process(layer, inputs, sharded, fast)
    assert (count, graphs[0].count("torch.ops.numbarope.call")) == (0, 2)
    assert gradients[2].placements == gradients[3].placements == (Partial(), Partial())


@on_meshes((2,))
def test_a_compiled_graph_redistributes_and_serves_other_lengths(mesh):
    def step(inputs):
        return call("rms_norm_rope", inputs, ROTARY)

    fast, graphs = compiled(step)
    for tokens in (4, 6, 10):
        inputs = inputs_of("rms_norm_rope", tokens=tokens)
        sharded = [spread(inputs[0], mesh, [Shard(1)]), spread(inputs[1], mesh, [Shard(0)])]
        *_, count = assert_like_one_process(step, inputs, sharded, fast)
        assert count == 2  # The weight is gathered, and its gradient is summed into shards.
    assert len(graphs) == 2


def pending(tensor, mesh):
    """The same values, as the result of a collective that nobody has waited for."""
    result = collectives.all_reduce(tensor.detach(), "max", mesh)
    assert isinstance(result, collectives.AsyncCollectiveTensor)
    return result.requires_grad_(tensor.requires_grad)


@on_meshes((2,))
def test_the_result_of_a_collective_is_taken_wherever_a_tensor_is(mesh):
    def step(op, given):
        rotary = nr.Rotary.from_tables(given(random(9, 32)), given(random(9, 32, seed=1)), dim=64)
        place = {"positions": given(torch.tensor([4, 0, 2]))} if "rope" in op else {}
        inputs = [given(each) for each in inputs_of(op)]
        results = call(op, inputs, rotary, **place)
        upstreams = [given(random(*each.shape)) for each in results]
        return *results, *torch.autograd.grad(results, inputs, upstreams)

    for op in OPS:
        found, expected = step(op, lambda x: pending(x, mesh)), step(op, lambda x: x)
        assert all(map(torch.equal, found, expected))

    x, weight = random(3, 64), random(64)
    out = pending(torch.zeros(3, 64), mesh)
    assert nr.rms_norm(x, out=out) is out
    assert torch.equal(out, nr.rms_norm(x))
    assert np.array_equal(nr.rms_norm(x.numpy(), pending(weight, mesh)), nr.rms_norm(x, weight))
    assert torch.equal(compiled(nr.rms_norm)[0](pending(x, mesh)), nr.rms_norm(x))


@on_meshes((2,))
def test_a_norm_takes_its_gradient_from_a_sequence_parallel_linear(mesh):
    ours = torch.nn.Sequential(numbarope.torch.RMSNorm(64), torch.nn.Linear(64, 64))
    theirs = torch.nn.Sequential(torch.nn.RMSNorm(64), copy.deepcopy(ours[1]))
    found = []
    for model in (ours, theirs):
        parallelize_module(model, mesh, {"1": ColwiseParallel(input_layouts=Shard(1))})
        x = random(2, 3, 64, seed=mesh.get_rank()).requires_grad_()
        found.append(torch.autograd.grad(model(x).square().mean(), (x, model[0].weight)))
    assert_close(*found)


@on_meshes((2,))
def test_plain_shards_with_global_positions_give_the_bits_of_one_process(mesh):
    q, weight = inputs_of("rms_norm_rope", tokens=10)
    mine = torch.tensor([[0, 1, 2, 7, 8, 9], [3, 4, 5, 6]][mesh.get_rank()])
    expected = nr.rms_norm_rope(q, weight, ROTARY, layout="bshd", offset=70_000)
    found = nr.rms_norm_rope(
        q[:, mine], weight, ROTARY, layout="bshd", positions=mine, offset=70_000
    )
    assert torch.equal(found, expected[:, mine])


@on_meshes((2,))
def test_the_manuals_example_runs_on_two_ranks(mesh):
    page = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    examples = re.findall(r"^```python\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    (example,), names = [each for each in examples if "on_each_rank" in each], {}
    exec(example, names)
    names["on_each_rank"](mesh)


@pytest.mark.slow
@on_meshes((2,))
def test_inductor_gives_each_rank_its_own_positions_from_a_shared_cache(mesh):
    def step(inputs):
        return call("rms_norm_rope", inputs, ROTARY)

    inputs = inputs_of("rms_norm_rope", tokens=4)
    sharded = spread_data(inputs, mesh, [Shard(1)])
    torch.compiler.reset()
    fast = torch.compile(step, fullgraph=True)
    for rank in range(2):  # The second finds on disk what the first compiled.
        if rank == mesh.get_rank():
            fast(sharded)
        torch.distributed.barrier()
    *_, count = assert_like_one_process(step, inputs, sharded, fast)
    assert count == 0


@on_meshes((2,))
def test_calls_without_gradients_and_with_empty_shards(mesh):
    def step(x, residual, weight, wide):
        y, _ = nr.add_rms_norm(x, residual, weight, x_norm=True, x_weight=weight, x_scale=0.25)
        return [nr.rms_norm_rope(y, wide, ROTARY, layout="bshd", offset=3, across_heads=True)]

    inputs = [*inputs_of("add_rms_norm", tokens=1), random(128).requires_grad_()]
    sharded = spread_data(inputs, mesh, [Shard(1)])
    assert_like_one_process(lambda inputs: step(*inputs), inputs, sharded)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert torch.equal(whole(step(*sharded)[0]), step(*inputs)[0])
