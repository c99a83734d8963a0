"""Python's operators on indices, vectors, pointers and registers."""

import functools
import operator

from llvmlite import ir
from numba.cuda import types

from nbops.kernels.isa.lowering import Pointer, Value, overload
from nbops.kernels.isa.types import IndexType, MachineType, RegistersType, VectorType
from nbops.llvm.instructions import Builder, assemble
from nbops.llvm.primitives import Typed
from nbops.llvm.scalars import DOUBLE, SINGLE, WORD, is_float, word

# Name: (on integers, on floats). Division is unsigned: no kernel divides a negative index.
_ARITHMETIC = {
    "add": ("add", "fadd"),
    "sub": ("sub", "fsub"),
    "mul": ("mul", "fmul"),
    "truediv": ("", "fdiv"),
    "floordiv": ("udiv", ""),
    "mod": ("urem", ""),
    "lshift": ("shl", ""),
    "rshift": ("lshr", ""),
    "and": ("and_", ""),
    "or": ("or_", ""),
    "xor": ("xor", ""),
}
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}


def broadcast(builder: Builder, *operands: Value) -> list[ir.Value]:
    """The operands in one type: the widest vector's, or an index if there is no vector."""
    vectors = [value.type for value in operands if isinstance(word(value).type, ir.VectorType)]
    if not vectors:
        return [word(value) for value in operands]
    kind = max(vectors, key=lambda vector: vector.count)
    return [_spread(builder, value, kind) for value in operands]


def _spread(builder: Builder, value: Value, kind: ir.VectorType) -> ir.Value:
    if isinstance(value, int):
        value = kind.element(value)
    if value.type == kind:
        return value
    if isinstance(value.type, ir.VectorType):
        if value.type.count != 1:
            raise TypeError(f"cannot broadcast {value.type} to {kind}")
        value = builder.extract_element(value, WORD(0))
    if value.type == DOUBLE and kind.element == SINGLE:
        value = builder.fptrunc(value, SINGLE)
    return assemble(builder, [value] * kind.count)


def arithmetic(name: str, builder: Builder, left: Value, right: Value) -> Value:
    if isinstance(left, Pointer) and name == "add":
        return left.moved(builder, right)
    left, right = broadcast(builder, left, right)
    return getattr(builder, _ARITHMETIC[name][is_float(left.type)])(left, right)


def compare(symbol: str, builder: Builder, left: Value, right: Value) -> ir.Value:
    left, right = broadcast(builder, left, right)
    emit = builder.fcmp_ordered if is_float(left.type) else builder.icmp_signed
    return emit(symbol, left, right)


def _extreme(symbol: str, builder: Builder, left: Value, right: Value) -> ir.Value:
    left, right = broadcast(builder, left, right)
    return builder.select(compare(symbol, builder, left, right), left, right)


def _member(builder: Builder, members: tuple[Value, ...], position: ir.Value) -> Value:
    """A chain of selects, which folds away once the position is a constant."""
    chosen = members[0]
    for candidate, member in enumerate(members[1:], start=1):
        chosen = _select(builder, compare("==", builder, position, candidate), member, chosen)
    return chosen


def _select(builder: Builder, condition: ir.Value, yes: Value, no: Value) -> Value:
    if isinstance(yes, tuple):
        return tuple(_select(builder, condition, *pair) for pair in zip(yes, no, strict=True))
    if isinstance(yes, Typed):
        return Typed(builder.select(condition, yes.value, no.value), yes.kind)
    return builder.select(condition, yes, no)


def _lane(builder: Builder, vector: ir.Value, lane: Value) -> ir.Value:
    return assemble(builder, [builder.extract_element(vector, word(lane))])


def register_at(builder: Builder, registers: ir.Value, position: Value) -> ir.Value:
    return builder.gep(registers, [WORD(0), word(position)], inbounds=True)


def _read_register(builder: Builder, registers: ir.Value, position: Value) -> ir.Value:
    return builder.load(register_at(builder, registers, position))


def _write_register(builder: Builder, registers: ir.Value, position: Value, value: Value) -> None:
    builder.store(value, register_at(builder, registers, position))


_NUMBERS = (types.Number, types.IntegerLiteral)
_BINARY = [(MachineType, MachineType)]
_BINARY += [pair for kind in _NUMBERS for pair in ((MachineType, kind), (kind, MachineType))]

for _name in _ARITHMETIC:
    for _spelling in (f"__{_name}__", f"__i{_name}__"):
        overload(getattr(operator, _spelling), functools.partial(arithmetic, _name), *_BINARY)
for _name, _symbol in _COMPARISONS.items():
    overload(getattr(operator, _name), functools.partial(compare, _symbol), *_BINARY)
overload(min, functools.partial(_extreme, "<"), *_BINARY)
overload(max, functools.partial(_extreme, ">"), *_BINARY)
overload(operator.getitem, _member, (types.UniTuple, IndexType))
overload(operator.getitem, _lane, (VectorType, types.Any))
overload(operator.getitem, _read_register, (RegistersType, types.Any))
overload(operator.setitem, _write_register, (RegistersType, types.Any, MachineType))
