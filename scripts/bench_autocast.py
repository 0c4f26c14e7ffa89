"""Time Q and K's norm and rotation under autocast with float32 weights, and count what they save.

It runs them forward and backward inside one attention of Qwen3-0.6B's sizes, plain and patched, and
beside that the fused op called by hand. The projections and attention itself are left out.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.models.qwen3 import modeling_qwen3 as qwen3

import numbarope
from numbarope.torch import patch

SIZE, Q_HEADS, KV_HEADS = 128, 16, 8
Step = Callable[[], tuple[torch.Tensor, ...]]


class Projected(torch.nn.Module):
    """Stands in for a projection, and gives what it would under autocast."""

    def __init__(self, tokens: int, heads: int) -> None:
        super().__init__()
        self.in_features, self.out_features = 8, heads * SIZE
        self.result = torch.randn(1, tokens, heads * SIZE, dtype=torch.bfloat16)

    def forward(self, _: torch.Tensor) -> torch.Tensor:
        return self.result.detach().requires_grad_()


class Rotated(Exception):
    """Carries Q and K out of an attention."""


def stop_at_attention(_: Any, q: torch.Tensor, k: torch.Tensor, *rest: Any, **options: Any) -> None:
    raise Rotated(q.bfloat16(), k.bfloat16())  # Autocast casts them as they enter attention.


def steps(tokens: int) -> dict[str, Step]:
    transformers.AttentionInterface.register("stop", stop_at_attention)
    config = transformers.Qwen3Config(
        hidden_size=8,
        head_dim=SIZE,
        num_attention_heads=Q_HEADS,
        num_key_value_heads=KV_HEADS,
        attn_implementation="stop",
    )
    embedding, hidden = qwen3.Qwen3RotaryEmbedding(config), torch.zeros(1, tokens, 8)
    cos, sin = embedding(hidden, torch.arange(tokens)[None])
    plain, patched = (qwen3.Qwen3Attention(config, 0) for _ in range(2))
    for attention in (plain, patched):
        attention.q_proj = Projected(tokens, Q_HEADS)
        attention.k_proj = attention.v_proj = Projected(tokens, KV_HEADS)
    patch(torch.nn.ModuleList([embedding, patched]))

    def inside(attention: Any) -> tuple[torch.Tensor, ...]:
        try:
            attention(hidden, (cos, sin), None)
        except Rotated as rotated:
            return rotated.args
        raise AssertionError("The attention was not reached.")

    def by_hand() -> tuple[torch.Tensor, ...]:
        q, k = (x(hidden).view(1, tokens, -1, SIZE) for x in (plain.q_proj, plain.k_proj))
        weights = plain.q_norm.weight, plain.k_norm.weight
        rotary = numbarope.Rotary.from_tables(cos[..., :64], sin[..., :64], dim=SIZE)
        heads = numbarope.rms_norm_rope_qk(q, k, *weights, rotary, layout="bshd")
        return tuple(x.transpose(1, 2) for x in heads)

    return {"plain": lambda: inside(plain), "patched": lambda: inside(patched), "by hand": by_hand}


def saved_bytes(step: Step) -> int:
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autocast("cpu"), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        step()
    return sum(sizes.values())


def seconds(step: Step) -> float:
    start = time.perf_counter()
    with torch.autocast("cpu"):
        heads = step()
    torch.autograd.backward(heads, [x.detach() for x in heads])
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    ways = steps(options.tokens)
    rounds = [[seconds(step) for step in ways.values()] for _ in range(1 + options.rounds)]
    print(f"{options.tokens} tokens, {torch.get_num_threads()} CPU threads")
    for (name, step), times in zip(ways.items(), zip(*rounds[1:], strict=True), strict=True):
        median, saved = statistics.median(times), saved_bytes(step)
        print(f"{name}: {1e3 * median:.1f} ms, {saved / 2**20:.2f} MiB saved for backward")


if __name__ == "__main__":
    main()
