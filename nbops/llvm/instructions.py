"""Helpers that emit a few LLVM instructions: calls, branches, conversions and vector lanes."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

from nbops.llvm.scalars import BIT, DOUBLE, WORD, is_float, long

Builder = Any  # an llvmlite IRBuilder


def smaller(builder: Builder, a: Any, b: Any) -> ir.Value:
    return builder.select(builder.icmp_signed("<", long(a), long(b)), long(a), long(b))


def call(builder: Builder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic, or a function of libc or libdevice."""
    function = builder.module.globals.get(name)
    if function is None:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, kind, name)
    return builder.call(function, operands)


def choose(
    builder: Builder, condition: ir.Value, yes: Callable, no: Callable, likely: bool | None = None
) -> Any:
    """Emit an if-else from two emitters. The result is that of the branch taken, if it has one."""
    results = []
    with builder.if_else(condition, likely) as branches:
        for branch, emit in zip(branches, (yes, no), strict=True):
            with branch:
                results.append((emit(), builder.block))
    if results[0][0] is None:
        return None
    joined = builder.phi(results[0][0].type)
    for value, block in results:
        joined.add_incoming(value, block)
    return joined


def convert(builder: Builder, value: ir.Value, kind: ir.Type) -> ir.Value:
    """Convert a scalar or a vector to another numeric type, as C does."""
    if value.type == kind:
        return value
    source, target = (getattr(each, "element", each) for each in (value.type, kind))
    if is_float(source):
        name = "fpext" if target == DOUBLE else "fptrunc" if is_float(target) else "fptosi"
    elif source == BIT:
        name = "uitofp" if is_float(target) else "zext"
    else:
        name = "sitofp" if is_float(target) else "sext" if target.width > source.width else "trunc"
    return getattr(builder, name)(value, kind)


def split(builder: Builder, vector: ir.Value) -> list[ir.Value]:
    """Extract every lane of a vector."""
    return [builder.extract_element(vector, WORD(lane)) for lane in range(vector.type.count)]


def assemble(builder: Builder, lanes: Sequence[ir.Value]) -> ir.Value:
    """Build a vector from scalars."""
    vector = ir.VectorType(lanes[0].type, len(lanes))(ir.Undefined)
    for lane, value in enumerate(lanes):
        vector = builder.insert_element(vector, value, WORD(lane))
    return vector


def call_per_lane(builder: Builder, names: tuple[str, str], *vectors: ir.Value) -> ir.Value:
    """Call a scalar function on each lane. ``names`` are its float32 and float64 forms."""
    kind = vectors[0].type.element
    lanes = zip(*(split(builder, vector) for vector in vectors), strict=True)
    return assemble(builder, [call(builder, names[kind == DOUBLE], kind, *lane) for lane in lanes])
