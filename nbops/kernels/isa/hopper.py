"""The instructions of sm_90a: clusters, mbarriers, the Tensor Memory Accelerator and wgmma."""

import functools
import re
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir

from nbops.dtypes import INT8
from nbops.kernels.isa.lowering import SHORT, Value, asm, braces, primitive
from nbops.kernels.isa.operators import register_at
from nbops.kernels.isa.tensor_cores import product_types
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import LONG, WORD, word

Lanes = list[ir.Value]
Form = tuple[np.dtype, bool, int]  # an operand's type, whether it is K-major, and its swizzle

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


def _tensor_map(builder: Builder, slot: int | str) -> ir.Value:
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
    names = sorted(set(re.findall(rf"{_TENSOR_MAP}\w+", ptx)))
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
    builder: Builder, sums: ir.Value, first: Value, blocks: int, step: Callable[[Lanes], Lanes]
) -> None:
    places = [register_at(builder, sums, builder.add(word(first), WORD(i))) for i in range(blocks)]
    after = step([lane for place in places for lane in split(builder, builder.load(place))])
    for i, place in enumerate(places):
        builder.store(assemble(builder, after[4 * i : 4 * i + 4]), place)


def pinned(builder: Builder, values: Lanes) -> Lanes:
    """A compiler fence: it emits nothing, but no use of these registers moves across it."""
    return asm(builder, "", updated=values)


@primitive
def pin(builder: Builder, sums: ir.Value) -> None:
    _update(builder, sums, 0, sums.type.pointee.count, functools.partial(pinned, builder))


def wgmma_on(
    builder: Builder, sums: Lanes, operands: Sequence[ir.Value], forms: Sequence[Form], adds: bool
) -> Lanes:
    """Start a product of 64 rows, 32 bytes deep, which ``adds`` to the sums or replaces them.

    An operand is the lower word of its descriptor. A may be four words in registers instead.
    """
    count, (dtypes, k_major, swizzles) = len(sums), zip(*forms, strict=True)
    in_registers = isinstance(operands[0].type, ir.VectorType)
    given = split(builder, operands[0]) if in_registers else []
    for lower, width in list(zip(operands, swizzles, strict=True))[in_registers:]:
        # The upper word has the distance between groups of 8 rows, in chunks, and the swizzle.
        upper = LONG((8 * width >> 4 | _SWIZZLE_MODES[width] << 30) << 32)
        given.append(builder.or_(builder.zext(lower, LONG), upper))
    signs = [] if dtypes[0] == INT8 else [1, 1]
    transposes = [int(not each) for each in k_major[in_registers:]] * (dtypes[0].itemsize == 2)
    options = ", ".join(map(str, [int(adds), *signs, *transposes]))
    depth, total, types = product_types(*dtypes)
    form = f"wgmma.mma_async.sync.aligned.m64n{2 * count}k{depth}.{total}.{types}"
    left = braces(count, 4) if in_registers else f"${count}"
    text = f"{form} {braces(0, count)}, {left}, ${count + len(given) - 1}, {options};"
    return asm(builder, text, given, updated=sums)


@primitive
def wgmma(
    builder: Builder,
    sums: ir.Value,
    first: Value,
    columns: int,
    descriptors: tuple[ir.Value, ir.Value],
    forms: tuple[Form, Form],
    adds: bool,
) -> None:
    """``wgmma_on`` the blocks of sums from ``first`` on."""
    step = functools.partial(wgmma_on, builder, operands=descriptors, forms=forms, adds=adds)
    _update(builder, sums, first, columns // 8, step)
