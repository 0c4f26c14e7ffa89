"""The GPU branch of the vLLM peer, with a model of the one kernel that it calls."""

import runpy
import sys
from unittest import mock

import torch

from numbarope._bounds.arrays import to_torch
from numbarope_cli.bench import peers
from numbarope_cli.bench.formulas import cache_write
from numbarope_cli.bench.inputs import for_peers, make_inputs
from numbarope_cli.bench.workloads import CACHE_OP, Model, Workload


def reshape_and_cache_flash(k, v, k_cache, v_cache, slots, kv_cache_dtype, k_scale, v_scale):
    assert (kv_cache_dtype, k_scale.dtype, slots.dtype) == ("auto", torch.float32, torch.int64)
    for rows, cache in ((k, k_cache), (v, v_cache)):
        _, block_size, _, _ = cache.shape
        cache[slots // block_size, slots % block_size] = rows


def test_one_kernel_stores_k_and_v(monkeypatch):
    for name in ("vllm", "vllm._custom_ops", "vllm.platforms"):
        monkeypatch.setitem(sys.modules, name, mock.Mock())
    kernel = mock.Mock(default=mock.Mock(side_effect=reshape_and_cache_flash))
    monkeypatch.setattr(torch.ops._C_cache_ops, "reshape_and_cache_flash", kernel, raising=False)
    with_vllm = runpy.run_path(f"{peers.__path__[0]}/vllm_peer.py")["_cache_write"]

    workload = Workload(CACHE_OP, "float32", 37, model=Model(width=128, heads=3, kv_heads=2))
    outcomes = []
    for build in (with_vllm, cache_write):
        inputs = for_peers(workload, make_inputs(workload)).map(to_torch)
        q = build(workload, inputs, lambda q, k: (q + 1, k * 2))(*inputs.operands(workload))
        outcomes.append((q, *inputs.caches))
    assert kernel.default.call_count == 1
    assert all(map(torch.equal, *outcomes))
