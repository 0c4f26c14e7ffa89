"""`numbarope diagnose`: its files, its output and its exit status."""

import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from numbarope._diagnose import read_array
from numbarope_cli import app
from support.dumps import DTYPES, Norm, Rope, randn, weights

X = randn(1, 64, 2, 64, dtype="bfloat16")
LLAMA = {"model_type": "llama", "hidden_size": 128, "num_attention_heads": 2, "rope_theta": 1e5}
SAVERS = {
    "a.npy": lambda path, x: np.save(path, x),
    "fortran.npy": lambda path, x: np.save(path, np.asfortranarray(x)),
    "a.npz": lambda path, x: np.savez(path, x=x),
    "compressed.npz": lambda path, x: np.savez_compressed(path, x=x),
    "a.safetensors": lambda path, x: save_file({"x": x}, path, metadata={"format": "np"}),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("dump.npz", x=X, y=Rope(64, base=1e5, offset=5)(X))


@pytest.fixture
def run(capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as exit_:
            app.main(["diagnose", *arguments])
        return exit_.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SAVERS)
def test_each_format_is_read_exactly(name, dtype):
    x = randn(3, 5, dtype=dtype)
    SAVERS[name](name, x)
    np.testing.assert_array_equal(read_array(name), x, strict=True)


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_cut_anywhere_is_refused_by_name(name):
    SAVERS[name](name, randn(3, 5))
    whole = Path(name).read_bytes()
    for length in range(len(whole)):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"{name}: .*(truncated|cut short)"):
            read_array(name)


@pytest.mark.parametrize("name", SAVERS)
def test_a_file_with_any_byte_changed_is_read_or_refused_by_name(name):
    SAVERS[name](name, randn(3, 5))
    whole, refusals = Path(name).read_bytes(), set()
    for index in range(len(whole)):
        Path(name).write_bytes(whole[:index] + bytes([whole[index] ^ 0x5A]) + whole[index + 1 :])
        try:
            read_array(name)
        except ValueError as error:
            refusals.add(str(error).partition(": ")[0])
    assert refusals == {name}


def test_paths_and_names_may_hold_colons():
    save_file({"layer:0": X, "layer:1": X[:, :3].copy()}, "run 12:30.safetensors")
    assert read_array("run 12:30.safetensors:layer:1").shape == (1, 3, 2, 64)


def test_json_has_the_convention_at_its_top_level(run):
    status, out, err = run("dump.npz:x", "dump.npz:y", "--op", "rope", "--layout", "bshd", "--json")
    expected = {"verdict": "match", "interleaved": False, "dim": 64, "start": 0, "base": 1e5}
    assert (status, err) == (0, "")
    assert json.loads(out).items() >= (expected | {"offset": 5, "inverse": False}).items()


def test_text_has_the_finding_and_an_unbroken_call(run):
    status, out, _ = run("dump.npz:x", "dump.npz:y")
    assert status == 0
    assert out.startswith("match: ")
    assert '  nr.rope(x, nr.Rotary(64, base=100000.0), layout="bshd", offset=5)\n' in out


def test_weight_and_positions_are_read_from_files(run):
    x, weight, positions = randn(1, 64, 2, 64, size=0.003), weights(64), np.arange(64) % 40
    y = Rope(64)(Norm(weight_offset=1.0)(x, weight), positions)
    save_file({"x": x, "y": y, "w": weight, "p": positions}, "d")
    status, out, _ = run("d:x", "d:y", "--weight", "d:w", "--positions", "d:p", "--json")
    assert status == 0
    assert (
        json.loads(out).items() >= {"op": "rms_norm_rope", "weight_offset": 1, "offset": 0}.items()
    )


@pytest.mark.parametrize(
    ("theta", "layout", "expected", "phrase"),
    [
        (1e5, "bshd", 0, "This is what the model needs."),
        (1e4, "bshd", 1, "The base is 100000, but the model needs 10000."),
        (1e5, "bhsd", 1, "Differs from the model:\n  Head and token axes are swapped"),
    ],
)
def test_config_decides_the_status(run, theta, layout, expected, phrase):
    Path("config.json").write_text(json.dumps(LLAMA | {"rope_theta": theta}))
    status, out, _ = run("dump.npz:x", "dump.npz:y", "--layout", layout, "--config", ".")
    assert status == expected
    assert phrase in out
    assert ("This is what the model needs." in out) == (expected == 0)


@pytest.mark.parametrize(("y", "verdict"), [(X, "inconclusive"), (X[..., ::-1], "unknown")])
def test_only_a_match_exits_0(run, y, verdict):
    np.save("y.npy", y)
    status, out, _ = run("dump.npz:x", "y.npy", "--op", "rope", "--json")
    assert (status, json.loads(out)["verdict"]) == (1, verdict)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def torch_style_archive():
    with zipfile.ZipFile("y", "w") as archive:
        archive.writestr("y/data.pkl", b"")


def safetensors_with(entry):
    header = json.dumps({"y": entry}).encode()
    Path("y").write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))


def npy_with(header):
    Path("y").write_bytes(
        b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header.encode()
    )


def damaged_archive(compression):
    np.save("y.npy", X)
    with zipfile.ZipFile("y", "w", compression) as archive:
        archive.write("y.npy")
    data = bytearray(Path("y").read_bytes())
    data[45:300] = bytes(range(255))
    Path("y").write_bytes(data)


@pytest.mark.parametrize(
    ("make", "argument", "phrase"),
    [
        (None, "dump.npz", "holds 2 arrays. Pick one with FILE:NAME, from: x, y"),
        (None, "dump.npz:q", "has no array named 'q'"),
        (None, "absent.npy", "absent.npy: no such file"),
        (lambda: np.save("y.npy", X), "y.npy:y", "holds one array"),
        (lambda: np.save("y.npy", X[:, :9]), "y.npy", "expected the input's shape"),
        (lambda: np.save("y.npy", np.array([LeavesAMark()])), "y.npy", "pickled objects"),
        (lambda: np.savez("y.npz", y=np.array([LeavesAMark()])), "y.npz", "pickled objects"),
        (lambda: npy_with("{'descr': (), 'fortran_order': False, 'shape': ()}"), "y", "damaged"),
        (lambda: npy_with("-" * 9000 + "1"), "y", "y: truncated or damaged (unreadable header)"),
        (lambda: damaged_archive(zipfile.ZIP_LZMA), "y", "y: truncated or damaged"),
        (lambda: damaged_archive(zipfile.ZIP_BZIP2), "y", "y: truncated or damaged"),
        (lambda: os.mkfifo("y"), "y:q", "y: is a pipe"),
        (None, ".", "is a folder"),
        pytest.param(None, "y" * 5000, "no such file", id="a name too long"),
        (
            lambda: safetensors_with({"dtype": "F32", "shape": [2**62] * 60_000}),
            "y",
            "has 60000 axes, and the limit is 64",
        ),
        (lambda: safetensors_with(" " * 2**24), "y", "over the limit of 16 MB"),
        (torch_style_archive, "y", "torch.save pickle"),
        (lambda: Path("y").write_text("1 2 3"), "y", "not a .npy, .npz or .safetensors"),
        (lambda: safetensors_with({"dtype": "F32"}), "y", "malformed"),
        (
            lambda: safetensors_with({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]}),
            "y",
            "8 bytes for shape (3,)",
        ),
        (
            lambda: safetensors_with({"dtype": "F8_E4M3", "shape": [8], "data_offsets": [0, 8]}),
            "y",
            "has dtype F8_E4M3",
        ),
        (
            lambda: save_file({"[/bold]": X, "two\nlines\x1b[2J": X}, "y"),
            "y",
            "from: [/bold], two lines?[2J",
        ),
    ],
)
def test_a_bad_file_gets_one_line(run, make, argument, phrase):
    if make:
        make()
    status, out, err = run("dump.npz:x", argument)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert phrase in err
    assert not Path("unpickled").exists()
