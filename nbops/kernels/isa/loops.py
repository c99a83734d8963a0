"""Loops over 32-bit indices, and ``static_range``, which is ``#pragma unroll``."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType, iternext_impl
from numba.cuda.extending import core_models, lower_builtin, register_model
from numba.cuda.typing.templates import Signature, signature

from nbops.kernels.isa.lowering import declare
from nbops.kernels.isa.structs import CallType
from nbops.kernels.isa.types import index, narrowed
from nbops.llvm.instructions import Builder
from nbops.llvm.scalars import WORD


def static_range(*bounds: int) -> range:
    """``range`` with constant bounds and a positive step, unrolled into straight-line code."""
    return range(*bounds)


def tabulate(count: int, function: Callable[..., Any], *arguments: Any) -> tuple[Any, ...]:
    """The tuple of ``function(i, *arguments)`` for each ``i`` below the constant ``count``."""
    return tuple(function(position, *arguments) for position in range(count))


class _LoopType(types.SimpleIteratorType):
    def __init__(self, unrolled: bool, counter: types.Type = index) -> None:
        super().__init__(f"static_range_{counter}" if unrolled else "index_range", counter)
        self.unrolled = unrolled


@register_model(_LoopType)
class _LoopModel(core_models.StructModel):
    def __init__(self, manager: Any, kind: _LoopType) -> None:
        counter = kind.yield_type
        members = [("next", types.EphemeralPointer(counter)), ("stop", counter), ("step", counter)]
        super().__init__(manager, kind, members)


def _loop_signature(bounds: tuple[types.Type, ...], unrolled: bool) -> Signature | None:
    if not 1 <= len(bounds) <= 3 or any(narrowed(bound) != index for bound in bounds):
        return None
    return signature(_LoopType(unrolled), *[index] * len(bounds))


declare(static_range, lambda typing, *bounds: _loop_signature(bounds, True))
declare(range, lambda typing, *bounds: _loop_signature(bounds, False) if index in bounds else None)


def _start_loop(context: Any, builder: Builder, called: Signature, bounds: Any) -> ir.Value:
    constant = bounds[0].type
    start, stop, step = [*([constant(0)] if len(bounds) == 1 else []), *bounds, constant(1)][:3]
    loop = context.make_helper(builder, called.return_type)
    loop.next = cgutils.alloca_once_value(builder, start)
    loop.stop, loop.step = stop, step
    return loop._getvalue()


for _function in (static_range, range):
    for _count in (1, 2, 3):
        lower_builtin(_function, *[index] * _count)(_start_loop)


def unroll_over_integers(function: Callable[..., range]) -> None:
    """Make ``function`` a ``static_range`` that counts in plain int64, up or down."""

    def rule(typing: Any, *bounds: types.Type) -> Signature | None:
        if not 1 <= len(bounds) <= 3 or not all(isinstance(b, types.Integer) for b in bounds):
            return None
        return signature(_LoopType(True, types.int64), *[types.int64] * len(bounds))

    declare(function, rule)
    for count in (1, 2, 3):
        lower_builtin(function, *[types.int64] * count)(_start_loop)


@lower_builtin("iternext", _LoopType)
@iternext_impl(RefType.UNTRACKED)
def _advance(context: Any, builder: Builder, called: Signature, values: Any, result: Any) -> None:
    (kind,) = called.args
    if kind.unrolled:
        _mark_back_edges(builder, _unroll_hint(builder.module))
    loop = context.make_helper(builder, kind, values[0])
    current = builder.load(loop.next)
    builder.store(builder.add(current, loop.step), loop.next)
    goes_on = builder.icmp_signed("<", current, loop.stop)
    if kind.yield_type != index:
        descends = builder.icmp_signed("<", loop.step, loop.step.type(0))
        goes_on = builder.select(descends, builder.icmp_signed(">", current, loop.stop), goes_on)
    result.set_valid(goes_on)
    result.yield_(current)


def _mark_back_edges(builder: Builder, hint: ir.Value) -> None:
    """Put the metadata of ``#pragma unroll`` on the jumps of the loop whose header this is.

    LLVM reads it from the back edge: at first a jump to the header, and once the loop is rotated
    the header's own test. Numba emits both later, and offers no hook for them.
    """
    header = builder.block
    # A loop around another is entered, on every turn, through a block that only leads to it.
    ended = (block for block in builder.function.blocks if block.is_terminated)
    entries = [header, *(block for block in ended if list(block.terminator.operands) == [header])]
    terminate = builder._set_terminator

    def terminate_and_mark(jump: ir.Instruction) -> ir.Instruction:
        if builder.block is header or any(entry in jump.operands for entry in entries):
            jump.set_metadata("llvm.loop", hint)
        return terminate(jump)

    builder._set_terminator = terminate_and_mark


def _unroll_hint(module: ir.Module) -> ir.Value:
    hint = _SelfReference(module, [], name=str(len(module.metadata)))
    hint.operands = (hint, module.add_metadata(["llvm.loop.unroll.full"]))
    return hint


class _SelfReference(ir.values.MDValue):
    """Metadata that lists itself, which llvmlite would otherwise hash for ever."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def _tabulate_signature(typing: Any, count: Any, function: Any, *kinds: Any) -> Signature | None:
    if not isinstance(count, types.IntegerLiteral) or not isinstance(function, CallType):
        return None
    each = function.get_call_type(typing, (index, *kinds), {})
    result = types.BaseTuple.from_types([each.return_type] * count.literal_value)
    return signature(result, count, function, *each.args[1:])


declare(tabulate, _tabulate_signature)


@lower_builtin(tabulate, types.VarArg(types.Any))
def _tabulate(context: Any, builder: Builder, called: Signature, values: Any) -> ir.Value:
    count, function, *kinds = called.args
    members = [
        function.emit(context, builder, (index, *kinds), [values[1], WORD(position), *values[2:]])
        for position in range(count.literal_value)
    ]
    return context.make_tuple(builder, called.return_type, members)
