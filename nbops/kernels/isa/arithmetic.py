"""Vector constructors, and the arithmetic that has no operator: FMA, ReLU, rsqrt and erf."""

import numpy as np
from llvmlite import ir
from numba.cuda import cgutils, types

from nbops.dtypes import accumulator
from nbops.kernels.isa.lowering import Value, asm, primitive
from nbops.kernels.isa.operators import broadcast, register_at
from nbops.kernels.isa.threads import since_sm80
from nbops.llvm.instructions import Builder, assemble, call_per_lane, convert, split
from nbops.llvm.primitives import Typed
from nbops.llvm.scalars import DOUBLE, LONG, SINGLE, WORD, is_float, scalar_type, word


@primitive
def zeros(builder: Builder, dtype: np.dtype, lanes: int) -> ir.Value:
    return ir.VectorType(scalar_type(accumulator(dtype)), lanes)(None)


@primitive
def registers(builder: Builder, count: int, initial: Value) -> ir.Value:
    """Allocate ``count`` mutable copies of a value. Pass them to functions; never return them."""
    initial = word(initial)
    storage = cgutils.alloca_once(builder, ir.ArrayType(initial.type, count))
    for position in range(count):
        builder.store(initial, register_at(builder, storage, position))
    return storage


@primitive
def unset_registers(builder: Builder, count: int, like: ir.Value) -> ir.Value:
    """``registers`` that an instruction will overwrite, so that none is spent on filling them."""
    return registers(builder, count, like.type(ir.Undefined))


@primitive
def length(builder: Builder, values: Value) -> int:
    """The length of a tuple or a vector, as a constant that other primitives can see."""
    return len(values) if isinstance(values, tuple) else values.type.count


@primitive
def join(builder: Builder, vectors: tuple[ir.Value, ...]) -> ir.Value:
    return assemble(builder, [lane for vector in vectors for lane in split(builder, vector)])


@primitive
def portion(builder: Builder, vector: ir.Value, first: Value, lanes: int) -> ir.Value:
    """Slice ``lanes`` adjacent lanes, from ``first`` on."""
    positions = [builder.add(word(first), WORD(lane)) for lane in range(lanes)]
    return assemble(builder, [builder.extract_element(vector, lane) for lane in positions])


@primitive
def to_float(builder: Builder, vector: ir.Value) -> ir.Value:
    if is_float(vector.type):
        return vector
    return builder.sitofp(vector, ir.VectorType(SINGLE, vector.type.count))


@primitive
def where(builder: Builder, condition: ir.Value, yes: Value, no: Value) -> ir.Value:
    return builder.select(condition, *broadcast(builder, yes, no))


@primitive
def is_nan(builder: Builder, vector: ir.Value) -> ir.Value:
    return builder.fcmp_unordered("uno", vector, vector)


@primitive
def within(builder: Builder, position: Value, size: Value) -> ir.Value:
    """``0 <= position < size`` in one comparison."""
    return builder.icmp_unsigned("<", word(position), word(size))


@primitive
def multiply_high(builder: Builder, left: ir.Value, right: ir.Value) -> ir.Value:
    """The upper half of an unsigned 64-bit product. NVVM would not hoist its own intrinsic."""
    product = builder.mul(builder.zext(left, LONG), builder.zext(right, LONG))
    return builder.trunc(builder.lshr(product, LONG(32)), WORD)


@primitive
def opaque(builder: Builder, index: ir.Value) -> ir.Value:
    """The same index, which NVVM will hoist whole instead of mixing its terms into a loop's."""
    return asm(builder, "mov.b32 $0, $1;", [index], [WORD], pure=True)[0]


@primitive
def to_bits(builder: Builder, conditions: ir.Value) -> ir.Value:
    """A vector of one lane, whose bit ``i`` is condition ``i``."""
    bits = WORD(0)
    for lane, holds in enumerate(split(builder, conditions)):
        bits = builder.select(holds, builder.or_(bits, WORD(1 << lane)), bits)
    return assemble(builder, [bits])


@primitive
def from_bits(builder: Builder, bits: ir.Value, lanes: int) -> ir.Value:
    """The inverse of ``to_bits``."""
    (value,) = split(builder, bits)
    masked = [builder.and_(value, WORD(1 << lane)) for lane in range(lanes)]
    return assemble(builder, [builder.icmp_unsigned("!=", bit, WORD(0)) for bit in masked])


@primitive
def fma(builder: Builder, left: Value, right: Value, addend: Value) -> ir.Value:
    """``left * right + addend``, rounded once whatever the compiler would have chosen."""
    left, right, addend = broadcast(builder, left, right, addend)
    if not is_float(addend.type):
        return builder.add(builder.mul(left, right), addend)
    return call_per_lane(builder, ("llvm.fma.f32", "llvm.fma.f64"), left, right, addend)


@primitive
def relu(builder: Builder, vector: ir.Value) -> ir.Value:
    """``max(x, 0)`` in each lane. NaN stays NaN."""
    zero = vector.type(None)
    compare = builder.fcmp_ordered if is_float(vector.type) else builder.icmp_signed
    selected = builder.select(compare("<", vector, zero), zero, vector)
    if vector.type.element != SINGLE:
        return selected
    text = "max.NaN.f32 $0, $1, 0f00000000;"
    lanes = [asm(builder, text, [lane], [SINGLE], pure=True)[0] for lane in split(builder, vector)]
    return builder.select(since_sm80(builder), assemble(builder, lanes), selected)


@primitive
def rsqrt(builder: Builder, vector: ir.Value) -> ir.Value:
    return call_per_lane(builder, ("__nv_rsqrtf", "__nv_rsqrt"), vector)


@primitive
def erf(builder: Builder, vector: ir.Value) -> ir.Value:
    return call_per_lane(builder, ("__nv_erff", "__nv_erf"), vector)


@primitive
def fast_reciprocal(builder: Builder, vector: ir.Value) -> ir.Value:
    """``1 / x``: in one instruction and within one ulp for float32, and exact for float64."""
    if vector.type.element == DOUBLE:
        return builder.fdiv(*broadcast(builder, 1, vector))
    text = "rcp.approx.ftz.f32 $0, $1;"
    lanes = [asm(builder, text, [lane], [SINGLE], pure=True)[0] for lane in split(builder, vector)]
    return assemble(builder, lanes)


@primitive
def scalar(builder: Builder, vector: ir.Value, lane: Value) -> ir.Value:
    """Extract one lane as an ordinary Numba number."""
    return builder.extract_element(vector, word(lane))


@primitive
def like(builder: Builder, number: Value, vector: ir.Value) -> ir.Value:
    """Convert an ordinary Numba number to one lane of ``vector``'s type."""
    number = word(number)
    return assemble(builder, [convert(builder, number, vector.type.element)])


@primitive
def as_integer(builder: Builder, index: ir.Value) -> Typed:
    """An index as an ordinary Numba number."""
    return Typed(index, types.int32)
