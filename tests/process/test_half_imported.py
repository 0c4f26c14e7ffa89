"""Another thread may be in the middle of `import torch`, whose module then lacks most names."""

import sys
import types

import numpy as np
import pytest

import numbarope as nr
from numbarope._runtime import dispatch


class Subclass(np.ndarray):
    pass


@pytest.mark.parametrize("names", [(), ("Tensor",)])
@pytest.mark.parametrize("wrap", [np.asarray, memoryview, lambda x: x.view(Subclass)])
def test_a_first_call_gives_its_result(wrap, names, monkeypatch):
    torch = types.ModuleType("torch")
    vars(torch).update({name: type(name, (), {}) for name in names})
    monkeypatch.setitem(sys.modules, "torch", torch)
    dispatch.forget()
    x = np.full((2, 64), 3, np.float32)
    np.testing.assert_allclose(nr.rms_norm(wrap(x), wrap(x[0])), 3, rtol=1e-6)
