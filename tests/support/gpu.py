"""Device arrays and CUDA graphs, for tests on a GPU or on the stand-in driver."""

import contextlib
import itertools
import os
import re
from pathlib import Path

import numpy as np

import numbarope as nr
from numbarope_cuda.bindings import api, call

ON_STAND_IN = "STAND_IN_DRIVER" in os.environ
_bases = itertools.count(20_000.5)


def to_numba(array, stream=0):
    """A C-contiguous copy. Numba can hold bfloat16, but copies it in only as integers."""
    from numba import cuda

    array = np.array(array, order="C")
    if array.dtype.name != "bfloat16":
        return cuda.to_device(array, stream=stream)
    return cuda.to_device(array.view(np.uint16), stream=stream).view(array.dtype)


def new_rotary():
    """One whose frequencies no GPU has yet."""
    return nr.Rotary(64, base=next(_bases))


def run_examples(using):
    """Run those examples of the manual's GPU page that import the name `using`."""
    root = Path(__file__).parents[2]
    page = (root / "docs/gpu.md").read_text() + (root / "README.md").read_text()
    examples = re.findall(r"^```py\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    imported = [re.findall(r"import (cuda|cupy|torch)$", each, re.MULTILINE) for each in examples]
    assert [using] in imported
    assert all(len(names) == 1 for names in imported), "No test would run that example."
    for example, names in zip(examples, imported, strict=True):
        if names == [using]:
            exec(compile(example, "gpu.md", "exec"), {})


class Graph:
    """What was queued on `stream` inside `with graph.capture():`, under the strictest rules."""

    def __init__(self, stream):
        self.stream = int(stream)

    @contextlib.contextmanager
    def capture(self):
        from numba import cuda

        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        with cuda.defer_cleanup():  # Or Numba may free its own garbage, which ends a capture.
            call(api.cuStreamBeginCapture, self.stream, mode)
            try:
                yield self
            finally:
                graph = call(api.cuStreamEndCapture, self.stream)
        self.executable = call(api.cuGraphInstantiate, graph, 0)

    def queue(self):
        call(api.cuGraphLaunch, self.executable, self.stream)

    def replay(self):
        self.queue()
        call(api.cuStreamSynchronize, self.stream)


class Foreign:
    """An array of some other library: it has the CUDA array interface and nothing else."""

    def __init__(self, array, **changes):
        self.array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, **changes}
