import json
import os

import pytest

import numbarope as nr
from numbarope._core import disk_cache
from numbarope_cli import machine
from numbarope_cuda import compiler
from support.command import numbarope
from support.model_configs import LLAMA, SMALL


def test_reports_versions_threads_and_a_reason_for_each_missing_backend():
    report = numbarope("info", "--json").report
    assert report["versions"]["numbarope"] == nr.__version__
    assert report["threads"] == nr.get_num_threads()
    assert report["backends"]["cpu"] == {"available": True, "reason": None}
    cuda = report["backends"]["cuda"]
    assert cuda["available"] == (cuda["reason"] is None) == bool(report["gpus"])


def test_says_when_the_cache_is_unusable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBAROPE_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setenv("COLUMNS", "80")
    status, text, _ = numbarope("info")
    assert status == 0
    assert "unusable" in text
    assert max(map(len, text.splitlines())) <= 80


@pytest.mark.skipif(os.name != "posix", reason="It needs POSIX permissions.")
def test_says_why_cached_files_are_ignored(tmp_path, monkeypatch):
    numbarope("info")  # Whatever it loads is loaded from the usual cache.
    monkeypatch.setenv("NUMBAROPE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("COLUMNS", "200")
    for key in range(3):
        disk_cache.fetch(key, bytes)
    for path in list(tmp_path.iterdir())[:2]:
        path.chmod(0o660)
    text = numbarope("info").stdout
    assert "usable files: 1" in text
    assert "compiled again: 2. The group or other users may write" in text


def test_advises_a_missing_extra_once_and_does_not_miss_torch(monkeypatch):
    monkeypatch.setattr(compiler, "unavailable", lambda: "Install the extra.")
    monkeypatch.setattr(machine, "version_of", lambda module: None)
    monkeypatch.setenv("COLUMNS", "200")
    text = numbarope("info").stdout
    assert (text.count("Install the extra."), text.count("unavailable")) == (1, 2)
    assert "tensors" not in text


def test_config_shows_each_value_with_its_origin(tmp_path):
    config = {**LLAMA, "rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (layer,) = numbarope("info", "--config", tmp_path, "--json").report["config"]
    assert layer["values"]["rope_theta"] == {"value": 5e5, "origin": "rope_parameters.rope_theta"}
    assert layer["rotary"]["inv_freq"][1] == pytest.approx(5e5 ** (-2 / 64))
    assert "rope_parameters.rope_theta" in numbarope("info", "--config", tmp_path).stdout


def test_a_long_key_stays_whole_in_a_pipe(tmp_path):
    scaling = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA, "rope_scaling": scaling}))
    text = numbarope("info", "--config", tmp_path).stdout
    assert "rope_scaling.original_max_position_embeddings" in text


def test_config_lists_the_keys_that_were_not_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({**LLAMA, "[b]rope_trick": 2}))
    (layer,) = numbarope("info", "--config", tmp_path, "--json").report["config"]
    assert layer["unread"] == ["[b]rope_trick"]
    assert "Warning: [b]rope_trick (2)" in numbarope("info", "--config", tmp_path).stdout


def test_config_shows_every_layer_type(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3_text", **SMALL}))
    layers = numbarope("info", "--config", tmp_path, "--json").report["config"]
    bases = {layer["layer_type"]: layer["values"]["rope_theta"]["value"] for layer in layers}
    assert bases == {"full_attention": 1e6, "sliding_attention": 1e4}


def test_damaged_config_is_one_line_and_exit_2(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": ')
    status, stdout, stderr = numbarope("info", "--config", tmp_path)
    assert (status, stdout, stderr.count("\n")) == (2, "", 1)
    assert "config.json" in stderr
