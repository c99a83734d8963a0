"""Calls that the linker could not inline: the system's own, and what is not modelled."""

import re
import struct
from collections.abc import Callable

import numpy as np

from nbops.emulator.checks.site import WINDOW_SHIFT, WINDOWS
from nbops.emulator.faults import Unsupported, Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.memory.allocations import Allocations
from nbops.emulator.ptx.linker import Symbol
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Batch, Group
from nbops.emulator.sync.grid import GridBarrier

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(l{0,2})([diuxXcsfFeEgG%])")
_HEAP_BYTES = 8 << 20  # all that a GPU's malloc has, unless the host raises the limit


@instruction("call")
def call(op: Decoder) -> Step:
    """The result, and then the arguments, are variables in each thread's local memory."""
    callee, *given = op.operands
    places = [place for place in given if isinstance(place, Symbol)]
    function, count = SYSTEM_CALLS.get(str(callee), (None, 0))
    op.tables.syncs_grid |= function is _sync_grid

    def step(registers: Registers, group: Group) -> None:
        if function is None or len(places) != count:
            message = f"the external or indirect call of {callee} is not modelled"
            raise Unsupported(message)
        function(group, *places)

    return step


def _values(group: Group, place: Symbol) -> list[int]:
    local, threads = group.batch.local, group.lanes.positions(group.batch.blocks)
    return local.column(place)[threads].tolist()


def _give(group: Group, result: Symbol, values: Array | int) -> None:
    group.batch.local.column(result)[group.lanes.positions(group.batch.blocks)] = values


def _fail_assertion(group: Group, *_: Symbol) -> None:
    raise Violation("trap", "an assertion failed")


def _grid_handle(group: Group, result: Symbol, scope: Symbol) -> None:
    _give(group, result, 1)


def _sync_grid(group: Group, result: Symbol, handle: Symbol, flags: Symbol) -> None:
    batch = group.batch
    batch.unit(_grid_barrier).sync(group.lanes)
    _give(group, result, 0)


def _grid_barrier(batch: Batch) -> GridBarrier:
    return GridBarrier(batch.alive, batch.clocks, batch.shared)


def _heap(group: Group) -> Allocations:
    if (heap := group.batch.launch.options.heap) is None:
        raise Unsupported("malloc is modelled only under nbops emulate")
    return heap


def _malloc(group: Group, result: Symbol, size: Symbol) -> None:
    heap = _heap(group)
    addresses = [heap.allocate(n) if n <= _HEAP_BYTES else 0 for n in _values(group, size)]
    _give(group, result, np.array(addresses, np.uint64))


def _free(group: Group, pointer: Symbol) -> None:
    heap = _heap(group)
    for address in filter(None, _values(group, pointer)):
        if (block := heap.holding(address)) is None or block.ctypes.data != address:
            raise Violation("illegal", f"a free of {address:#x}, which malloc did not give")
        heap.free(address)
        group.batch.launch.memory.forget(address)


def _printf(group: Group, result: Symbol, template: Symbol, values: Symbol) -> None:
    batch = group.batch
    frames = batch.local.frames[group.lanes.positions(batch.blocks)]
    calls = zip(frames, _values(group, template), _values(group, values), strict=True)
    for frame, text, address in calls:
        start = address - (WINDOWS["local"] << WINDOW_SHIFT)
        print(_formatted(batch, _string(batch, text), frame.tobytes(), start), end="")


# Each with the number of its results and arguments.
SYSTEM_CALLS: dict[str, tuple[Callable[..., None], int]] = {
    "vprintf": (_printf, 3),
    "__assertfail": (_fail_assertion, 5),
    "malloc": (_malloc, 2),
    "free": (_free, 1),
    "cudaCGGetIntrinsicHandle": (_grid_handle, 2),
    "cudaCGSynchronize": (_sync_grid, 3),
}


def _fetch(frame: bytes, code: str, offset: int) -> int | float:
    if not 0 <= offset <= len(frame) - struct.calcsize(code):
        raise Violation("out-of-bounds", "printf has fewer arguments than its format asks for")
    return struct.unpack_from(code, frame, offset)[0]


def _string(batch: Batch, address: int) -> str:
    if (buffer := batch.launch.memory.holding(address)) is None:
        message = f"printf of a string at {address:#x}, which is in no array"
        raise Violation("out-of-bounds", message)
    base = buffer.allocation.base
    data = buffer.allocation.bytes[address - base : buffer.high - base].tobytes()
    return data.partition(b"\0")[0].decode(errors="replace")


def _formatted(batch: Batch, template: str, frame: bytes, offset: int) -> str:
    """Arguments lie one after another in the thread's frame, each aligned to its size."""

    def convert(match: re.Match[str]) -> str:
        nonlocal offset
        flags, is_long, kind = match.groups()
        if kind == "%":
            return "%"
        code = "d" if kind in "fFeEgG" else "q" if is_long or kind == "s" else "i"
        size = struct.calcsize(code)
        offset += -offset % size + size
        value = _fetch(frame, code.upper() if kind in "uxXs" else code, offset - size)
        return f"%{flags}{kind}" % (_string(batch, int(value)) if kind == "s" else value)

    return _CONVERSION.sub(convert, template)
