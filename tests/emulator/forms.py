"""The tensor-core and asynchronous instruction forms that outside PTX pins down.

test_corpus.py shows that Triton's kernels run each of these, and test_mutants.py that a wrong
model of them gives those kernels wrong results.
"""

import re

_FAMILIES = re.compile(
    r"(w?g?mma|[a-z]{2}matrix|cp|mbarrier|fence\.proxy|setmaxnreg|elect|mapa|barrier\.cluster)\."
)
# What changes no result: cache hints, spellings of the block's shared memory, and defaults.
_IGNORED = re.compile(r"\.L[12]::\w+|(?<=shared)::(cta|cluster)|\.(tile|release|acquire|cta)\b")
# Each does all that a pinned form does, and more.
_STRONGER = {
    "fence.proxy.async": "fence.proxy.async.shared",
    "cp.async.bulk.wait_group": "cp.async.bulk.wait_group.read",
}


def form_of(opcode):
    """An opcode's form, or None if it is an ordinary instruction. wgmma's N is left open."""
    if not _FAMILIES.match(opcode):
        return None
    form = re.sub(r"m64n\d+", "m64nN", _IGNORED.sub("", opcode))
    if "multicast" in form:  # it says where a box goes, whatever the box is
        form = re.sub(r"\dd", "2d", form).replace(".im2col", "")
    return _STRONGER.get(form, form)


def pinned_forms():
    return frozenset(
        {
            "cp.async.ca.shared.global",
            "cp.async.cg.shared.global",
            "cp.async.commit_group",
            "cp.async.wait_group",
            *(
                f"ldmatrix.sync.aligned.m8n8.{form}.shared.b16"
                for form in ("x1", "x2", "x4", "x2.trans", "x4.trans")
            ),
            "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
            "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32",
            "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32",
            "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32",
            "stmatrix.sync.aligned.m8n8.x4.shared.b16",
            "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16",
            "wgmma.mma_async.sync.aligned.m64nNk16.f32.f16.f16",
            "wgmma.mma_async.sync.aligned.m64nNk16.f32.bf16.bf16",
            "wgmma.mma_async.sync.aligned.m64nNk8.f32.tf32.tf32",
            "wgmma.mma_async.sync.aligned.m64nNk32.s32.s8.s8",
            *(
                f"{instruction}.f32.{a}.{b}{end}"
                for instruction, end in (
                    ("mma.sync.aligned.m16n8k32.row.col", ".f32"),
                    ("wgmma.mma_async.sync.aligned.m64nNk32", ""),
                )
                for a in ("e4m3", "e5m2")
                for b in ("e4m3", "e5m2")
            ),
            "wgmma.fence.sync.aligned",
            "wgmma.commit_group.sync.aligned",
            "wgmma.wait_group.sync.aligned",
            *(
                f"cp.async.bulk.tensor.{rank}d.{direction}"
                for rank in (2, 3, 4, 5)
                for direction in (
                    "shared.global.mbarrier::complete_tx::bytes",
                    "global.shared.bulk_group",
                )
            ),
            "cp.async.bulk.tensor.4d.shared.global.im2col.mbarrier::complete_tx::bytes",
            "cp.async.bulk.tensor.2d.shared.global.mbarrier::complete_tx::bytes.multicast::cluster",
            "mapa.shared.u32",
            "barrier.cluster.arrive.aligned",
            "barrier.cluster.wait.aligned",
            "cp.async.bulk.commit_group",
            "cp.async.bulk.wait_group.read",
            "cp.async.mbarrier.arrive.noinc.shared.b64",
            "mbarrier.init.shared.b64",
            "mbarrier.inval.shared.b64",
            "mbarrier.arrive.shared.b64",
            "mbarrier.arrive.expect_tx.shared.b64",
            "mbarrier.try_wait.parity.shared.b64",
            "fence.proxy.async.shared",
            "elect.sync",
            "setmaxnreg.inc.sync.aligned.u32",
            "setmaxnreg.dec.sync.aligned.u32",
        }
    )
