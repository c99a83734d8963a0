"""Detection of infinite loops.

``max_steps`` alone would take minutes to stop a loop that holds barriers or memory accesses.
"""

import re
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nbops.emulator.checks.site import Site
from nbops.emulator.execution.kernel import CodeSegment, DecodedKernel
from nbops.emulator.ptx.flow import JUMPS, results_of
from nbops.emulator.ptx.linker import Instruction, Register, leaves
from nbops.emulator.ptx.types import Array
from nbops.emulator.state import Batch, Group

Place = Register | int  # a memory goes by the id of its bytes

_FIRST_LOOK = 1024  # steps; each later look comes after twice as many
_STEERING = {*JUMPS, "bar", "barrier", "mbarrier"}
# These depend on more than registers and memory, so a loop that they steer is never judged.
_HIDDEN_STATE = re.compile(r"\b(mbarrier|cp|wgmma)\.|%clock|%globaltimer")


class Watchdog:
    """Finds a loop that has no exit, or whose branches depend only on state that repeats."""

    def __init__(self, kernel: DecodedKernel, batch: Batch, *queues: dict[int, Group]) -> None:
        self._kernel, self._batch, self._queues = kernel, batch, queues
        self._next_look, self._end_of_look = _FIRST_LOOK, 0
        self._executions = batch.launch.executions.copy()
        self._loop: set[CodeSegment] = set()
        self._slots: set[int] = set()
        self._memories: dict[int, Array] = {}
        self._remembered: list[Array] = []

    def why_endless(self, pc: int) -> str | None:
        """Why the loop at ``pc`` is infinite, or None. Every group must be in a queue."""
        steps = self._batch.steps
        if steps >= self._next_look:
            self._next_look, self._end_of_look = 2 * steps, 0
            if not self._has_way_out(pc):
                return "this loop has no way out"
            self._loop, self._executions = self._ran(), self._batch.launch.executions.copy()
            if self._find_what_steers():
                self._remembered = [part.copy() for part in self._state()]
                self._end_of_look = steps + steps // 8
        elif steps < self._end_of_look:
            same = map(np.array_equal, self._remembered, self._state())
            if all(same) and self._ran() <= self._loop:
                return "nothing that could end this loop changes any more"
        return None

    def _ran(self) -> set[CodeSegment]:
        """Since the last look began."""
        return {
            self._kernel.segment_at[pc] for pc in self._batch.launch.executions - self._executions
        }

    def _has_way_out(self, pc: int) -> bool:
        seen, pending = set(), [pc]
        while pending:
            if (segment := self._kernel.segment_at[pending.pop()]) in seen:
                continue
            seen.add(segment)
            if any(item.name in ("exit", "trap") for item in segment.instructions):
                return True
            pending += segment.targets
            if segment.jump is None or segment.condition is not None:
                pending.append(segment.stop)
        return False

    def _find_what_steers(self) -> bool:
        """The backward slice of the loop's branches and waits. False if it has hidden state."""
        instructions = [item for segment in self._loop for item in segment.instructions]
        memories: dict[int, Array] = {}
        reads: dict[Instruction, list[Place]] = defaultdict(list)
        writers: dict[Place, list[Instruction]] = defaultdict(list)
        for item in instructions:
            mentioned = leaves([*item.operands, item.guard])
            reads[item] += [leaf for leaf in mentioned if isinstance(leaf, Register)]
            for result in results_of(item):
                writers[result].append(item)
        for site in (site for site in self._kernel.tables.sites if site.instruction in reads):
            for memory in self._memories_of(site):
                memories[id(memory)] = memory
                reads[site.instruction].append(id(memory))
                writers[id(memory)] += [site.instruction] * site.writes

        steering: set[Place] = set()
        pending = [item for item in instructions if item.name in _STEERING or item.guard]
        while pending:
            if _HIDDEN_STATE.search((item := pending.pop()).text):
                return False
            for place in set(reads[item]) - steering:
                steering.add(place)
                pending += writers[place]
        changing = [place for place in steering if writers[place]]
        self._slots = {place.slot for place in changing if isinstance(place, Register)}
        self._memories = {place: memories[place] for place in changing if isinstance(place, int)}
        return True

    def _memories_of(self, site: Site) -> Iterator[Array]:
        batch = self._batch
        if site.space in ("shared", "generic"):
            yield batch.shared.bytes
        if site.space in ("local", "generic"):
            yield batch.local.frames
        if site.space not in ("shared", "local"):
            yield from (b.allocation.bytes for b in batch.launch.memory.reachable(site.origins))

    def _state(self) -> Iterator[Array]:
        """The cheapest parts first, as a loop that goes on nearly always differs in those."""
        groups = [queue[pc] for queue in self._queues for pc in sorted(queue)]
        yield np.array([len(self._queues[0]), *(n for g in groups for n in (g.pc, g.polls))])
        for group in groups:
            segment = self._kernel.segment_at[group.pc]
            live = segment.live if group.pc == segment.start else self._slots
            yield from (group.registers[slot] for slot in sorted(self._slots.intersection(live)))
            yield group.lanes.mask
        yield self._batch.barriers.waiting
        yield from self._memories.values()
