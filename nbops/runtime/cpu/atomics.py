"""Primitives for threads in native code: atomics, spin waits, the clock and calls by address.

A counter is an element of an ``int64`` array, named by its pointer and position. What a thread
wrote before it changed a counter is seen by any thread that sees the change.
"""

import os
import time
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from nbops.llvm.cpu import HostPointerType, primitive, reader
from nbops.llvm.instructions import Builder, call
from nbops.llvm.scalars import LONG, WORD
from nbops.runtime.cpu import cpu_jit

_EAGER_SPINS = 20_000  # some tens of microseconds

words_at = reader(HostPointerType(types.int64))


@primitive
def atomic_load(builder: Builder, counters: ir.Value, position: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.gep(counters, [position]), "acquire", 8)


@primitive
def fetch_add(builder: Builder, counters: ir.Value, position: ir.Value, value: Any) -> ir.Value:
    return builder.atomic_rmw("add", builder.gep(counters, [position]), value, "acq_rel")


@primitive
def exchange(builder: Builder, counters: ir.Value, position: ir.Value, value: Any) -> ir.Value:
    return builder.atomic_rmw("xchg", builder.gep(counters, [position]), value, "acq_rel")


@primitive
def yield_core(builder: Builder) -> None:
    """Let another thread have this core, if one is waiting for it."""
    call(builder, "SwitchToThread" if os.name == "nt" else "sched_yield", WORD)


@primitive
def microseconds(builder: Builder) -> ir.Value:
    """Read the monotonic clock."""
    if os.name == "nt":
        return builder.mul(call(builder, "GetTickCount64", LONG), LONG(1000))
    now = cgutils.alloca_once(builder, LONG, 2)
    call(builder, "clock_gettime", WORD, WORD(time.CLOCK_MONOTONIC), now)
    seconds, nanoseconds = (builder.load(builder.gep(now, [LONG(i)])) for i in range(2))
    return builder.add(builder.mul(seconds, LONG(10**6)), builder.sdiv(nanoseconds, LONG(1000)))


@primitive
def call_at(builder: Builder, address: ir.Value, *arguments: ir.Value) -> ir.Value:
    """Call a ``cpu_jit.NativeFunction`` by its address. The result is false if it raised."""
    unread = cgutils.alloca_once(builder, LONG, 2)
    operands = [unread, unread, *arguments]
    kind = ir.FunctionType(WORD, [operand.type for operand in operands])
    status = builder.call(builder.inttoptr(address, kind.as_pointer()), operands)
    return builder.or_(*(builder.icmp_signed("==", status, WORD(ok)) for ok in cpu_jit.RETURNED))


@cpu_jit.jit
def wait_for(counters: Any, position: int, count: int) -> None:
    """Spin until the counter has reached ``count``."""
    spins = 0
    while atomic_load(counters, position) < count:
        spins += 1
        if spins > _EAGER_SPINS:
            yield_core()
