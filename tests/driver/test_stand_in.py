"""Runs the driver's tests, and some of the GPU tests, in a process that has the stand-in driver."""

import importlib.util
import json
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.standin.run import environment

ROOT = Path(__file__).parents[2]
PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider"
HAS_TORCH = bool(importlib.util.find_spec("torch"))
RUNNABLE = "test" if HAS_TORCH else "not torch"
FAKE_SANITIZER = """#!/bin/sh
[ "$2" = racecheck ] && exit 1
[ "$2" = synccheck ] && echo "Device not supported" && exit 1
while [ "${1#--}" != "$1" ]; do shift 2; done
exec "$@"
"""
TESTS_THAT_RUN_OUT_OF_TIME = """
import os, signal, time

def test_side_stream_numba_fails():
    raise ValueError("an early finding")

def test_side_stream_numba_hangs():
    os.kill(os.getppid(), signal.SIGALRM)  # What tells `timeout` that the time is up.
    time.sleep(600)
"""

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"),
    reason="The stand-in driver needs Linux and a C compiler.",
)


@pytest.fixture(scope="module")
def variables(tmp_path_factory):
    return environment(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def run(variables):
    def run(*arguments):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=ROOT, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    return run


def test_driver_tests_pass(run):
    files = sorted(Path(ROOT, "tests/driver/standin").glob("test_*.py"))
    # `-k` does not keep a whole file from being skipped.
    files = [file for file in files if HAS_TORCH or "torch" not in file.name]
    assert "skipped" not in run(*PYTEST, "-k", RUNNABLE, *files).stdout


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed.")
def test_cupy_tests_pass(run):
    assert "skipped" not in run(*PYTEST, "tests/driver/cupy_arrays").stdout


def test_gpu_tests_pass_on_numba_arrays_and_tensors(run):
    names = (
        "test_streams.py",
        "test_ordering.py",
        "test_entry.py",
        "test_large.py::test_rows_far_apart",
    )
    files = [f"tests/gpu/{name}" for name in names]
    assert "skipped" not in run(*PYTEST, "-k", f"({RUNNABLE}) and not cupy", *files).stdout


def test_process_that_still_holds_uploads_exits_quietly(run):
    program = """
import numpy as np
import numbarope as nr
from numba import cuda

rotary, x = nr.Rotary(64), cuda.to_device(np.ones((2, 64), np.float32))
print(nr.rope(x, rotary, layout="hd").copy_to_host().sum())
"""
    done = run("-c", program)
    assert (done.stdout, done.stderr) == ("128.0\n", "")


@pytest.fixture
def gpu_check(variables, tmp_path):
    def gpu_check(**settings):
        """The exit status, each stage's outcome, and the contents of the archive."""
        path = os.pathsep.join([str(tmp_path), variables["PATH"]])
        done = subprocess.run(
            [ROOT / "scripts/gpu_check.sh", "results here"],
            cwd=tmp_path,
            env={**variables, "PATH": path, "PYTHON": sys.executable, "MINUTES": "999", **settings},
        )
        banner, *lines = (tmp_path / "results here/summary.txt").read_text().splitlines()
        assert "nothing here ran on a GPU" in banner
        with tarfile.open(tmp_path / "results here/gpu-check.tar.gz") as archive:
            files = {Path(m.name).name: archive.extractfile(m).read() for m in archive if m.size}
        return done.returncode, {line[:10].strip(): line[11:20].strip() for line in lines}, files

    return gpu_check


@pytest.mark.slow
def test_gpu_check_goes_on_past_a_failure_and_keeps_its_results(gpu_check, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(FAKE_SANITIZER)
    sanitizer.chmod(0o755)
    status, stages, files = gpu_check()
    timed = "forward", "backward", "cases", "peers", "sweep"
    others = "versions", "smoke", "tests", "memcheck", "decode", "host"
    unusual = {"racecheck": "FAILED", "synccheck": "skipped"}
    assert stages == dict.fromkeys(timed + others, "passed") | unusual
    assert status == 1
    for name in timed:
        assert json.loads(files[f"{name}.json"])["results"]


@pytest.mark.slow
def test_stage_that_runs_out_of_time_keeps_its_findings(gpu_check, tmp_path):
    (tmp_path / "test_slow.py").write_text(TESTS_THAT_RUN_OUT_OF_TIME)
    settings = {"STAGES": "tests", "PYTEST_ADDOPTS": shlex.quote(str(tmp_path / "test_slow.py"))}
    status, stages, files = gpu_check(**settings)
    assert (status, stages) == (1, {"tests": "timed out"})
    assert b"an early finding" in files["tests.xml"]
    assert b"an early finding" in files["tests.log"]
