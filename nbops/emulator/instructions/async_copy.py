"""cp.async and its groups. Bytes move at once, but count as in flight until their thread waits."""

import numpy as np

from nbops.emulator.checks.clocks import PENDING
from nbops.emulator.checks.races import Access
from nbops.emulator.checks.site import Site, check_alignment
from nbops.emulator.faults import Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.load_store import take_cache_hints
from nbops.emulator.lanes import Lanes, spread
from nbops.emulator.ptx.linker import Negated, Register
from nbops.emulator.ptx.types import UNITS, Array
from nbops.emulator.state import Batch, Group
from nbops.emulator.sync.inflight import Finish

QUEUE = "cp.async"


@instruction("cp.async.ca", "cp.async.cg")
def copy(op: Decoder) -> Step:
    op.needs(80)
    take_cache_hints(op)
    op.expect_operands(3, 4)
    size = op.integer(op.operands[2])
    allowed = (16,) if op.name.endswith("cg") else (4, 8, 16)
    if (op.take_space(), op.take_space()) != ("shared", "global") or size not in allowed:
        op.refuse()
    to, origin = op.address(op.operands[0], "shared"), op.address(op.operands[1], "global")
    to_site = op.site(op.operands[0], "shared", True, PENDING)
    from_site = op.site(op.operands[1], "global", False)
    last = op.operands[-1]
    is_flag = isinstance(last, Negated) or (isinstance(last, Register) and last.type == "pred")
    ignore = op.predicate(last) if is_flag else None
    length_slot = None if is_flag else op.source(last, "u32")

    def step(registers: Registers, group: Group) -> None:
        batch, lanes = group.batch, group.lanes
        length = np.where(ignore(registers), 0, size) if ignore else registers[length_slot or 0]
        value = _fetch(batch, from_site, origin(registers), size, length, lanes)
        access = batch.shared.store(batch.clocks, to_site, to(registers), value, lanes)
        finish = _landing(batch, to_site, access, lanes)
        batch.queues[QUEUE].issue(to_site.instruction, lanes, finish)

    return step


def _fetch(
    batch: Batch, site: Site, address: Array, size: int, length: Array, lanes: Lanes
) -> Array:
    """Each thread's first `length` bytes, then zeros."""
    memory, whole = batch.launch.memory, lanes.where(length == size)
    if whole is lanes:
        return memory.load(batch.clocks, site, address, size, lanes)
    value = np.zeros((batch.blocks, batch.width), UNITS[size])
    if whole is not None:
        np.copyto(value, memory.load(batch.clocks, site, address, size, whole), where=whole.mask)
    partial = lanes.where((length != size) & (length != 0))
    if partial is not None:
        if partial.where(length > size) is not None:
            raise Violation("illegal", f"a source size above the copy's {size} bytes")
        ids = partial.ids(batch.blocks)
        check_alignment(site, partial.pick(address, batch.blocks), size, "global memory", ids)
        data = value[..., None].view(np.uint8)
        for byte in range(size):
            if (reading := partial.where(length > byte)) is not None:
                addresses = reading.pick(address + byte, batch.blocks)
                ids = reading.ids(batch.blocks)
                chosen = spread(reading.mask, value.shape)
                data[chosen, byte] = memory.read(batch.clocks, site, addresses, 1, ids)
    return value


def _landing(batch: Batch, site: Site, access: Access, issuers: Lanes) -> Finish:
    shared, rows = batch.shared, batch.shared.rows

    def finish(lanes: Lanes, actor: int | None) -> None:
        shared.note_sync(lanes.mask)
        landed = access if shared.rows == rows else shared.for_all_blocks(access)
        if lanes is not issuers:
            landed = landed.select(issuers.pick(lanes.mask, shared.rows))
        stamp = batch.launch.history.stamp(site.instruction)
        if actor is None:
            shared.shadow.restamp(landed, stamp + landed.threads)
        else:
            shared.shadow.signal(landed, stamp, actor)

    return finish


@instruction("cp.async.commit_group", "cp.async.wait_group", "cp.async.wait_all")
@instruction("cp.async.bulk.commit_group", "cp.async.bulk.wait_group")
def commit_or_wait(op: Decoder) -> Step:
    queue, _, action = op.name.rpartition(".")
    op.needs(80 if queue == QUEUE else 90)
    if action == "commit_group":
        return lambda registers, group: group.batch.queues[queue].commit(group.lanes)
    if queue != QUEUE:
        op.take("read")
    newest = -1 if action == "wait_all" else op.integer(op.operands[0])
    return lambda registers, group: group.batch.queues[queue].wait(group.lanes, newest)
