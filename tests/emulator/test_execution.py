"""Control flow, memory spaces, shuffles and the ways to launch."""

import mmap
import struct
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from numbarope_cuda.device import Shape
from numbarope_cuda.emulator.device import EmulatedDevice
from numbarope_cuda.emulator.faults import Fault, Unsupported
from numbarope_cuda.emulator.launch import run
from numbarope_cuda.emulator.program import parse
from numbarope_cuda.emulator.regions import Region
from support.ptx import kernel_text, launch

STORE_R0 = "mad.wide.u32 %out, %i, 4, %out; st.global.u32 [%out], %r0;"
ONE_THREAD = Shape((1, 1, 1), (1, 1, 1))


def results(body, block=1, grid=1, **options):
    """What `body` leaves in each thread's %r0."""
    out = np.zeros(block * grid, np.int32)
    launch(body + STORE_R0, block=block, grid=grid, out=out, **options)
    return out.tolist()


def test_threads_leave_a_loop_with_their_own_values():
    collatz = """
        mov.u32 %r0, 0; add.u32 %r1, %i, 1;
        LOOP: setp.eq.u32 %p0, %r1, 1; @%p0 bra DONE;
        and.b32 %r2, %r1, 1; setp.eq.u32 %p1, %r2, 0; @!%p1 bra ODD;
        shr.u32 %r1, %r1, 1;
        NEXT: add.u32 %r0, %r0, 1; bra.uni LOOP;
        ODD: mad.lo.u32 %r1, %r1, 3, 1; bra.uni NEXT;
        DONE:"""
    assert results(collatz, block=5, grid=2) == [0, 1, 7, 2, 5, 8, 16, 3, 19, 6]


def test_guarded_instruction_leaves_other_threads_alone():
    assert results("mov.u32 %r0, 7; setp.lt.u32 %p0, %t, 2; @%p0 mov.u32 %r0, %t;", 3) == [0, 1, 7]


def test_inline_assembly_has_its_own_registers_and_labels():
    block = (
        "{ .reg .b32 %r1; mov.u32 %r1, 5; bra SKIP; mov.u32 %r1, 9; SKIP: add.u32 %r0, %r0, %r1; }"
    )
    assert results(f"mov.u32 %r1, 1; mov.u32 %r0, 0; {block} {block} add.u32 %r0, %r0, %r1;") == [
        11
    ]


def test_mov_packs_the_lowest_part_first():
    body = "mov.b64 {%h0, %h1, _, %h3}, 0x0004000300020001; mov.b32 %r0, {%h3, %h0};"
    assert results(body) == [0x00010004]


@pytest.mark.parametrize(("kind", "expected"), [("s8", -2), ("u8", 254), ("b16", 65534)])
def test_narrow_load_extends_by_its_type(kind, expected):
    assert results(f"ld.global.{kind} %r0, [%x];", x=np.array([-2], np.int16)) == [expected]


def test_vector_accesses_with_cache_hints_keep_their_order():
    x, out = np.arange(8, dtype=np.int32), np.zeros(8, np.int32)
    body = """mad.wide.u32 %x, %t, 16, %x; mad.wide.u32 %out, %t, 16, %out;
        ld.global.nc.L1::no_allocate.L2::128B.v4.b32 {%r0, %r1, %r2, %r3}, [%x];
        st.global.cs.v4.b32 [%out], {%r3, %r2, -1, %r0};"""
    launch(body, block=2, x=x, out=out)
    assert out.tolist() == [3, 2, -1, 0, 7, 6, -1, 4]


def test_local_memory_is_per_thread_and_shared_memory_per_block():
    body = """.local .align 4 .b8 mine[8]; .shared .align 4 .b8 ours[8];
        mov.u64 %rd0, mine; cvta.local.u64 %rd0, %rd0; st.u32 [%rd0+4], %i;
        mov.u32 %r1, ours; mad.lo.u32 %r1, %t, 4, %r1; ld.local.u32 %r2, [mine+4];
        st.shared.u32 [%r1], %r2; bar.sync 0;
        mov.u64 %rd1, ours; cvta.shared.u64 %rd1, %rd1; xor.b32 %r3, %t, 1;
        mad.wide.u32 %rd1, %r3, 4, %rd1; ld.u32 %r0, [%rd1];"""
    assert results(body, block=2, grid=3) == [1, 0, 3, 2, 5, 4]


@pytest.mark.parametrize("space", ["const", "global"])
def test_module_arrays_are_initialised_and_padded_with_zeros(space):
    module = f".{space} .align 4 .b8 table[12] = {{1, 1, 0, 0, 2}};"
    body = f"mov.u64 %rd0, table; mad.wide.u32 %rd0, %t, 4, %rd0; ld.{space}.u32 %r0, [%rd0];"
    assert results(body, block=3, module=module) == [257, 2, 0]


def test_coordinates_cover_a_three_dimensional_launch():
    out = np.zeros((2, 3, 2, 2, 3, 5), np.int32)
    body = "mov.u32 %r0, 0;"
    for name in ("ctaid", "tid"):
        body += "".join(f"mad.lo.u32 %r0, %r0, %n{name}.{a}, %{name}.{a};" for a in "zyx")
    body += "mad.wide.u32 %out, %r0, 4, %out; st.global.u32 [%out], %laneid;"
    launch(body, grid=(2, 3, 2), block=(5, 3, 2), out=out)
    assert out.ravel().tolist() == list(range(30)) * 12


@pytest.mark.parametrize("width", [8, 32])
@pytest.mark.parametrize("mode", ["up", "down", "bfly", "idx"])
def test_shuffles_stay_within_their_segment(mode, width):
    control = (32 - width) << 8 | (0 if mode == "up" else 31)
    body = f"shfl.sync.{mode}.b32 %r0|%p0, %i, 3, {control}, -1; @!%p0 not.b32 %r0, %r0;"
    expected = []
    for thread in range(64):
        lane = thread % width
        source = {"up": lane - 3, "down": lane + 3, "bfly": lane ^ 3, "idx": 3}[mode]
        expected.append(thread - lane + source if 0 <= source < width else ~thread)
    assert results(body, block=64) == expected


def test_shuffle_waits_for_lanes_that_come_round_a_loop_later():
    body = """and.b32 %r1, %t, 1; mov.u32 %r2, %t;
        LOOP: setp.eq.u32 %p0, %r1, 0; @%p0 shfl.sync.bfly.b32 %r0, %r2, 1, 31, -1;
        add.u32 %r2, %r2, 100; sub.u32 %r1, %r1, 1; @!%p0 bra LOOP;"""
    assert results(body, block=4) == [101, 0, 103, 2]


def test_grid_of_many_batches_runs_every_block():
    assert results("mov.u32 %r0, %ctaid.x;", grid=65537) == list(range(65537))


def test_memory_follows_the_bytes_touched_and_not_the_span():
    stride = 2**31
    x = np.ndarray((3, 4), np.int32, mmap.mmap(-1, 2 * stride + 16), strides=(stride, 4))
    body = f"mad.wide.u32 %x, %t, {stride}, %x; st.global.v4.u32 [%x], {{%t, %t, %t, 9}};"
    tracemalloc.start()
    try:
        launch(body, block=3, x=x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert x.tolist() == [[row, row, row, 9] for row in range(3)]
    assert peak < 2**22


def test_device_addresses_reach_their_host_backing():
    host, device = np.zeros(5, np.uint8), 0x7000_0000_0000
    ptx = kernel_text("st.global.u32 [%x], 0x04030201;", ["x"])
    regions = [Region.flat("x", device, host.ctypes.data + 1, 4)]
    run(ptx, "probe", ONE_THREAD, struct.pack("Q", device), regions)
    assert host.tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(Fault, match="out-of-bounds"):
        run(ptx, "probe", ONE_THREAD, struct.pack("Q", host.ctypes.data), regions)


def test_struct_parameter_is_aligned_and_can_be_indexed():
    ptx = """.entry probe(.param .u32 index, .param .align 8 .b8 fields[16]) {
        .reg .b64 %rd<3>; .reg .b32 %r;
        ld.param.u64 %rd0, [fields]; ld.param.u32 %rd1, [index]; mov.u64 %rd2, fields;
        add.s64 %rd2, %rd2, %rd1; ld.param.u32 %r, [%rd2+8]; st.u32 [%rd0], %r; ret; }"""
    out = np.zeros(1, np.int32)
    address = out.ctypes.data
    assert parse(ptx, "probe").parameters == {"index": (0, 4), "fields": (8, 16)}
    parameters = struct.pack("IQII", 4, address, 11, 22)
    run(ptx, "probe", ONE_THREAD, parameters, [Region.flat("out", address, address, 4)])
    assert out[0] == 22


def test_threads_of_the_host_can_launch_one_kernel_at_once():
    def scale(factor):
        body = "ld.global.u32 %r0, [%x]; mul.lo.u32 %r0, %r0, %i;"
        return results(body, block=64, grid=200, x=np.array([factor], np.int32))

    with ThreadPoolExecutor(4) as pool:
        for factor, result in enumerate(pool.map(scale, range(12))):
            assert result == [factor * index for index in range(12800)]


def test_uploaded_constants_are_aligned_and_readable():
    constants, out = EmulatedDevice().upload(struct.pack("II", 5, 6), 0), np.zeros(1, np.int32)
    addresses = constants.address, out.ctypes.data
    ptx = kernel_text("ld.global.u32 %r0, [%x+4];" + STORE_R0, ["x", "out"])
    regions = [Region.flat("", a, a, size) for a, size in zip(addresses, (8, 4), strict=True)]
    run(ptx, "probe", ONE_THREAD, struct.pack("QQ", *addresses), regions)
    assert (constants.address % 16, out[0]) == (0, 6)


@pytest.mark.parametrize(
    "statement",
    [
        "atom.global.add.u32 %r0, [%rd0], 1",
        "add.sat.s32 %r0, %r0, %r0",
        "tanh.approx.f32 %r0, %r0",
        "cvt.rn.relu.f16.f32 %h0, %r0",
        "ld.acquire.gpu.u32 %r0, [%rd0]",
        "bar.sync 0, 64",
        "add.s32 %r0, %r0",
        "mov.u32 %r0, %clock",
        "add.s64 %rd0, %r0, 1",
    ],
)
def test_unknown_ptx_raises_even_where_it_is_not_reached(statement):
    with pytest.raises(Unsupported, match="PTX line 7") as raised:
        launch(f"ret; {statement};")
    assert statement in str(raised.value)
