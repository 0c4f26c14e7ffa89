"""Fine-tune a Llama or Qwen3 checkpoint on a text file, with numbarope's kernels patched in.

pip install ".[torch]" transformers
python examples/train.py README.md
torchrun --standalone --nproc-per-node 6 examples/train.py README.md --tensor-parallel 3

Under torchrun, each layer's heads and MLP are split among `--tensor-parallel` ranks, and FSDP2
shards the model across the groups of those. The losses are the same however it is run.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

from numbarope.torch import patch


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("text", type=Path, help="the file to train on")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    add("--steps", default=10, type=int)
    add("--batch", default=4, type=int, help="sequences in a step, on all ranks together")
    add("--tokens", default=64, type=int, help="in each sequence")
    add("--learning-rate", default=1e-4, type=float)
    add("--autocast", action="store_true", help="compute in bfloat16, with float32 weights")
    add("--tensor-parallel", default=1, type=int, help="ranks that share a layer's heads")
    add("--no-patch", action="store_true", help="leave the model as it is, to compare")
    return parser.parse_args()


def split_layer(layer: Any, mesh: DeviceMesh) -> None:
    plan: dict[str, ParallelStyle] = {
        "self_attn.[qkv]_proj": ColwiseParallel(),
        "self_attn.o_proj": RowwiseParallel(),
        "mlp.gate_proj": ColwiseParallel(),
        "mlp.up_proj": ColwiseParallel(),
        "mlp.down_proj": RowwiseParallel(),
    }
    if hasattr(layer.self_attn, "q_norm"):
        # A rank sees only its own heads, on axis 2, so these weights' gradients must be summed.
        plan["self_attn.[qk]_norm"] = SequenceParallel(sequence_dim=2, use_local_output=True)
    parallelize_module(layer, mesh, plan)


def distribute(model: Any, device: torch.device, options: argparse.Namespace) -> DeviceMesh:
    """Shard the model, and return the mesh of the ranks that share a batch with this one."""
    ranks, split = int(os.environ["WORLD_SIZE"]), options.tensor_parallel
    heads = model.config.num_key_value_heads
    if ranks % split or heads % split:
        raise SystemExit(f"--tensor-parallel must divide {ranks} ranks and {heads} heads of K.")
    if options.batch % (ranks // split):
        raise SystemExit(f"--batch must be a multiple of {ranks // split}.")
    mesh = init_device_mesh(device.type, (ranks // split, split), mesh_dim_names=("dp", "tp"))
    for layer in model.model.layers:
        if split > 1:
            split_layer(layer, mesh["tp"])
        fully_shard(layer, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    return mesh["dp"]


def sequences_of(options: argparse.Namespace) -> torch.Tensor:
    ids = AutoTokenizer.from_pretrained(options.model).encode(options.text.read_text("utf-8"))
    if len(ids) < options.tokens:
        raise SystemExit(f"{options.text} has {len(ids)} tokens, which is fewer than --tokens.")
    return torch.tensor(ids).unfold(0, options.tokens, 1)


def main() -> None:
    options = parse_arguments()
    if options.tensor_parallel > 1 and not dist.is_torchelastic_launched():
        raise SystemExit("--tensor-parallel needs torchrun.")
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    is_first = os.environ.get("RANK", "0") == "0"

    sequences = sequences_of(options)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model.to(device).train()
    handle = None if options.no_patch else patch(model)
    mesh = distribute(model, device, options) if dist.is_torchelastic_launched() else None
    if handle is not None and is_first:
        print(handle)

    # `foreach` can't take parameters that are on different meshes.
    optimizer = torch.optim.AdamW(model.parameters(), options.learning_rate, foreach=False)
    same_on_every_rank = torch.Generator().manual_seed(0)
    for step in range(1, options.steps + 1):
        picks = torch.randint(len(sequences), (options.batch,), generator=same_on_every_rank)
        if mesh is not None:
            picks = picks.chunk(mesh.size())[mesh.get_local_rank()]
        ids = sequences[picks].to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=options.autocast):
            loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        loss = loss.detach()
        if mesh is not None:
            loss /= mesh.size()
            dist.all_reduce(loss, group=mesh.get_group())
        if is_first:
            print(f"step {step}: loss {loss.item():.5f}", flush=True)

    if mesh is not None:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
