"""Runs a batch: splits threads at branches, merges them again, and finds deadlocks."""

import numpy as np

from nbops.emulator.execution.kernel import CodeSegment, DecodedKernel
from nbops.emulator.execution.watchdog import Watchdog
from nbops.emulator.faults import KernelFault, Unsupported, Violation
from nbops.emulator.instructions.decoder import Step
from nbops.emulator.lanes import Lanes, Stall
from nbops.emulator.ptx.flow import results_of
from nbops.emulator.ptx.linker import Instruction
from nbops.emulator.state import Batch, Group

# A group that has polled memory this often lets the others run: it may be waiting for them.
_POLLS_PER_TURN = 16
# A wait with a time limit gives up when nothing else can run. Each time the clock registers go
# twice as far, so a wait that is bounded by them ends long before this many.
_TIMEOUTS = 48
_ACCESSES = ("ld", "ldu", "st", "atom", "red")


class Scheduler:
    def __init__(self, kernel: DecodedKernel, batch: Batch, stop: int = -1) -> None:
        self.kernel, self.batch = kernel, batch
        self.stop = stop  # where a recursive call returns
        self.executions = batch.launch.executions
        self.ready: dict[int, Group] = {}
        self.parked: dict[int, Group] = {}
        self.stalls: dict[int, Stall] = {}
        self.timeouts = 0
        self.watchdog = Watchdog(kernel, batch, self.ready, self.parked)

    def run(self, first: Group) -> None:
        batch = self.batch
        self._enqueue(first)
        while True:
            before = batch.steps
            while self.ready:
                pc = min(self.ready, key=self.kernel.priority)
                if reason := self.watchdog.why_endless(pc):
                    instruction, lanes = self.kernel.listing.instructions[pc], self.ready[pc].lanes
                    raise self._fault(Violation("runaway", reason), instruction, lanes)
                self._advance(self.ready.pop(pc))
            if not self.parked:
                return
            if batch.steps == before and not self._free_some():
                self._time_out()
            for pc in list(self.parked):
                self._enqueue(self.parked.pop(pc))

    def _advance(self, group: Group) -> None:
        """Run a group to the end of its basic block, or until it has to wait."""
        segment = self.kernel.segment_at[group.pc]
        registers, first = group.registers, group.pc - segment.start
        position = first
        try:
            for step in segment.steps[first:] if first else segment.steps:
                try:
                    step(registers, group)
                except Violation as violation:
                    self._go_on(violation, step, segment.instructions[position], group)
                position += 1
            self.batch.steps += len(segment.instructions) - first
            self.executions[segment.start] += group.lanes.warp_count
            position = len(segment.instructions) - 1
            if self.batch.steps > (limit := self.batch.launch.options.max_steps):
                raise Violation("runaway", f"still running after max_steps={limit} instructions")
            self._leave(group, segment)
        except Stall as stall:
            self.batch.steps += position - first
            group.pc = segment.start + position
            self._park(group, stall)
        except Violation as violation:
            raise self._fault(violation, segment.instructions[position], group.lanes) from None
        except Unsupported as error:
            raise Unsupported(f"{error}, at {segment.instructions[position]}") from None

    def _go_on(self, violation: Violation, step: Step, item: Instruction, group: Group) -> None:
        """Make an access again without the threads that are out of bounds, which read zero."""
        is_astray = violation.kind == "out-of-bounds" and violation.threads is not None
        if not (is_astray and item.name in _ACCESSES):
            raise violation
        self.batch.reporter.report(violation, item)
        everyone, registers = group.lanes, group.registers
        if rest := everyone.without(np.asarray(violation.threads)):
            group.lanes = rest
            try:
                step(registers, group)
            except Violation as another:
                self._go_on(another, step, item, group)
            finally:
                group.lanes = everyone
        for result in results_of(item):
            value = registers[result.slot]
            registers[result.slot] = np.where(
                rest.mask if rest else False, value, value.dtype.type(0)
            )

    def _leave(self, group: Group, segment: CodeSegment) -> None:
        group.polls += segment.polls
        if segment.jump is None:
            self._go(group, segment.stop)
            return
        if segment.condition is not None:
            condition = segment.condition(group.registers)
            jumping = group.lanes.where(condition)
            if jumping is None:
                self._go(group, segment.stop)
                return
            if jumping is not group.lanes:
                staying = group.lanes.where(~condition)
                assert staying is not None
                self._go(group.fork(staying, group.pc), segment.stop)
                group.lanes = jumping
        if segment.selector is not None:
            self._switch(group, segment)
        elif segment.targets:
            self._go(group, segment.targets[0])
        else:
            self.batch.retire(group.lanes)

    def _switch(self, group: Group, segment: CodeSegment) -> None:
        assert segment.selector is not None
        selector = group.registers[segment.selector]
        for case in np.unique(group.lanes.pick(selector, self.batch.blocks)).tolist():
            if case >= len(segment.targets):
                message = f"case {case} of {len(segment.targets)} in a branch table"
                raise Violation("illegal", message)
            lanes = group.lanes.where(selector == case)
            assert lanes is not None
            self._go(group.fork(lanes, group.pc), segment.targets[case])

    def _go(self, group: Group, pc: int) -> None:
        backwards = self.kernel.segment_at[pc].rank <= self.kernel.segment_at[group.pc].rank
        group.pc = pc
        if pc == self.stop:
            return
        if backwards and group.polls >= _POLLS_PER_TURN:
            group.polls = 0
            self._park(group, Stall(np.zeros((1, 1), bool), "for its turn"))
        else:
            self._enqueue(group)

    def _enqueue(self, group: Group) -> None:
        other = self.ready.get(group.pc) or self.parked.pop(group.pc, None)
        self.ready[group.pc] = self._merge(group, other) if other else group

    def _park(self, group: Group, stall: Stall) -> None:
        if group.pc in self.parked or group.pc in self.ready:
            self._enqueue(group)  # those already here may be what it waits for
        else:
            self.parked[group.pc] = group
            self.stalls[group.pc] = stall

    def _merge(self, group: Group, other: Group) -> Group:
        segment = self.kernel.segment_at[group.pc]
        mine, theirs, mask = group.registers, other.registers, group.lanes.mask
        for slot in segment.live if group.pc == segment.start else self.kernel.changing_slots:
            left, right = mine[slot], theirs[slot]
            if left is not right and not (left.size == right.size == 1 and left == right):
                mine[slot] = np.where(mask, left, right)
        group.lanes = group.lanes.union(other.lanes)
        group.polls = max(group.polls, other.polls)
        return group

    def _free_some(self) -> bool:
        """Let threads go on without the rest of their group. Groups are kept whole until then."""
        for pc, group in list(self.parked.items()):
            waiting = self.stalls[pc].waiting
            free, blocked = group.lanes.where(~waiting), group.lanes.where(waiting)
            if free is not None and blocked is not None:
                del self.parked[pc]
                before = self.batch.steps
                self._advance(group.fork(free, pc))
                group.lanes = blocked
                self._park(group, self.stalls[pc])
                if self.batch.steps != before:
                    return True
        return False

    def _time_out(self) -> None:
        timed = [pc for pc in self.parked if self.stalls[pc].can_time_out]
        if not timed or self.timeouts >= _TIMEOUTS:
            raise self._deadlock()
        self.timeouts += 1
        self.batch.idle_ticks += 1 << self.timeouts
        self.batch.timing_out = True
        for group in [self.parked.pop(pc) for pc in timed]:
            self._advance(group)
        self.batch.timing_out = False

    def _deadlock(self) -> KernelFault:
        instructions = self.kernel.listing.instructions
        lines = ["no thread can go on"]
        for pc, group in sorted(self.parked.items()):
            who = self.batch.reporter.who(group.lanes.ids(self.batch.blocks))
            lines.append(f"  {who}: waiting {self.stalls[pc].reason}\n    at {instructions[pc]}")
        first = instructions[min(self.parked)]
        return KernelFault("deadlock", "\n".join(lines), first.line, first.source)

    def _fault(self, violation: Violation, instruction: Instruction, lanes: Lanes) -> KernelFault:
        if violation.threads is None:
            violation.threads = lanes.ids(self.batch.blocks)
        return self.batch.reporter.fault(violation, instruction)
