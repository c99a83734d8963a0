"""The instructions of sm_90a: clusters, mbarriers, the Tensor Memory Accelerator and wgmma."""

import re

import numpy as np
from llvmlite import ir

from nbops.dtypes import INT8
from nbops.kernels.isa.lowering import SHORT, Value, asm, braces, primitive
from nbops.kernels.isa.operators import register_at
from nbops.kernels.isa.tensor_cores import product_types
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import LONG, WORD

MBARRIER_BYTES = 8
_TENSOR_MAP = "nbops_tensor_map_"
_SWIZZLE_MODES = {128: 1, 64: 2, 32: 3}  # a matrix descriptor's top two bits


@primitive
def warp_index(builder: Builder) -> ir.Value:
    """``threadIdx.x // 32``, by a shuffle, which tells ptxas that it is warp-uniform."""
    text = (
        "{ .reg .b32 t; mov.u32 t, %tid.x; shr.u32 t, t, 5; shfl.sync.idx.b32 $0, t, 0, 31, -1; }"
    )
    return asm(builder, text, results=[WORD])[0]


@primitive
def is_elected(builder: Builder) -> ir.Value:
    """True for one lane of a whole warp. Under it, ptxas keeps TMA's operands uniform."""
    text = "{ .reg .pred p; .reg .b32 t; elect.sync t|p, 0xffffffff; selp.u32 $0, 1, 0, p; }"
    return builder.icmp_unsigned("!=", asm(builder, text, results=[WORD])[0], WORD(0))


@primitive
def give_up_registers(builder: Builder, kept: int) -> None:
    asm(builder, f"setmaxnreg.dec.sync.aligned.u32 {kept};")


@primitive
def claim_registers(builder: Builder, wanted: int) -> None:
    asm(builder, f"setmaxnreg.inc.sync.aligned.u32 {wanted};")


@primitive
def cluster_sync(builder: Builder) -> None:
    """Wait for every thread of the cluster."""
    asm(builder, "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;")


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
def mbarrier_arrive_in(builder: Builder, rank: ir.Value, address: ir.Value, valid: Value) -> None:
    """Arrive at the same mbarrier of the cluster's block number ``rank``."""
    text = "mapa.shared::cluster.u32 $0, $1, $2;"
    (remote,) = asm(builder, text, [address, rank], [WORD], pure=True)
    asm(builder, "mbarrier.arrive.shared::cluster.b64 _, [$0];", [remote], guard=valid)


@primitive
def mbarrier_arrive_after_copies(builder: Builder, address: ir.Value) -> None:
    """Arrive once this thread's cp.async have landed, without waiting for them."""
    asm(builder, "cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", [address])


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


def _tensor_map(builder: Builder, slot: int) -> ir.Value:
    text = f"{{ .reg .b64 m; mov.b64 m, {_TENSOR_MAP}{slot}; cvta.param.u64 $0, m; }}"
    return asm(builder, text, results=[LONG], pure=True)[0]


@primitive
def tma_load(
    builder: Builder,
    target: ir.Value,
    slots: tuple[int, ...],
    pitch: int,
    box: tuple[tuple[Value, ...], tuple[Value, ...]],
    arrival: ir.Value,
    cluster: int,
) -> None:
    """Copy a box by each of the kernel's tensor maps in ``slots``, to places ``pitch`` apart.

    ``box`` is its corner, innermost first, and for im2col a tap's offsets. With a ``cluster`` of
    several blocks, the box and its bytes' count go to the same places in them all.
    """
    corner, offsets = box
    form = f"cp.async.bulk.tensor.{len(corner)}d.shared::cluster.global{'.im2col' * bool(offsets)}"
    form += ".mbarrier::complete_tx::bytes" + ".multicast::cluster" * (cluster > 1)
    operands = f"[$0], [$1, {braces(3, len(corner))}], [$2]"
    operands += f", {braces(3 + len(corner), len(offsets))}" * bool(offsets)
    halves = [builder.trunc(offset, SHORT) for offset in offsets]
    if cluster > 1:
        operands += f", ${3 + len(corner) + len(offsets)}"
        halves.append(SHORT(2**cluster - 1))
    for position, slot in enumerate(slots):
        place, tensor_map = builder.add(target, WORD(position * pitch)), _tensor_map(builder, slot)
        asm(builder, f"{form} {operands};", [place, tensor_map, arrival, *corner, *halves])


@primitive
def tma_store(builder: Builder, slot: int, corner: tuple[Value, ...], source: ir.Value) -> None:
    """Start storing a box, as a group of its own. What lies past the tensor's edges is dropped."""
    form = f"cp.async.bulk.tensor.{len(corner)}d.global.shared::cta.bulk_group"
    text = f"{form} [$0, {braces(2, len(corner))}], [$1]; cp.async.bulk.commit_group;"
    asm(builder, text, [_tensor_map(builder, slot), source, *corner])


@primitive
def tma_store_wait(builder: Builder, pending: int) -> None:
    """Wait until all but this thread's newest ``pending`` stores have read their boxes."""
    asm(builder, f"cp.async.bulk.wait_group.read {pending};")


def declare_hopper_features(ptx: str, cluster: int) -> str:
    """Give the kernel its tensor maps as further parameters, and the size of its clusters.

    The maps must be passed by value and never copied. Numba has no way to say either.
    """
    names = sorted(set(re.findall(rf"{_TENSOR_MAP}\d+", ptx)))
    declarations = "".join(f",\n\t.param .align 64 .b8 {name}[128]" for name in names)
    directives = f"\n.explicitcluster\n.reqnctapercluster {cluster}, 1, 1" * (cluster > 1)
    return re.sub(r"(\.entry[^)]*?)\s*\)", rf"\1{declarations}\n){directives}", ptx, count=1)


@primitive
def stmatrix(builder: Builder, address: ir.Value, words: ir.Value) -> None:
    """Store four 8x8 matrices, one from each word: the inverse of ``ldmatrix``."""
    text = f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {braces(1, 4)};"
    asm(builder, text, [address, *split(builder, words)])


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
    swizzles: tuple[int, int],
) -> None:
    """Add a 64 x ``columns`` product, 32 bytes deep, to the blocks of sums from ``first`` on.

    ``descriptors`` are the lower words of A's and B's, and ``swizzles`` their widths in bytes.
    """
    count = columns // 2
    # The upper word has the distance between groups of 8 rows, in chunks, and the swizzle.
    uppers = [LONG((8 * width >> 4 | _SWIZZLE_MODES[width] << 30) << 32) for width in swizzles]
    wide = [builder.or_(builder.zext(d, LONG), u) for d, u in zip(descriptors, uppers, strict=True)]
    options = "" if dtype == INT8 else f", 1, 1, {int(not k_major[0])}, {int(not k_major[1])}"
    depth, total, operand = product_types(dtype)
    form = f"wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{total}.{operand}.{operand}"
    text = f"{form} {braces(0, count)}, ${count}, ${count + 1}, 1{options};"
    _update(builder, text, sums, first, columns // 8, wide)
