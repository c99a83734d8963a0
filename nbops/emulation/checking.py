"""What becomes of a launch's faults: they are reworded, logged, and raised or gone on from."""

import contextlib
import os
from collections.abc import Iterator

from nbops.emulation import runs
from nbops.emulation.log import Fault
from nbops.emulation.messages import reworded
from nbops.emulator.faults import FaultHandler, KernelFault


@contextlib.contextmanager
def checking(kernel: str, ptx: str) -> Iterator[FaultHandler]:
    """Gives the handler for one launch, under ``nbops emulate`` or in ``nbops.kernel``."""
    run, found = runs.current(), dict[object, Fault]()

    def note(fault: KernelFault) -> bool:
        """Log it, and tell whether to go on."""
        if run is None:
            return False
        file, line = fault.source or (f"<{kernel}>", 0)
        is_suppressed = run.settings.suppress(fault.kind, file, line)
        if (fault.kind, file, line) not in found:
            message = reworded(fault, kernel, ptx).message
            test = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0] or None
            entry = Fault(fault.kind, file, line, kernel, message, test, is_suppressed)
            found[entry.key] = entry
        return is_suppressed or run.settings.keep_going

    def handle(fault: KernelFault) -> None:
        if not note(fault):
            raise fault

    try:
        yield handle
    except KernelFault as fault:
        if fault.kind != "launch":  # a GPU refuses it too, and the program may expect that
            note(fault)
        raise reworded(fault, kernel, ptx) from None
    finally:
        if run is not None:
            run.log.add_launch(found.values())
