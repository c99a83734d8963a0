"""Atomics. Threads that hit one address take turns in the order of their numbers."""

from collections.abc import Callable

import numpy as np

from nbops.emulator.checks.clocks import STRONG
from nbops.emulator.checks.site import check_alignment
from nbops.emulator.faults import Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.load_store import SCOPES, take_cache_hints
from nbops.emulator.instructions.scalar.compare import choose
from nbops.emulator.instructions.scalar.floating import on_pairs
from nbops.emulator.instructions.warp import REDUCTIONS
from nbops.emulator.memory.local_memory import LocalMemory
from nbops.emulator.ptx.types import FLOATS, TYPES, Array, storage
from nbops.emulator.state import Group

_OPERATIONS: dict[str, Callable[..., Array]] = {
    **REDUCTIONS,
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: choose(new, old, old == expected),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}


@instruction("atom", "red")
def atomic(op: Decoder) -> Step:
    take_cache_hints(op)
    ordering = op.take("relaxed", "acquire", "release", "acq_rel")
    op.take(*SCOPES)
    op.take("noftz")
    space, name, type_name = op.take_space(), op.require(*_OPERATIONS), op.take_type()
    if type_name in FLOATS and name != "add":
        op.refuse()
    function, dtype, raw = _OPERATIONS[name], TYPES[type_name], storage(type_name)
    if type_name.endswith("x2"):
        function = on_pairs(function, type_name.removesuffix("x2"))
    results, place, *given = op.operands if op.name == "atom" else ["_", *op.operands]
    # Each element of a vector is an atomic of its own.
    count = int((op.take("v2", "v4", "v8") or "v1")[1:])
    if count > 1:
        op.needs(90)
    operands = zip(*map(op.vector, given), strict=True)
    elements = [
        (op.target(result, type_name), [op.source(item, type_name) for item in items])
        for result, items in zip(
            ["_"] * count if results == "_" else op.vector(results), operands, strict=True
        )
    ]
    if len(elements) != count:
        op.refuse()
    address, site = op.address(place, space), op.site(place, space, True, STRONG)
    if op.name == "atom":
        op.tables.polling.add(op.instruction)

    def update(group: Group, addresses: Array, values: list[Array]) -> Array:
        def apply(memory: Array, index: Array, pick: Callable[[Array], Array]) -> Array:
            operands = [pick(value).view(dtype) for value in values]
            return _in_turn(function, memory.view(dtype), index, operands).view(raw)

        batch, old = group.batch, np.zeros((1, 1), raw)
        for memory, places, lanes in batch.route(site, addresses, group.lanes):
            if isinstance(memory, LocalMemory):
                raise Violation("illegal", "an atomic on local memory")
            part = memory.update(batch.clocks, site, places, raw.itemsize, lanes, apply)
            old = part if lanes is group.lanes else np.where(lanes.mask, part, old)
        return old

    def step(registers: Registers, group: Group) -> None:
        start, lanes = address(registers), group.lanes
        if count > 1:
            starts, ids = lanes.pick(start, lanes.blocks), lanes.ids(lanes.blocks)
            check_alignment(site, starts, count * raw.itemsize, "global memory", ids)
        if ordering in ("release", "acq_rel"):
            group.batch.clocks.fence(lanes.warps)
        old = [
            update(group, start + position * raw.itemsize, [registers[slot] for slot in sources])
            for position, (_, sources) in enumerate(elements)
        ]
        for (d, _), value in zip(elements, old, strict=True):
            registers[d] = value

    return step


def _in_turn(
    function: Callable[..., Array], memory: Array, index: Array, operands: list[Array]
) -> Array:
    if len(index) == 1:
        old = memory[index]
        memory[index] = function(old, *operands)
        return old
    order = np.argsort(index, kind="stable")
    starts = np.flatnonzero(np.diff(index[order], prepend=-1))
    counts = np.diff(starts, append=len(index))
    old = np.empty(len(index), memory.dtype)
    if isinstance(function, np.ufunc) and len(starts) < counts.max():  # few, crowded addresses
        for threads in np.split(order, starts[1:]):
            cell = index[threads[0]]
            terms = np.concatenate([memory[cell : cell + 1], operands[0][threads]])
            running = function.accumulate(terms, dtype=memory.dtype)
            old[threads], memory[cell] = running[:-1], running[-1]
        return old
    for turn in range(counts.max()):
        threads = order[starts[counts > turn] + turn]
        old[threads] = before = memory[index[threads]]
        memory[index[threads]] = function(before, *[operand[threads] for operand in operands])
    return old
