"""Every kind of fault is reported, at its line."""

import pickle

import numpy as np
import pytest
from numba import cuda, int32

from nbops.emulator import KernelFault, Unsupported, Unwritten, run
from nbops.emulator.execution import launch as launch_module
from nbops.errors import NbopsError
from tests.emulator.numba_kernels import kernel_text, launch, line_of, run_text


def past_the_end(x, y):
    y[cuda.grid(1) + 1] = 1  # fault


def before_the_start(x, y):
    y[cuda.grid(1)] = x[np.uint64(cuda.grid(1)) - np.uint64(1)]  # fault


def past_a_shared_array(x, y):
    first, second = cuda.shared.array(63, int32), cuda.shared.array(64, int32)
    t = cuda.threadIdx.x
    second[t] = x[t]
    first[t] = x[t]  # fault
    cuda.syncthreads()
    y[cuda.grid(1)] = first[x[0]] + second[x[1]]


def unwritten_shared(x, y):
    staged = cuda.shared.array(64, int32)
    if cuda.threadIdx.x < 60:
        staged[cuda.threadIdx.x] = x[0]
    cuda.syncthreads()
    y[cuda.grid(1)] = staged[63 - cuda.threadIdx.x]  # fault


def read_too_early(x, y):
    staged = cuda.shared.array(64, int32)
    staged[cuda.threadIdx.x] = x[cuda.grid(1)]  # earlier
    y[cuda.grid(1)] = staged[63 - cuda.threadIdx.x]  # fault


def lanes_without_syncwarp(x, y):
    staged = cuda.shared.array(64, int32)
    staged[cuda.threadIdx.x] = x[cuda.grid(1)]  # earlier
    y[cuda.grid(1)] = staged[cuda.threadIdx.x ^ 1]  # fault


def syncwarp_between_warps(x, y):
    staged = cuda.shared.array(64, int32)
    staged[cuda.threadIdx.x] = x[cuda.grid(1)]  # earlier
    cuda.syncwarp()
    y[cuda.grid(1)] = staged[cuda.threadIdx.x ^ 32]  # fault


def write_too_early(x, y):
    staged = cuda.shared.array(64, int32)
    for turn in range(x[2]):
        staged[cuda.threadIdx.x] = x[cuda.grid(1)] + turn  # fault
        cuda.syncthreads()
        y[cuda.grid(1)] += staged[63 - cuda.threadIdx.x]  # earlier


def only_one_block_races(x, y):
    staged = cuda.shared.array(64, int32)
    staged[cuda.threadIdx.x] = x[cuda.grid(1)]  # earlier
    if cuda.blockIdx.x == 0:
        cuda.syncthreads()
    y[cuda.grid(1)] = staged[63 - cuda.threadIdx.x]  # fault


def colliding_writes(x, y):
    y[cuda.grid(1) // 2] = x[cuda.grid(1)]  # fault, earlier


def count_without_atomics(x, y):
    y[0] += 1  # fault, earlier


def blocks_overlap(x, y):
    y[cuda.threadIdx.x] = cuda.blockIdx.x  # fault, earlier


def barrier_between_blocks(x, y):
    x[cuda.grid(1)] = 5  # earlier
    cuda.syncthreads()
    y[cuda.grid(1)] = x[cuda.threadIdx.x]  # fault


def atomic_beside_a_plain_write(x, y):
    if cuda.grid(1) == 0:
        y[0] = 7  # earlier
    cuda.atomic.add(y, 0, 1)  # fault


def counter_without_a_fence(x, y):
    if cuda.threadIdx.x == 0:
        x[cuda.blockIdx.x] = 5  # earlier
        if cuda.atomic.add(y, 0, 1) == 1:
            y[1] = x[0]  # fault


def fence_of_the_block_only(x, y):
    if cuda.threadIdx.x == 0:
        x[cuda.blockIdx.x] = 5  # earlier
        cuda.threadfence_block()
        if cuda.atomic.add(y, 0, 1) == 1:
            y[1] = x[0]  # fault


def write_after_the_fence(x, y):
    if cuda.threadIdx.x == 0:
        cuda.threadfence()
        x[cuda.blockIdx.x] = 5  # earlier
        if cuda.atomic.add(y, 0, 1) == 1:
            y[1] = x[0]  # fault


@cuda.jit(device=True, lineinfo=True)
def fetch(x, i):
    return x[i + 1]  # fault


def through_a_device_function(x, y):
    y[cuda.grid(1)] = fetch(x, cuda.grid(1))


PLANTED = [
    (past_the_end, "out-of-bounds", "write at byte 512 of y, which has 512 bytes"),
    (before_the_start, "out-of-bounds", "read at byte -4 of x"),
    (past_a_shared_array, "out-of-bounds", "which has 252 bytes"),
    (unwritten_shared, "unwritten", "in thread 0 of block 0"),
    (read_too_early, "race", "written by thread 63 of block 0"),
    (lanes_without_syncwarp, "race", "written by thread 1 of block 0"),
    (syncwarp_between_warps, "race", "written by thread 32 of block 0"),
    (write_too_early, "race", "was read by"),
    (only_one_block_races, "race", "in thread 0 of block 1"),
    (colliding_writes, "race", r"write of y\[0\]"),
    (count_without_atomics, "race", r"write of y\[0\]"),
    (blocks_overlap, "race", r"write of y\[0\]"),
    (barrier_between_blocks, "race", r"read of x\[0\].* thread 0 of block 0"),
    (atomic_beside_a_plain_write, "race", r"y\[0\]"),
    (counter_without_a_fence, "race", r"read of x\[0\]"),
    (fence_of_the_block_only, "race", r"read of x\[0\]"),
    (write_after_the_fence, "race", r"read of x\[0\]"),
]


def adjacent_arrays():
    """Running off one of these lands in the other."""
    y, x = np.concatenate([np.zeros(128), np.arange(128)]).astype("int32").reshape(2, 128)
    return x, y


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize(("kernel", "kind", "message"), PLANTED)
def test_planted_bug(kernel, kind, message, together, monkeypatch):
    if not together:
        monkeypatch.setattr(launch_module, "BATCH_THREADS", 1)
    with pytest.raises(KernelFault, match=message) as caught:
        launch(kernel, 2, 64, *adjacent_arrays())
    assert caught.value.kind == kind
    assert caught.value.source == line_of(kernel, "# fault")
    assert f"PTX line {caught.value.ptx_line}" in str(caught.value)
    if kind == "race":
        assert "{}:{}".format(*line_of(kernel, " earlier")) in str(caught.value)


def test_a_device_functions_own_line_is_named():
    with pytest.raises(KernelFault) as caught:
        launch(through_a_device_function, 2, 64, *adjacent_arrays())
    assert caught.value.source == line_of(fetch.py_func, "# fault")


def copy(x, y):
    i = cuda.grid(1)
    if i < len(x):
        y[i] = x[i]


def test_aliased_arguments_race_only_when_shifted():
    memory = np.arange(65, dtype="int32")
    launch(copy, 1, 64, memory[:64], memory[:64])
    with pytest.raises(KernelFault, match=r"race.*x\[1\] = y\[0\]"):
        launch(copy, 1, 64, memory[:64], memory[1:])


def test_unwritten_bytes_are_remembered_across_launches():
    workspace, x = np.empty(70, "int8")[3:], np.ones(67, "int8")
    shadow = Unwritten(workspace)
    launch(copy, 1, 96, x[:40], workspace, unwritten=[shadow])
    assert shadow.written.sum() == 40
    launch(copy, 1, 96, workspace[5:40], x, unwritten=[shadow])
    with pytest.raises(KernelFault, match=r"unwritten: a read of x\[35\]"):
        launch(copy, 1, 96, workspace[5:], x, unwritten=[shadow])
    launch(copy, 1, 96, x, workspace, unwritten=[shadow])
    assert shadow.all_written()
    with pytest.raises(ValueError, match="contiguous"):
        Unwritten(workspace[::2])


BY_WARP = "setp.lt.u32 %q0, %t, 32;"
COPY = "mad.lo.u32 %r0, %t, 16, %s; cp.async.cg.shared.global [%r0], [%p0], 16;"
COMMIT = "cp.async.commit_group;"
SCRAPS = [
    ("misaligned", "ld.global.v2.b32 {%r0, %r1}, [%p0+4];"),
    ("misaligned", "st.shared.b32 [%s+2], %r0;"),
    ("out-of-bounds", "st.shared.b32 [%s+4096], %r0;"),
    ("out-of-bounds", "mov.u64 %d0, 0; ld.b32 %r0, [%d0];"),
    ("out-of-bounds", ".local .b32 frame[2]; st.local.b32 [frame+8], %r0;"),
    ("trap", "setp.eq.u32 %q0, %t, 5; @%q0 trap;"),
    ("runaway", "again: add.u32 %r0, %r0, 1; bra again;"),
    ("deadlock", BY_WARP + "@%q0 bra other; bar.sync 1; ret; other: bar.sync 2;"),
    ("deadlock", "setp.lt.u32 %q0, %t, 16; @%q0 bra other; bar.sync 0; ret;\nother: bar.sync 0;"),
    ("deadlock", BY_WARP + "@%q0 bar.sync 1, 64;"),
    ("deadlock", "setp.lt.u32 %q0, %t, 16; @%q0 bra other; bar.warp.sync -1; other: bar.sync 0;"),
    ("illegal", "shfl.sync.bfly.b32 %r0, %t, 1, 31, 0xffff;"),
    ("illegal", "bar.sync 0, 48;"),
    ("illegal", "bar.sync 16;"),
    ("missing-wait", COPY + "ld.shared.b32 %r1, [%r0];"),
    ("missing-wait", COPY + "cp.async.wait_group 0; ld.shared.b32 %r1, [%r0];"),
    ("missing-wait", COPY + COMMIT + "cp.async.wait_group 1; ld.shared.b32 %r1, [%r0];"),
    ("missing-wait", COPY + COMMIT + "bar.sync 0; st.shared.b32 [%r0], 1;"),
    ("missing-wait", COPY + COMMIT),
    ("race", COPY + "cp.async.wait_all; ld.shared.b32 %r1, [%s];"),
    # A thread that only arrives learns nothing of what the others wrote.
    (
        "race",
        BY_WARP + "@%q0 bra other; st.shared.b32 [%s], 1; bar.arrive 1, 64; ret;"
        "other: bar.sync 2, 32; bar.arrive 1, 64; wait: atom.global.add.u32 %r0, [%p0], 1;"
        "setp.lt.u32 %q1, %r0, 999; @%q1 bra wait; ld.shared.b32 %r1, [%s];",
    ),
]


@pytest.mark.parametrize(("kind", "body"), SCRAPS)
def test_faulty_ptx(kind, body):
    with pytest.raises(KernelFault) as caught:
        run_text(body, np.zeros(64, "int32"), block=64, max_steps=2000)
    assert caught.value.kind == kind
    assert caught.value.source is None


def test_a_race_is_found_after_the_read_has_left_the_log():
    body = """
        mad.lo.u32 %r0, %t, 4, %s; mov.u32 %r1, %r0; add.u32 %r2, %s, 40000;
        fill: st.shared.b32 [%r1], 0; add.u32 %r1, %r1, 128;
        setp.lt.u32 %q0, %r1, %r2; @%q0 bra fill;
        bar.sync 0; ld.shared.b32 %r3, [%s]; mov.u32 %r1, %r0;
        scan: add.u32 %r1, %r1, 128; setp.lt.u32 %q0, %r1, %r2; @%q0 ld.shared.b32 %r3, [%r1];
        @%q0 bra scan;
        st.shared.b32 [%r0], 1;"""
    with pytest.raises(KernelFault, match="race: a write of byte 0 of dynamic shared memory"):
        run_text(body, shared=40000)


def test_a_read_only_array_is_left_alone():
    x = np.zeros(4, "int32")
    x.flags.writeable = False
    run_text("ld.global.b32 %r0, [%p0];", x)
    with pytest.raises(KernelFault, match="read-only: a write to weights"):
        run_text("st.global.b32 [%p0], 1;", x, names=["weights"])
    assert not x.any()


def test_an_empty_array_has_no_bytes():
    with pytest.raises(KernelFault, match="which has 0 bytes"):
        run_text("ld.global.b32 %r0, [%p0];", np.zeros(4, "int32")[:0])


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("1056 threads", {"block": (32, 33)}),
        ("block .* must be between", {"block": (1, 1, 65)}),
        ("grid .* must be between", {"grid": 0}),
        ("grid .* must be between", {"grid": (1, 65536)}),
        ("sm_86 allows 0 to 101376", {"shared": 101377, "arch": "sm_86"}),
        ("sm_80 does not run on sm_75", {"arch": "sm_75"}),
        ("sm_90a does not run on sm_120", {"target": "sm_90a", "arch": "sm_120"}),
    ],
)
def test_refused_launch(message, options):
    with pytest.raises(KernelFault, match="launch: .*" + message):
        run_text("", **options)


def test_limits_of_the_kernel_itself():
    run_text("", shared=163 * 1024, block=1024)
    with pytest.raises(KernelFault, match="sm_75 lacks an instruction of sm_80"):
        run_text(COMMIT, target="sm_75")
    with pytest.raises(KernelFault, match="static shared memory"):
        run_text(".shared .b8 big[49153];")
    for directive, message in (("maxntid 64", "allows 64"), ("reqntid 64", "requires")):
        ptx = kernel_text("", 0).replace("scrap()", f"scrap() .{directive}")
        run(ptx, 1, 64, [])
        with pytest.raises(KernelFault, match=message):
            run(ptx, 1, 96, [])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("tex.1d.v4.s32.s32 {%r0, %r1, %r2, %r3}, [%d0, {%r4}];", "the instruction tex"),
        ("ld.global.mmio.b32 %r0, [%d0];", r"the modifier \.mmio"),
        ("prmt.b32.f4e %r0, %r1, %r2, %r3;", r"the modifier \.f4e"),
        ("mov.u32 %r0, %smid;", "the operand %smid"),
        ("add.u32 %r0, %r1;", "2 operands"),
        ("add.u32 %r0, %d0, 1;", r"\.b64 register used as \.u32"),
        ("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%d0}, {%d0}, {%d0}, {%d0};", "form"),
        ("call.uni malloc, ();", "call of malloc"),
        ("bra nowhere;", "unknown label"),
        ("@ nonsense", "cannot read PTX line 9"),
        ("ld.global.b32;", "operands"),
        ("shfl.sync.idx.b32 %r0, %r1;", "operands"),
        ("vote.sync.any.pred %q0;", "form"),
    ],
)
def test_what_is_not_modelled_is_refused(body, message):
    with pytest.raises(Unsupported, match=message):
        run_text(body)


def test_bad_arguments():
    ptx = kernel_text("")
    with pytest.raises(TypeError, match="takes 1 arguments, got 2"):
        run(ptx, 1, 1, [0, 0])
    with pytest.raises(TypeError, match=r"args\[0\] is a list"):
        run(ptx, 1, 1, [[1]])
    with pytest.raises(ValueError, match="does not fit"):
        run(ptx, 1, 1, [1 << 64])
    with pytest.raises(ValueError, match=r"\['scrap'\], got 'other'"):
        run(ptx, 1, 1, [0], entry="other")
    with pytest.raises(TypeError, match="grid must be an integer"):
        run(ptx, 1.5, 1, [0])
    with pytest.raises(Unsupported, match="too large to emulate"):
        run(ptx, 1 << 30, 1, [0])


def test_a_fault_is_an_nbops_error_that_can_cross_processes():
    fault = pickle.loads(pickle.dumps(KernelFault("race", "somewhere", 3, ("kernel.py", 4))))
    assert isinstance(fault, NbopsError)
    assert (str(fault), fault.ptx_line, fault.source) == ("race: somewhere", 3, ("kernel.py", 4))
