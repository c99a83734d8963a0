"""Moves, packing, and conversion between address spaces."""

import numpy as np

from nbops.emulator.checks.site import WINDOW_SHIFT, WINDOWS
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.ptx.linker import MemoryOperand
from nbops.emulator.ptx.types import TYPES, Array, storage
from nbops.emulator.state import Group

_CLOCKS = ("%clock", "%clock64", "%globaltimer", "%globaltimer_lo")


@instruction("mov")
def move(op: Decoder) -> Step:
    type_name = op.take_type()
    op.expect_operands(2)
    result, given = op.operands
    if len(op.vector(result)) > 1:
        return _unpack(op, type_name)
    if len(op.vector(given)) > 1:
        return _pack(op, type_name)
    d, raw = op.target(result, type_name), storage(type_name)
    if given in _CLOCKS:
        return _read_clock(d, type_name)
    if isinstance(given, MemoryOperand):
        address = op.address(given, "global")

        def offset_move(registers: Registers, group: Group) -> None:
            registers[d] = address(registers).astype(raw)

        return offset_move
    a = op.source(given, type_name)

    def step(registers: Registers, group: Group) -> None:
        registers[d] = registers[a]

    return step


def _read_clock(d: int, type_name: str) -> Step:
    """Time goes on as instructions run and as waits time out. It is no measure of speed."""

    def step(registers: Registers, group: Group) -> None:
        ticks = group.batch.steps + group.batch.idle_ticks
        registers[d] = np.array([[ticks]]).astype(storage(type_name))

    return step


def _part_type(type_name: str, parts: int) -> tuple[str, int]:
    bits = 8 * TYPES[type_name].itemsize // parts
    return f"b{bits}", bits


def _pack(op: Decoder, type_name: str) -> Step:
    parts = op.vector(op.operands[1])
    part_type, bits = _part_type(type_name, len(parts))
    d, raw = op.target(op.operands[0], type_name), storage(type_name)
    lowest, *higher = (op.source(part, part_type) for part in parts)

    def step(registers: Registers, group: Group) -> None:
        value = registers[lowest]
        for position, slot in enumerate(higher, 1):
            value = registers[slot].astype(raw) << position * bits | value
        registers[d] = value

    return step


def _unpack(op: Decoder, type_name: str) -> Step:
    parts = op.vector(op.operands[0])
    part_type, _ = _part_type(type_name, len(parts))
    a, raw = op.source(op.operands[1], type_name), storage(part_type)
    targets = [op.target(part, part_type) for part in parts]

    def step(registers: Registers, group: Group) -> None:
        pieces = registers[a][..., None].view(raw)
        for position, slot in enumerate(targets):
            registers[slot] = pieces[..., position]

    return step


@instruction("cvta")
def convert_address(op: Decoder) -> Step:
    from_generic, space = op.take("to"), op.take_space()
    op.require("u64")
    window = np.full((1, 1), WINDOWS.get(space, 0) << WINDOW_SHIFT, np.uint64)
    if space == "param":
        return _convert_parameter_address(op, bool(from_generic))
    if space not in WINDOWS:
        return op.compute(lambda a: a, "u64", "u64")
    return op.compute(lambda a: a - window if from_generic else a + window, "u64", "u64")


def _convert_parameter_address(op: Decoder, from_generic: bool) -> Step:
    d, a = op.target(op.operands[0], "u64"), op.source(op.operands[1], "u64")

    def step(registers: Registers, group: Group) -> None:
        base = group.batch.launch.params.address
        registers[d] = registers[a] - base if from_generic else registers[a] + base

    return step


@instruction("isspacep")
def is_in_space(op: Decoder) -> Step:
    space = op.require("global", *WINDOWS)

    def inside(address: Array) -> Array:
        return address >> WINDOW_SHIFT == WINDOWS.get(space, 0)

    return op.compute(inside, "pred", "u64")
