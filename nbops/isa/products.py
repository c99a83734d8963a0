"""Tile products, by mma.sync and by wgmma."""

from typing import Any

from llvmlite import ir

from nbops.dtypes import FLOAT32
from nbops.errors import TileError
from nbops.isa.binding import operation
from nbops.isa.copies import left_fragment
from nbops.isa.tiles import (
    SIDE,
    Held,
    RegisterType,
    Shared,
    described,
    one_shared,
    own_thread,
    warps_of_block,
)
from nbops.isa.words import Index
from nbops.kernels import isa
from nbops.kernels.isa.hopper import pinned, wgmma_on
from nbops.llvm.instructions import Builder, assemble, split
from nbops.llvm.scalars import SINGLE

_WIDEST_WGMMA = 256


def _first_sums(a: Any, b: Any, sums: Any) -> Held:
    """Check the operands against one another."""
    one_shared(b, "a product's b")
    a = a if isinstance(a, Held) else one_shared(a, "a product's a, if it is no register tile,")
    if a.kind.element != b.kind.element or a.kind.shape[1] != b.kind.shape[0]:
        raise TileError(f"{described(a)} cannot be multiplied by {described(b)}")
    kind = RegisterType((a.kind.shape[0], b.kind.shape[1]), FLOAT32, warps_of_block())
    if sums is None:
        return Held(kind, [[SINGLE(0)] * kind.width] * kind.height)
    if getattr(sums, "kind", None) != kind:
        raise TileError(f"this product's sums are a {kind}, got {described(sums)}")
    return sums


def _by_strip(sums: Held) -> list[list[ir.Value]]:
    """Each strip's registers, in the order of the instructions: four for each block."""
    pairs = zip(sums.grid[::2], sums.grid[1::2], strict=True)
    starts = range(0, sums.kind.width, 2)
    return [
        [x for j in starts for x in upper[j : j + 2] + lower[j : j + 2]] for upper, lower in pairs
    ]


def _from_strips(kind: RegisterType, strips: list[list[ir.Value]]) -> Held:
    halves = [(strip, half) for strip in strips for half in (0, 1)]
    return Held(kind, [[x for i, x in enumerate(strip) if i // 2 % 2 == h] for strip, h in halves])


@operation
def dot(builder: Builder, a: Any, b: Any, sums: Any = None) -> Held:
    """``sums + a @ b`` in float32, by mma.sync. ``b`` is a shared tile; ``a`` is of either kind."""
    sums = _first_sums(a, b, sums)
    strips, layout = _by_strip(sums), b.kind.right_layout
    origin = layout.right_origin(0, own_thread(builder, sums.kind.warps) % 32)
    for k in range(0, layout.depth, SIDE):
        lefts = [
            assemble(builder, a.fragment(strip, k))
            if isinstance(a, Held)
            else left_fragment(builder, a, strip, k)
            for strip in range(len(strips))
        ]
        for column in range(0, layout.outer, SIDE):
            address = b.address + layout.moved(origin, column, k)
            words = isa.ldmatrix(builder, address.value, not layout.k_major)
            for half in (0, 1):
                right, first = isa.portion(builder, words, 2 * half, 2), column // 2 + 4 * half
                for left, strip in zip(lefts, strips, strict=True):
                    block = assemble(builder, strip[first : first + 4])
                    block = isa.mma(builder, left, right, block, (layout.dtype, layout.dtype))
                    strip[first : first + 4] = split(builder, block)
    return _from_strips(sums.kind, strips)


def _waited(builder: Builder, kind: RegisterType, strips: Any, pending: Any) -> Held:
    if type(pending) is not int or not 0 <= pending < 8:
        raise TileError("pending must be a constant from 0 to 7")
    isa.wgmma_wait(builder, pending)
    return _from_strips(kind, strips if pending else [pinned(builder, each) for each in strips])


@operation
def wgmma(builder: Builder, a: Any, b: Any, sums: Any = None, pending: Any = 0) -> Held:
    """``dot`` by sm_90's warpgroups. It returns once at most ``pending`` products are running.

    Until its product has ended, the result may go only to ``wgmma`` and ``wgmma_wait``.
    """
    warps, adds = warps_of_block(90), sums is not None
    sums = _first_sums(a, b, sums)
    layout, pitch = b.kind.right_layout, sums.kind.tiling.strip_pitch
    if warps < 4 or layout.outer > _WIDEST_WGMMA:
        raise TileError(f"wgmma needs 128 threads or more, and at most {_WIDEST_WGMMA} columns")
    if isinstance(a, Shared):
        left_layout = a.kind.layout
        left: Index = left_layout.descriptor(a.address, own_thread(builder, warps) // 128 * 64)
    else:  # whose registers must be ready by the fence
        left_layout, a = layout, Held(a.kind, [pinned(builder, row) for row in a.grid])
    forms = [(each.dtype, each.k_major, each.swizzle) for each in (left_layout, layout)]
    right: Index = layout.descriptor(b.address, 0)
    undefined = [[SINGLE(ir.Undefined)] * 2 * sums.kind.width] * sums.kind.tiling.strips
    strips = [pinned(builder, each) for each in _by_strip(sums)] if adds else undefined
    isa.wgmma_fence(builder)
    for k in range(0, layout.depth, SIDE):
        for strip, before in enumerate(strips):
            # The hardware swizzles the final address, so a descriptor's start is linear.
            operands = (
                assemble(builder, a.fragment(strip, k))
                if isinstance(a, Held)
                else (left + (left_layout.at(strip * pitch, k) >> 4)).value,
                (right + (layout.at(0, k) >> 4)).value,
            )
            strips[strip] = wgmma_on(builder, before, operands, forms, adds or k > 0)
    isa.wgmma_commit(builder)
    return _waited(builder, sums.kind, strips, pending)


@operation
def wgmma_wait(builder: Builder, sums: Any) -> Held:
    """Wait for every ``wgmma``, and return these sums, which can then be used."""
    warps_of_block(90)
    if not isinstance(sums, Held) or 1 in sums.kind.shape or sums.kind.element != FLOAT32:
        raise TileError(f"wgmma_wait takes the result of wgmma, got {described(sums)}")
    return _waited(builder, sums.kind, _by_strip(sums), 0)
