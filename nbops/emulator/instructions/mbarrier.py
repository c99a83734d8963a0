"""mbarrier instructions."""

from collections.abc import Callable, Iterator

import numpy as np

from nbops.emulator.checks.clocks import STRONG
from nbops.emulator.instructions import async_copy
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.lanes import Lanes, Stall
from nbops.emulator.ptx.linker import Operand
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Group
from nbops.emulator.sync.mbarriers import Mbarrier, block_total

Finder = Callable[[Registers, Group], Iterator[tuple[Mbarrier, Lanes]]]


def finder(op: Decoder, operand: Operand, writes: bool = False) -> Finder:
    address = op.address(operand, "shared")
    site = op.site(operand, "shared", writes, 0 if writes else STRONG)

    def find(registers: Registers, group: Group) -> Iterator[tuple[Mbarrier, Lanes]]:
        return group.batch.mbarriers.find(site, address(registers), group.lanes)

    return find


def _operand(op: Decoder, position: int, writes: bool = False) -> Finder:
    op.needs(80)
    op.require("b64")
    op.take("cta", "cluster")
    if op.take_space() != "shared":
        op.refuse("an mbarrier at a generic address")
    return finder(op, op.operands[position], writes)


@instruction("mbarrier.init", "mbarrier.inval")
def initialize(op: Decoder) -> Step:
    find = _operand(op, 0, writes=True)
    count = op.source(op.operands[1], "u32") if op.name == "mbarrier.init" else None

    def step(registers: Registers, group: Group) -> None:
        for barrier, lanes in find(registers, group):
            if count is not None:
                barrier.initialize(lanes, registers[count])

    return step


@instruction("mbarrier.arrive")
def arrive(op: Decoder) -> Step:
    expects_bytes = op.take("expect_tx")
    if expects_bytes or len(op.operands) == 3:
        op.needs(90)
    op.take("release")
    find, d = _operand(op, 1), op.target(op.operands[0], "b64")
    number = op.source(op.operands[2] if len(op.operands) == 3 else "1", "u32")

    def step(registers: Registers, group: Group) -> None:
        state = np.zeros((1, 1), np.uint64)
        for barrier, lanes in find(registers, group):
            state = np.where(lanes.mask, barrier.phase[:, None].astype(np.uint64), state)
            total = block_total(lanes, registers[number])
            barrier.release(lanes)
            if expects_bytes:
                barrier.count(block_total(lanes, 1), total)
            else:
                barrier.count(total, 0)
        registers[d] = state

    return step


@instruction("mbarrier.expect_tx")
def expect_bytes(op: Decoder) -> Step:
    op.needs(90)
    op.take("relaxed")
    find, number = _operand(op, 0), op.source(op.operands[1], "u32")

    def step(registers: Registers, group: Group) -> None:
        for barrier, lanes in find(registers, group):
            barrier.count(0, block_total(lanes, registers[number]))

    return step


@instruction("cp.async.mbarrier.arrive")
def arrive_after_copies(op: Decoder) -> Step:
    """Arrive once this thread's cp.async are done. Only with .noinc does that lower the count."""
    arrivals, find = 1 if op.take("noinc") else 0, _operand(op, 0)

    def step(registers: Registers, group: Group) -> None:
        for barrier, lanes in find(registers, group):
            group.batch.queues[async_copy.QUEUE].signal(lanes, barrier.actor)
            barrier.cover_copies(lanes)
            barrier.count(block_total(lanes, arrivals), 0)

    return step


def phase_has_ended(phase: Array, parity: Array) -> Array:
    """Whether the phase of this parity is over. On a fresh mbarrier, that of parity 1 is."""
    return phase & 1 != parity & 1


@instruction("mbarrier.try_wait", "mbarrier.test_wait")
def wait(op: Decoder) -> Step:
    suspends = op.name.endswith("try_wait")
    if suspends:
        op.needs(90)
    else:
        op.tables.polling.add(op.instruction)
    op.take("acquire")
    token = op.source(op.operands[2], "u32" if op.take("parity") else "b64")
    find, d = _operand(op, 1), op.target(op.operands[0], "pred")

    def step(registers: Registers, group: Group) -> None:
        batch, waiting, reason = group.batch, np.zeros((1, 1), bool), ""
        for barrier, lanes in find(registers, group):
            ended = phase_has_ended(barrier.phase[:, None], registers[token])
            if (passing := lanes.where(ended)) is not None:
                batch.shared.note_sync(passing.mask)
                batch.clocks.acquire(passing.warps, barrier.completed)
            if passing is not lanes:
                waiting = waiting | (blocked := lanes.mask & ~ended)
                reason = barrier.describe(int(blocked.any(axis=1).argmax()))
        if reason and suspends and not batch.timing_out:
            raise Stall(waiting, reason, can_time_out=True)
        registers[d] = ~waiting

    return step
