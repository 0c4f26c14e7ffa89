"""Compare transformers models with and without `numbarope.torch.patch`.

The default mode times prefill and decode. `--mode training` times a whole step, which is the
forward pass, the backward pass and AdamW. It also measures the activations that are saved for the
backward pass, and `--mode memory` only measures those.

By default it runs SmolLM2, and a narrow Qwen3 with random weights, in which the cost of a call
shows most. Each round runs a model patched and plain, and their order swaps each time, so that
drift and the place of the weights in memory count the same on both sides.
"""

import argparse
import functools
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import transformers

import numbarope
from numbarope.torch import patch
from numbarope_cli.bench.saved import saved_bytes

T = TypeVar("T")
Figures = dict[str, float]

MODELS = ["narrow-qwen3", "HuggingFaceTB/SmolLM2-135M-Instruct"]
SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
RANDOM_MODELS = {
    "narrow-qwen3": ("qwen3", (8, 256, 768, 4, 2, 64)),
    "qwen3-0.6b-layer": ("qwen3", (1, 1024, 3072, 16, 8, 128)),
    "llama-3.2-1b-layer": ("llama", (1, 2048, 8192, 32, 8, 64)),
}
"""The family and `SIZES` of each model that is made with random weights and 1000 words."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=MODELS, nargs="+", help=f"names, folders or {', '.join(RANDOM_MODELS)}")
    add("--mode", default="inference", choices=["inference", "training", "memory"], help="above")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of weights")
    add("--autocast", action="store_true", help="run the forward pass under bfloat16 autocast")
    add("--device", default="cpu", type=torch.device, help="cpu or cuda")
    add("--tokens", default=512, type=at_least(1), help="the prompt's or the sequence's length")
    add("--steps", default=32, type=at_least(1), help="tokens to decode after the prompt")
    add("--rounds", default=12, type=at_least(2), help="pairs of plain and patched runs")
    add("--threads", default=torch.get_num_threads(), type=at_least(1), help="on the CPU")
    return parser.parse_args()


def at_least(lowest: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < lowest:
            raise argparse.ArgumentTypeError(f"expected {lowest} or more")
        return int(text)

    return count


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def precision(options: argparse.Namespace) -> torch.autocast:
    return torch.autocast(options.device.type, torch.bfloat16, enabled=options.autocast)


@torch.inference_mode()
def time_inference(model: Any, ids: torch.Tensor, options: argparse.Namespace) -> Figures:
    """Seconds for the prompt, and for each later token. The tokens are fixed, not sampled."""
    with precision(options):
        start = now(ids.device)
        cache = model(ids[:, : options.tokens], logits_to_keep=1).cache
        prefilled = now(ids.device)
        for token in torch.split(ids[:, options.tokens :], 1, dim=1):
            model(token, cache=cache)
        decoded = now(ids.device)
    return {
        f"Prefill of {options.tokens} tokens": prefilled - start,
        "Decode, per token": (decoded - prefilled) / options.steps,
    }


def loss_of(model: Any, ids: torch.Tensor, options: argparse.Namespace) -> Any:
    with precision(options):
        return model(ids, labels=ids, use_cache=False).loss


def time_training(
    model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor, options: argparse.Namespace
) -> Figures:
    start = now(ids.device)
    loss_of(model, ids, options).backward()
    optimizer.step()
    optimizer.zero_grad()
    return {f"Training step of {options.tokens} tokens": now(ids.device) - start}


def measure_memory(model: Any, ids: torch.Tensor, options: argparse.Namespace) -> Figures:
    """Bytes saved by the whole model with its loss, and by its first layer alone."""
    layer, calls = model.get_decoder().layers[0], []
    hook = layer.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    whole = saved_bytes(lambda: loss_of(model, ids, options))
    hook.remove()
    (hidden, *others), keywords = calls[0]

    def run_layer() -> None:
        with precision(options):
            layer(hidden.clone(), *others, **keywords)

    return {"the whole model": whole, "one layer": saved_bytes(run_layer)}


def patched(model: Any, measure: Callable[[], T]) -> T:
    handle = patch(model)
    figures = measure()
    handle.undo()
    return figures


def compare_times(model: Any, measure: Callable[[], Figures], rounds: int) -> None:
    sides = measure, functools.partial(patched, model, measure)
    times: tuple[list[Figures], list[Figures]] = [], []
    for number in range(1 + rounds):
        for side in (0, 1) if number % 2 else (1, 0):
            times[side].append(sides[side]())
    for phase in times[0][0]:
        plain, ours = ([figures[phase] for figures in side[1:]] for side in times)
        ratios = [after / before for before, after in zip(plain, ours, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        print(
            f"  {phase}: plain {1e3 * statistics.median(plain):.2f} ms, "
            f"patched {1e3 * statistics.median(ours):.2f} ms, "
            f"which is {median:.3f} of plain (quartiles {low:.3f} to {high:.3f})"
        )


def compare_memory(model: Any, measure: Callable[[], Figures]) -> None:
    plain, ours = measure(), patched(model, measure)
    for part in plain:
        print(
            f"  Saved for backward by {part}: plain {plain[part] / 2**20:.1f} MiB, "
            f"patched {ours[part] / 2**20:.1f} MiB, "
            f"which is {ours[part] / plain[part]:.3f} of plain"
        )


def load(name: str, dtype: str) -> Any:
    if name not in RANDOM_MODELS:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    family, sizes = RANDOM_MODELS[name]
    named = dict(zip(SIZES, sizes, strict=True))
    config = transformers.AutoConfig.for_model(family, vocab_size=1000, **named)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def compare(name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    trains = options.mode != "inference"
    model = load(name, options.dtype).to(options.device).train(trains)
    length = options.tokens if trains else options.tokens + options.steps
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (1, length), device=options.device)

    print(name)
    if options.mode == "inference":
        compare_times(model, lambda: time_inference(model, ids, options), options.rounds)
    if options.mode == "training":
        # A rate of 0 does all the work, and every round starts from the same weights.
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)
        compare_times(model, lambda: time_training(model, optimizer, ids, options), options.rounds)
    if trains:
        compare_memory(model, lambda: measure_memory(model, ids, options))


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    numbarope.set_num_threads(options.threads)
    on_gpu = options.device.type == "cuda"
    place = torch.cuda.get_device_name(options.device) if on_gpu else platform.machine()
    dtype = options.dtype + " under bfloat16 autocast" * options.autocast
    print(f"{dtype}, {place}, {options.threads} CPU threads")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    if options.mode != "memory":
        print(f"Medians of {options.rounds} rounds, after one to warm up")
    for name in options.model:
        compare(name, options)


if __name__ == "__main__":
    main()
