"""The CPU's matmul micro-kernel: six rows of A times a panel of B, accumulated in registers.

``kernels.cpu`` and the compiler's generated matmuls both run on it. A row of the tile is one LLVM
vector, which LLVM splits into registers. Pointers are typed, and steps count elements.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nbops.llvm import cpu, host
from nbops.llvm.dot_products import INT16_PAIRS, DotProduct
from nbops.llvm.host import CACHE_LINE, TILE_ROWS
from nbops.llvm.instructions import Builder, call, choose
from nbops.llvm.scalars import LONG, WORD, long
from nbops.llvm.vectors import Vector

_STEPS_AHEAD = 8  # some 50 cycles: enough for B to arrive from the second or third cache level
UNROLL = 4  # 5% quicker than none on Zen 1, when another thread shares the core


def multiply_tile(
    builder: Builder,
    a_rows: Sequence[ir.Value],
    a_step: ir.Value,
    b: ir.Value,
    b_step: ir.Value,
    depth: ir.Value,
    columns: int,
    streaming: bool = False,
    dot: DotProduct | None = None,
    meanwhile: Callable[[], None] | None = None,
) -> list[Vector]:
    """Sum ``a_rows[i][k * a_step] * b[k * b_step :][:columns]`` over ``k < depth``, for each row.

    ``streaming`` is for a panel that is not in the first cache: it prefetches B, and unrolls.
    With a ``dot`` product, each element is a lane of its narrow members. ``meanwhile`` emits
    code for the unrolled loop, to run once in each ``UNROLL`` steps.
    """
    zeros = ir.VectorType(WORD if dot and dot.is_integer else b.type.pointee, columns)(None)
    accumulators = [cgutils.alloca_once_value(builder, zeros) for _ in a_rows]
    a_next, b_next = (cgutils.alloca_once_value(builder, start) for start in (LONG(0), b))

    def add_outer_product(k: ir.Value, b_row: ir.Value) -> None:
        if streaming:
            for column in range(0, columns, CACHE_LINE // cpu.itemsize(b)):
                cpu.prefetch(builder, builder.gep(b_row, [LONG(_STEPS_AHEAD * columns + column)]))
        row = Vector(builder, cpu.load_vector(builder, b_row, columns))
        for a_row, total in zip(a_rows, accumulators, strict=True):
            factor, before = builder.load(builder.gep(a_row, [k])), row.holding(builder.load(total))
            if dot:
                after = _add_dot_products(dot, before, row.like(factor), row)
            else:
                after = row.intrinsic("fmuladd", factor, before)
            builder.store(after.value, total)

    def loop(trips: ir.Value, unroll: int, a_step: Any, b_step: Any) -> None:
        with cgutils.for_range(builder, trips):
            k, b_row = builder.load(a_next), builder.load(b_next)
            if meanwhile and unroll > 1:
                meanwhile()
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
            loop(builder.udiv(depth, LONG(UNROLL)), UNROLL, packed, columns)
            builder.store(builder.urem(depth, LONG(UNROLL)), rest)
    loop(builder.load(rest), 1, a_step, b_step)
    return [Vector(builder, builder.load(total)) for total in accumulators]


def _add_dot_products(dot: DotProduct, sums: Vector, a: Vector, b: Vector) -> Vector:
    lanes, scalars = host.registers().vector_bytes // 4, []
    for first in range(0, sums.lanes, lanes):
        registers = (each.picked(range(first, first + lanes)) for each in (sums, a, b))
        scalars += dot_instruction(dot, *registers).scalars()
    return Vector.of(sums.builder, scalars)


def dot_instruction(dot: DotProduct, sums: Vector, a: Vector, b: Vector) -> Vector:
    """``sums`` plus the dot product of each lane of ``a`` and ``b``, for one register."""
    builder, kind, width = sums.builder, sums.value.type, 32 * sums.lanes
    members = ir.VectorType(ir.IntType(32 // dot.members), dot.members * sums.lanes)
    operands = [builder.bitcast(each.value, members) for each in (a, b)]
    if dot == INT16_PAIRS:
        name = "avx512.pmaddw.d.512" if width == 512 else "avx2.pmadd.wd"
        return sums + sums.holding(call(builder, f"llvm.x86.{name}", kind, *operands))
    # LLVM reads these integer operands as whichever types its version wants.
    name = "avx512.vpdpbusd" if dot.is_integer else "avx512bf16.dpbf16ps"
    words = (each.bits().value for each in (a, b))
    return sums.holding(call(builder, f"llvm.x86.{name}.{width}", kind, sums.value, *words))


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
