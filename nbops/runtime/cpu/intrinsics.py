"""Single steps of native CPU code that Numba lacks: atomics, the clock, calls by address.

A counter is an element of an ``int64`` array, named by its pointer and position. What a thread
wrote before it changed a counter is seen by any thread that sees the change.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, type_callable

from nbops.runtime.cpu import cpu_jit

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_EAGER_SPINS = 20_000  # some tens of microseconds


def instruction(define: Callable[..., tuple[Any, Callable[..., Any]]]) -> Any:
    """An intrinsic from ``define(*types) -> (result type, emit(builder, *values))``."""

    def stub(*arguments: Any) -> Any:
        raise NotImplementedError(f"{define.__name__} exists only in native code")

    @type_callable(stub)
    def typer(context: Any) -> Any:
        @functools.wraps(define)
        def result_type(*argument_types: Any) -> Any:
            return define(*argument_types)[0]

        return result_type

    @lower_builtin(stub, types.VarArg(types.Any))
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result = define(*signature.args)[1](builder, *values)
        return context.get_dummy_value() if signature.return_type == types.none else result

    return stub


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@instruction
def words_at(address: Any) -> Any:
    """The address as a pointer to ``int64``."""
    pointer = _I64.as_pointer()
    return types.CPointer(types.int64), lambda builder, value: builder.inttoptr(value, pointer)


@instruction
def peek(counters: Any, position: Any) -> Any:
    def emit(builder: Any, first: Any, index: Any) -> Any:
        return builder.load_atomic(builder.gep(first, [index]), "acquire", 8)

    return types.int64, emit


def _read_and_change(operation: str) -> Any:
    def emit(builder: Any, first: Any, index: Any, value: Any) -> Any:
        return builder.atomic_rmw(operation, builder.gep(first, [index]), value, "acq_rel")

    return instruction(lambda counters, position, value: (types.int64, emit))


fetch_add = _read_and_change("add")
exchange = _read_and_change("xchg")


@instruction
def give_way() -> Any:
    """Let another thread have this core, if one is waiting for it."""
    name = "SwitchToThread" if os.name == "nt" else "sched_yield"
    return types.none, lambda builder: emit_call(builder, name, _I32)


@instruction
def microseconds() -> Any:
    """On a clock that never goes back."""

    def emit(builder: Any) -> Any:
        if os.name == "nt":
            return builder.mul(emit_call(builder, "GetTickCount64", _I64), _I64(1000))
        now = cgutils.alloca_once(builder, _I64, 2)
        emit_call(builder, "clock_gettime", _I32, _I32(time.CLOCK_MONOTONIC), now)
        seconds, nanoseconds = (builder.load(builder.gep(now, [_I64(i)])) for i in range(2))
        return builder.add(builder.mul(seconds, _I64(10**6)), builder.sdiv(nanoseconds, _I64(1000)))

    return types.int64, emit


@instruction
def call_at(address: Any, arguments: Any) -> Any:
    """Call a ``cpu_jit.NativeFunction`` with a tuple. The result says whether it returned."""

    def emit(builder: Any, function: Any, values: Any) -> Any:
        unread = cgutils.alloca_once(builder, _I64, 2)
        operands = [unread, unread, *cgutils.unpack_tuple(builder, values)]
        kind = ir.FunctionType(_I32, [operand.type for operand in operands])
        status = builder.call(builder.inttoptr(function, kind.as_pointer()), operands)
        matches = (builder.icmp_signed("==", status, _I32(code)) for code in cpu_jit.RETURNED)
        return builder.or_(*matches)

    return types.boolean, emit


@cpu_jit.jit
def wait_for(counters: Any, position: int, count: int) -> None:
    """Until the counter has reached ``count``."""
    spins = 0
    while peek(counters, position) < count:
        spins += 1
        if spins > _EAGER_SPINS:
            give_way()
