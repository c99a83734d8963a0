"""SIMD primitives for the CPU kernels, on vectors as wide as one of the host's registers.

Vectors hold float32 or float64. A load of any other type widens, and a store rounds.
"""

import functools

from llvmlite import ir
from numba.core import cgutils

from nbops.llvm import cpu, host
from nbops.llvm.cpu import load_vector, primitive, store_vector, whole_or_part
from nbops.llvm.instructions import Builder
from nbops.llvm.scalars import BIT, DOUBLE, HALF, HALF_WORD, LONG, SINGLE, WORD
from nbops.llvm.vectors import Vector, cast, from_bfloat16, to_bfloat16, where
from nbops.runtime.cpu import cpu_jit

native = cpu_jit.jit
inlined = functools.partial(cpu_jit.jit, inline=True)


def lane_count(pointer: ir.Value) -> int:
    return host.registers().vector_bytes // max(cpu.itemsize(pointer), 4)


def _wide(pointer: ir.Value) -> ir.Type:
    return DOUBLE if pointer.type.pointee == DOUBLE else SINGLE


@primitive
def lanes(builder: Builder, pointer: ir.Value) -> ir.Value:
    """How many of the pointer's elements a vector holds."""
    return LONG(lane_count(pointer))


@primitive
def is_null(builder: Builder, pointer: ir.Value) -> ir.Value:
    return cgutils.is_null(builder, pointer)


@primitive
def is_narrow(builder: Builder, pointer: ir.Value) -> ir.Value:
    """Whether its elements differ from a vector's."""
    return BIT(pointer.type.pointee != _wide(pointer))


@primitive
def pointing_like(builder: Builder, pointer: ir.Value, other: ir.Value) -> ir.Value:
    return builder.bitcast(pointer, other.type)


@primitive
def zeros(builder: Builder, pointer: ir.Value) -> Vector:
    """A vector of zeros, like those that are loaded from the pointer."""
    return Vector(builder, ir.VectorType(_wide(pointer), lane_count(pointer))(None))


@primitive
def load(builder: Builder, pointer: ir.Value, live: ir.Value | None = None) -> Vector:
    """Load a vector, or no more than its first ``live`` elements and then zeros."""
    emit = functools.partial(load_vector, builder, pointer, lane_count(pointer))
    stored = Vector(builder, whole_or_part(builder, live, lane_count(pointer), emit))
    if stored.element == HALF_WORD:
        return from_bfloat16(stored)
    if stored.element == HALF:
        return stored.converted("fpext", SINGLE)
    return cast(stored, _wide(pointer))


@primitive
def store(builder: Builder, pointer: ir.Value, x: Vector, live: ir.Value | None = None) -> None:
    """Store a vector, or no more than its first ``live`` elements."""
    if pointer.type.pointee == HALF_WORD:
        x = to_bfloat16(x)
    elif pointer.type.pointee == HALF:
        x = x.converted("fptrunc", HALF)
    whole_or_part(
        builder, live, x.lanes, functools.partial(store_vector, builder, pointer, x.value)
    )


@primitive
def transpose(
    builder: Builder, source: ir.Value, source_pitch: ir.Value, to: ir.Value, pitch: ir.Value
) -> None:
    """Copy a square, one vector wide, with its rows turned into columns."""
    size = lane_count(source)

    def row_at(start: ir.Value, distance: ir.Value, i: int) -> ir.Value:
        return builder.gep(start, [builder.mul(distance, LONG(i))])

    def swapped(i: int, side: int) -> ir.Value:
        """Row ``i``, once each square of twice ``side`` has swapped its off-diagonal blocks."""
        picks = [(lane & ~side | i & side) + size * bool(lane & side) for lane in range(size)]
        mask = ir.VectorType(WORD, size)(picks)
        return builder.shuffle_vector(rows[i & ~side], rows[i | side], mask)

    rows = [load_vector(builder, row_at(source, source_pitch, i), size) for i in range(size)]
    for level in range(size.bit_length() - 1):
        rows = [swapped(i, 1 << level) for i in range(size)]
    for i, row in enumerate(rows):
        store_vector(builder, row_at(to, pitch, i), row)


@primitive
def member_of_groups(builder: Builder, x: Vector, width: ir.Value, member: ir.Value) -> Vector:
    """Fill each group of ``width`` lanes, a power of two, with its lane number ``member``."""
    numbers = Vector(builder, x.bits().value.type(list(range(x.lanes))))
    picks = (numbers & builder.neg(width)) + member
    return Vector.of(builder, [builder.extract_element(x.value, pick) for pick in picks.scalars()])


@primitive
def polynomial(builder: Builder, x: Vector, coefficients: tuple[ir.Value, ...]) -> Vector:
    return x.polynomial(coefficients)


@primitive
def if_positive(builder: Builder, test: Vector, then: Vector, otherwise: Vector) -> Vector:
    """Select ``otherwise`` in the lanes where ``test <= 0``. So NaN counts as positive."""
    return where(test <= 0, otherwise, then)


@primitive
def keep_out_of_line(builder: Builder) -> None:
    """Never inline the calling function: one copy compiles sooner, and has all the registers."""
    builder.function.attributes.add("noinline")


@primitive
def stack_table(builder: Builder, size: ir.Constant) -> ir.Value:
    """Allocate ``size`` integers on the stack. It must be a constant."""
    table = cgutils.alloca_once(builder, LONG, size.constant)
    table.align = host.CACHE_LINE
    return table


@primitive
def table_at(builder: Builder, pointer: ir.Value) -> ir.Value:
    """Use scratch memory for integers."""
    return builder.bitcast(pointer, LONG.as_pointer())
