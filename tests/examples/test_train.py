"""examples/train.py and scripts/bench_model.py, run as a user runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

ROOT = Path(__file__).parents[2]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
pytestmark = pytest.mark.slow


def output_of(*arguments):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {"GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    finished = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """The example's command for a tiny Qwen3 whose tokens are bytes."""
    folder = tmp_path_factory.mktemp("qwen3")
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=2, head_dim=64)
    config = Qwen3Config(vocab_size=256, num_attention_heads=4, num_key_value_heads=2, **sizes)
    Qwen3ForCausalLM(config).save_pretrained(folder)
    options = ["--model", folder, "--steps", 6, "--learning-rate", 0.01]
    return [ROOT / "examples" / "train.py", ROOT / "README.md", *options]


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.fixture(scope="module")
def unpatched_losses(train):
    found = losses(output_of(*train, "--no-patch"))
    assert found[-1] < found[0] - 1
    return found


@pytest.mark.parametrize(
    ("launcher", "options"),
    [([], []), ([*TORCHRUN, "--nproc-per-node", 4], ["--tensor-parallel", 2])],
    ids=["alone", "FSDP2 and tensor parallelism"],
)
def test_a_patched_model_learns_as_the_plain_one_does(train, unpatched_losses, launcher, options):
    output = output_of(*launcher, *train, *options)
    assert "rms_norm" in output
    assert losses(output) == pytest.approx(unpatched_losses, abs=1e-4)


def test_the_benchmark_times_a_training_step_and_finds_less_saved_when_patched():
    options = ["--model", "narrow-qwen3", "--mode", "training", "--tokens", 32, "--rounds", 2]
    output = output_of(ROOT / "scripts" / "bench_model.py", *options)
    assert "Training step of 32 tokens: plain" in output
    whole, layer = map(float, re.findall(r"MiB, which is (\S+) of plain", output))
    assert max(whole, layer) < 1
