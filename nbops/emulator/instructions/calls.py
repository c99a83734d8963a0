"""Calls that the linker could not inline: printf, failed assertions, and what is not modelled."""

import re
import struct

from nbops.emulator.checks.site import WINDOW_SHIFT, WINDOWS
from nbops.emulator.faults import Unsupported, Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.ptx.linker import Symbol
from nbops.emulator.state import Batch, Group

_CONVERSION = re.compile(r"%([-+ #0]*\d*(?:\.\d+)?)(l{0,2})([diuxXcsfFeEgG%])")


@instruction("call")
def call(op: Decoder) -> Step:
    callee, *arguments = op.operands
    offsets = [argument.offset for argument in arguments if isinstance(argument, Symbol)]

    def step(registers: Registers, group: Group) -> None:
        if callee == "__assertfail":
            raise Violation("trap", "an assertion failed")
        if callee != "vprintf" or len(offsets) != 2:
            message = f"the external, indirect or recursive call of {callee} is not modelled"
            raise Unsupported(message)
        batch = group.batch
        frames = batch.local.bytes.reshape(-1, batch.local.stride)
        for frame in frames[group.lanes.positions(batch.blocks)]:
            template, values = (_fetch(frame.tobytes(), "Q", offset) for offset in offsets)
            start = int(values) - (WINDOWS["local"] << WINDOW_SHIFT)
            print(_formatted(batch, _string(batch, int(template)), frame.tobytes(), start), end="")

    return step


def _fetch(frame: bytes, code: str, offset: int) -> int | float:
    if not 0 <= offset <= len(frame) - struct.calcsize(code):
        raise Violation("out-of-bounds", "printf has fewer arguments than its format asks for")
    return struct.unpack_from(code, frame, offset)[0]


def _string(batch: Batch, address: int) -> str:
    for buffer in batch.launch.memory.buffers:
        if buffer.low <= address < buffer.high:
            base = buffer.allocation.base
            data = buffer.allocation.bytes[address - base : buffer.high - base].tobytes()
            return data.partition(b"\0")[0].decode(errors="replace")
    raise Violation("out-of-bounds", f"printf of a string at {address:#x}, which is in no array")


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
