"""Block barriers, fences and traps. Branches belong to the scheduler."""

from collections.abc import Callable

import numpy as np

from nbops.emulator.faults import Unsupported, Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.load_store import SCOPES
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Group

_REDUCTIONS: dict[str, Callable[[Array, Array], Array]] = {
    "popc": lambda votes, voters: votes,
    "and": lambda votes, voters: votes == voters,
    "or": lambda votes, voters: votes != 0,
}


def uniform(value: Array, group: Group, what: str) -> int:
    """The one value that all of a group's threads have."""
    if value.size == 1:
        return int(value.item())
    values = group.lanes.pick(value, group.batch.blocks)
    if (values != values[0]).any():
        raise Unsupported(f"{what} that differs between threads is not modelled")
    return int(values[0])


@instruction("bar", "barrier")
def barrier(op: Decoder) -> Step:
    op.take("cta")
    op.take("aligned")
    kind, operands = op.require("sync", "arrive", "red"), op.operands
    reduction, d, vote = None, op.tables.sink, None
    if kind == "red":
        reduction = _REDUCTIONS[op.require(*_REDUCTIONS)]
        d, vote = op.target(operands[0], op.take_type()), op.predicate(operands[-1])
        operands = operands[1:-1]
    number, *count = (op.source(operand, "u32") for operand in operands)
    item = op.instruction

    def step(registers: Registers, group: Group) -> None:
        batch = group.batch
        expected = uniform(registers[count[0]], group, "a barrier size") if count else None
        if kind == "arrive":
            batch.barriers.arrive(group.lanes, registers[number], expected)
            return
        votes = vote(registers) if vote else None
        tally = batch.barriers.sync(item, group.lanes, registers[number], expected, votes)
        if reduction and tally:
            registers[d] = reduction(*tally)

    return step


@instruction("membar", "fence")
def fence(op: Decoder) -> Step:
    op.take("sc", "acq_rel", "acquire", "release")
    scope = op.require("gl", *SCOPES)

    def step(registers: Registers, group: Group) -> None:
        group.batch.clocks.fence(group.lanes.warps, scope not in ("cta", "cluster"))

    return step


@instruction("nanosleep")
def sleep(op: Decoder) -> Step:
    op.require("u32")
    duration = op.source(op.operands[0], "u32")
    op.tables.polling.add(op.instruction)

    def step(registers: Registers, group: Group) -> None:
        group.batch.idle_ticks += int(np.min(registers[duration]))

    return step


@instruction("trap", "brkpt")
def trap(op: Decoder) -> Step:
    def step(registers: Registers, group: Group) -> None:
        raise Violation("trap", "the kernel stopped itself")

    return step
