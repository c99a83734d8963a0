"""Instructions of our own, by which a checked build tells what PTX cannot: axes and local arrays.

``nbops.index data, axis, index, size, stride, ...`` comes before an array is indexed, with four
operands for each integer index. ``nbops.local data, bytes, xNAME`` declares a local array, whose
name is in hexadecimal.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbops.emulator.checks.site import WINDOW_SHIFT, WINDOWS, Extent
from nbops.emulator.faults import IndexInsideArray, IndexPastAxis, KernelFault, Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.lanes import Lanes, largest
from nbops.emulator.state import Batch, Group

_IN_WINDOW = (1 << WINDOW_SHIFT) - 1


class _Axis(NamedTuple):
    number: int
    position: int  # this and the rest are slots
    size: int
    stride: int


@instruction("nbops.index")
def check_index(op: Decoder) -> Step:
    data, *rest = op.operands
    base, item = op.source(data, "u64"), op.instruction
    axes = [
        _Axis(op.integer(rest[first]), *(op.source(x, "u64") for x in rest[first + 1 : first + 4]))
        for first in range(0, len(rest), 4)
    ]

    def step(registers: Registers, group: Group) -> None:
        for axis in axes:
            positions, sizes = registers[axis.position], registers[axis.size]
            if sizes.size == 1 and largest(positions) < sizes.item():  # unsigned: no negatives
                continue
            if lanes := group.lanes.where(positions >= sizes):
                for violation in _violations(group.batch, lanes, registers, base, axes, axis):
                    group.batch.reporter.report(violation, item)

    return step


def _violations(
    batch: Batch, lanes: Lanes, registers: Registers, base: int, axes: list[_Axis], axis: _Axis
) -> list[Violation]:
    """One for the threads that leave the array, and one for those that stay inside."""
    start = int(lanes.pick(registers[base], batch.blocks)[0])
    array = _array_at(batch, start)
    address = sum((registers[a.position] * registers[a.stride] for a in axes), registers[base])
    inside = (address & _IN_WINDOW) - array.start < array.size
    # Nothing else would catch this: the next local array lies in the same frame.
    leaving = KernelFault if start >> WINDOW_SHIFT == WINDOWS["local"] else IndexPastAxis
    found = []
    for chosen, fault in ((~inside, leaving), (inside, IndexInsideArray)):
        if threads := lanes.where(chosen):
            position, size = (
                int(threads.pick(registers[slot], batch.blocks).view(np.int64)[0])
                for slot in (axis.position, axis.size)
            )
            given = position - size if position < 0 else position  # Numba has wrapped it
            message = f"index {given} is past axis {axis.number}, of size {size}, in {array.name}"
            message += ", and lands on another element" * (fault is IndexInsideArray)
            found.append(Violation("out-of-bounds", message, threads.ids(batch.blocks), fault))
    return found


def _array_at(batch: Batch, address: int) -> Extent:
    window, offset = address >> WINDOW_SHIFT, address & _IN_WINDOW
    found = None
    if window == WINDOWS["shared"]:
        found = batch.shared.array_at(offset)
    elif window == WINDOWS["local"]:
        found = next(
            (a for a in batch.local.arrays.values() if 0 <= offset - a.start < a.size), None
        )
    elif buffer := batch.launch.memory.holding(address):
        found = Extent(buffer.name, buffer.low, buffer.high - buffer.low)
    return found or Extent("an empty array or view", 0, 0)


def declared_array(op: Decoder) -> Callable[[Registers, Group], Extent]:
    """Read the array of a ``nbops.local``."""
    data, size, spelled = op.operands
    slot, name = op.source(data, "u64"), bytes.fromhex(str(spelled)[1:]).decode()
    array = Extent(f"the local array {name}" if name else "a local array", 0, op.integer(size))

    def read(registers: Registers, group: Group) -> Extent:
        address = group.lanes.pick(registers[slot], group.batch.blocks)[0]
        return array._replace(start=int(address) & _IN_WINDOW)

    return read


@instruction("nbops.local")
def declare_local_array(op: Decoder) -> Step:
    read = declared_array(op)

    def step(registers: Registers, group: Group) -> None:
        array = read(registers, group)
        group.batch.local.arrays[array.start] = array

    return step
