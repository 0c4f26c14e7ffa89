"""Made the files in `saved/0.1.0`, with numbarope 0.1.0 on the path.

They stand for what users have on their disks, so never make them again with later code.
Each holds an object, its inputs, and the results that the release gave.
"""

import pickle
from pathlib import Path

import numpy as np
import torch
import transformers

import numbarope as nr

SAVED = Path(__file__).parent / "saved" / "0.1.0"
WIDTH = 64


def rotaries():
    angles = np.arange(9)[:, None] * np.geomspace(1, 1e-3, WIDTH // 2)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    yarn = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
    dynamic = {"rope_type": "dynamic", "factor": 2}
    llama = {"model_type": "llama", "head_dim": WIDTH, "max_position_embeddings": 4096}
    return {
        "base": nr.Rotary(WIDTH, base=500.0),
        "partial": nr.Rotary(32, interleaved=True, start=-32),
        "sections": nr.Rotary(WIDTH, sections=(12, 10, 10), cycle_sections=True),
        "inv_freq": nr.Rotary.from_inv_freq(np.geomspace(1, 1e-2, WIDTH // 2), scale=1.25),
        "config": nr.Rotary.from_config(llama | {"rope_scaling": yarn}),
        "config_with_limit": nr.Rotary.from_config(llama | {"rope_scaling": dynamic}),
        "tables": nr.Rotary.from_tables(cos, sin, dim=WIDTH),
        "complex": nr.Rotary.from_complex(cos + 1j * sin),
    }


def save_rotaries(rotaries, folder):
    x = np.random.default_rng(0).standard_normal((3, 1, WIDTH), np.float32)
    names = "dim", "interleaved", "start", "sections", "cycle_sections", "scale", "max_positions"
    saved = {}
    for kind, rotary in rotaries.items():
        positions = np.array([[5, 0, 8], [1, 7, 2], [3, 3, 6]] if rotary.sections else [5, 0, 8])
        saved[kind] = {
            "rotary": pickle.dumps(rotary),
            "properties": {name: getattr(rotary, name) for name in names},
            "x": x,
            "positions": positions,
            "result": nr.rope(x, rotary, layout="shd", positions=positions),
        }
    (folder / "rotaries.pickle").write_bytes(pickle.dumps(saved))


def save_model(family, **settings):
    """With its `Patch`, which names classes of its own."""
    torch.manual_seed(0)
    sizes = dict(vocab_size=12, hidden_size=16, intermediate_size=8, num_hidden_layers=1)
    heads = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=WIDTH)
    config = transformers.AutoConfig.for_model(
        family, **sizes, **heads, **settings, rms_norm_eps=1e-3, initializer_range=0.3
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data += 0.3 * torch.randn_like(weight)
    patch = nr.torch.patch(model)
    ids = torch.randint(3, 12, (2, 5))
    with torch.no_grad():
        logits = model(ids).logits
    torch.save(dict(model=model, patch=patch, ids=ids, logits=logits), SAVED / f"{family}.pt")


def save_norm_module():
    torch.manual_seed(0)
    module, x = nr.torch.RMSNorm(WIDTH, eps=0.1), torch.randn(3, WIDTH)
    module.weight.data += torch.randn(WIDTH)
    torch.save(dict(module=module, x=x, result=module(x).detach()), SAVED / "norm_module.pt")


class EveryOp(torch.nn.Module):
    """Each custom op, with computed angles and with tables, and no option at its default."""

    def forward(self, q, k, weight, cos, sin, positions, qkv, k_cache, v_cache, slots):
        norm = dict(eps=0.1, weight_offset=1.0, round_before_weight=True)
        computed = nr.Rotary(WIDTH, base=500.0)
        tables = nr.Rotary.from_tables(cos, sin, dim=WIDTH)
        sections = nr.Rotary(32, interleaved=True, start=-32, sections=(8, 8))
        place = dict(layout="shd", out_layout="hsd")
        forward = (
            nr.rms_norm(q, weight, **norm),
            *nr.add_rms_norm(q, q.flip(0), weight, **norm),
            nr.rope(q, computed, **place, offset=7, inverse=True),
            nr.rope(q, sections, **place, positions=torch.stack((positions, slots + 1))),
            *nr.rope_qk(q, k, tables, **place, offset=positions[1:2]),
            nr.rms_norm_rope(q, weight, tables, **place, positions=positions, **norm),
            *nr.rms_norm_rope_qk(q, k, weight, None, computed, **place, offset=3, **norm),
            nr.transpose_heads(q, **place),
        )
        q, k, weight = q.detach(), k.detach(), weight.detach()
        cached = dict(positions=positions, norm=True, q_weight=weight, k_weight=-weight, **norm)
        settings = nr.torch._calls.flatten(nr.torch._calls.Turn(computed, "shd", None, None, 3))
        ops, rows = torch.ops.numbarope, (q.flip(0), q.flip(1), q, weight, True)
        heads = ([q.flip(0), k.flip(0)], [q, k], [weight, None], True)
        return forward, (
            nr.qkv_rope_to_cache(qkv, k_cache, v_cache, slots, computed, **cached),
            *ops.norm_rows_backward(*rows, *norm.values()),
            *ops.turn_heads_backward(*heads, *norm.values(), *settings),
        )


def save_program(module, folder):
    torch.manual_seed(0)
    angles = torch.randn(9, WIDTH // 2)
    leaves = torch.randn(3, 2, WIDTH), torch.randn(3, 1, WIDTH), torch.randn(WIDTH)
    caches = torch.zeros(2, 2, 1, WIDTH), torch.zeros(2, 2, 1, WIDTH)
    positions, slots = torch.tensor([5, 2, 8]), torch.tensor([3, -1, 0])
    qkv = torch.randn(3, 4 * WIDTH)
    inputs = (*leaves, angles.cos(), angles.sin(), positions, qkv, *caches, slots)
    program = torch.export.export(module, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds the paths of whoever saved it.
    torch.export.save(program, folder / "every_op.pt2")

    used = [x.clone() for x in inputs]
    leaves = [x.requires_grad_() for x in used[:3]]
    forward, others = program.module()(*used)
    gradients = torch.autograd.grad(forward, leaves, [y.detach().flip(-1) for y in forward])
    results = [y.detach() for y in (*forward, *others)]
    saved = dict(inputs=inputs, results=results, caches=used[7:9], gradients=gradients)
    torch.save(saved, folder / "every_op_values.pt")


if __name__ == "__main__":
    assert nr.__version__ == "0.1.0"
    save_rotaries(rotaries(), SAVED)
    save_model("llama")
    save_model("qwen3")
    save_model("gemma3_text", layer_types=["full_attention"])
    save_norm_module()
    save_program(EveryOp(), SAVED)
