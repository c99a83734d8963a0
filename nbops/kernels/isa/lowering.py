"""Turns a Python function that builds LLVM instructions into something device code can call.

Such a *primitive* takes an ``IRBuilder`` and then its operands: Python objects for compile-time
constants, ``Pointer`` for global addresses, tuples for tuples, LLVM values for the rest. It is run
once on a scratch builder to find its result type, so it needs no separate typing rule.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import lower_builtin
from numba.cuda.typing.templates import Signature, signature

from nbops.kernels.isa.types import (
    DOUBLE,
    LONG,
    SINGLE,
    WORD,
    Constant,
    MachineType,
    PointerType,
    RegistersType,
    VectorType,
    declare,
    index,
)

Builder = Any  # an llvmlite IRBuilder
Value = Any
Emitter = Callable[..., Value]

_SCALARS = {"i1": types.boolean, "i32": index, "i64": types.uint64}
_SCALARS |= {"float": types.float32, "double": types.float64}
_CONSTRAINTS = {str(WORD): "r", str(LONG): "l", str(SINGLE): "f", str(DOUBLE): "d"}


@dataclass(frozen=True)
class Typed:
    """An LLVM value whose Numba type cannot be told from its LLVM type."""

    value: ir.Value
    kind: Any


class Pointer(Typed):
    @property
    def dtype(self) -> np.dtype:
        return self.kind.dtype

    def moved(self, builder: Builder, elements: Value) -> "Pointer":
        distance = builder.mul(builder.sext(word(elements), LONG), LONG(self.dtype.itemsize))
        return Pointer(builder.add(self.value, distance), self.kind)


def primitive(emit: Emitter) -> Any:
    """Make ``emit`` callable from device code. Other primitives call it with their builder."""
    overload(emit, emit, [(types.VarArg(types.Any),)], lambda *kinds: True)
    return emit


def overload(
    function: Callable[..., Any],
    emit: Emitter,
    patterns: Sequence[tuple[Any, ...]],
    accepts: Callable[..., bool],
) -> None:
    """Implement ``function`` by ``emit`` for the argument types that ``accepts`` takes."""

    @functools.cache
    def rule(*kinds: types.Type) -> Signature | None:
        return signature(_result_type(emit, kinds), *kinds) if accepts(*kinds) else None

    def lower(context: Any, builder: Builder, called: Signature, values: Any) -> ir.Value:
        operands = [_operand(builder, *pair) for pair in zip(called.args, values, strict=True)]
        return _value(context, builder, called.return_type, emit(builder, *operands))

    declare(function, lambda typing, *kinds: rule(*kinds))
    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def word(value: Value) -> ir.Value:
    """An LLVM value as it is, or a Python integer as a 32-bit constant."""
    return WORD(int(value)) if isinstance(value, int) else value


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
    """Inline PTX. ``$0`` onward are the results, or the ``updated`` values; then the operands."""
    operands = [word(value) for value in operands]
    results = [value.type for value in updated] or list(results)
    if guard is not True:
        # NVVM takes no predicate operand; ptxas undoes the detour through a word.
        text = f"{{ .reg .pred p; setp.ne.b32 p, ${len(results) + len(operands)}, 0; @p {text} }}"
        operands.append(WORD(0) if guard is False else builder.zext(guard, WORD))
    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in results]
    constraints += [_CONSTRAINTS[str(value.type)] for value in operands]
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
    """A PTX vector of consecutive asm operands."""
    return "{" + ", ".join(f"${first + position}" for position in range(count)) + "}"


def call(builder: Builder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a libdevice function."""
    function = builder.module.globals.get(name)
    if function is None:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, kind, name)
    return builder.call(function, operands)


def split(builder: Builder, vector: ir.Value) -> list[ir.Value]:
    return [builder.extract_element(vector, WORD(lane)) for lane in range(vector.type.count)]


def assemble(builder: Builder, lanes: Sequence[ir.Value]) -> ir.Value:
    vector = ir.VectorType(lanes[0].type, len(lanes))(ir.Undefined)
    for lane, value in enumerate(lanes):
        vector = builder.insert_element(vector, value, WORD(lane))
    return vector


def _operand(builder: Builder, kind: types.Type, value: ir.Value) -> Value:
    if isinstance(kind, types.Literal):
        return kind.literal_value
    if isinstance(kind, Constant):
        return kind.value
    if isinstance(kind, PointerType):
        return Pointer(value, kind)
    if isinstance(kind, types.BaseTuple):
        members = enumerate(kind.types)
        return tuple(_operand(builder, t, builder.extract_value(value, i)) for i, t in members)
    if kind == types.int64:
        return builder.trunc(value, WORD)
    plain = isinstance(kind, MachineType | types.Number | types.Boolean)
    return value if plain else Typed(value, kind)


def _result_type(emit: Emitter, kinds: Sequence[types.Type]) -> types.Type:
    llvm_types = [cuda_target.target_context.get_value_type(kind) for kind in kinds]
    scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), llvm_types), "scratch")
    builder = ir.IRBuilder(scratch.append_basic_block())
    operands = [_operand(builder, *pair) for pair in zip(kinds, scratch.args, strict=True)]
    return _type_of(emit(builder, *operands))


def _type_of(result: Value) -> types.Type:
    if result is None:
        return types.none
    if isinstance(result, int):
        return types.literal(result)
    if isinstance(result, Typed):
        return result.kind
    if isinstance(result, tuple):
        return types.BaseTuple.from_types([_type_of(member) for member in result])
    if isinstance(result.type, ir.VectorType):
        return VectorType(result.type)
    if isinstance(result.type, ir.PointerType):
        return RegistersType(result.type.pointee.element, result.type.pointee.count)
    return _SCALARS[str(result.type)]


def _value(context: Any, builder: Builder, kind: types.Type, result: Value) -> ir.Value:
    if result is None:
        return context.get_dummy_value()
    if isinstance(result, int):
        return context.get_constant(kind.literal_type, result)
    if isinstance(result, tuple):
        members = [_value(context, builder, *pair) for pair in zip(kind, result, strict=True)]
        return context.make_tuple(builder, kind, members)
    return result.value if isinstance(result, Typed) else result
