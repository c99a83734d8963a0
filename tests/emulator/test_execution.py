"""Control flow, address spaces, named barriers and counters, on small PTX."""

import gc
import weakref

import numpy as np
import pytest

from nbops.emulator import run
from tests.emulator.numba_kernels import kernel_text, run_text

OWN_WORD = "mad.wide.u32 %p0, %t, 4, %p0;"
STORE = "st.global.b32 [%p0], %r0;"
LANE = np.arange(32)


def per_thread(body, *more, block=32, **options):
    """What each thread has in %r0 at the end."""
    out = np.full(block, -1, "int32")
    run_text(OWN_WORD + body + STORE, out, *more, block=block, **options)
    return out


def test_branch_table():
    body = """rem.u32 %r1, %t, 3; table: .branchtargets zero, one, two; brx.idx %r1, table;
        two: mov.u32 %r0, 30; bra done; one: mov.u32 %r0, 20; bra done; zero: mov.u32 %r0, 10;
        done:"""
    np.testing.assert_array_equal(per_thread(body), LANE % 3 * 10 + 10)


def test_call_with_an_early_return():
    header = """.func (.param .b32 result) clamp(.param .b32 value) {
        .reg .b32 %r<2>; .reg .pred %q<2>; ld.param.b32 %r1, [value];
        st.param.b32 [result], %r1; setp.lt.u32 %q1, %r1, 9; @%q1 ret;
        st.param.b32 [result+0], 9; ret; }"""
    call = """{ .param .b32 a; .param .b32 b; st.param.b32 [a], %r0;
        call.uni (b), clamp, (a); ld.param.b32 %r0, [b]; }"""
    body = f"mov.u32 %r0, %t; {call} mul.lo.u32 %r0, %r0, 2; {call}"
    np.testing.assert_array_equal(per_thread(body, header=header), np.minimum(2 * LANE, 9))


def test_lanes_meet_after_a_branch_that_is_laid_out_last():
    body = """setp.lt.u32 %q0, %t, 5; @%q0 bra cold; join: activemask.b32 %r0; bra done;
        cold: add.u32 %r1, %t, 1; bra join; done:"""
    assert (per_thread(body) == -1).all()
    assert per_thread("setp.lt.u32 %q0, %t, 5; mov.u32 %r0, 0; @%q0 activemask.b32 %r0;")[4] == 31


def test_one_generic_load_reaches_three_spaces():
    header = ".global .align 4 .s32 table[2] = {-7, 8};"
    body = """.local .b32 own; st.local.b32 [own], %t; st.shared.b32 [%s], 55; bar.sync 0;
        cvta.local.u64 %d0, own; cvta.shared.u64 %d1, dynamic; cvta.global.u64 %d2, table;
        setp.lt.u32 %q0, %t, 10; setp.lt.u32 %q1, %t, 20;
        selp.b64 %d1, %d1, %d2, %q1; selp.b64 %d0, %d0, %d1, %q0; ld.b32 %r0, [%d0];"""
    assert per_thread(body, header=header).tolist() == [*range(10), *[55] * 10, *[-7] * 12]


def test_pointers_loaded_from_memory():
    first, second = np.array([3], "int32"), np.array([4], "int32")
    table = np.array([first.ctypes.data, second.ctypes.data] * 16, "uint64")
    body = "mad.wide.u32 %p1, %t, 8, %p1; ld.global.u64 %d0, [%p1]; ld.global.b32 %r0, [%d0];"
    assert per_thread(body, table, first, second).tolist() == [3, 4] * 16


def test_narrow_loads_extend_by_their_type():
    body = "ld.global.s8 %r0, [%p1]; ld.global.u8 %r1, [%p1]; add.s32 %r0, %r0, %r1;"
    assert per_thread(body, np.array([-3], "int8"))[0] == -3 + 253


def test_producer_and_consumer_on_named_barriers():
    body = """and.b32 %r1, %t, 31; mad.lo.u32 %r1, %r1, 4, %s; mov.u32 %r0, 0; mov.u32 %r2, 0;
        setp.lt.u32 %q0, %t, 32;
        turn: add.u32 %r2, %r2, 1; @%q0 bra consume;
        st.shared.b32 [%r1], %r2; bar.arrive 1, 64; bar.sync 2, 64; bra next;
        consume: bar.sync 1, 64; ld.shared.b32 %r3, [%r1]; add.u32 %r0, %r0, %r3; bar.arrive 2, 64;
        next: setp.lt.u32 %q1, %r2, 4; @%q1 bra turn;"""
    assert per_thread(body, block=64).tolist() == [10] * 32 + [0] * 32


def test_segmented_shuffle_and_warp_reduction():
    shuffled = per_thread("shfl.sync.idx.b32 %r0, %t, 9, 0x181f, -1;")
    np.testing.assert_array_equal(shuffled, LANE // 8 * 8 + 1)
    body = "setp.lt.u32 %q0, %t, 8; selp.b32 %r1, 255, -256, %q0; redux.sync.add.s32 %r0, %t, %r1;"
    assert per_thread(body).tolist() == [sum(range(8))] * 8 + [sum(range(8, 32))] * 24


def test_a_short_async_copy_is_filled_with_zeros():
    body = """mad.lo.u32 %r1, %t, 4, %s; min.u32 %r2, %t, 4;
        cp.async.ca.shared.global [%r1], [%p1], 4, %r2; cp.async.wait_all;
        ld.shared.b32 %r0, [%r1];"""
    values = per_thread(body, np.array([0x04030201], "int32"), block=5)
    assert values.tolist() == [0, 0x01, 0x0201, 0x030201, 0x04030201]


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [("f32", 1.5, np.float32(1.5)), ("b32", 1.5, np.float32(1.5)), ("u32", -2, np.int32(-2))],
)
def test_numbers_are_packed_by_the_parameters_type(kind, value, expected):
    ptx = f""".version 8.0
        .target sm_80
        .address_size 64
        .entry put(.param .{kind} value, .param .u64 to) {{ .reg .b32 v; .reg .b64 p;
        ld.param.b32 v, [value]; ld.param.u64 p, [to]; st.b32 [p], v; }}"""
    out = np.zeros(1, expected.dtype)
    run(ptx, 1, 1, [value, out])
    assert out[0] == expected


@pytest.mark.parametrize(
    ("access", "stride", "conflicts"),
    [
        ("b32 [%r0], 0", 4, 0),
        ("b32 [%r0], 0", 0, 0),
        ("b32 [%r0], 0", 8, 1),
        ("b32 [%r0], 0", 128, 31),
        ("b32 [%r0], 0", 132, 0),
        ("b8 [%r0], 0", 1, 0),
        ("v2.b32 [%r0], {0, 0}", 8, 0),
        ("v4.b32 [%r0], {0, 0, 0, 0}", 16, 0),
        ("v4.b32 [%r0], {0, 0, 0, 0}", 128, 4 * 7),
    ],
)
def test_bank_conflicts(access, stride, conflicts):
    body = f"mad.lo.u32 %r0, %t, {stride}, %s; st.shared.{access};"
    assert run_text(body, grid=3, shared=8192).bank_conflicts == 3 * conflicts


@pytest.mark.parametrize(
    ("stride", "sectors", "ideal", "distinct"), [(4, 4, 4, 256), (0, 1, 1, 4), (64, 32, 4, 256)]
)
def test_sectors_and_footprint(stride, sectors, ideal, distinct):
    memory = np.zeros(4200, "uint8")
    x, y = memory[-memory.ctypes.data % 32 :], np.zeros(9, "int16")
    body = f"""mad.wide.u32 %p0, %t, {stride}, %p0; ld.global.b32 %r0, [%p0];
        ld.global.b8 %r0, [%p0]; st.global.b16 [%p1+2], 0;"""
    report = run_text(body, x, y, grid=3, block=64, names=["x", "y"])
    line = report.lines[0]
    assert (line.opcode, line.executions) == ("ld.global.b32", 6)
    assert (line.sectors, line.ideal_sectors) == (6 * sectors, 6 * ideal)
    assert report.sectors == 2 * 6 * sectors + 6
    assert report.footprint_by_argument == {"x": distinct, "y": 2}
    assert (report.read_bytes, report.footprint_bytes) == (distinct, distinct + 2)
    assert report.instructions["mad.wide.u32"] == 6


def test_a_launch_does_not_keep_its_arguments_alive():
    out = np.zeros(32, "int32")
    reference = weakref.ref(out)
    gc.disable()
    try:
        run_text(OWN_WORD + "st.shared.b32 [%s], 1; bar.sync 0;" + STORE, out)
        del out
        assert reference() is None
    finally:
        gc.enable()


def test_concatenated_modules_are_linked_and_keep_their_own_files():
    header = '.file 1 "kernel.py"\n.extern .func poke(.param .b64 place);'
    body = "\n.loc 1 5 0\n.param .b64 a; st.param.b64 [a], %p0; call.uni poke, (a);"
    library = """
        .version 8.0
        .target sm_75
        .file 1 "library.py"
        .visible .func poke(.param .b64 place) { .reg .b64 p; ld.param.b64 p, [place];
        .loc 1 9 0
        st.b32 [p], 7; ret; }"""
    out = np.zeros(1, "int32")
    report = run(kernel_text(body, header=header) + library, 1, 1, [out])
    assert out[0] == 7
    sources = {line.opcode: line.source for line in report.lines}
    assert (sources["st.param.b64"], sources["st.b32"]) == (("kernel.py", 5), ("library.py", 9))
