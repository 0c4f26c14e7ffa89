"""Runs the driver's tests, and some of the GPU tests, in a process that has the stand-in driver."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from support.standin.run import environment

ROOT = Path(__file__).parents[2]
PYTEST = "-m", "pytest", "-q", "-p", "no:cacheprovider"
FAKE_SANITIZER = """#!/bin/sh
[ "$2" = racecheck ] && exit 1
while [ "${1#--}" != "$1" ]; do shift 2; done
exec "$@"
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
    assert "skipped" not in run(*PYTEST, "tests/driver/standin").stdout


@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed.")
def test_cupy_tests_pass(run):
    assert "skipped" not in run(*PYTEST, "tests/driver/cupy_arrays").stdout


def test_gpu_tests_pass_on_numba_arrays_and_tensors(run):
    names = "test_streams.py", "test_ordering.py", "test_large.py::test_rows_far_apart"
    files = [f"tests/gpu/{name}" for name in names]
    assert "skipped" not in run(*PYTEST, "-k", "not cupy", *files).stdout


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


def test_gpu_check_goes_on_past_a_failure_and_keeps_its_results(variables, tmp_path):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(FAKE_SANITIZER)
    sanitizer.chmod(0o755)
    path = os.pathsep.join([str(tmp_path), variables["PATH"]])
    done = subprocess.run(
        [ROOT / "scripts/gpu_check.sh", "results here"],
        cwd=tmp_path,
        env={**variables, "PATH": path, "PYTHON": sys.executable},
        capture_output=True,
        text=True,
    )
    banner, *lines = (tmp_path / "results here/summary.txt").read_text().splitlines()
    assert "nothing here ran on a GPU" in banner
    assert dict(line.split()[:2] for line in lines) == {
        **dict.fromkeys(["versions", "smoke", "tests", "memcheck", "bench", "sweep"], "passed"),
        "racecheck": "FAILED",
        "graphs": "skipped",
    }, done.stdout + done.stderr
    assert done.returncode == 1
    with tarfile.open(tmp_path / "results here/gpu-check.tar.gz") as archive:
        for name in ("bench", "sweep"):
            assert json.load(archive.extractfile(f"gpu-check/{name}.json"))["results"]
