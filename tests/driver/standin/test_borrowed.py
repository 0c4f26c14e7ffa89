"""Arrays whose interface names no stream, but which can be ordered through DLPack, as JAX's."""

import gc
import weakref

import numpy as np
import pytest
from numba import cuda

import numbarope as nr
from numbarope._bounds.oracle import check
from numbarope_cuda import driver
from numbarope_cuda.bindings import api, call
from support.gpu import Foreign, Graph, to_numba
from support.standin import machine


class LikeJax(Foreign):
    """Its values arrive on a stream of its own, which keeps no order with stream 0."""

    def __init__(self, host):
        super().__init__(to_numba(host * 0), version=2)
        address, _ = self.__cuda_array_interface__["data"]
        self.__cuda_array_interface__["data"] = address, True
        del self.__cuda_array_interface__["stream"]
        call(api.cuCtxSynchronize)
        self.stream = call(api.cuStreamCreate, api.CUstream_flags.CU_STREAM_NON_BLOCKING)
        call(api.cuMemcpyHtoDAsync, address, host.ctypes.data, host.nbytes, self.stream)

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, *, stream):
        assert type(stream) is int
        assert stream != 0, "DLPack forbids it."
        driver.gpu(0).order(self.stream, stream)


@pytest.mark.parametrize("given", [False, True])
def test_it_is_read_after_its_producer_even_when_warm(x, given):
    options = dict(stream=cuda.stream()) if given else {}
    with machine.deferring():
        for _ in range(3):
            assert check("rms_norm", nr.rms_norm(LikeJax(x), **options).copy_to_host(), x)


def test_a_complex_table_is_too(x):
    table = np.exp(1j * np.random.default_rng(1).uniform(0, 6, (5, 32))).astype(np.complex64)
    with machine.deferring():
        result = nr.rope(to_numba(x), nr.Rotary.from_complex(LikeJax(table)), layout="bshd")
        assert check("rope", result.copy_to_host(), x, nr.Rotary.from_complex(table), layout="bshd")


def test_it_is_kept_until_the_kernel_has_run_and_goes_at_the_next_call(x):
    with machine.deferring():
        source, other = LikeJax(x), LikeJax(x)
        result, watch = nr.rms_norm(source), weakref.ref(source)
        del source
        nr.rms_norm(other)
        gc.collect()
        assert watch() is not None
        assert check("rms_norm", result.copy_to_host(), x)
        nr.rms_norm(other)
        assert watch() is None


def test_its_producer_is_left_out_of_a_capture(x):
    source, stream = LikeJax(x), cuda.stream()
    out = to_numba(x * 0, stream)
    with Graph(stream).capture() as graph:
        nr.rms_norm(source, out=out)
    graph.replay()
    assert check("rms_norm", out, x)
