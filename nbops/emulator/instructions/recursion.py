"""A recursive call, which runs the callee's inlined body again on a copy of the registers."""

from nbops.emulator.faults import Unsupported
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.ptx.linker import MOST_FRAMES, Operand, Symbol
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Group


@instruction("nbops.recurse")
def recurse(op: Decoder) -> Step:
    listing, (register, *given) = op.tables.listing, op.operands
    frame, callee = op.source(register, "u64"), listing.recursions[op.instruction]
    own, theirs, results = _bytes_of(given), _bytes_of(callee.variables), callee.results

    def step(registers: Registers, group: Group) -> None:
        batch, inner = group.batch, group.fork(group.lanes, callee.start)
        inner.registers[frame] = registers[frame] + listing.frame_bytes
        if inner.registers[frame].item() >= listing.local_bytes:
            raise Unsupported(f"recursion that is {MOST_FRAMES} calls deep is not modelled")
        frames = batch.local.frames
        threads = group.lanes.positions(batch.blocks)

        def read(places: list[slice]) -> list[Array]:
            return [frames[threads, place] for place in places]

        def write(places: list[slice], values: list[Array]) -> None:
            for place, value in zip(places, values, strict=True):
                frames[threads, place] = value

        callers = read(theirs)
        write(theirs[results:], read(own[results:]))
        batch.run_until(inner, callee.end.pc)
        returned = read(theirs[:results])
        write(theirs, callers)
        write(own[:results], returned)

    return step


def _bytes_of(variables: list[Operand]) -> list[slice]:
    symbols = [symbol for symbol in variables if isinstance(symbol, Symbol)]
    if len(symbols) < len(variables):
        raise Unsupported("a recursive call that passes registers is not modelled")
    return [slice(symbol.offset, symbol.offset + symbol.variable.size) for symbol in symbols]
