import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3Config, Qwen3ForCausalLM

SCRIPT = Path(__file__).parents[2] / "examples" / "generate.py"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS = 20


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(SCRIPT))


@pytest.fixture(scope="module")
def smollm2(example):
    return example["find_checkpoint"](SMOLLM2)


def assert_logits_match(example, folder, prompt):
    model = example["Model"](folder, len(prompt) + STEPS)
    tokens, logits = list(prompt), [model.forward(prompt)]
    for _ in range(STEPS):
        tokens.append(int(logits[-1][-1].argmax()))
        logits.append(model.forward(tokens[-1:]))
    del model

    theirs = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = theirs(torch.tensor([tokens])).logits[0].numpy()
    assert expected.std() > 1  # Flat logits would pass whatever the example did.
    assert logits[0].dtype == np.float32
    np.testing.assert_allclose(np.concatenate(logits), expected, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_smollm2_logits_match_transformers(example, smollm2):
    prompt = AutoTokenizer.from_pretrained(smollm2).encode("Rotary position embeddings work by")
    assert_logits_match(example, smollm2, prompt)


PROSE = (
    "The ferry left an hour late, because fog had settled over the harbour and the pilot would not "
    "move until he could see the second buoy. Most of the passengers stayed below with their "
    "coffee. A few stood at the rail and watched the cranes fade, one after another, until only "
    "the sound of the engines told them that they were moving. By noon the sun had burned through, "
    "and the island lay ahead, low and green, with a white church at one end and a row of sheds at "
    "the other. Nobody was waiting on the pier except a dog, which seemed to know the timetable."
)


@pytest.mark.slow
def test_float8_cache_changes_smollm2_as_the_docs_say(example, smollm2):
    prompt = AutoTokenizer.from_pretrained(smollm2).encode(PROSE)
    model = example["Model"](smollm2, len(prompt))
    exact = model.forward(prompt)
    for dtype, documented in {"float8_e4m3fn": 0.21, "float8_e5m2": 0.43}.items():
        model.caches, model.past = np.zeros_like(model.caches, dtype), 0
        logits = model.forward(prompt)
        change, same = np.abs(logits - exact), logits.argmax(-1) == exact.argmax(-1)
        print(f"{dtype}: mean {change.mean():.3f}, largest {change.max():.2f}, ", end="")
        print(f"same token at {same.sum()} of {len(same)}; the logits' spread is {exact.std():.1f}")
        assert change.mean() == pytest.approx(documented, rel=0.25)


def test_random_qwen3_logits_match_transformers(example, tmp_path):
    torch.manual_seed(0)
    config = Qwen3Config(
        vocab_size=300,
        hidden_size=128,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        rms_norm_eps=1e-3,
        initializer_range=0.2,
        max_position_embeddings=64,
        rope_parameters={
            "rope_type": "yarn",
            "factor": 4.0,
            "original_max_position_embeddings": 16,
        },
    )
    model = Qwen3ForCausalLM(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            weight.data.uniform_(0.5, 1.5)
    model.save_pretrained(tmp_path, max_shard_size="400KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_logits_match(example, tmp_path, list(range(5, 290, 15)))


def test_checkpoint_in_shards_is_downloaded_whole(example, tmp_path, monkeypatch):
    hub, cache = tmp_path / "hub", tmp_path / "cache"
    shards = {"a": "model-1-of-2.safetensors", "b": "model-2-of-2.safetensors"}
    needed = {"config.json", "tokenizer.json", "model.safetensors.index.json", *shards.values()}
    hub.mkdir()
    cache.mkdir()
    for name in (*needed, "pytorch_model.bin"):
        (hub / name).write_text(json.dumps({"weight_map": shards}))

    def download(model, name):
        if not (hub / name).exists():
            raise EntryNotFoundError(name)
        return shutil.copy(hub / name, cache)

    monkeypatch.setitem(example["find_checkpoint"].__globals__, "hf_hub_download", download)
    assert {file.name for file in example["find_checkpoint"]("some/model").iterdir()} == needed


@pytest.mark.slow
def test_script_writes_text_without_torch(smollm2):
    script = (
        "import runpy, sys; sys.modules.update(torch=None, transformers=None);"
        f"runpy.run_path({str(SCRIPT)!r}, run_name='__main__')"
    )
    command = [sys.executable, "-c", script, "--model", smollm2, "--tokens", "3"]
    command += ["--cache", "float8_e4m3fn"]
    assert subprocess.check_output(command, text=True).startswith("The capital of France is Paris")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ('{"model_type": "gemma"}', "not gemma"),
        ('{"model_type": "llama", "attention_bias": true}', "attention_bias"),
        ('{"model_type": "llama", "hidden_act": "gelu"}', "not gelu"),
    ],
)
def test_model_that_would_run_wrongly_is_refused(example, tmp_path, config, message):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(ValueError, match=message):
        example["Model"](tmp_path, 8)
