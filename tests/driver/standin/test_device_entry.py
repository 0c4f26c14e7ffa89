"""The compiled entry on Numba arrays and on others with the CUDA array interface."""

import gc
import types
from unittest import mock

import numpy as np
import pytest
from numba import cuda

import numbarope as nr
from numbarope._arrays import adapter_of
from numbarope._bounds.oracle import check
from numbarope._runtime import dispatch, entry
from numbarope._runtime.entry import probes
from numbarope_cuda import driver
from support.entry import only_the_entry, repeated_by_the_entry, without_the_entry
from support.gpu import Foreign, run_examples, to_numba
from support.standin import kernels, machine

ROTARY = nr.Rotary(64)
both_kinds = pytest.mark.parametrize("wrap", [lambda a: a, Foreign], ids=["numba", "foreign"])


@pytest.fixture(autouse=True)
def _nothing_remembered():
    dispatch.forget()


def call_for(tokens, wrap, own_stream, **options):
    def empty(*shape, dtype=np.float32):
        return wrap(cuda.device_array(shape, dtype, stream=own_stream))

    qkv, q, index = empty(tokens, 8 * 64), empty(tokens, 4, 64), empty(tokens, dtype=np.int64)
    caches = [empty(3, 16, 2, 64) for _ in "kv"]
    return lambda: nr.qkv_rope_to_cache(
        qkv, *caches, index, ROTARY, positions=index, out=q, **options
    )


@both_kinds
@pytest.mark.parametrize("given", [False, True])
def test_launches_are_the_same_with_the_entry_on_and_off(wrap, given):
    with mock.patch.object(kernels, "launch") as launch:
        call_for(3, wrap, 0, stream=0 if given else None)()
        for tokens in (1, 2, 77, 5000):
            call = call_for(tokens, wrap, cuda.stream(), stream=cuda.stream() if given else None)
            launch.reset_mock()
            with only_the_entry():
                call()
            with without_the_entry():
                call()
            on, off = launch.call_args_list
            assert on == off


@both_kinds
def test_a_slice_that_it_has_not_seen_is_read_where_it_lies(x, wrap):
    source = to_numba(x)
    repeated_by_the_entry(nr.rms_norm, wrap(source[:, :2]))
    with only_the_entry():
        assert check("rms_norm", nr.rms_norm(wrap(source[:, 1:])), x[:, 1:])


@both_kinds
def test_arrays_on_two_streams_are_ordered_even_when_warm(x, wrap):
    first, second = cuda.stream(), cuda.stream()
    repeated_by_the_entry(nr.rms_norm, wrap(to_numba(x, first)), out=wrap(to_numba(x, first)))
    source, out = to_numba(x, first), to_numba(x * 0, second)
    with machine.deferring():
        nr.rms_norm(wrap(source), out=wrap(out))
        assert check("rms_norm", out.copy_to_host(), x)


def test_two_objects_may_name_one_stream(x):
    stream = cuda.stream()
    source, out = to_numba(x, stream), to_numba(x, cuda.external_stream(int(stream)))
    assert check("rms_norm", repeated_by_the_entry(nr.rms_norm, source, out=out), x)


@both_kinds
def test_arrays_run_on_their_own_gpu_and_may_not_mix(x, wrap):
    here = to_numba(x)
    with driver.gpu(1).current():
        there = to_numba(x)
    repeated_by_the_entry(nr.rms_norm, wrap(here), out=wrap(here))
    with pytest.raises(ValueError, match="GPU 1"):
        nr.rms_norm(wrap(here), out=wrap(there))
    with machine.recording() as calls:
        repeated_by_the_entry(nr.rms_norm, wrap(there), out=wrap(there))
    assert [call.device for call in calls if call.name == "cuLaunchKernel"] == [1, 1]


def test_a_pointer_is_forgotten_with_its_array(x):
    source = to_numba(x)
    places, key = adapter_of("x", source)._places, id(source.gpu_data)
    repeated_by_the_entry(nr.rms_norm, source, out=source)
    assert key in places
    del source
    gc.collect()
    assert key not in places


@pytest.mark.parametrize("stream", ["0", 1.0, True, -1, 2**64, object()])
def test_nonsense_stream_is_refused_even_when_warm(x, stream):
    source = to_numba(x)
    repeated_by_the_entry(nr.rms_norm, source, stream=0)
    with pytest.raises((TypeError, ValueError), match="stream is"):
        nr.rms_norm(source, stream=stream)


def test_ctrl_c_while_it_reads_a_stream_is_not_lost(x):
    source = to_numba(x)
    repeated_by_the_entry(nr.rms_norm, source, stream=0)
    interrupted = mock.Mock(side_effect=[KeyboardInterrupt, (0, 0)])
    with pytest.raises(KeyboardInterrupt):
        nr.rms_norm(source, stream=types.SimpleNamespace(__cuda_stream__=interrupted))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda found: None,
        lambda found: found[:4],
        lambda found: (None, *found[1:]),
        lambda found: (*found[:3], None, found[4]),
        lambda found: (*found[:4], found[4][:-1]),
        lambda found: (*found[:4], ("a",) * 4),
    ],
)
def test_a_description_that_makes_no_sense_is_declined(x, spoil, monkeypatch):
    source = to_numba(x)
    repeated_by_the_entry(nr.rms_norm, source)
    readers = entry._builtin._readers
    read = readers[type(source)]
    monkeypatch.setitem(readers, type(source), lambda array: spoil(read(array)))
    with only_the_entry(), pytest.raises(AssertionError, match="The Python path"):
        nr.rms_norm(source)


def test_a_reader_that_disagrees_with_the_planner_fails_its_probe(x):
    source = to_numba(x)
    adapter = adapter_of("x", source)
    assert probes.reads_rightly(adapter.read, adapter, source)
    assert not probes.reads_rightly(lambda a: (*adapter.read(a)[:4], (4,) * 4), adapter, source)


def test_the_manuals_examples_run():
    run_examples(using="cuda")
