"""Primitives on the GPU, and inline PTX.

See ``nbops.llvm.primitives``. Here integers are 32 bits wide, vectors are plain LLVM values, and a
global address comes as a ``Pointer``.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types

from nbops.kernels.isa.types import (
    Constant,
    IndexType,
    MachineType,
    PointerType,
    RegistersType,
    VectorType,
    index,
)
from nbops.llvm.instructions import Builder
from nbops.llvm.primitives import Primitives, Typed
from nbops.llvm.scalars import DOUBLE, LONG, SINGLE, WORD, word

Value = Any

SHORT = ir.IntType(16)

_INTEGERS = {WORD: index, LONG: types.uint64}
_CONSTRAINTS = {SHORT: "h", WORD: "r", LONG: "l", SINGLE: "f", DOUBLE: "d"}


class Pointer(Typed):
    """An address in global memory, with the dtype of its elements."""

    @property
    def dtype(self) -> np.dtype:
        return self.kind.dtype

    def moved(self, builder: Builder, elements: Value) -> "Pointer":
        distance = builder.mul(builder.sext(word(elements), LONG), LONG(self.dtype.itemsize))
        return Pointer(builder.add(self.value, distance), self.kind)


class GpuPrimitives(Primitives):
    def operand(self, builder: Builder, kind: types.Type, value: ir.Value) -> Value:
        if isinstance(kind, Constant):
            return kind.value
        if isinstance(kind, PointerType):
            return Pointer(value, kind)
        if kind == types.int64:
            return builder.trunc(value, WORD)
        plain = MachineType, types.Number, types.Boolean, types.Literal, types.BaseTuple
        if isinstance(kind, plain):
            return super().operand(builder, kind, value)
        return Typed(value, kind)

    def result(self, builder: Builder, result: Value) -> Typed:
        kind = getattr(result, "type", None)
        if isinstance(kind, ir.VectorType):
            return Typed(result, VectorType(kind))
        if isinstance(kind, ir.PointerType):
            return Typed(result, RegistersType(kind.pointee.element, kind.pointee.count))
        if kind in _INTEGERS:
            return Typed(result, _INTEGERS[kind])
        return super().result(builder, result)


_PRIMITIVES = GpuPrimitives("cuda")
primitive, overload, declare = _PRIMITIVES.define, _PRIMITIVES.overload, _PRIMITIVES.declare
for _type in (IndexType, VectorType, PointerType, RegistersType):
    _PRIMITIVES.register(_type)


def asm(
    builder: Builder,
    text: str,
    operands: Sequence[Value] = (),
    results: Sequence[ir.Type] = (),
    *,
    updated: Sequence[ir.Value] = (),
    guard: Value = True,
    pure: bool = False,
) -> list[ir.Value]:
    """Emit inline PTX. ``$0`` onward are the results or ``updated`` values, then the operands."""
    operands = [word(value) for value in operands]
    results = [value.type for value in updated] or list(results)
    if guard is not True:
        # NVVM takes no predicate operand; ptxas undoes the detour through a word.
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${len(results) + len(operands)}, 0; @p {text} }}"
        operands.append(WORD(0) if guard is False else builder.zext(guard, WORD))
    constraints = [f"={_CONSTRAINTS[kind]}" for kind in results]
    constraints += [_CONSTRAINTS[value.type] for value in operands]
    constraints += [str(position) for position in range(len(updated))]
    constraints += [] if pure else ["~{memory}"]
    inputs = [*operands, *updated]
    returned = results[0] if len(results) == 1 else ir.LiteralStructType(results)
    kind = ir.FunctionType(returned if results else ir.VoidType(), [v.type for v in inputs])
    call = builder.call(
        ir.InlineAsm(kind, text, ",".join(constraints), side_effect=not pure),
        inputs,
        attrs=("readnone", "nounwind") if pure else ("convergent", "nounwind"),
    )
    if len(results) == 1:
        return [call]
    return [builder.extract_value(call, position) for position in range(len(results))]


def braces(first: int, count: int) -> str:
    """Spell consecutive asm operands as a PTX vector: ``{$0, $1}``."""
    return "{" + ", ".join(f"${first + position}" for position in range(count)) + "}"
