"""Decoding a kernel into one closure for each instruction, cached by its PTX text."""

from collections import Counter
from functools import lru_cache

import numpy as np

from nbops.emulator.execution.undefined import UndefinedValues
from nbops.emulator.instructions.decoder import Decoder, Registers, Step
from nbops.emulator.instructions.tables import KernelTables
from nbops.emulator.instructions.warpgroup import guard_accumulators
from nbops.emulator.memory.shared_memory import Patterns
from nbops.emulator.ptx.flow import JUMPS, Flow, FlowBlock, is_copy, jump_targets
from nbops.emulator.ptx.linker import Listing, link
from nbops.emulator.ptx.parser import parse
from nbops.emulator.state import Group


class CodeSegment:
    """A decoded basic block: steps that run straight through, then a jump."""

    def __init__(
        self, tables: KernelTables, block: FlowBlock, flow: Flow, undefined: UndefinedValues
    ) -> None:
        self.start, self.stop, self.rank = block.start, block.stop, block.rank
        self.live = [register.slot for register in block.live] + undefined.slots(block.live)
        self.instructions = flow.instructions[block.start : block.stop]
        last = self.instructions[-1]
        self.jump = last if last.name in JUMPS else None
        self.targets = jump_targets(last)
        decoder = Decoder(tables, last)
        self.condition = decoder.predicate(last.guard) if self.jump and last.guard else None
        self.selector = decoder.source(last.operands[0], "u32") if last.name == "brx" else None
        self.steps = [
            _decode(tables, flow, undefined, pc)
            for pc in range(block.start, block.stop - (self.jump is not None))
        ]
        if self.jump:
            self.steps += filter(None, [undefined.use_of(last, [last.guard, *last.operands])])
        self.polls = any(item in tables.polling for item in self.instructions)
        self.opcodes = Counter(item.opcode for item in self.instructions)


class DecodedKernel:
    """A kernel's decoded basic blocks, and what a launch needs to know of them."""

    def __init__(self, listing: Listing, tracks_undefined: bool) -> None:
        flow = Flow(listing.instructions)
        self.listing = listing
        self.tables = tables = KernelTables(listing, flow)
        undefined = UndefinedValues(tables, flow, tracks_undefined)
        self.changing_slots = range(len(tables.registers))  # the constants come after
        self.segments = [CodeSegment(tables, block, flow, undefined) for block in flow.blocks]
        self.segment_at = [segment for segment in self.segments for _ in segment.instructions]
        # Of diverged threads, those at the instruction that this puts lowest run first.
        self.priority = [(at.rank, pc) for pc, at in enumerate(self.segment_at)].__getitem__
        self.global_writes = [
            site for site in tables.sites if site.writes and site.space in ("global", "generic")
        ]
        self.memory_instructions = {site.instruction for site in tables.sites}
        self.shared_patterns: dict[tuple[int, int], Patterns] = {}  # by threads and dynamic bytes
        tables.origins.clear()


@lru_cache(maxsize=48)
def load_kernel(ptx: str, entry: str | None, tracks_undefined: bool = False) -> DecodedKernel:
    return DecodedKernel(link(parse(ptx), entry), tracks_undefined)


def _decode(tables: KernelTables, flow: Flow, undefined: UndefinedValues, pc: int) -> Step:
    instruction, writes = flow.instructions[pc], flow.writes[pc]
    results = [register.slot for register in writes] + undefined.slots(writes)
    decoder = Decoder(tables, instruction)
    step = undefined.tracked(pc, decoder.build())
    sums = tables.accumulators.intersection(flow.reads[pc])
    if sums and instruction.name != "wgmma" and not is_copy(instruction):
        step = guard_accumulators(step, [register.slot for register in sums])
    if instruction.guard is None:
        return step
    guard = decoder.predicate(instruction.guard)
    check_guard = undefined.use_of(instruction, [instruction.guard])

    def guarded(registers: Registers, group: Group) -> None:
        if check_guard:
            check_guard(registers, group)
        everyone = group.lanes
        chosen = everyone.where(guard(registers))
        if chosen is everyone:
            step(registers, group)
        elif chosen is not None:
            before = [registers[slot] for slot in results]
            group.lanes = chosen
            try:
                step(registers, group)
            finally:
                group.lanes = everyone
            for slot, old in zip(results, before, strict=True):
                registers[slot] = np.where(chosen.mask, registers[slot], old)

    return guarded
