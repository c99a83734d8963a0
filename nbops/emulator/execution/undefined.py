"""Follows undefined values to their uses, as Valgrind's memcheck does.

A value is undefined if it is shuffled from a lane that takes no part, or read from a declared local
array that was never written. Computing with one is no fault. Branching on it, addressing with it,
or storing it anywhere but in local memory is.

Each register that may hold such a value gets a second slot, its taint: for each thread, zero or
the number of a `_Cause`. A kernel that has neither a shuffle nor a local array pays nothing.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nbops.emulator.checks.site import Site
from nbops.emulator.faults import Violation
from nbops.emulator.instructions.decoder import Decoder, Registers, Step, no_effect
from nbops.emulator.instructions.marks import declared_array
from nbops.emulator.instructions.tables import KernelTables
from nbops.emulator.instructions.warp import Shuffle, taken_from
from nbops.emulator.lanes import WARP, Lanes, largest, pack
from nbops.emulator.memory.local_memory import LocalMemory
from nbops.emulator.ptx.flow import Flow
from nbops.emulator.ptx.linker import Instruction, MemoryOperand, Operand, Register, leaves
from nbops.emulator.ptx.types import FLOATS, TYPES, UNITS, Array, storage
from nbops.emulator.state import Batch, Group

CLEAN = np.zeros((1, 1), np.uint8)
# Their results depend on other threads' operands.
_COLLECTIVE = {"vote", "match", "redux", "bar", "barrier"}

# Runs before an instruction, and gives the taints of its results. What it leaves out is clean.
Rule = Callable[[Registers, Group], list[Array]]


class _Cause(NamedTuple):
    kind: str
    value: str
    verb: str
    instruction: Instruction


class _Taints:
    """What a batch knows of its undefined values."""

    def __init__(self, batch: Batch) -> None:
        self._batch = batch
        self.causes: list[_Cause] = []
        self._numbers: dict[_Cause, np.uint8] = {}

    def number(self, cause: _Cause) -> np.uint8:
        """Past as many causes as a byte can number, they all pass for the last."""
        if cause not in self._numbers:
            self.causes += [cause] * (len(self.causes) < 255)
            self._numbers[cause] = np.uint8(len(self.causes))
        return self._numbers[cause]

    @functools.cached_property
    def local(self) -> LocalMemory:
        """The taint of each byte of local memory."""
        return LocalMemory(self._batch.blocks, self._batch.width, self._batch.local.size, fill=0)


class UndefinedValues:
    """Adds the tracking to a kernel's steps."""

    def __init__(self, tables: KernelTables, flow: Flow, is_on: bool) -> None:
        self._tables, self._flow = tables, flow
        self._suspects = _suspects(flow) if is_on else set()
        used = sorted({register.slot for register in self._suspects})
        self._slots = {slot: tables.add_slot(CLEAN) for slot in used}
        self._clean, self._ignored = tables.add_slot(CLEAN), tables.add_slot(CLEAN)

    def slots(self, registers: list[Register] | set[Register]) -> list[int]:
        """The slots of those of these registers' taints that are tracked."""
        return [self._slots[each.slot] for each in registers if each in self._suspects]

    def tracked(self, pc: int, step: Step) -> Step:
        """The step of the instruction that was decoded last, with the taints of its results."""
        if not self._suspects or (rule := self._rule(pc)) is None:
            return step
        results = [self._slot(result, self._ignored) for result in self._flow.writes[pc]]

        def with_taints(registers: Registers, group: Group) -> None:
            taints = rule(registers, group)
            step(registers, group)
            for position, slot in enumerate(results):
                registers[slot] = taints[position] if position < len(taints) else CLEAN

        return with_taints

    def use_of(self, item: Instruction, operands: list[Operand | None]) -> Step | None:
        """A step that reports those of these operands that are undefined, if any can be."""
        slots = self.slots([leaf for leaf in leaves(operands) if isinstance(leaf, Register)])

        def check(registers: Registers, group: Group) -> None:
            for slot in slots:
                _report_use(registers[slot], group.batch, group.lanes, item)

        return check if slots else None

    def _check(self, item: Instruction, *operands: Operand) -> Step:
        return self.use_of(item, [*operands]) or no_effect

    def _slot(self, operand: Operand, otherwise: int | None = None) -> int:
        if isinstance(operand, Register) and operand in self._suspects:
            return self._slots[operand.slot]
        return self._clean if otherwise is None else otherwise

    def _rule(self, pc: int) -> Rule | None:
        item, writes = self._flow.instructions[pc], self._flow.writes[pc]
        op, sites = Decoder(self._tables, item), self._tables.sites
        if op.name == "nbops.local":
            return _declaring(op)
        if sites and sites[-1].instruction is item and _may_be_local(item, sites[-1]):
            return self._loading(op, sites[-1]) if writes else self._storing(op, sites[-1])
        if self._suspects.isdisjoint(self._flow.reads[pc] + writes):
            return None
        if op.name == "shfl.sync":
            return self._shuffling(op)
        if not writes or _is_use(item):
            check = self._check(item, *item.operands[bool(writes) :])
            return lambda registers, group: check(registers, group) or []
        return self._selecting(op) if item.name == "selp" else self._computing(op, len(writes))

    def _computing(self, op: Decoder, results: int) -> Rule:
        inputs = [leaf for leaf in leaves(op.operands[1:]) if isinstance(leaf, Register)]
        slots, deciding = self.slots(inputs), self._deciding(op)

        def rule(registers: Registers, group: Group) -> list[Array]:
            taints = [registers[slot] for slot in slots if registers[slot] is not CLEAN]
            if not taints:
                return taints
            taint = functools.reduce(np.maximum, taints)
            for slot, taint_slot, bits in deciding:
                taint = taint * ((registers[slot] != bits) | (registers[taint_slot] != 0))
            return [taint] * results

        return rule

    def _deciding(self, op: Decoder) -> list[tuple[int, int, int]]:
        """Operands that decide the result alone if they hold these bits, as in ``x & 0``."""
        type_name = op.modifiers[-1] if op.modifiers else ""
        if op.name not in ("and", "or", "mul") or type_name in FLOATS:
            return []
        bits = (~np.zeros((), storage(type_name))).item() if op.name == "or" else 0
        return [(op.source(x, type_name), self._slot(x), bits) for x in op.operands[1:]]

    def _selecting(self, op: Decoder) -> Rule:
        first, second, chooser = map(self._slot, op.operands[1:])
        condition = op.predicate(op.operands[3])

        def rule(registers: Registers, group: Group) -> list[Array]:
            if registers[first] is registers[second] is registers[chooser] is CLEAN:
                return []
            chosen = np.where(condition(registers), registers[first], registers[second])
            return [np.maximum(chosen, registers[chooser])]

        return rule

    def _shuffling(self, op: Decoder) -> Rule:
        item, given, own = op.instruction, Shuffle(op), self._slot(op.operands[1])
        check = self._check(item, *op.operands[2:])
        value = "a value that was shuffled from a lane that is absent or inactive"
        cause = _Cause("absent-lane", value, "shuffled", item)

        def rule(registers: Registers, group: Group) -> list[Array]:
            check(registers, group)
            lanes, (source, _) = group.lanes, given.sources(registers, group.batch.width)
            is_member = registers[given.members] >> source % WARP & 1 != 0
            absent = lanes.where(~(taken_from(lanes.mask, source) & is_member))
            taint = taken_from(registers[own], source)
            if absent is None:
                return [taint]
            return [np.where(absent.mask, group.batch.unit(_Taints).number(cause), taint)]

        return rule

    def _loading(self, op: Decoder, site: Site) -> Rule:
        item, (results, place) = op.instruction, op.operands[:2]
        count, size = len(op.vector(results)), TYPES[op.take_type()].itemsize
        check, address = self._check(item, place), op.address(place, site.space)

        def rule(registers: Registers, group: Group) -> list[Array]:
            check(registers, group)
            batch, taints = group.batch, group.batch.unit(_Taints)
            for memory, offset, lanes in batch.route(site, address(registers), group.lanes):
                if memory is not batch.local:
                    continue
                found = taints.local.load(batch.clocks, site, offset, count * size, lanes)
                if np.count_nonzero(found := found[..., None].view(np.uint8)):
                    found = found.reshape(*found.shape[:2], count, size).max(axis=3)
                    return _as_read(found * lanes.mask[..., None], taints, item)
            return []

        return rule

    def _storing(self, op: Decoder, site: Site) -> Rule:
        item, (place, values) = op.instruction, op.operands[:2]
        slots, size = list(map(self._slot, op.vector(values))), TYPES[op.take_type()].itemsize
        check, address = self._check(item, place), op.address(place, site.space)
        clean = np.zeros((1, 1), UNITS[len(slots) * size])

        def rule(registers: Registers, group: Group) -> list[Array]:
            check(registers, group)
            batch, parts, stored = group.batch, [registers[slot] for slot in slots], clean
            for memory, offset, lanes in batch.route(site, address(registers), group.lanes):
                if memory is not batch.local:
                    for part in parts:
                        _report_use(part, batch, lanes, item)
                    continue
                if any(part is not CLEAN for part in parts):
                    stored = pack(parts).repeat(size, axis=2).view(clean.dtype)[..., 0]
                batch.unit(_Taints).local.store(batch.clocks, site, offset, stored, lanes)
            return []

        return rule


def _as_read(found: Array, taints: _Taints, load: Instruction) -> list[Array]:
    """The taints of a load's results. A message names the read, not the array's declaration."""
    if not (number := largest(found)):
        return []
    if (cause := taints.causes[number - 1]).verb == "declared":
        found[found == number] = taints.number(cause._replace(verb="read", instruction=load))
    return list(np.moveaxis(found, 2, 0))


def _declaring(op: Decoder) -> Rule:
    read = declared_array(op)

    def rule(registers: Registers, group: Group) -> list[Array]:
        batch, array = group.batch, read(registers, group)
        value = f"an element of {array.name} that was never written"
        taints, cause = batch.unit(_Taints), _Cause("unwritten", value, "declared", op.instruction)
        own = group.lanes.positions(batch.blocks), slice(array.start, array.start + array.size)
        taints.local.frames[own] = taints.number(cause)
        return []

    return rule


def _report_use(taint: Array, batch: Batch, lanes: Lanes, item: Instruction) -> None:
    if taint is CLEAN or (users := lanes.where(taint != 0)) is None:
        return
    cause = batch.unit(_Taints).causes[users.pick(taint, batch.blocks)[0] - 1]
    message = f"a use of {cause.value}\n  {cause.verb} at {cause.instruction}"
    batch.reporter.report(Violation(cause.kind, message, users.ids(batch.blocks)), item)


def _may_be_local(item: Instruction, site: Site) -> bool:
    return item.name in ("ld", "st") and site.space in ("local", "generic")


def _is_use(item: Instruction) -> bool:
    addresses = any(isinstance(operand, MemoryOperand) for operand in item.operands)
    return addresses or item.name in _COLLECTIVE


def _suspects(flow: Flow) -> set[Register]:
    """The registers that may hold an undefined value."""
    if not any(item.name == "shfl" or item.opcode == "nbops.local" for item in flow.instructions):
        return set()
    found: set[Register] = set()
    feeds: dict[Register, list[Register]] = defaultdict(list)
    for item, reads, writes in zip(flow.instructions, flow.reads, flow.writes, strict=True):
        is_far = any(f".{space}" in item.opcode for space in ("global", "shared", "const"))
        if item.name == "shfl" or (item.name == "ld" and not is_far and not _is_argument(item)):
            found.update(writes)
        elif not _is_use(item):
            for register in reads:
                feeds[register] += writes
    pending = list(found)
    while pending:
        fresh = set(feeds[pending.pop()]) - found
        found |= fresh
        pending += fresh
    return found


def _is_argument(load: Instruction) -> bool:
    return any(getattr(leaf, "space", "") == "param" for leaf in leaves(load.operands[1:]))
