"""Static analysis of a listing: basic blocks, their order, register slots and pointer origins."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from nbops.emulator.faults import Unsupported
from nbops.emulator.ptx.linker import Instruction, Label, MemoryOperand, Register, Symbol, leaves
from nbops.emulator.ptx.types import TYPES

JUMPS = ("bra", "brx", "exit")
_NO_RESULT = {"bar", "barrier", "nanosleep", "brx", "nbops"}
_LOADS = {"ld", "ldu", "atom"}
# Numba compiles a captured device array's address into the code. The host's have 14 or 15 digits.
_ADDRESS_LITERAL = re.compile(r"[ +](?:[1-9]\d{13}|1[0-4]\d{13})\b")


@dataclass(eq=False)
class FlowBlock:
    start: int
    stop: int
    successors: list["FlowBlock"] = field(default_factory=list)
    live: set[Register] = field(default_factory=set)  # on entry
    rank: int = 0  # diverged threads in the block of lowest rank run first


def results_of(instruction: Instruction) -> list[Register]:
    if not instruction.operands or isinstance(instruction.operands[0], MemoryOperand):
        return []
    if instruction.name in _NO_RESULT and ".red." not in instruction.opcode:
        return []
    return [leaf for leaf in leaves(instruction.operands[:1]) if isinstance(leaf, Register)]


def is_copy(instruction: Instruction) -> bool:
    operands = instruction.operands
    return instruction.name == "mov" and all(isinstance(item, Register) for item in operands)


class Flow:
    def __init__(self, instructions: list[Instruction]) -> None:
        self.instructions = instructions
        self.writes = [results_of(instruction) for instruction in instructions]
        self.reads = [self._reads(pc) for pc in range(len(instructions))]
        self.blocks = _split_blocks(instructions)
        _rank_blocks(self.blocks)
        self._find_live_registers()

    def _reads(self, pc: int) -> list[Register]:
        instruction = self.instructions[pc]
        keeps_old_value = instruction.guard is not None or instruction.name == "wgmma"
        first = 1 if self.writes[pc] and not keeps_old_value else 0
        mentioned = leaves([*instruction.operands[first:], instruction.guard])
        return [leaf for leaf in mentioned if isinstance(leaf, Register)]

    def _find_live_registers(self) -> None:
        written: dict[FlowBlock, set[Register]] = {}
        for block in self.blocks:
            written[block] = set()
            for pc in reversed(range(block.start, block.stop)):
                written[block].update(self.writes[pc])
                block.live.difference_update(self.writes[pc])
                block.live.update(self.reads[pc])
        backwards = sorted(self.blocks, key=lambda block: -block.rank)
        changed = True
        while changed:
            changed = False
            for block in backwards:
                before = len(block.live)
                for successor in block.successors:
                    block.live |= successor.live - written[block]
                changed |= len(block.live) != before

    def assign_slots(self) -> list[str]:
        """Give each register a slot, and return the slots' types.

        Registers that live inside one block share slots, which keeps few arrays alive.
        """
        types: list[str] = []
        lasting = set().union(*(block.live for block in self.blocks))
        last_use: dict[Register, int] = {}
        for pc in range(len(self.instructions)):
            last_use.update(dict.fromkeys(self.reads[pc] + self.writes[pc], pc))
        for register in last_use:
            if register in lasting:
                register.slot = len(types)
                types.append(register.type)
        free: dict[str, list[int]] = defaultdict(list)
        for pc in range(len(self.instructions)):
            for register in self.writes[pc]:
                if register.slot < 0 and free[register.type]:
                    register.slot = free[register.type].pop()
                elif register.slot < 0:
                    register.slot = len(types)
                    types.append(register.type)
            for register in dict.fromkeys(self.reads[pc] + self.writes[pc]):
                if last_use[register] == pc and register not in lasting:
                    free[register.type].append(register.slot)
        return types

    def accumulators(self) -> set[Register]:
        """The registers that wgmma writes, and their copies."""
        steps = list(zip(self.instructions, self.reads, self.writes, strict=True))
        found = {result for item, _, results in steps if item.name == "wgmma" for result in results}
        copies = [(reads, results) for item, reads, results in steps if is_copy(item)]
        known = 0
        while known < len(found):
            known = len(found)
            for reads, results in copies:
                if found.intersection(reads):
                    found.update(results)
        return found

    def origins(self) -> dict[Register, frozenset[Symbol | None]]:
        """The parameters and variables that each register's value may be derived from.

        None stands for a pointer that is loaded from memory, or a literal. An access is checked
        against the array that its address came from, so running off one array into the next is
        still out of bounds.
        """
        origins: dict[Register, frozenset[Symbol | None]] = defaultdict(frozenset)
        feeds: dict[Register, list[Register]] = defaultdict(list)
        for instruction, results in zip(self.instructions, self.writes, strict=True):
            inputs = leaves(instruction.operands[1:]) if results else []
            symbols: set[Symbol | None] = {leaf for leaf in inputs if isinstance(leaf, Symbol)}
            if instruction.name in _LOADS:
                if not any(symbol and symbol.space == "param" for symbol in symbols):
                    symbols = {None}
                results = [result for result in results if TYPES[result.type].itemsize == 8]
            elif results and results[0].type != "pred":
                if instruction.name in ("mov", "selp") and _ADDRESS_LITERAL.search(
                    instruction.text
                ):
                    symbols.add(None)
                for leaf in inputs:
                    if isinstance(leaf, Register):
                        feeds[leaf] += results
            for result in results if symbols else ():
                origins[result] |= symbols
        pending = list(origins)
        while pending:
            register = pending.pop()
            for result in feeds[register]:
                if not origins[register] <= origins[result]:
                    origins[result] |= origins[register]
                    pending.append(result)
        return origins


def jump_targets(instruction: Instruction) -> list[int]:
    if instruction.name not in ("bra", "brx"):
        return []
    label = instruction.operands[-1]
    if not isinstance(label, Label):
        raise Unsupported(f"a jump to an unknown label, at {instruction}")
    return [target.pc for target in label.targets or [label]]


def _split_blocks(instructions: list[Instruction]) -> list[FlowBlock]:
    starts = {0, len(instructions)}
    for pc, instruction in enumerate(instructions):
        if instruction.name in JUMPS:
            starts.update(jump_targets(instruction), [pc + 1])
        elif instruction.name in ("bar", "barrier") or "try_wait" in instruction.opcode:
            starts.add(pc)  # threads wait here, and meet again here
    edges = sorted(starts)
    blocks = {start: FlowBlock(start, stop) for start, stop in pairwise(edges)}
    for block in blocks.values():
        last = instructions[block.stop - 1]
        targets = jump_targets(last)
        if last.name not in JUMPS or last.guard is not None:
            targets.append(block.stop)
        block.successors = [blocks[target] for target in targets]
    return list(blocks.values())


def _rank_blocks(blocks: list[FlowBlock]) -> None:
    """Rank in reverse postorder with each loop before its exits, so that threads reconverge."""
    finish = {block: position for position, block in enumerate(_postorder(blocks[0]))}
    predecessors: dict[FlowBlock, list[FlowBlock]] = defaultdict(list)
    for block in finish:
        for successor in block.successors:
            predecessors[successor].append(block)
    depth: dict[FlowBlock, int] = defaultdict(int)
    for header in finish:
        pending = [block for block in predecessors[header] if finish[block] <= finish[header]]
        loop = {header} if pending else set()
        while pending:
            if (block := pending.pop()) not in loop:
                loop.add(block)
                pending += predecessors[block]
        for block in loop:
            depth[block] += 1
    for block in blocks:
        block.successors.sort(key=lambda successor: (depth[successor], -successor.start))
    for rank, block in enumerate(reversed(_postorder(blocks[0]))):
        block.rank = rank


def _postorder(root: FlowBlock) -> list[FlowBlock]:
    order, seen = [], {root}
    stack = [(root, iter(root.successors))]
    while stack:
        block, successors = stack[-1]
        following = next((successor for successor in successors if successor not in seen), None)
        if following is None:
            order.append(block)
            stack.pop()
        else:
            seen.add(following)
            stack.append((following, iter(following.successors)))
    return order
