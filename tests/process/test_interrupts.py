"""Ctrl-C during a first call stops that call, once its imports are whole, and no later one."""

import subprocess
import sys

import pytest

PROGRAM = """
import signal, sys
import numpy as np
import numbarope as nr
from numbarope._core.dtypes import FLOATS

def interrupt(event, details):
    if event == "import" and details[0] == {module!r} and not sent:
        sent.append(True)
        signal.raise_signal(signal.SIGINT)

def call():
    return nr.rms_norm(np.full((2, 64), 3, FLOATS["bfloat16"])).sum()

sent = []
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt)
try:
    call()
except KeyboardInterrupt:
    print("interrupted", {module!r}.partition(".")[0] in sys.modules)
print(call(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""


@pytest.mark.parametrize(
    "module", ["ml_dtypes._iinfo", "llvmlite.binding.module", "numba.core.types.scalars"]
)
@pytest.mark.slow
def test_a_call_can_be_tried_again_after_ctrl_c_in_an_import(module, tmp_path, monkeypatch):
    if module.startswith("numba"):
        monkeypatch.setenv("NUMBAROPE_CACHE_DIR", str(tmp_path))
    program = PROGRAM.format(module=module)
    printed = subprocess.check_output([sys.executable, "-P", "-c", program], text=True)
    assert printed == "interrupted True\n128 True\n"


WITH_FAULTHANDLER = """
import faulthandler, signal
import numpy as np
import numbarope as nr

signal.signal(signal.SIGINT, signal.default_int_handler)
faulthandler.register(signal.SIGINT)
nr.rms_norm(np.ones((2, 64), np.float32))
signal.raise_signal(signal.SIGINT)
print("went on")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no faulthandler.register.")
def test_a_handler_in_c_is_left_in_place():
    command = [sys.executable, "-P", "-c", WITH_FAULTHANDLER]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "went on\n")
    assert "most recent call first" in done.stderr
