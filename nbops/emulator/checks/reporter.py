"""Turns violations into faults, and asks whether the launch goes on from them."""

import numpy as np

from nbops.emulator.faults import FaultHandler, KernelFault, Violation
from nbops.emulator.geometry import Geometry
from nbops.emulator.ptx.linker import Instruction


class Reporter:
    """For one batch of blocks."""

    def __init__(self, geometry: Geometry, first_block: int, handler: FaultHandler | None) -> None:
        self._geometry, self._first_block, self._handler = geometry, first_block, handler
        self._reported: set[object] = set()

    def report(self, violation: Violation, instruction: Instruction) -> None:
        """Raise, unless the launch goes on. A loop's repeats of one fault are reported once."""
        if (key := (instruction, violation.kind, violation.fault)) not in self._reported:
            fault = self.fault(violation, instruction)
            if self._handler is None:
                raise fault from None
            self._handler(fault)
            self._reported.add(key)

    def fault(self, violation: Violation, instruction: Instruction) -> KernelFault:
        message = f"{violation.message}\n  at {instruction}\n  in {self.who(violation.threads)}"
        return violation.fault(violation.kind, message, instruction.line, instruction.source)

    def who(self, threads: object) -> str:
        """The first thread is the one whose address a fault's message gives."""
        ids = np.ravel(np.asarray(threads))
        count = len(np.unique(ids))
        others = f" and {count - 1} more" if count > 1 else ""
        return self._geometry.describe_thread(self._first_block, int(ids[0])) + others
