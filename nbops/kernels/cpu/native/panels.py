"""Multiplying six rows of A by the panels of B, one micro-kernel tile at a time."""

import functools
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

from nbops.kernels.cpu.native import prefetching, simd
from nbops.kernels.cpu.native.simd import inlined, lanes, native
from nbops.llvm import cpu, host, micro_kernel
from nbops.llvm.cpu import per_cache_line, prefetch, primitive
from nbops.llvm.host import TILE_ROWS
from nbops.llvm.instructions import Builder
from nbops.llvm.scalars import LONG
from nbops.llvm.vectors import Vector, cast

_TILE_VECTORS = host.registers().tile_vectors


class Rows(NamedTuple):
    """Six rows of A: element ``(i, k)`` is at ``data + i * pitch + k * step``."""

    data: Any
    pitch: int
    step: int


class Panels(NamedTuple):
    """B in panels one tile wide: row ``k`` of panel ``p`` is at ``data + p * pitch + k * step``."""

    data: Any
    pitch: int
    step: int


class OutputTile(NamedTuple):
    """Where results go: row ``i`` for panel ``p`` is at ``data + offsets[i] + p * pitch``."""

    data: Any
    pitch: int
    offsets: Any
    rows: int
    columns: int
    accumulate: bool


@inlined
def tile_columns(pointer: Any) -> int:
    return _TILE_VECTORS * lanes(pointer)


@inlined
def prefetch_tile(data: Any, offsets: Any, rows: int) -> None:
    for row in range(TILE_ROWS):  # a fixed count unrolls into the least code
        start = data + offsets[row if row < rows else 0]
        for column in range(0, tile_columns(data), per_cache_line(data)):
            prefetch(start + column)


@native
def multiply_rows(
    a: Rows, b: Panels, depth: int, to: OutputTile, dot: Any = None, ahead: Any = None
) -> None:
    """Compute ``a @ b``. Whole tiles are read, and what lies past their edges reaches no result.

    ``ahead`` is a ``Schedule`` of prefetches.
    """
    simd.keep_out_of_line()
    starts, panel, out, live = _row_starts(a.data, a.pitch), b.data, to.data, to.columns
    number = 0
    while live > 0:
        prefetch_tile(out, to.offsets, to.rows)
        tile = _multiply_tile(starts, a.step, panel, b.step, depth, dot, ahead, number)
        store_tile(tile, out, to.offsets, to.rows, live, to.accumulate)
        panel, out, live = panel + b.pitch, out + to.pitch, live - tile_columns(out)
        number += 1


@primitive
def _row_starts(builder: Builder, a: ir.Value, pitch: ir.Value) -> tuple[ir.Value, ...]:
    """Opaque, so that A is read from six fixed bases and one index.

    Left alone, LLVM derives each address from the last, and that chain of additions takes as
    long as the multiplications.
    """
    rows = [builder.gep(a, [builder.mul(pitch, LONG(i))]) for i in range(TILE_ROWS)]
    return tuple(cpu.opaque(builder, row) for row in rows)


@primitive
def _multiply_tile(builder: Builder, *operands: Any) -> tuple[Vector, ...]:
    a, a_step, b, b_step, depth, dot, ahead, number = operands
    columns, meanwhile = host.registers().tile_columns(cpu.itemsize(b)), None
    if ahead:
        entries, per_tile, per_turn = ahead
        position = cgutils.alloca_once_value(builder, builder.mul(number, per_tile))
        meanwhile = functools.partial(prefetching.one_turn, builder, entries, position, per_turn)
    tile = micro_kernel.multiply_tile(
        builder, a, a_step, b, b_step, depth, columns, True, dot, meanwhile
    )
    if dot and dot.offset:
        amends = cpu.load_vector(builder, builder.gep(b, [builder.mul(depth, b_step)]), columns)
        return tuple(row + Vector(builder, amends).bits() for row in tile)
    return tuple(tile)


@primitive
def store_tile(builder: Builder, tile: Any, out: ir.Value, offsets: ir.Value, *how: Any) -> None:
    def row_at(i: ir.Value) -> ir.Value:
        return builder.gep(out, [builder.load(builder.gep(offsets, [i]))])

    micro_kernel.store_tile(builder, [cast(row, out.type.pointee) for row in tile], row_at, *how)
