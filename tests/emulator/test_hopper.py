"""The rules of tensor maps, mbarriers and warpgroups that Triton's kernels never break."""

import numpy as np
import pytest

from nbops.emulator import KernelFault, TensorMap, Unsupported, run
from tests.emulator.numba_kernels import kernel_text, run_text

FIRST = "setp.eq.u32 %q0, %t, 0;"
INIT = FIRST + "@%q0 mbarrier.init.shared.b64 [%s], 1; bar.sync 0;"
WAIT = "again: mbarrier.try_wait.parity.shared.b64 %q1, [%s], 0; @!%q1 bra again;"


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("1 to 5 dimensions", {"shape": (8,) * 6}),
        ("1 strides", {"strides": ()}),
        ("address is a multiple of 16", {"array": np.zeros(5000, "float16")[1:]}),
        ("extents of 1 to 2", {"shape": (0, 4)}),
        ("strides that are multiples of 16", {"strides": (136,)}),
        ("box extents of 1 to 256", {"box": (64, 257)}),
        ("element strides of 1 to 8", {"element_strides": (1, 9)}),
        ("rows that are a multiple of 16 bytes", {"box": (4, 8)}),
        ("a swizzle of 0, 32, 64 or 128", {"swizzle": 16}),
        ("within the swizzle's width", {"swizzle": 64}),
        ("an array of 8320 bytes", {"shape": (64, 65)}),
    ],
)
def test_tensor_map_limits(message, change):
    good = {"array": np.zeros((64, 64), "float16"), "shape": (64, 64), "strides": (128,)}
    good |= {"box": (64, 8), "swizzle": 128}
    TensorMap(**good)
    with pytest.raises(ValueError, match=message):
        TensorMap(**good | change)


def load_box(tensor, corner, size, offset=128):
    """The first word of each 16 bytes that a 2-D load delivers."""
    body = f"""{INIT} mov.u64 %d0, tensor; cvta.param.u64 %d0, %d0;
        @%q0 mbarrier.arrive.expect_tx.shared.b64 _, [%s], {size};
        @%q0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
            [%s+{offset}], [%d0, {{{corner}}}], [%s];
        {WAIT} mad.lo.u32 %r1, %t, 16, %s; ld.shared.b32 %r0, [%r1+{offset}];
        mad.wide.u32 %p0, %t, 4, %p0; st.global.b32 [%p0], %r0;"""
    ptx = kernel_text(body, 1, "sm_90a").replace("arg0)", "arg0, .param .align 64 .b8 tensor[128])")
    out = np.zeros(size // 16, "int32")
    run(ptx, 1, len(out), [out, tensor], shared_bytes=1024)
    return out.tolist()


def test_element_strides_skip_rows():
    x = np.arange(1, 33, dtype="int32").reshape(8, 4)
    tensor = TensorMap(x, (4, 8), (16,), (4, 7), element_strides=(1, 2))
    assert load_box(tensor, "0, -1", 64) == [0, x[1, 0], x[3, 0], x[5, 0]]


def test_a_box_must_be_aligned_at_both_ends():
    tensor = TensorMap(np.zeros((8, 8), "int32"), (8, 8), (32,), (4, 2))
    with pytest.raises(KernelFault, match="misaligned: a box must start"):
        load_box(tensor, "1, 0", 32)
    with pytest.raises(KernelFault, match=r"misaligned.*multiple of 128"):
        load_box(tensor, "0, 0", 32, offset=64)


ARRIVE = "mbarrier.arrive.shared.b64 _, [%s];"
DESCRIPTOR = "mov.b64 %d0, 0x4000004000000000;"
WGMMA = """wgmma.fence.sync.aligned;
    wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {%r0, %r1, %r2, %r3},
        %d0, %d0, 0, 1, 1, 0, 0;"""


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (FIRST + "@%q0 mbarrier.init.shared.b64 [%s], 128;" + ARRIVE, "race"),
        (INIT + ARRIVE, "illegal: more arrivals"),
        (INIT + WAIT, "deadlock.*\n.*phase 0 lacks 1 arrivals and 0 bytes"),
        (INIT + "@%q0 mbarrier.inval.shared.b64 [%s]; bar.sync 0;" + WAIT, "illegal: no mbarrier"),
        (INIT + "@%q0 st.shared.b32 [%s+4], 0; bar.sync 0;" + WAIT, "illegal: no mbarrier"),
        (FIRST + "@%q0 mbarrier.init.shared.b64 [%s], 0;", "illegal: an mbarrier's count"),
        (DESCRIPTOR + WGMMA, "unwritten"),
        ("setp.lt.u32 %q0, %t, 96; @%q0 wgmma.fence.sync.aligned;", "deadlock.*\n.*warpgroup"),
        ("setmaxnreg.dec.sync.aligned.u32 20;", "illegal: a register count"),
    ],
)
def test_faulty_ptx(body, message):
    with pytest.raises(KernelFault, match=message):
        run_text(body, block=128, target="sm_90a", shared=8192)


def test_unpinned_descriptors_are_refused():
    with pytest.raises(Unsupported, match="no swizzle"):
        run_text("mov.b64 %d0, 0;" + WGMMA, block=128, target="sm_90a")


@pytest.mark.parametrize(("consumer", "fits"), [(232, True), (240, False)])
def test_warpgroups_share_the_register_file(consumer, fits):
    body = f"""setp.lt.u32 %q0, %t, 256; @%q0 bra consume; bra produce;
        consume: setmaxnreg.inc.sync.aligned.u32 {consumer}; ret;
        produce: setmaxnreg.dec.sync.aligned.u32 40;"""
    if fits:
        report = run_text(body, block=384, target="sm_90a")
        assert report.instructions["setmaxnreg.inc.sync.aligned.u32"] == 8
    else:
        with pytest.raises(KernelFault, match="waiting for registers"):
            run_text(body, block=384, target="sm_90a")


def test_a_wait_bounded_by_the_clock_ends():
    body = f"""{INIT} mov.u64 %d0, %globaltimer;
        again: mbarrier.try_wait.parity.shared.b64 %q1, [%s], 0; @%q1 ret;
        mov.u64 %d1, %globaltimer; sub.u64 %d1, %d1, %d0; setp.lt.u64 %q2, %d1, 2000000000;
        @%q2 bra again; st.global.b32 [%p0], 1;"""
    gave_up = np.zeros(1, "int32")
    run_text(body, gave_up, target="sm_90a")
    assert gave_up[0] == 1
