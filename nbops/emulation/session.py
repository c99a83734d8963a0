"""``nbops.emulate``: giving this process's numba.cuda the GPU of a run."""

import atexit
import os
import sys

from nbops.emulation import runs
from nbops.emulation.log import Fault
from nbops.errors import DeviceError
from nbops.runtime.toolchain.compiler import require_supported_numba


class Emulation:
    """What ``nbops.emulate`` returns. Print it to see the faults so far."""

    def __init__(self, run: runs.Run) -> None:
        self._run = run

    @property
    def faults(self) -> list[Fault]:
        """Each distinct fault so far, in this process and its children, suppressed or not."""
        return self._run.log.read()[1]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the faults as JSON."""
        self._run.save(path)

    def __repr__(self) -> str:
        return self._run.report(in_full=True)


def emulate(
    arch: str | None = None,
    *,
    keep_going: bool = False,
    suppress: str | os.PathLike[str] | None = None,
    cpu_tensors: bool = False,
) -> Emulation:
    """Give ``numba.cuda`` an emulated GPU with every check on, here and in child processes.

    ``arch`` is ``"sm_80"`` unless named. A launch raises ``KernelFault`` at its first fault. With
    ``keep_going`` it goes on, and the faults are printed at exit. ``suppress`` names a file of
    faults to ignore, and ``cpu_tensors`` lets PyTorch's CPU tensors pass for device arrays. Under
    the command ``nbops emulate``, the command's settings hold.
    """
    is_first = (before := runs.current()) is None
    if before is not None:
        arch, cpu_tensors = arch or before.settings.arch, cpu_tensors or before.settings.cpu_tensors
    run = start(runs.settings_of(arch, keep_going, suppress, cpu_tensors))
    if is_first:
        atexit.register(_report_failure, run)
    return Emulation(run)


def start(settings: runs.Settings) -> runs.Run:
    """Begin a run, or change this process's own, or else be part of its parent's."""
    if (run := runs.current()) is None:
        run = runs.begin(settings)
    elif run.is_own:
        if (settings.arch, settings.cpu_tensors) != (run.settings.arch, run.settings.cpu_tensors):
            found = f"numba.cuda has an emulated {run.settings.arch} already"
            raise DeviceError(f"{found}: restart Python to change arch or cpu_tensors")
        run.change(settings)
    join(run)
    os.environ.update(run.environment)
    return run


def join(run: runs.Run | None = None) -> None:
    """Replace numba.cuda's driver, if this process is part of a run."""
    if (run := run or runs.current()) is None:
        return
    require_supported_numba()
    from numba import cuda

    if run.gpu is not None:  # perhaps by that import
        return
    if cuda.config.ENABLE_CUDASIM:
        raise DeviceError(runs.SIMULATOR_IS_ON)
    from nbops.emulation.gpu import EmulatedGpu
    from nbops.runtime.toolchain import numba_internals

    if numba_internals.has_used_driver():
        raise DeviceError("numba.cuda has used a real GPU already: call nbops.emulate() earlier")
    run.gpu = EmulatedGpu(run.settings.arch, run.settings.cpu_tensors)
    numba_internals.replace_driver(run.gpu)


def _report_failure(run: runs.Run) -> None:
    if run.is_own and run.has_failed():
        print(run.report(), file=sys.stderr)
