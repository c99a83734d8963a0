"""The CPU's matmul micro-kernel: six rows of A times a panel of B, accumulated in registers.

``kernels.cpu`` and the compiler's generated matmuls both run on it. A row of the tile is one LLVM
vector, which LLVM splits into registers. Pointers are typed, and steps count elements.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nbops.llvm import cpu
from nbops.llvm.host import CACHE_LINE, TILE_ROWS
from nbops.llvm.instructions import Builder, choose
from nbops.llvm.scalars import LONG, long
from nbops.llvm.vectors import Vector

_STEPS_AHEAD = 8  # some 50 cycles: enough for B to arrive from the second or third cache level
_UNROLL = 4  # 5% quicker than none on Zen 1, when another thread shares the core


def multiply_tile(
    builder: Builder,
    a_rows: Sequence[ir.Value],
    a_step: ir.Value,
    b: ir.Value,
    b_step: ir.Value,
    depth: ir.Value,
    columns: int,
    streaming: bool = False,
) -> list[Vector]:
    """Sum ``a_rows[i][k * a_step] * b[k * b_step :][:columns]`` over ``k < depth``, for each row.

    ``streaming`` is for a panel that is not in the first cache: it prefetches B, and unrolls.
    """
    zeros = ir.VectorType(b.type.pointee, columns)(None)
    accumulators = [cgutils.alloca_once_value(builder, zeros) for _ in a_rows]
    a_next, b_next = (cgutils.alloca_once_value(builder, start) for start in (LONG(0), b))

    def add_outer_product(k: ir.Value, b_row: ir.Value) -> None:
        if streaming:
            for column in range(0, columns, CACHE_LINE // cpu.itemsize(b)):
                cpu.prefetch(builder, builder.gep(b_row, [LONG(_STEPS_AHEAD * columns + column)]))
        row = Vector(builder, cpu.load_vector(builder, b_row, columns))
        for a_row, total in zip(a_rows, accumulators, strict=True):
            factor, before = builder.load(builder.gep(a_row, [k])), row.holding(builder.load(total))
            builder.store(row.intrinsic("fmuladd", factor, before).value, total)

    def loop(trips: ir.Value, unroll: int, a_step: Any, b_step: Any) -> None:
        with cgutils.for_range(builder, trips):
            k, b_row = builder.load(a_next), builder.load(b_next)
            for _ in range(unroll):
                add_outer_product(k, b_row)
                k, b_row = builder.add(k, long(a_step)), builder.gep(b_row, [long(b_step)])
            builder.store(cpu.opaque(builder, k), a_next)
            builder.store(b_row, b_next)

    rest = cgutils.alloca_once_value(builder, depth)
    for packed in (1, TILE_ROWS) if streaming else ():  # constant steps fold into the addresses
        steps = (a_step, packed), (b_step, columns)
        is_packed = builder.and_(*(builder.icmp_signed("==", x, LONG(y)) for x, y in steps))
        with builder.if_then(is_packed):
            loop(builder.udiv(depth, LONG(_UNROLL)), _UNROLL, packed, columns)
            builder.store(builder.urem(depth, LONG(_UNROLL)), rest)
    loop(builder.load(rest), 1, a_step, b_step)
    return [Vector(builder, builder.load(total)) for total in accumulators]


def store_tile(
    builder: Builder,
    tile: Sequence[Vector],
    row_at: Callable[[ir.Value], ir.Value],
    rows: ir.Value,
    columns: ir.Value,
    accumulate: ir.Value,
) -> None:
    """Write, or add, the tile's first ``rows`` x ``columns``. Row ``i`` goes to ``row_at(i)``."""
    lanes = tile[0].lanes

    def store_rows(live: Any, adds: bool) -> None:
        for i, row in enumerate(tile):
            with builder.if_then(builder.icmp_signed(">", rows, LONG(i)), likely=True):
                place = row_at(LONG(i))
                if adds:
                    row += row.holding(cpu.load_vector(builder, place, lanes, live))
                cpu.store_vector(builder, place, row.value, live)

    def store(live: Any) -> None:
        add, write = (functools.partial(store_rows, live, adds) for adds in (True, False))
        choose(builder, accumulate, add, write)

    cpu.whole_or_part(builder, columns, lanes, store)
