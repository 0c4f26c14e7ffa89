"""Continue a prompt with a Llama or Qwen3 checkpoint, in NumPy and numbarope.

pip install ".[examples]"
python examples/generate.py "The capital of France is"
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy bfloat16 and float8)
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors.numpy import load_file
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

import numbarope as nr

Array = np.ndarray[Any, Any]
BLOCK_SIZE = 16  # Tokens in each block of the paged cache.
CACHE_DTYPES = ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]


class Layer(NamedTuple):
    attention_norm: Array
    qkv: Array
    q_norm: Array | None  # Qwen3 has these two, and Llama does not.
    k_norm: Array | None
    output: Array
    mlp_norm: Array
    gate_up: Array
    down: Array


class Model:
    """A checkpoint in float32, with a cache for one sequence of up to `length` tokens."""

    def __init__(self, folder: Path, length: int, cache_dtype: str = "float32") -> None:
        self.rotary = nr.Rotary.from_config(folder, seq_len=length)
        self.config = json.loads((folder / "config.json").read_bytes())
        check_supported(self.config)
        self.eps = self.config.get("rms_norm_eps", 1e-6)

        weights = load_weights(folder)
        self.embedding = weights["model.embed_tokens.weight"]
        self.layers = [take_layer(weights, n) for n in range(self.config["num_hidden_layers"])]
        self.final_norm = weights["model.norm.weight"]
        self.unembedding = weights.get("lm_head.weight", self.embedding)

        kv_heads = self.config.get("num_key_value_heads") or self.config["num_attention_heads"]
        shape = (-(-length // BLOCK_SIZE), BLOCK_SIZE, kv_heads, self.rotary.dim)
        self.caches = np.zeros((len(self.layers), 2, *shape), cache_dtype)
        self.past = 0

    def forward(self, tokens: Sequence[int]) -> Array:
        """Append `tokens` to the sequence, and return the logits that follow each."""
        positions = np.arange(self.past, self.past + len(tokens))
        slots = positions  # One sequence owns every block, in order.
        self.past += len(tokens)

        x = self.embedding[list(tokens)]
        residual = np.zeros_like(x)
        for layer, (k_cache, v_cache) in zip(self.layers, self.caches, strict=True):
            nr.add_rms_norm(x, residual, layer.attention_norm, eps=self.eps, out=(x, residual))
            q = nr.qkv_rope_to_cache(
                x @ layer.qkv.T,
                k_cache,
                v_cache,
                slots,
                self.rotary,
                positions=positions,
                norm=layer.q_norm is not None,
                q_weight=layer.q_norm,
                k_weight=layer.k_norm,
                eps=self.eps,
            )
            x = attend(q, k_cache, v_cache, positions) @ layer.output.T

            nr.add_rms_norm(x, residual, layer.mlp_norm, eps=self.eps, out=(x, residual))
            gate, up = np.split(x @ layer.gate_up.T, 2, axis=-1)
            x = (silu(gate) * up) @ layer.down.T
        nr.add_rms_norm(x, residual, self.final_norm, eps=self.eps, out=(x, residual))
        logits: Array = x @ self.unembedding.T
        return logits


def attend(q: Array, k_cache: Array, v_cache: Array, positions: Array) -> Array:
    """Causal attention, in which each group of query heads shares one K and V head."""
    tokens, _, head_dim = q.shape
    kv_heads, length = k_cache.shape[2], positions[-1] + 1
    k, v = (
        cache.reshape(-1, kv_heads, head_dim)[:length].astype(np.float32, copy=False).swapaxes(0, 1)
        for cache in (k_cache, v_cache)
    )
    q = q.reshape(tokens, kv_heads, -1, head_dim).transpose(2, 1, 0, 3)

    scores = q @ k.mT * head_dim**-0.5  # (group, kv_heads, tokens, length)
    scores = np.where(np.arange(length) <= positions[:, None], scores, -np.inf)
    shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
    mixed: Array = shares / shares.sum(axis=-1, keepdims=True) @ v
    return mixed.transpose(2, 1, 0, 3).reshape(tokens, -1)


def silu(x: Array) -> Array:
    result: Array = x * (0.5 + 0.5 * np.tanh(0.5 * x))  # Unlike exp(-x), tanh cannot overflow.
    return result


def generate(model: Model, prompt: Sequence[int], count: int) -> Iterator[int]:
    """Yield the likeliest next token, `count` times or until the text ends."""
    ends = np.atleast_1d(model.config.get("eos_token_id"))
    tokens = prompt
    for _ in range(count):
        token = int(model.forward(tokens)[-1].argmax())
        if token in ends:
            return
        yield token
        tokens = [token]


def check_supported(config: dict[str, Any]) -> None:
    if config["model_type"] not in ("llama", "qwen3"):
        raise ValueError(f"this example runs llama and qwen3, not {config['model_type']}")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config"):
        if config.get(key):
            raise ValueError(f"this example does not run models that set {key}")
    if config.get("hidden_act", "silu") != "silu":
        raise ValueError(f"this example runs silu models, not {config['hidden_act']}")


def load_weights(folder: Path) -> dict[str, Array]:
    files = sorted(folder.glob("model*.safetensors"))
    if not files:
        raise FileNotFoundError(f"{folder} holds no model.safetensors")
    return {name: w.astype(np.float32) for file in files for name, w in load_file(file).items()}


def take_layer(weights: dict[str, Array], number: int) -> Layer:
    def take(*names: str) -> Array:
        return np.concatenate([weights.pop(f"model.layers.{number}.{n}.weight") for n in names])

    return Layer(
        attention_norm=take("input_layernorm"),
        qkv=take("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        q_norm=weights.get(f"model.layers.{number}.self_attn.q_norm.weight"),
        k_norm=weights.get(f"model.layers.{number}.self_attn.k_norm.weight"),
        output=take("self_attn.o_proj"),
        mlp_norm=take("post_attention_layernorm"),
        gate_up=take("mlp.gate_proj", "mlp.up_proj"),
        down=take("mlp.down_proj"),
    )


def find_checkpoint(model: str) -> Path:
    """Files are asked for by name, as transformers does: not every mirror can list them."""
    if Path(model).is_dir():
        return Path(model)

    def fetch(name: str) -> Path:
        return Path(hf_hub_download(model, name))

    folder = fetch("config.json").parent
    fetch("tokenizer.json")
    try:
        fetch("model.safetensors")
    except EntryNotFoundError:
        index = json.loads(fetch("model.safetensors.index.json").read_bytes())
        for shard in set(index["weight_map"].values()):
            fetch(shard)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description="Continue a prompt with a Llama or Qwen3 model.")
    parser.add_argument("prompt", nargs="?", default="The capital of France is")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-135M-Instruct",
        help="a folder, or a name on the Hugging Face Hub (default: %(default)s)",
    )
    parser.add_argument("--tokens", type=int, default=40, help="the most tokens to write")
    parser.add_argument("--cache", choices=CACHE_DTYPES, default="float32", help="its dtype")
    arguments = parser.parse_args()
    if not arguments.prompt or arguments.tokens < 1:
        parser.error("give a prompt that is not empty, and --tokens of 1 or more")

    try:
        folder = find_checkpoint(arguments.model)
        tokenizer = Tokenizer.from_str((folder / "tokenizer.json").read_text(encoding="utf-8"))
        prompt = tokenizer.encode(arguments.prompt).ids
        model = Model(folder, len(prompt) + arguments.tokens, arguments.cache)
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print(arguments.prompt, end="", flush=True)
    stream = DecodeStream(prompt)  # Holds back a character until all its tokens have come.
    for token in generate(model, prompt, arguments.tokens):
        print(stream.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
