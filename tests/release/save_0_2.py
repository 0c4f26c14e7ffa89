"""Made the files in `saved/0.2.0`, with numbarope 0.2.0 and `tests` on the path.

They stand for what users have on their disks, so never make them again with later code.
Each holds an object, its inputs, and the results that the release gave.
"""

import pickle
from pathlib import Path

import numpy as np
import torch

import numbarope as nr
from release import save_0_1
from support.patching import count_custom_ops
from support.tiny_models import tiny

SAVED = Path(__file__).parent / "saved" / "0.2.0"
WIDTH = save_0_1.WIDTH
FAMILIES = {
    "llama": {},
    "qwen3": {},  # Q's and K's norms are fused with the rotation.
    "gemma4_text": {},  # Q and K are rotated apart, and V's norm has no weight.
    "olmo2": {},  # The norm comes before the split into heads.
    "glm4": {},  # Pairs are interleaved, and tables are not.
    "deepseek_v3": dict(q_lora_rank=16, kv_lora_rank=16, moe_intermediate_size=4),
    "llama4_text": dict(intermediate_size_mlp=8),  # The table is complex.
    "mamba2": dict(head_dim=16),  # The norm is gated, in groups.
}


def save_rotaries():
    axial = {"axial": nr.Rotary.axial((16, 24, 24), base=100.0)}
    save_0_1.save_rotaries(save_0_1.rotaries() | axial, SAVED)


def save_functions():
    modules = {"numbarope": nr, "numbarope.reference": nr.reference}
    modules |= {"numbarope.testing": nr.testing, "numbarope.torch": nr.torch}
    saved = {
        (module_name, name): pickle.dumps(getattr(module, name))
        for module_name, module in modules.items()
        for name in module.__all__
        if callable(getattr(module, name))
    }
    (SAVED / "functions.pickle").write_bytes(pickle.dumps(saved))


def save_diagnosis():
    x = np.random.default_rng(0).standard_normal((24, 2, WIDTH), np.float32)
    y = nr.rope(x, nr.Rotary(32, base=500.0, interleaved=True), layout="shd", offset=3)
    found = nr.testing.diagnose(x, y)
    saved = dict(diagnosis=pickle.dumps(found), fields=found.to_dict())
    (SAVED / "diagnosis.pickle").write_bytes(pickle.dumps(saved))


def save_model(name, model, inputs):
    patch = nr.torch.patch(model)
    with torch.no_grad():
        result = model(inputs)
    saved = dict(model=model, patch=patch, ids=inputs, logits=getattr(result, "logits", result))
    torch.save(saved | dict(calls=count_custom_ops(model, inputs)), SAVED / f"{name}.pt")


def save_models():
    sizes = dict(vocab_size=12, hidden_size=16, intermediate_size=8)
    for family, settings in FAMILIES.items():
        model = tiny(family, **sizes, **settings)
        save_model(family, model, torch.randint(3, 12, (2, 5)))
    norms = torch.nn.Sequential(torch.nn.RMSNorm(WIDTH, 0.1), nr.torch.RMSNorm(WIDTH, 0.2))
    save_model("torch_norms", norms, torch.randn(3, WIDTH))


class EveryOp(torch.nn.Module):
    """Each key of `CALLS`, with no option at its default."""

    def forward(self, q, k, weight, cos, sin, positions, qkv, k_cache, v_cache, slots):
        norm = dict(eps=0.1, weight_offset=1.0, round_before_weight=True)
        computed = nr.Rotary(WIDTH, base=500.0)
        tables = nr.Rotary.from_tables(cos, sin, dim=WIDTH)
        axial = nr.Rotary.axial((16, 16))
        place = dict(layout="shd", out_layout="hsd")
        forward = (
            nr.rms_norm(q, torch.stack((weight, -weight)), **norm),
            *nr.add_rms_norm(q, q.flip(0), weight, **norm),
            nr.gated_rms_norm(q, q.flip(1), weight, gate_first=True, **norm),
            nr.rope(q, computed, **place, offset=7, inverse=True),
            nr.rope(q, axial, **place, positions=torch.stack((positions, slots + 1))),
            *nr.rope_qk(q, k, tables, **place, offset=positions[1:2]),
            nr.rms_norm_rope(q, weight, tables, **place, positions=positions, **norm),
            *nr.rms_norm_rope_qk(q, k, weight, None, computed, **place, offset=3, **norm),
            nr.transpose_heads(q, **place),
        )
        q, k, weight = q.detach(), k.detach(), weight.detach()
        cached = dict(positions=positions, norm=True, q_weight=weight, k_weight=-weight, **norm)
        cached |= dict(v_norm=True, v_weight=weight, k_scale=0.5, v_scale=weight[:1].abs())
        record, (form, angles) = nr._torch.spelling.record, computed._call
        rows = (q, q.flip(0), weight, q.flip(1), None, 0.1, 1.0)
        heads = (q, k, weight, weight, q.flip(0), k.flip(0), 0.1, 1.0, None, 3, *angles)
        fused = ("rms_norm_rope_qk", form, "shd", None, False, True)
        return forward, (
            *nr.rms_norm_quant(q, weight, dtype="int8", group_size=32, **norm),
            *nr.add_rms_norm_quant(q, -q.flip(0), weight, dtype="int8", scale=0.05, **norm)[::2],
            nr.qkv_rope_to_cache(qkv, k_cache, v_cache, slots, computed, **cached),
            nr.qkv_rope_to_cache((q, k, -k), k_cache, v_cache, slots - 1, tables, **cached),
            *record(("rows_backward", ("gated_rms_norm", True, True), True), rows),
            *record(("heads_backward", fused, True), heads),
        )


if __name__ == "__main__":
    assert nr.__version__ == "0.2.0"
    save_rotaries()
    save_functions()
    save_diagnosis()
    save_models()
    save_0_1.save_program(EveryOp(), SAVED)
