"""Condensing packed operands, in place, into the lanes that a dot product multiplies.

Packing widens every type to float32, with any prologue. Here two or four neighbours along the depth
then become one lane. Past the depth they are zeros.
"""

import functools
import operator
from typing import Any

from llvmlite import ir

from nbops.kernels.cpu.native.simd import inlined, lanes, load, store, zeros
from nbops.llvm.cpu import load_vector, primitive, whole_or_part
from nbops.llvm.dot_products import DotProduct
from nbops.llvm.host import TILE_ROWS
from nbops.llvm.instructions import Builder
from nbops.llvm.scalars import BIT, LONG, SINGLE, WORD
from nbops.llvm.vectors import Vector, cast, to_bfloat16

_INTEGER_BITS = 1.5 * 2**23  # added to a small whole number, this leaves it in the lowest bits


@primitive
def members(builder: Builder, dot: DotProduct | None) -> ir.Value:
    return LONG(dot.members if dot else 1)


@primitive
def _offset(builder: Builder, dot: DotProduct | None) -> ir.Value:
    return LONG(dot.offset if dot else 0)


def _narrowed(dot: DotProduct, x: Vector, is_left: ir.Value) -> Vector:
    if not dot.is_integer:
        return to_bfloat16(x)
    offset = x.builder.select(is_left, SINGLE(dot.offset), SINGLE(0))
    return (
        (x + (x.like(offset) + _INTEGER_BITS))
        .bits()
        .converted("trunc", ir.IntType(32 // dot.members))
    )


@primitive
def _lanes_along(builder: Builder, dot: Any, row: ir.Value, live: ir.Value) -> Vector:
    """Of neighbouring elements of A."""
    result = zeros(builder, row)
    if dot is None:
        return result
    count = dot.members * result.lanes
    x = whole_or_part(builder, live, count, functools.partial(load_vector, builder, row, count))
    narrow = _narrowed(dot, Vector(builder, x), BIT(True))
    return result.holding(builder.bitcast(narrow.value, result.value.type))


@primitive
def _lanes_across(
    builder: Builder, dot: Any, row: ir.Value, step: ir.Value, live: ir.Value, is_left: ir.Value
) -> Vector:
    """Of rows that lie ``step`` apart, of which the first ``live`` count."""
    nothing, parts = zeros(builder, row), []
    if dot is None:
        return nothing
    for member in range(dot.members):
        x = load(builder, builder.gep(row, [builder.mul(step, LONG(member))]))
        exists = builder.icmp_signed(">", live, LONG(member))
        narrow = _narrowed(dot, x.holding(builder.select(exists, x.value, nothing.value)), is_left)
        parts.append(narrow.converted("zext", WORD) << member * 32 // dot.members)
    return functools.reduce(operator.or_, parts).as_float()


@primitive
def _integer_bits(builder: Builder, x: Vector) -> Vector:
    return cast(x, x.bits().element).as_float()


@inlined
def condense_rows(dot: Any, data: Any, pitch: int, rows: int, depth: int) -> None:
    """Of A, whose depth runs along them."""
    for row in range(rows):
        for k in range(0, depth, members(dot) * lanes(data)):
            start = data + row * pitch
            store(start + k // members(dot), _lanes_along(dot, start + k, depth - k))


@inlined
def condense_left_panel(dot: Any, data: Any, depth: int) -> None:
    """Of a transposed A. Only the first step could overshoot into a row not yet read."""
    for k in range(0, depth, members(dot)):
        x = _lanes_across(dot, data + k * TILE_ROWS, TILE_ROWS, depth - k, True)
        store(data + k // members(dot) * TILE_ROWS, x, lanes(data) if k else TILE_ROWS)


@inlined
def condense_right_panel(dot: Any, data: Any, width: int, depth: int) -> None:
    """It gets a further row, of the sums that make up for any offset of A."""
    for column in range(0, width, lanes(data)):
        total, place = zeros(data), data + column
        for k in range(depth if _offset(dot) else 0):
            total = total + load(data + k * width + column)
        for k in range(0, depth, members(dot)):
            store(place, _lanes_across(dot, data + k * width + column, width, depth - k, False))
            place = place + width
        if _offset(dot):
            store(place, _integer_bits(total * -_offset(dot)))
