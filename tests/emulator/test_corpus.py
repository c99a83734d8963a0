"""Triton's kernels give exact results with no false alarm, and fail once their waits are gone."""

import re

import numpy as np
import pytest

from nbops.emulator import KernelFault, run
from nbops.emulator.execution import launch
from tests.emulator import triton_kernels
from tests.emulator.corpus import CASES, SCRATCH, case
from tests.emulator.forms import form_of, pinned_forms
from tests.emulator.triton_matmul import compile_triton


@pytest.mark.parametrize("name", CASES)
def test_result_is_exact(name):
    _, right = case(name).run()
    assert right


@pytest.mark.parametrize("name", ["mma-f16", "wgmma-tma-bf16", "warp-specialized", "multicast"])
def test_batch_size_changes_nothing(name, monkeypatch):
    together, _ = case(name).run()
    monkeypatch.setattr(launch, "BATCH_THREADS", 1)
    one_by_one, right = case(name).run()
    assert right
    assert one_by_one == together


def test_every_pinned_form_is_executed():
    executed = {form_of(opcode) for name in CASES for opcode in case(name).run()[0].instructions}
    assert pinned_forms() <= executed


def test_forms_keep_what_matters():
    assert form_of("ld.global.v4.b32") is None
    assert form_of("cp.async.cg.shared.global.L2::128B") in pinned_forms()
    assert form_of("wgmma.mma_async.sync.aligned.m64n24k16.f32.f16.f16") in pinned_forms()
    assert form_of("mma.sync.aligned.m16n8k16.row.col.f16.f16.f16.f16") not in pinned_forms()


def test_softmax():
    signature = {"x": "*fp32", "y": "*fp32", "n": "i32"}
    compiled = compile_triton(triton_kernels.softmax, signature, {"BLOCK": 512}, aligned="")
    x = np.random.default_rng(0).normal(size=(5, 301)).astype("float32")
    y = np.full_like(x, np.nan)
    run(compiled.asm["ptx"], 5, 128, [x, y, 301, *SCRATCH], shared_bytes=compiled.metadata.shared)
    np.testing.assert_allclose(y, np.exp(x) / np.exp(x).sum(axis=1, keepdims=True), rtol=2e-6)


@pytest.mark.parametrize("name", ["mma-f16", "wgmma-tma-f16"])
def test_matmul_touches_each_matrix_once_without_conflicts(name):
    report, _ = case(name).run()
    assert report.read_bytes == 2 * (80 * 176 + 176 * 112)
    assert report.written_bytes == 2 * 80 * 112
    assert report.bank_conflicts == 0


def loosened(match):
    return f"{match[1]} {int(match[2]) + 1};"


BARRIER = r"\bbar(rier)?\.sync[^;]*;"
TRY_WAIT = r"@!\w+ bra(\.uni)? waitLoop;"
DAMAGE = [
    ("mma-f16", BARRIER, "", {"race"}),
    ("mma-f16", r"cp\.async\.wait_group[^;]*;", "", {"missing-wait"}),
    ("mma-f16", r"(cp\.async\.wait_group)\s+([1-9]\d*);", loosened, {"missing-wait"}),
    ("mma-f16", r"cp\.async\.commit_group;", "", {"missing-wait"}),
    ("wgmma-cp.async", BARRIER, "", {"race"}),
    ("wgmma-cp.async", r"fence\.proxy[^;]*;", "", {"missing-fence"}),
    ("wgmma-cp.async", r"wgmma\.fence[^;]*;", "", {"missing-fence"}),
    ("wgmma-cp.async", r"(wgmma\.wait_group\S+)\s+([1-9]);", loosened, {"missing-wait"}),
    ("wgmma-discard", r"wgmma\.wait_group[^;]*;", "", {"missing-wait"}),
    ("wgmma-discard", r"wgmma\.commit_group[^;]*;", "", {"missing-wait"}),
    ("wgmma-tma-f16", BARRIER, "", {"race"}),
    ("wgmma-tma-f16", r"fence\.proxy[^;]*;", "", {"missing-fence"}),
    ("wgmma-tma-f16", r"(wgmma\.wait_group\S+)\s+([1-9]);", loosened, {"missing-wait"}),
    ("wgmma-tma-f16", r"mbarrier\.try_wait[^;]*;\s*" + TRY_WAIT, "", {"missing-wait"}),
    ("wgmma-tma-f16", r"cp\.async\.bulk\.wait_group[^;]*;", "", {"missing-wait"}),
    ("wgmma-tma-f16", r"@\S+ mbarrier\.init[^;]*;", "", {"unwritten"}),
    ("tma-2d", r"(expect_tx[^;]*,) (\d+);", loosened, {"deadlock"}),
    ("warp-specialized", r"(@\S+ )?mbarrier\.arrive\.shared[^;]*;", "", {"deadlock"}),
    ("warp-specialized", r"(@\S+ )?cp\.async\.mbarrier[^;]*;", "", {"deadlock"}),
    ("warp-specialized", r"fence\.proxy[^;]*;", "", {"missing-fence"}),
    ("warp-specialized", r"setmaxnreg\.dec[^;]*;", "", {"deadlock", "illegal"}),
    ("multicast", r"barrier\.cluster[^;]*;", "", {"race", "unwritten"}),
    ("multicast", r"barrier\.cluster\.arrive\.aligned;[^;]*;", "", {"race"}),
    ("multicast", r"(@\S+ )?mbarrier\.arrive\.shared::cluster[^;]*;", "", {"deadlock"}),
    ("multicast", r"arrive\.shared::cluster", "arrive.shared::cta", {"out-of-bounds"}),
    ("multicast", r"reqnctapercluster 2", "reqnctapercluster 3", {"launch"}),
    ("cluster-exchange", r"barrier\.cluster[^;]*;", "", {"race"}),
    ("im2col-padded", r"\.im2col([^;]*), \{[^}]*\};", r"\1;", {"illegal"}),
]


@pytest.mark.parametrize(("name", "pattern", "replacement", "kinds"), DAMAGE)
def test_damaged_synchronisation_is_caught(name, pattern, replacement, kinds):
    damaged, count = re.subn(pattern, replacement, case(name).ptx)
    assert count
    with pytest.raises(KernelFault) as caught:
        case(name).run(damaged)
    assert caught.value.kind in kinds


def test_each_wait_of_the_warp_specialized_kernel_is_needed():
    ptx = case("warp-specialized").ptx
    waits = list(re.finditer(r"mbarrier\.try_wait[^;]*;\s*" + TRY_WAIT, ptx))
    assert len(waits) >= 2
    for wait in waits:
        with pytest.raises(KernelFault):
            case("warp-specialized").run(ptx[: wait.start()] + ptx[wait.end() :])


def test_the_barrier_after_the_main_loops_wait_is_needed():
    ptx = case("mma-f16").ptx
    damaged, count = re.subn(r"(cp\.async\.wait_group\s+[1-9];[^;]*?)bar\.sync\s+0;", r"\1", ptx)
    assert count
    with pytest.raises(KernelFault, match=r"race.*\n  written at .*cp\.async") as caught:
        case("mma-f16").run(damaged)
    assert caught.value.source[0].endswith("triton_matmul.py")
