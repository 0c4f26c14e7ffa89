"""A config.json as people save it."""

import json
import re

import pytest

import numbarope as nr
from support.model_configs import SAMPLES, assert_same_rotary

CONFIG = SAMPLES["llama3"]
TEXT = json.dumps(CONFIG, indent=2)
EXPECTED = nr.Rotary.from_config(CONFIG)


def first(line):
    return TEXT.replace("{", f"{{{line},", 1)


SAVED = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "ints for floats": TEXT.replace(".0", "").encode(),
    "floats for ints": TEXT.replace(": 256", ": 256.0").encode(),
    "nulls": first('"head_dim": null, "text_config": null, "rope_parameters": null').encode(),
    "extra keys": TEXT.replace("{", '{"notes": {"by": [NaN]},').encode(),
    "Latin-1 in another key": first('"_name_or_path": "modèle"').encode("latin-1"),
    "a key repeated with its value": first('"rope_theta": 5e5').encode(),
    "another key repeated": first('"use_cache": true, "use_cache": false').encode(),
}

BROKEN = {
    "the file is empty": b"\r\n",
    "not valid JSON at line 3": TEXT.replace('"llama",', '"llama"').encode(),
    "not valid JSON at line 1": bytes(range(128, 256)),
    "over 250,000 keys": b"{" + b'"a":0,' * 250_001,
    "holds a list": b"[]",
    "cannot be read": b"[" * 100_000,
    "rope_scaling appears twice": (TEXT[:-1] + ', "rope_scaling": null}').encode(),
    "rope_scaling.factor is -8": TEXT.replace("8.0", "-8").encode(),
}


@pytest.mark.parametrize("name", SAVED)
def test_file_gives_the_same_rotary_however_it_was_saved(name, tmp_path):
    (tmp_path / "config.json").write_bytes(SAVED[name])
    assert_same_rotary(nr.Rotary.from_config(tmp_path), EXPECTED)


def test_path_may_be_the_file_or_its_folder(tmp_path, monkeypatch):
    file = tmp_path / "my modèle {1}" / "config.json"
    file.parent.mkdir()
    file.write_text(TEXT)
    monkeypatch.setenv("HOME", str(tmp_path))
    for path in (file, str(file), file.parent, f"{file.parent}/", f"~/{file.parent.name}"):
        assert_same_rotary(nr.Rotary.from_config(path), EXPECTED)


@pytest.mark.parametrize("cause", BROKEN)
def test_error_names_the_file_and_the_cause(cause, tmp_path):
    file = tmp_path / "config.json"
    file.write_bytes(BROKEN[cause])
    with pytest.raises(ValueError, match=f"^{re.escape(str(file))}: .*{cause}"):
        nr.Rotary.from_config(tmp_path)


def test_file_over_16_mb_is_refused(tmp_path):
    file = tmp_path / "config.json"
    file.write_text(TEXT.ljust(16 * 2**20))
    assert_same_rotary(nr.Rotary.from_config(file), EXPECTED)
    file.write_text(TEXT.ljust(16 * 2**20 + 1))
    with pytest.raises(ValueError, match=r"config\.json: the file is over 16 MB"):
        nr.Rotary.from_config(file)


def test_folder_without_a_config_json_gives_its_params_json(tmp_path):
    (tmp_path / "params.json").write_text('{"dim": 64, "n_heads": 2, "rope_theta": 500}')
    with pytest.raises(ValueError, match=r"params\.json: model_type is missing"):
        nr.Rotary.from_config(tmp_path)
    expected = nr.Rotary(32, base=500, interleaved=True)
    assert nr.Rotary.from_config(tmp_path, interleaved=True) == expected
    (tmp_path / "config.json").write_text(TEXT)
    assert nr.Rotary.from_config(tmp_path) == EXPECTED


def test_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        nr.Rotary.from_config(tmp_path)
    for name in ("Qwen/Qwen3-8B", "~no-such-user/model"):
        with pytest.raises(FileNotFoundError, match="not downloaded by name"):
            nr.Rotary.from_config(name)
