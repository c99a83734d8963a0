"""The instructions of sm_90a: mbarriers, the Tensor Memory Accelerator (TMA) and wgmma."""

import re

import numpy as np
from llvmlite import ir

from nbops.dtypes import INT8
from nbops.kernels.isa.lowering import Value, asm, braces, primitive
from nbops.kernels.isa.operators import register_at
from nbops.kernels.isa.tensor_cores import product_types
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import LONG, WORD

MBARRIER_BYTES = 8
_TENSOR_MAP = "nbops_tensor_map_"
# A descriptor's upper word: 1,024 bytes from one group of 8 rows to the next, 128-byte swizzle.
_DESCRIPTOR_HIGH = (1024 >> 4) | (1 << 30)


@primitive
def warpgroup_index(builder: Builder) -> ir.Value:
    """``threadIdx.x // 128``, by a shuffle, which tells ptxas that it is warp-uniform."""
    text = (
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 7; shfl.sync.idx.b32 $0, t, 0, 31, -1; }"
    )
    return asm(builder, text, results=[WORD])[0]


@primitive
def give_up_registers(builder: Builder, kept: int) -> None:
    asm(builder, f"setmaxnreg.dec.sync.aligned.u32 {kept};")


@primitive
def claim_registers(builder: Builder, wanted: int) -> None:
    asm(builder, f"setmaxnreg.inc.sync.aligned.u32 {wanted};")


@primitive
def fence_async_proxy(builder: Builder) -> None:
    """Order this thread's writes to shared memory before later reads by wgmma or TMA."""
    asm(builder, "fence.proxy.async.shared::cta;")


@primitive
def mbarrier_init(builder: Builder, address: ir.Value, arrivals: int) -> None:
    asm(builder, f"mbarrier.init.shared::cta.b64 [$0], {arrivals};", [address])


@primitive
def mbarrier_arrive(builder: Builder, address: ir.Value, valid: Value = True) -> None:
    asm(builder, "mbarrier.arrive.shared::cta.b64 _, [$0];", [address], guard=valid)


@primitive
def mbarrier_expect(builder: Builder, address: ir.Value, size: int) -> None:
    """Arrive, and hold the phase open until TMA has delivered ``size`` more bytes."""
    asm(builder, f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", [address])


@primitive
def mbarrier_wait(builder: Builder, address: ir.Value, parity: ir.Value, patience: int) -> None:
    """Wait for the phase of this parity, for at most ``patience`` nanoseconds unless that is 0."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1;"
    text = f"{{ .reg .pred p; WAIT: {attempt} @!p bra WAIT; }}"
    if patience:
        text = (
            "{ .reg .pred p; .reg .u64 now, end; mov.u64 end, %globaltimer; "
            f"add.u64 end, end, {patience}; WAIT: {attempt} mov.u64 now, %globaltimer; "
            "setp.ge.or.u64 p, now, end, p; @!p bra WAIT; }"
        )
    asm(builder, text, [address, parity])


@primitive
def tma_load(
    builder: Builder, target: ir.Value, slot: int, corner: tuple[Value, ...], arrival: ir.Value
) -> None:
    """Copy the box at ``corner``, innermost first, by the kernel's tensor map number ``slot``."""
    text = f"{{ .reg .b64 m; mov.b64 m, {_TENSOR_MAP}{slot}; cvta.param.u64 $0, m; }}"
    (tensor_map,) = asm(builder, text, results=[LONG], pure=True)
    form = (
        f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    )
    text = f"{form} [$0], [$1, {braces(3, len(corner))}], [$2];"
    asm(builder, text, [target, tensor_map, arrival, *corner])


def declare_tensor_maps(ptx: str) -> str:
    """Append the maps that ``tma_load`` names to the kernel's parameters.

    They must be passed by value and never copied, which Numba has no way to say.
    """
    names = sorted(set(re.findall(rf"{_TENSOR_MAP}\d+", ptx)))
    declarations = "".join(f",\n\t.param .align 64 .b8 {name}[128]" for name in names)
    return re.sub(r"(\.entry[^)]*?)\s*\)", rf"\1{declarations}\n)", ptx, count=1)


@primitive
def wgmma_fence(builder: Builder) -> None:
    asm(builder, "wgmma.fence.sync.aligned;")


@primitive
def wgmma_commit(builder: Builder) -> None:
    asm(builder, "wgmma.commit_group.sync.aligned;")


@primitive
def wgmma_wait(builder: Builder, pending: int) -> None:
    """Wait for all but the newest ``pending`` groups, which frees their shared memory."""
    asm(builder, f"wgmma.wait_group.sync.aligned {pending};")


def _update(
    builder: Builder, text: str, sums: ir.Value, first: Value, blocks: int, operands: list[Value]
) -> None:
    places = [register_at(builder, sums, builder.add(first, WORD(i))) for i in range(blocks)]
    before = [lane for place in places for lane in split(builder, builder.load(place))]
    after = asm(builder, text, operands, updated=before)
    for i, place in enumerate(places):
        builder.store(assemble(builder, after[4 * i : 4 * i + 4]), place)


@primitive
def pin(builder: Builder, sums: ir.Value) -> None:
    """A compiler fence: it emits nothing, but no use of the accumulators moves across it."""
    _update(builder, "", sums, WORD(0), sums.type.pointee.count, [])


@primitive
def wgmma(
    builder: Builder,
    sums: ir.Value,
    first: ir.Value,
    columns: int,
    dtype: np.dtype,
    descriptors: tuple[ir.Value, ir.Value],
    k_major: tuple[bool, bool],
) -> None:
    """Add a 64 x ``columns`` product, 32 bytes deep, to the blocks of sums from ``first`` on.

    ``descriptors`` are the lower words of A's and B's, both with the 128-byte swizzle.
    """
    count = columns // 2
    wide = [builder.or_(builder.zext(d, LONG), LONG(_DESCRIPTOR_HIGH << 32)) for d in descriptors]
    options = "" if dtype == INT8 else f", 1, 1, {int(not k_major[0])}, {int(not k_major[1])}"
    depth, total, operand = product_types(dtype)
    form = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{total}.{operand}.{operand}"
    text = f"{form} {braces(0, count)}, ${count}, ${count + 1}, 1{options};"
    _update(builder, text, sums, first, columns // 8, wide)
