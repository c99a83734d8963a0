"""Pointers and vector registers for Numba code.

Vectors take ``+ - * /``, with one another or with numbers, and each operation rounds as NumPy's
does. ``pointer + n`` moves by elements, and ``pointer[n]`` reads one.
"""

import functools
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nbops.kernels.cpu import registers
from nbops.runtime.cpu import cpu_jit
from nbops.runtime.cpu.host_memory import CACHE_LINE
from nbops.runtime.cpu.intrinsics import emit_call, instruction

REGISTERS = registers.host()
_I32, _I64 = ir.IntType(32), ir.IntType(64)

native = cpu_jit.jit
inlined = functools.partial(cpu_jit.jit, inline=True)


class Pointer(types.CPointer):
    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = 8 * REGISTERS.vector_bytes // dtype.bitwidth
        element = ir.FloatType() if dtype.bitwidth == 32 else ir.DoubleType()
        self.llvm = ir.VectorType(element, self.lanes)
        self.suffix = f"v{self.lanes}f{dtype.bitwidth}"
        super().__init__(f"Vector({dtype})")


register_model(Pointer)(models.PointerModel)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def emit_splat(builder: Any, scalar: Any, lanes: int) -> Any:
    undefined = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(undefined, scalar, _I32(0))
    return builder.shuffle_vector(first, undefined, ir.VectorType(_I32, lanes)(None))


def emit_load(builder: Any, vector: Vector, pointer: Any, live: Any = None) -> Any:
    """All lanes, or the first ``live`` with zeros after them."""
    address = builder.bitcast(pointer, vector.llvm.as_pointer())
    if live is None:
        return builder.load(address, align=1)
    mask, name = _emit_mask(builder, vector, live), f"llvm.masked.load.{vector.suffix}.p0"
    return emit_call(builder, name, vector.llvm, address, _I32(1), mask, vector.llvm(None))


def emit_store(builder: Any, vector: Vector, pointer: Any, value: Any, live: Any = None) -> None:
    address = builder.bitcast(pointer, vector.llvm.as_pointer())
    if live is None:
        builder.store(value, address, align=1)
        return
    mask, name = _emit_mask(builder, vector, live), f"llvm.masked.store.{vector.suffix}.p0"
    emit_call(builder, name, ir.VoidType(), value, address, _I32(1), mask)


def emit_prefetch(builder: Any, pointer: Any) -> None:
    for_reading, into_every_level, as_data = _I32(0), _I32(3), _I32(1)
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    emit_call(
        builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data
    )


def emit_opaque(builder: Any, value: Any) -> Any:
    copy = ir.InlineAsm(ir.FunctionType(value.type, [value.type]), "", "=r,0")
    return builder.call(copy, [value])


def _emit_mask(builder: Any, vector: Vector, live: Any) -> Any:
    lane_numbers = ir.VectorType(_I32, vector.lanes)(list(range(vector.lanes)))
    limit = emit_splat(builder, builder.trunc(live, _I32), vector.lanes)
    return builder.icmp_signed("<", lane_numbers, limit)


@instruction
def lanes(pointer: Pointer) -> Any:
    return types.int64, lambda builder, _: _I64(Vector(pointer.dtype).lanes)


@instruction
def per_cache_line(pointer: Pointer) -> Any:
    return types.int64, lambda builder, _: _I64(8 * CACHE_LINE // pointer.dtype.bitwidth)


@instruction
def is_null(pointer: Pointer) -> Any:
    return types.boolean, cgutils.is_null


@instruction
def zeros(pointer: Pointer) -> Any:
    """A vector of the pointer's element type."""
    vector = Vector(pointer.dtype)
    return vector, lambda builder, _: vector.llvm(None)


@instruction
def load(pointer: Pointer) -> Any:
    vector = Vector(pointer.dtype)
    return vector, lambda builder, address: emit_load(builder, vector, address)


@instruction
def store(pointer: Pointer, vector: Vector) -> Any:
    return types.none, lambda builder, address, value: emit_store(builder, vector, address, value)


@instruction
def load_some(pointer: Pointer, live: Any) -> Any:
    """Touches no more than ``live`` elements."""
    vector = Vector(pointer.dtype)

    def emit(builder: Any, address: Any, count: Any) -> Any:
        result = cgutils.alloca_once(builder, vector.llvm)
        is_whole = builder.icmp_signed(">=", count, _I64(vector.lanes))
        with builder.if_else(is_whole, likely=True) as branches:
            for branch, limit in zip(branches, (None, count), strict=True):
                with branch:
                    builder.store(emit_load(builder, vector, address, limit), result)
        return builder.load(result)

    return vector, emit


@instruction
def store_some(pointer: Pointer, vector: Vector, live: Any) -> Any:
    def emit(builder: Any, address: Any, value: Any, count: Any) -> None:
        is_whole = builder.icmp_signed(">=", count, _I64(vector.lanes))
        with builder.if_else(is_whole, likely=True) as branches:
            for branch, limit in zip(branches, (None, count), strict=True):
                with branch:
                    emit_store(builder, vector, address, value, limit)

    return types.none, emit


@instruction
def transpose(source: Pointer, source_pitch: Any, to: Pointer, pitch: Any) -> Any:
    """Copy a square, one vector wide, with its rows turned into columns."""
    vector = Vector(source.dtype)
    size = vector.lanes

    def emit(builder: Any, first: Any, from_pitch: Any, corner: Any, to_pitch: Any) -> None:
        def row_at(start: Any, distance: Any, i: int) -> Any:
            return builder.gep(start, [builder.mul(distance, _I64(i))])

        def swapped(i: int, side: int) -> Any:
            """Row ``i``, once each square of twice ``side`` has swapped its off-diagonal blocks."""
            picks = [(lane & ~side | i & side) + size * bool(lane & side) for lane in range(size)]
            mask = ir.VectorType(_I32, size)(picks)
            return builder.shuffle_vector(rows[i & ~side], rows[i | side], mask)

        rows = [emit_load(builder, vector, row_at(first, from_pitch, i)) for i in range(size)]
        for level in range(size.bit_length() - 1):
            rows = [swapped(i, 1 << level) for i in range(size)]
        for i, row in enumerate(rows):
            emit_store(builder, vector, row_at(corner, to_pitch, i), row)

    return types.none, emit


@instruction
def prefetch(pointer: Pointer) -> Any:
    """Never faults, wherever it points."""
    return types.none, emit_prefetch


@instruction
def polynomial(x: Vector, coefficients: Any) -> Any:
    """From a tuple of floats, the highest power's first. It fuses what the processor can."""

    def emit(builder: Any, value: Any, numbers: Any) -> Any:
        total, *others = (
            emit_splat(builder, builder.fptrunc(number, x.llvm.element), x.lanes)
            for number in cgutils.unpack_tuple(builder, numbers)
        )
        for other in others:
            total = emit_call(builder, f"llvm.fmuladd.{x.suffix}", x.llvm, total, value, other)
        return total

    return x, emit


@instruction
def magnitude(x: Vector) -> Any:
    return x, lambda builder, value: emit_call(builder, f"llvm.fabs.{x.suffix}", x.llvm, value)


@instruction
def if_positive(test: Vector, then: Vector, otherwise: Vector) -> Any:
    """Lane by lane, ``otherwise`` where ``test <= 0``. So NaN counts as positive."""

    def emit(builder: Any, tested: Any, first: Any, second: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<=", tested, test.llvm(None)), second, first)

    return test, emit


@instruction
def opaque(number: Any) -> Any:
    """The number, with its origin hidden. LLVM does not rewrite a loop that counts with it."""
    return number, emit_opaque


@instruction
def keep_out_of_line() -> Any:
    """One copy of the calling function compiles sooner, and has the registers to itself."""
    return types.none, lambda builder: builder.function.attributes.add("noinline")


@instruction
def stack_table(size: Any) -> Any:
    """Room for ``size`` integers, which must be a constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None, None
    count = size.literal_value
    return Pointer(types.int64), lambda builder, _: cgutils.alloca_once(builder, _I64, count)


def reader(kind: Any) -> Any:
    """An intrinsic that gives the ``kind`` of value, a pointer or a record, at an address."""

    @intrinsic
    def read(context: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            layout = context.get_value_type(kind)
            if isinstance(kind, Pointer):
                return builder.inttoptr(values[0], layout)
            return builder.load(builder.inttoptr(values[0], layout.as_pointer()))

        return kind(types.int64), emit

    return read


@lower_builtin(operator.add, Pointer, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(values[0], [values[1]])


def _define_arithmetic(operation: Any, name: str) -> None:
    @type_callable(operation)
    def typer(context: Any) -> Any:
        def result_type(left: Any, right: Any) -> Any:
            if isinstance(left, Pointer) and isinstance(right, types.Integer):
                return left if operation is operator.add else None
            return next((side for side in (left, right) if isinstance(side, Vector)), None)

        return result_type

    @lower_builtin(operation, Vector, Vector)
    @lower_builtin(operation, Vector, types.Number)
    @lower_builtin(operation, types.Number, Vector)
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.return_type

        def widened(value: Any, kind: Any) -> Any:
            if kind == vector:
                return value
            element = context.cast(builder, value, kind, vector.dtype)
            return emit_splat(builder, element, vector.lanes)

        return getattr(builder, name)(*map(widened, values, signature.args))


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
