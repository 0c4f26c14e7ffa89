"""Each detector against a planted fault, and against the nearest kernel that is right."""

import itertools

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from numbarope_cuda.device import Binary, Shape
from numbarope_cuda.emulator.device import EmulatedDevice
from numbarope_cuda.emulator.faults import Fault
from numbarope_cuda.emulator.launch import run
from numbarope_cuda.emulator.regions import footprint_of
from support.ptx import kernel_text, launch

# %rd0 is the thread's own word, and %rd1 that of the thread whose index differs by {0}.
WORDS = """.shared .align 16 .b8 tile[256]; mov.u64 %rd2, {1};
    xor.b32 %r1, %t, {0}; mad.wide.u32 %rd0, %t, 4, %rd2; mad.wide.u32 %rd1, %r1, 4, %rd2;"""
SHUFFLE = "shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1;"


def words(count):
    return np.zeros(count, np.int32)


def test_fault_names_the_buffer_thread_and_line():
    x = words(9)
    with pytest.raises(Fault) as raised:
        launch("mad.wide.u32 %x, %i, 4, %x;\nst.global.u32 [%x], 1;", grid=2, block=5, x=x)
    assert str(raised.value) == (
        "out-of-bounds 4-byte write at byte 36 of x: thread (4, 0, 0) of block (1, 0, 0)"
        " at PTX line 8 `st.global.u32 [%x], 1`"
    )
    assert not x.any()


def test_footprint_is_exactly_the_bytes_of_any_view():
    rng = np.random.default_rng(0)
    for _ in range(400):
        shape, strides = rng.integers(1, 5, 3).tolist(), (2 * rng.integers(-12, 13, 3)).tolist()
        firsts = {int(np.dot(index, strides)) for index in np.ndindex(*shape)}
        owned = firsts | {first + 1 for first in firsts}
        footprint = footprint_of(tuple(shape), tuple(strides), 2)
        offsets = np.arange(min(owned) - 9, max(owned) + 9)
        for size in (2, 4, 8):
            expected = [owned.issuperset(range(offset, offset + size)) for offset in offsets]
            assert footprint.holds(offsets - footprint.lowest, size).tolist() == expected


@pytest.mark.parametrize(
    ("view", "last_inside", "outside"),
    [
        (lambda a: a[:, :3], 8, 12),
        (lambda a: a[::-1, :3], -96, -100),
        (lambda a: a[:, ::2], 8, 4),
        (lambda a: np.broadcast_to(a[0], (5, 8)), 28, 32),
        (lambda a: as_strided(a, (3, 3), (12, 8)), 12, 4),
    ],
    ids=["gap-between-rows", "reversed", "every-other", "broadcast", "tangled"],
)
def test_read_outside_a_strided_view(view, last_inside, outside):
    x = view(words(32).reshape(4, 8))
    launch(f"ld.global.u32 %r0, [%x+{last_inside}];", x=x)
    with pytest.raises(Fault, match=f"out-of-bounds 4-byte read at byte {outside} of x"):
        launch(f"ld.global.u32 %r0, [%x+{outside}];", x=x)


def test_vector_may_not_run_from_one_interleaved_view_into_the_next():
    packed = words(16).reshape(2, 8)
    views = {"q": packed[:, :3], "k": packed[:, 3:]}
    launch("mad.wide.u32 %q, %t, 4, %q; st.global.u32 [%q], %t;", block=16, **views)
    assert packed.ravel().tolist() == list(range(16))
    with pytest.raises(Fault, match="out-of-bounds 16-byte read"):
        launch("ld.global.v4.u32 {%r0, %r1, %r2, %r3}, [%q];", **views)


def test_input_may_be_written_only_when_it_is_the_output_too():
    x, body = words(1), "st.global.u32 [%x], 1;"
    with pytest.raises(Fault, match="write at byte 0 of x, which is read-only"):
        launch(body, x=x, out=words(1), read_only=["x"])
    launch(body, x=x, out=x, read_only=["x"])
    assert x[0] == 1


@pytest.mark.parametrize("space", ["shared", "local"])
def test_index_past_a_variable(space):
    body = f".{space} .align 4 .b8 one[8]; .{space} .align 4 .b8 two[8]; st.{space}.u32 [one+8], 1;"
    with pytest.raises(Fault, match="out-of-bounds 4-byte write at byte 8 of one"):
        launch(body)


def test_generic_address_used_as_a_shared_one():
    body = ".shared .b32 one; cvta.shared.u64 %rd0, one; st.shared.u32 [%rd0], 1;"
    with pytest.raises(Fault, match="out-of-bounds"):
        launch(body)


def test_misaligned_access():
    with pytest.raises(Fault, match="misaligned 8-byte read at byte 0 of x"):
        launch("ld.global.v2.u32 {%r0, %r1}, [%x];", x=words(8)[1:])
    with pytest.raises(Fault, match="misaligned 8-byte write at byte 0 of loose"):
        launch(".shared .align 4 .b8 loose[8]; st.shared.v2.u32 [loose], {0, 0};")


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize(("first", "second"), [("st", "ld"), ("ld", "st"), ("st", "st")])
@pytest.mark.parametrize(
    ("between", "distance", "ordered"),
    [
        ("", 0, True),
        ("", 1, False),
        (SHUFFLE, 1, False),
        ("bar.warp.sync -1;", 1, True),
        ("bar.warp.sync -1;", 32, False),
        ("bar.sync 0;", 32, True),
    ],
)
def test_race_between_two_threads(space, first, second, between, distance, ordered):
    def access(name, address):
        return (
            f"ld.{space}.u32 %r0, [{address}];"
            if name == "ld"
            else f"st.{space}.u32 [{address}], 1;"
        )

    body = WORDS.format(distance, "tile" if space == "shared" else "%x") + access("st", "%rd0")
    body += "bar.sync 0;" + access(first, "%rd0") + between + access(second, "%rd1")
    if ordered:
        launch(body, block=64, x=words(64))
    else:
        with pytest.raises(Fault, match=f"race in {space} memory: .* (x|tile) at PTX line"):
            launch(body, block=64, x=words(64))


def test_warp_sync_orders_only_its_mask_but_does_so_transitively():
    def pass_on(*masks):
        syncs = "".join(
            f"shr.u32 %r1, {mask}, %t; and.b32 %r1, %r1, 1; setp.ne.u32 %p1, %r1, 0;"
            f"@%p1 bar.warp.sync {mask};"
            for mask in masks
        )
        body = f"""setp.eq.u32 %p0, %t, 0; @%p0 st.global.u32 [%x], 1; {syncs}
            setp.eq.u32 %p0, %t, 2; @%p0 ld.global.u32 %r0, [%x];"""
        launch(body, block=3, x=words(1))

    pass_on(0b011, 0b110)
    for masks in [(0b011,), (0b110,), (0b110, 0b011)]:
        with pytest.raises(Fault, match="race"):
            pass_on(*masks)


def test_write_races_with_an_earlier_reader_that_is_not_the_last():
    body = """setp.eq.u32 %p0, %t, 0; @!%p0 ld.global.u32 %r0, [%x];
        @%p0 ld.global.u32 %r0, [%x]; @%p0 st.global.u32 [%x], 1;"""
    with pytest.raises(Fault, match=r"thread \(1, 0, 0\) .* reads x .* \(0, 0, 0\) .* writes x"):
        launch(body, block=2, x=words(1))


@pytest.mark.parametrize("last", [1, 999], ids=["same-batch", "later-batch"])
def test_barrier_does_not_order_two_blocks(last):
    body = f"""setp.eq.u32 %p0, %i, 0; @%p0 st.global.u32 [%x], 1; bar.sync 0;
        setp.eq.u32 %p0, %i, {last}; @%p0 ld.global.u32 %r0, [%x];"""
    with pytest.raises(Fault, match=rf"race in global memory: .* block \({last}, 0, 0\) reads x"):
        launch(body, grid=1000, x=words(1))


def test_race_is_seen_through_two_names_and_two_sizes():
    x = words(4)
    body = """setp.eq.u32 %p0, %t, 0; @%p0 ld.global.v2.u32 {{%r0, %r1}}, [%x];
        @!%p0 st.global.u16 [%out+{}], 1;"""
    launch(body.format(8), block=2, x=x, out=x, read_only=["x"])
    with pytest.raises(Fault, match=r"race .* reads x .* writes out"):
        launch(body.format(6), block=2, x=x, out=x, read_only=["x"])


@pytest.mark.parametrize(
    "statements", [*itertools.permutations(["ld.global.nc.u32 %r0, [%x];", "st.u32 [%out], 1;"])]
)
def test_non_coherent_load_of_memory_that_the_launch_writes(statements):
    x = words(2)
    launch("".join(statements), x=x, out=x[1:], read_only=["x"])
    with pytest.raises(Fault, match="non-coherent load of written memory"):
        launch("".join(statements), x=x, out=x, read_only=["x"])


def test_shared_memory_that_only_another_block_initialised():
    body = """.shared .b32 total; setp.eq.u32 %p0, %i, 0; @%p0 st.shared.u32 [total], 1;
        bar.sync 0; ld.shared.u32 %r0, [total];"""
    launch(body, block=2)
    with pytest.raises(Fault, match=r"uninitialised shared .* block \(1, 0, 0\) reads total"):
        launch(body, block=2, grid=2)


@pytest.mark.parametrize(
    "body",
    ["@%p0 ret; bar.sync 0;", "@%p0 bar.sync 0; @!%p0 bar.sync 0;", "@%p0 bar.sync 0;"],
    ids=["exited", "two-barriers", "skipped"],
)
def test_barrier_must_be_reached_by_a_whole_block_or_none_of_it(body):
    launch(f"setp.lt.u32 %p0, %i, 64; {body}", block=64, grid=2)
    with pytest.raises(Fault, match="divergent barrier"):
        launch(f"setp.lt.u32 %p0, %i, 32; {body}", block=64, grid=2)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("@%p0 ret; shfl.sync.bfly.b32 %r0, %t, 8, 31, -1;", None),
        ("shfl.sync.bfly.b32 %r0, %t, 8, 31, %r1;", None),
        ("@%p0 shfl.sync.bfly.b32 %r0, %t, 8, 31, 0xffff; bar.sync 0;", None),
        ("@%p0 ret; shfl.sync.bfly.b32 %r0, %t, 16, 31, -1;", "lane 0, which is exited"),
        ("shfl.sync.bfly.b32 %r0, %t, 16, 31, %r1;", "lane 16, which is exited or masked out"),
        ("shfl.sync.bfly.b32 %r0, %t, 8, 31, 0xffff;", "not in its own mask"),
        ("@%p0 shfl.sync.bfly.b32 %r0, %t, 8, 31, -1; bar.sync 0;", "divergent"),
        (f"@%p0 {SHUFFLE} @!%p0 {SHUFFLE}", "divergent shuffle"),
        ("not.b32 %r2, 0; @%p0 xor.b32 %r2, %r2, 0x10000; bar.warp.sync %r2;", "divergent"),
    ],
)
def test_half_a_warp_at_a_shuffle(body, problem):
    body = f"setp.lt.u32 %p0, %t, 16; selp.b32 %r1, 0xffff, 0xffff0000, %p0; {body}"
    if problem is None:
        launch(body, block=32)
    else:
        with pytest.raises(Fault, match=problem):
            launch(body, block=32)


def test_shuffle_from_a_lane_past_the_end_of_the_block():
    with pytest.raises(Fault, match="shuffle from lane 3"):
        launch(SHUFFLE, block=3)


@pytest.mark.parametrize(
    ("allowed", "refused", "problem"),
    [
        ({"grid": (1, 65535, 1)}, {"grid": (1, 65536, 1)}, "the grid is"),
        ({}, {"grid": 2**31}, "the grid is"),
        ({}, {"grid": 0}, "the grid is"),
        ({"block": (1, 1, 64)}, {"block": (1, 1, 65)}, "the block is"),
        ({"block": (32, 32, 1)}, {"block": (32, 33, 1)}, "1056 threads"),
        ({"header": ".maxntid 8, 8, 1", "block": 64}, {"block": 65}, "allows 64"),
        ({"header": ".reqntid 64", "block": 64}, {"block": 32}, "reqntid"),
        ({"module": ".shared .b8 a[49152];"}, {"module": ".shared .b8 a[49153];"}, "of shared"),
    ],
)
def test_launch_past_a_limit(allowed, refused, problem):
    launch("", **allowed)
    with pytest.raises(Fault, match=f"invalid launch: .*{problem}"):
        launch("", **allowed | refused)


def test_launch_that_does_not_fit_the_kernel():
    ptx, shape = kernel_text("", ["x"]), Shape((1, 1, 1), (1, 1, 1))
    with pytest.raises(Fault, match="4 bytes of parameters, and the kernel takes 8"):
        run(ptx, "probe", shape, bytes(4), [])
    with pytest.raises(Fault, match="no kernel named other"):
        run(ptx, "other", shape, bytes(8), [])
    with pytest.raises(Fault, match="parameters are packed as"):
        EmulatedDevice().bind(Binary("probe", ptx, bytes, ((0, 4), (4, 4))), shape, [])


def test_one_race_is_found_among_many_accesses():
    body = "mad.wide.u32 %x, %i, 4, %x; ld.global.u32 %r0, [%x]; st.global.u32 [%x], 1;"
    launch(body, grid=100, block=1024, x=words(102400))
    body += "setp.eq.u32 %p0, %i, 98303; @%p0 ld.global.u32 %r0, [%x+4];"
    with pytest.raises(Fault, match=r"race .* thread \(1023, 0, 0\) of block \(95, 0, 0\) reads"):
        launch(body, grid=100, block=1024, x=words(102400))
