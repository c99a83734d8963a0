"""A kernel made ready to run: one closure for each instruction, cached by its text."""

from collections import Counter
from functools import lru_cache
from typing import Any

import numpy as np

from nbops.emulator.decoder import Decoder, Registers, Step
from nbops.emulator.dtypes import Array, DType, storage
from nbops.emulator.flow import JUMPS, Block, Flow, is_copy, jump_targets
from nbops.emulator.instructions.warpgroup import guard_accumulators
from nbops.emulator.lanes import Group
from nbops.emulator.linker import Instruction, Listing, Symbol, link
from nbops.emulator.parser import parse
from nbops.emulator.site import Site


class Segment:
    """A basic block: steps that run straight through, and how it ends."""

    def __init__(self, kernel: "Kernel", block: Block, flow: Flow) -> None:
        self.start, self.stop, self.rank = block.start, block.stop, block.rank
        self.live = [register.slot for register in block.live]
        self.instructions = flow.instructions[block.start : block.stop]
        last = self.instructions[-1]
        self.jump = last if last.name in JUMPS else None
        self.targets = jump_targets(last)
        decoder = Decoder(kernel, last)
        self.condition = decoder.predicate(last.guard) if self.jump and last.guard else None
        self.selector = decoder.source(last.operands[0], "u32") if last.name == "brx" else None
        self.steps = [
            _decode(kernel, flow, pc)
            for pc in range(block.start, block.stop - (self.jump is not None))
        ]
        self.polls = any(item in kernel.polling for item in self.instructions)
        self.opcodes = Counter(item.opcode for item in self.instructions)


class Kernel:
    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        flow = Flow(listing.instructions)
        self.origins = flow.origins()
        self.accumulators = flow.accumulators()
        types = [*flow.assign_slots(), "b32"]
        zeros = {name: np.zeros((1, 1), storage(name)) for name in set(types)}
        self.registers: Registers = [zeros[name] for name in types]
        self.sink = len(types) - 1
        self.launch_values: dict[tuple[Symbol | str, DType], int] = {}
        self.requirements: dict[int, Instruction] = {}
        self.addressed: set[Symbol] = set()
        self.sites: list[Site] = []
        self.polling: set[Instruction] = set()  # may see what other threads do without a barrier
        self.shared_patterns: dict[tuple[int, int], dict[Any, Any]] = {}
        self._constants: dict[tuple[int, DType], int] = {}
        self.segments = [Segment(self, block, flow) for block in flow.blocks]
        self.segment_at = [segment for segment in self.segments for _ in segment.instructions]
        self.global_writes = [
            site for site in self.sites if site.writes and site.space in ("global", "generic")
        ]
        self.memory_instructions = {site.instruction for site in self.sites}
        self.origins.clear()

    def constant(self, bits: int, dtype: DType) -> int:
        """The slot that holds a literal."""
        if (bits, dtype) not in self._constants:
            self._constants[bits, dtype] = self._add_slot(np.array([[bits]], dtype))
        return self._constants[bits, dtype]

    def launch_value(self, name: Symbol | str, dtype: DType) -> int:
        """The slot that a launch fills with a special register or a variable's address."""
        if (name, dtype) not in self.launch_values:
            self.launch_values[name, dtype] = self._add_slot(np.zeros((1, 1), dtype))
        return self.launch_values[name, dtype]

    def _add_slot(self, value: Array) -> int:
        self.registers.append(value)
        return len(self.registers) - 1


@lru_cache(maxsize=48)
def load_kernel(ptx: str, entry: str | None) -> Kernel:
    return Kernel(link(parse(ptx), entry))


def _decode(kernel: Kernel, flow: Flow, pc: int) -> Step:
    instruction, results = flow.instructions[pc], [register.slot for register in flow.writes[pc]]
    decoder = Decoder(kernel, instruction)
    step = decoder.build()
    sums = kernel.accumulators.intersection(flow.reads[pc])
    if sums and instruction.name != "wgmma" and not is_copy(instruction):
        step = guard_accumulators(step, [register.slot for register in sums])
    if instruction.guard is None:
        return step
    guard = decoder.predicate(instruction.guard)

    def guarded(registers: Registers, group: Group) -> None:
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
