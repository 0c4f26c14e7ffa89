"""Time transformers models with and without `numbarope.torch.patch`, for prefill and decode.

By default it times SmolLM2, and a narrow Qwen3 with random weights, in which the cost of a call
shows most. Each round runs a model patched and plain, and their order swaps each time, so that
drift and the place of the weights in memory count the same on both sides.
"""

import argparse
import platform
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers

import numbarope
from numbarope.torch import patch

MODELS = ["narrow-qwen3", "HuggingFaceTB/SmolLM2-135M-Instruct"]
NARROW_QWEN3 = dict(
    vocab_size=1000,
    hidden_size=256,
    intermediate_size=768,
    num_hidden_layers=8,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--model", default=MODELS, nargs="+", help="names or folders")
    add("--dtype", default="float32", choices=["float32", "bfloat16", "float16"], help="of weights")
    add("--device", default="cpu", type=torch.device, help="cpu or cuda")
    add("--tokens", default=512, type=at_least(1), help="the prompt's length")
    add("--steps", default=32, type=at_least(1), help="tokens to decode after it")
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


@torch.inference_mode()
def run(model: Any, ids: torch.Tensor, prompt_length: int) -> tuple[float, float]:
    """Seconds for the prompt, and for each later token. The tokens are fixed, not sampled."""
    start = now(ids.device)
    cache = model(ids[:, :prompt_length], logits_to_keep=1).cache
    prefilled = now(ids.device)
    later = torch.split(ids[:, prompt_length:], 1, dim=1)
    for token in later:
        model(token, cache=cache)
    return prefilled - start, (now(ids.device) - prefilled) / len(later)


def run_patched(model: Any, ids: torch.Tensor, prompt_length: int) -> tuple[float, float]:
    handle = patch(model)
    seconds = run(model, ids, prompt_length)
    handle.undo()
    return seconds


def report(phase: str, plain: list[float], patched: list[float]) -> None:
    ratios = [after / before for before, after in zip(plain, patched, strict=True)]
    low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
    print(
        f"  {phase}: plain {1e3 * statistics.median(plain):.2f} ms, "
        f"patched {1e3 * statistics.median(patched):.2f} ms, "
        f"which is {median:.3f} of plain (quartiles {low:.3f} to {high:.3f})"
    )


def load(name: str, dtype: str) -> Any:
    if name != "narrow-qwen3":
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    config = transformers.Qwen3Config(**NARROW_QWEN3)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def compare(name: str, options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = load(name, options.dtype).to(options.device)
    length, vocabulary = options.tokens + options.steps, model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (1, length), device=options.device)

    times: dict[Callable[..., Any], list[tuple[float, float]]] = {run: [], run_patched: []}
    for number in range(1 + options.rounds):
        for side in (run, run_patched) if number % 2 else (run_patched, run):
            times[side].append(side(model, ids, options.tokens))

    print(name)
    for index, phase in enumerate((f"Prefill of {options.tokens} tokens", "Decode, per token")):
        report(phase, *([seconds[index] for seconds in rounds[1:]] for rounds in times.values()))


def main() -> None:
    options = parse_arguments()
    torch.set_num_threads(options.threads)
    numbarope.set_num_threads(options.threads)
    on_gpu = options.device.type == "cuda"
    place = torch.cuda.get_device_name(options.device) if on_gpu else platform.machine()
    print(f"{options.dtype}, {place}, {options.threads} CPU threads")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"Medians of {options.rounds} rounds, after one to warm up")
    for name in options.model:
        compare(name, options)


if __name__ == "__main__":
    main()
