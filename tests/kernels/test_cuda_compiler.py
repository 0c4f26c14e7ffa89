import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import numbarope as nr
from numbarope_cuda import compiler
from numbarope_cuda.primitives import toolchain
from support.common_calls import launch_of, rows

COMPILE = f"""
import sys
sys.path.append({str(Path(__file__).parents[1])!r})
import numbarope as nr
from support.common_calls import launch_of, rows
binary = launch_of(rows(nr.rms_norm, 4096)).binary
print(hash(tuple(binary.cubin)), "numba" in sys.modules)
"""
WITHOUT_ROW_STACK = """
import numpy
vars(numpy).pop("row_stack", None)
{}
assert "row_stack" not in vars(numpy)
"""


def run_python(code, **environment):
    command = [sys.executable, "-W", "error", "-c", code]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_compiles_without_row_stack_and_loads_again_without_numba(tmp_path):
    cache = dict(NUMBAROPE_CACHE_DIR=str(tmp_path), NUMBAROPE_COMPILED_ENTRY="0")
    cold = run_python(WITHOUT_ROW_STACK.format(COMPILE), **cache).split()
    warm = run_python(COMPILE, **cache).split()
    assert (cold[1], warm[1]) == ("True", "False")
    assert cold[0] == warm[0]


def why_unavailable():
    return compiler.unavailable.__wrapped__()


def test_missing_extra_names_the_install_command(monkeypatch):
    assert why_unavailable() is None
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert 'not installed: pip install "numbarope[cu13]"' in why_unavailable()


def test_library_that_does_not_load_is_quoted_in_one_line(monkeypatch):
    def fail():
        raise OSError("libnvvm.so.4 is missing.\nSearched in many places")

    monkeypatch.setattr(toolchain, "empty_ptx", fail)
    assert "did not load (libnvvm.so.4 is missing): pip install" in why_unavailable()


@pytest.mark.parametrize(
    ("nvvm", "linker", "fix"),
    [
        ("13.5", (13, 0), "nvidia-nvvm==13.0.*"),
        ("12.9", (12, 6), "nvidia-cuda-nvcc-cu12==12.6.*"),
        ("13.2", (12, 9), "nvidia-nvjitlink==13.2.*"),
        ("12.9", (13, 0), "nvidia-nvjitlink-cu12==12.9.*"),
    ],
)
def test_mismatched_linker_gets_advice_that_spares_torchs_pin(monkeypatch, nvvm, linker, fix):
    monkeypatch.setattr(toolchain, "empty_ptx", lambda: f"// Cuda tools, release {nvvm},")
    monkeypatch.setattr(toolchain, "linker_release", lambda: linker)
    assert why_unavailable().endswith(f'pip install "{fix}".')


def test_numba_s_simulator_is_named_as_the_obstacle():
    code = "from numbarope_cuda import compiler; print(compiler.unavailable())"
    assert "unset NUMBA_ENABLE_CUDASIM" in run_python(code, NUMBA_ENABLE_CUDASIM="1")


@pytest.mark.parametrize(("capability", "fix"), [((7, 0), "newer GPU"), ((99, 0), "upgrade")])
def test_gpu_that_the_toolkit_does_not_know(capability, fix):
    with pytest.raises(RuntimeError, match=f"capability {capability[0]}.0, .*{fix}"):
        launch_of(rows(nr.rms_norm, 4096), capability)


def test_unknown_minor_version_gets_the_code_of_the_one_before():
    assert ".target sm_90" in launch_of(rows(nr.rms_norm, 4096), (9, 7)).binary.ptx
