"""Dispatch of add, mul and the like to integer or floating-point arithmetic, by type."""

from nbops.emulator.instructions.decoder import Decoder, Step, instruction
from nbops.emulator.instructions.scalar import floating, integer
from nbops.emulator.ptx.types import FLOATS


@instruction(*integer.OPERATIONS, *floating.OPERATIONS)
def arithmetic(op: Decoder) -> Step:
    type_name = op.take_type()
    if type_name in FLOATS:
        return floating.build(op, type_name)
    if op.name not in integer.OPERATIONS:
        op.refuse()
    return integer.OPERATIONS[op.name](op, type_name)
