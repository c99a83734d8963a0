"""Primitives on the CPU: pointers, vector operators, and masked loads and stores.

In Numba code, vectors take ``abs`` and ``+ - * /``, with numbers too, and each operation rounds
as NumPy's does. ``pointer + n`` moves by elements, and ``pointer[n]`` reads one.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import models, register_model

from nbops.llvm.host import CACHE_LINE
from nbops.llvm.instructions import Builder, call, choose
from nbops.llvm.primitives import LlvmType, Primitives, Typed
from nbops.llvm.scalars import BYTE, DOUBLE, HALF, HALF_WORD, LONG, SINGLE, WORD, suffix
from nbops.llvm.vectors import live_lanes


class _HalfType(LlvmType):
    pass


# By NumPy's name. Numba has no 16-bit floats, and LLVM is given a bfloat16 as its bits.
_ELEMENTS = {
    "float16": (HALF, _HalfType("half", HALF)),
    "bfloat16": (HALF_WORD, types.uint16),
    "float32": (SINGLE, types.float32),
    "float64": (DOUBLE, types.float64),
    "int8": (BYTE, types.int8),
    "int32": (WORD, types.int32),
    "int64": (LONG, types.int64),
}
_NUMBA_TYPES = dict(_ELEMENTS.values())


class HostPointerType(types.CPointer):
    """Numba's C pointer, with ``+``."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


def pointer_to(dtype_name: str) -> HostPointerType:
    return HostPointerType(_ELEMENTS[dtype_name][1])


class ConstantType(LlvmType):
    """Takes up a word of a record, and hands primitives a Python object as they are compiled."""

    def __init__(self, value: Any) -> None:
        super().__init__(f"Constant({value})", LONG)
        self.value = value


class _CpuPrimitives(Primitives):
    def operand(self, builder: Builder, kind: types.Type, value: ir.Value) -> Any:
        if isinstance(kind, ConstantType | types.NoneType | types.Omitted):
            return getattr(kind, "value", None)
        if isinstance(kind, types.Literal):
            return value.type(kind.literal_value)
        return super().operand(builder, kind, value)

    def result(self, builder: Builder, result: Any) -> Typed:
        if isinstance(getattr(result, "type", None), ir.PointerType):
            return Typed(result, HostPointerType(_NUMBA_TYPES[result.type.pointee]))
        return super().result(builder, result)


register_model(HostPointerType)(models.PointerModel)
_PRIMITIVES = _CpuPrimitives("cpu")
primitive = _PRIMITIVES.define
_PRIMITIVES.register(_HalfType)
_PRIMITIVES.register(ConstantType)


def _apply(operation: Callable, builder: Builder, *operands: Any) -> Any:
    return operation(*operands)


def _advance(builder: Builder, pointer: ir.Value, elements: ir.Value) -> ir.Value:
    return builder.gep(pointer, [elements])


_VECTOR = _PRIMITIVES.vector_type
_PAIRS = (_VECTOR, _VECTOR), (_VECTOR, types.Number), (types.Number, _VECTOR)
for _operation in (operator.add, operator.sub, operator.mul, operator.truediv):
    _PRIMITIVES.overload(_operation, functools.partial(_apply, _operation), *_PAIRS)
_PRIMITIVES.overload(abs, functools.partial(_apply, abs), (_VECTOR,))
_PRIMITIVES.overload(operator.add, _advance, (HostPointerType, types.Integer))


def reader(kind: types.Type) -> Any:
    """Define a primitive that casts an address to a ``kind`` of pointer, or loads a record."""

    def read(builder: Builder, address: ir.Value) -> Typed:
        layout = _PRIMITIVES.context.get_value_type(kind)
        if isinstance(kind, HostPointerType):
            return Typed(builder.inttoptr(address, layout), kind)
        return Typed(builder.load(builder.inttoptr(address, layout.as_pointer())), kind)

    return primitive(read)


def itemsize(pointer: ir.Value) -> int:
    element = pointer.type.pointee
    return {HALF: 2, SINGLE: 4, DOUBLE: 8}.get(element) or element.width // 8


def whole_or_part(builder: Builder, live: Any, lanes: int, emit: Callable[[Any], Any]) -> Any:
    """Run ``emit(None)`` if all lanes are live, and else ``emit(live)``.

    Masked accesses are slow on some processors, so only a ragged edge should use them.
    """
    if live is None:
        return emit(None)
    is_whole = builder.icmp_signed(">=", live, LONG(lanes))
    return choose(builder, is_whole, lambda: emit(None), lambda: emit(live), likely=True)


def load_vector(builder: Builder, pointer: ir.Value, lanes: int, live: Any = None) -> ir.Value:
    """Load ``lanes`` elements, or by a mask the first ``live`` with zeros after them."""
    kind = ir.VectorType(pointer.type.pointee, lanes)
    address = builder.bitcast(pointer, kind.as_pointer())
    if live is None:
        return builder.load(address, align=1)
    mask, name = live_lanes(builder, live, lanes).value, f"llvm.masked.load.{suffix(kind)}.p0"
    return call(builder, name, kind, address, WORD(1), mask, kind(None))


def store_vector(builder: Builder, pointer: ir.Value, vector: ir.Value, live: Any = None) -> None:
    """Store all lanes, or by a mask the first ``live``."""
    kind = vector.type
    address = builder.bitcast(pointer, kind.as_pointer())
    if live is None:
        builder.store(vector, address, align=1)
        return
    mask, name = live_lanes(builder, live, kind.count).value, f"llvm.masked.store.{suffix(kind)}.p0"
    call(builder, name, ir.VoidType(), vector, address, WORD(1), mask)


@primitive
def per_cache_line(builder: Builder, pointer: ir.Value) -> ir.Value:
    return LONG(CACHE_LINE // itemsize(pointer))


@primitive
def prefetch(builder: Builder, pointer: ir.Value) -> None:
    """Prefetch a cache line. This never faults, wherever it points."""
    for_reading, into_every_level, as_data = WORD(0), WORD(3), WORD(1)
    address = builder.bitcast(pointer, BYTE.as_pointer())
    call(
        builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data
    )


def opaque(builder: Builder, value: ir.Value) -> ir.Value:
    """Hide a value's origin, so that LLVM does not rewrite the addresses made from it."""
    copy = ir.InlineAsm(ir.FunctionType(value.type, [value.type]), "", "=r,0")
    return builder.call(copy, [value])
