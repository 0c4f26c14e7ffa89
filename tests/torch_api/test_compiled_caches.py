"""One compiled layer serves each layer's cache, however it takes K and V out of it."""

import pytest
import torch
from torch._inductor.utils import run_and_get_code

import numbarope as nr
from support.torch_ops import BASE, compiled, random

ROTARY = nr.Rotary(64, base=BASE)
LAYERS = 3
VIEWS = {
    "unbound": ((2, 3, 4, 2, 64), lambda kv: kv.unbind(0)),
    "sliced": ((3, 4, 2, 128), lambda kv: (kv[..., 64:], kv[..., :64])),
    "swapped": ((2, 3, 2, 4, 64), lambda kv: (kv[0].swapaxes(1, 2), kv[1].swapaxes(1, 2))),
    "reinterpreted": ((2, 3, 4, 2, 32), lambda kv: kv.view(torch.float32).unbind(0)),
}


@pytest.fixture(autouse=True)
def _traced_afresh():
    """torch's cache on disk would hide a change in how the write is traced."""
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def write(qkv, slots, k_cache, v_cache):
    return nr.qkv_rope_to_cache(qkv, k_cache, v_cache, slots, ROTARY, positions=slots)


def assert_every_layer_is_written(fast, layer, caches, arguments_of):
    expected = caches.clone()
    for slots in map(torch.tensor, ([7, -1, 2, 3, 8], [0, 1, 11, 4, 5, 6])):
        for number in range(LAYERS):
            qkv = random(len(slots), 8 * 64, seed=number)
            q = fast(qkv, slots, *arguments_of(caches, number))
            assert torch.equal(q, layer(qkv, slots, *arguments_of(expected, number)))
    assert torch.equal(caches, expected)
    assert sum(each.any() for each in caches) == LAYERS


@pytest.mark.filterwarnings("ignore:`torch.jit.script.*` is deprecated")
@pytest.mark.parametrize(
    ("view", "backend", "dynamic", "mode"),
    [
        ("unbound", "aot_eager", True, torch.no_grad),
        ("unbound", "inductor", True, torch.no_grad),
        ("sliced", "inductor", None, torch.inference_mode),
        ("swapped", "aot_eager", None, torch.no_grad),
        ("reinterpreted", "aot_eager", True, torch.inference_mode),
    ],
)
def test_views_taken_inside_are_written(view, backend, dynamic, mode):
    shape, take = VIEWS[view]

    def layer(qkv, slots, kv):
        return write(qkv, slots, *take(kv))

    torch.compiler.reset()
    fast = torch.compile(layer, backend=backend, dynamic=dynamic, fullgraph=True)
    with mode():
        dtype = torch.int64 if view == "reinterpreted" else torch.float32
        caches = torch.zeros(LAYERS, *shape, dtype=dtype)
        assert_every_layer_is_written(fast, layer, caches, lambda caches, at: [caches[at]])


@pytest.mark.filterwarnings("ignore:`torch.jit.script.*` is deprecated")
@pytest.mark.parametrize(
    ("backend", "with_gaps"), [("aot_eager", False), ("aot_eager", True), ("inductor", False)]
)
def test_a_cache_that_the_graph_has_changed_already_is_written_in_its_place(backend, with_gaps):
    def layer(qkv, slots, kv):
        k_cache, v_cache = kv.unbind(0)
        kv[:, 2] = kv[:, 0] + 1  # As an engine copies a block.
        return write(qkv, slots, k_cache, v_cache)

    torch.compiler.reset()
    fast, slots = torch.compile(layer, backend=backend, fullgraph=True), torch.tensor([7, 0, 2])
    caches, expected = torch.zeros(2, 2, 2, 3, 4, 2, 64)
    for run, layers in ((fast, caches), (layer, expected)):
        run(random(3, 8 * 64), slots, layers[:, 1] if with_gaps else layers[1])
    assert torch.equal(caches, expected)


def test_a_layer_that_indexes_the_cache_inside_needs_one_graph():
    def layer(qkv, slots, caches, number):
        return write(qkv, slots, *caches.select(0, number).unbind())

    fast, graphs = compiled(layer, dynamic=True)
    # The compiler would make a graph of their own for 0, 1 and a number that equals a size.
    caches = torch.zeros(11, 2, 3, 4, 2, 64)
    assert_every_layer_is_written(fast, layer, caches, lambda caches, at: [caches, 7 + at])
    assert len(graphs) == 1


def test_caches_that_lie_apart_are_written_when_taken_outside():
    caches = torch.zeros(LAYERS, 2, 3, 4, 2, 64)
    assert_every_layer_is_written(compiled(write)[0], write, caches, lambda caches, at: caches[at])


def test_interleaved_caches_taken_outside_reach_the_layers_that_plain_indexing_does():
    """torch joins such arguments at the place where it first saw them. The manual warns of it."""

    def by_indexing(qkv, slots, k_cache, v_cache):
        k_cache[slots // 4, slots % 4] = v_cache[slots // 4, slots % 4] = qkv[0, 0]

    def layers_written(layer):
        fast, caches = compiled(layer)[0], torch.zeros(LAYERS, 3, 4, 2, 128)
        for kv in caches:
            fast(random(2, 8 * 64), torch.tensor([7, 2]), kv[..., 64:], kv[..., :64])
        return [bool(kv.any()) for kv in caches]

    assert layers_written(write) == layers_written(by_indexing)


@pytest.mark.filterwarnings("ignore:`torch.jit.script.*` is deprecated")
def test_inductor_writes_views_in_place_with_one_call():
    def layer(qkv, slots, kv):
        return write(qkv, slots, *kv.transpose(1, 2).split(64, -1))

    torch.compiler.reset()
    kv, arguments = torch.zeros(3, 2, 4, 128), (random(2, 8 * 64), torch.tensor([7, 2]))
    _, (code,) = run_and_get_code(torch.compile(layer, fullgraph=True), *arguments, kv)
    assert code.count("= torch.ops.numbarope.") == 1
    assert "cpp_fused" not in code  # A copy of the cache would be such a kernel.
    assert kv.any()
