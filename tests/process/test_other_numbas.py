"""With a Numba whose internals have changed, kernels come from its own pipeline."""

import subprocess
import sys

import pytest

from numbarope_cpu.primitives import jit

PROGRAM = """
import numba
numba.njit(lambda: 0)()  # By now Numba has imported what it needs itself.
del numba.core.typed_passes.NoPythonBackend

from numbarope_cli.verify.cases import DEFAULT_CASES
from numbarope_cli.verify.run import Job, run_job
from numbarope_cpu.primitives import jit

assert jit.pipeline() is jit.StockCompiler
for case in DEFAULT_CASES:
    if case.name in ("fused-qk-positions", "norm-backward"):
        print(run_job(Job(case, "bfloat16", "cpu")).reason)
"""


def test_this_numba_takes_our_pipeline():
    assert jit.pipeline() is not jit.StockCompiler


@pytest.mark.slow
def test_kernels_are_right_when_a_pass_that_we_use_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBAROPE_CACHE_DIR", str(tmp_path))
    printed = subprocess.check_output([sys.executable, "-W", "error", "-c", PROGRAM], text=True)
    assert printed.splitlines() == ["None", "None"]
