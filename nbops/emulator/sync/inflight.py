"""Commit groups of cp.async, TMA stores and wgmma that have not been waited for yet."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nbops.emulator.faults import Violation
from nbops.emulator.lanes import Lanes, one_row_if_equal
from nbops.emulator.ptx.linker import Instruction
from nbops.emulator.ptx.types import Array

# Called with the threads whose share is done, and the mbarrier that they signal, if any.
Finish = Callable[[Lanes, int | None], None]


@dataclass
class _Operation:
    instruction: Instruction
    lanes: Lanes
    group: Array
    finish: Finish


class CommitQueue:
    """Each thread's operations of one kind, in the groups that it has committed."""

    def __init__(self) -> None:
        self._committed = np.zeros((1, 1), np.int64)
        self._operations: list[_Operation] = []

    def issue(self, instruction: Instruction, lanes: Lanes, finish: Finish) -> None:
        self._operations.append(_Operation(instruction, lanes, self._committed, finish))

    def commit(self, lanes: Lanes) -> None:
        self._committed = one_row_if_equal(self._committed + (1 if lanes.full else lanes.mask))

    def wait(self, lanes: Lanes, newest: int) -> None:
        """Finish all but each thread's newest groups. With -1, uncommitted operations too."""
        self._finish(lanes, self._committed - newest, None)

    def signal(self, lanes: Lanes, actor: int) -> None:
        """Let all of these threads' operations complete on an mbarrier."""
        self._finish(lanes, self._committed + 1, actor)

    def check_idle(self, lanes: Lanes) -> None:
        for operation in self._operations:
            if (busy := operation.lanes.where(lanes.mask)) is not None:
                message = (
                    "an exit with an asynchronous operation that has not been waited for"
                    f"\n  issued at {operation.instruction}"
                )
                raise Violation("missing-wait", message, busy.ids(busy.blocks))

    def _finish(self, lanes: Lanes, limit: Array, actor: int | None) -> None:
        remaining = []
        for operation in self._operations:
            due = operation.group < limit
            if not lanes.full and lanes is not operation.lanes:
                due = due & lanes.mask
            done = operation.lanes.where(due)
            if done is not None:
                operation.finish(done, actor)
            if (rest := operation.lanes.where(~due)) is not None:
                operation.lanes = rest
                remaining.append(operation)
        self._operations = remaining
