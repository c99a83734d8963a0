"""Preparing a launch of compiled code. All that can be decided once is decided here."""

import contextlib
import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from nbops.emulation.checking import checking
from nbops.emulation.messages import reworded
from nbops.emulator import Report
from nbops.emulator.execution.kernel import load_kernel
from nbops.emulator.faults import IndexInsideArray, IndexPastAxis, KernelFault, Unsupported
from nbops.errors import NbopsWarning
from nbops.runtime.devices import CPU, Array
from nbops.runtime.devices.emulator_device import EmulatorDevice
from nbops.runtime.devices.gpu import Address, GpuDevice, Launch, Launcher
from nbops.runtime.profiling import record_launch, wants_reports
from nbops.runtime.toolchain.code import Code
from nbops.user_kernels.arguments import ArrayArgument
from nbops.user_kernels.mirror import Mirror

Arrays = Sequence[Array]

_KERNELS_KEPT = 1024
_warned: dict[Any, Any] = {}  # so that Python shows each warning once, as for any module


def prepare(
    shipped: Callable[[], Launch],
    checked: Callable[[], Launch] | None,
    arrays: Sequence[ArrayArgument],
    device: GpuDevice,
    strict: bool,
) -> Launcher:
    """A function that launches on arrays like those described, wherever they are."""
    launcher: Launcher
    if isinstance(device, EmulatorDevice):
        counted = shipped if checked else None
        launcher = functools.partial(_emulate, (checked or shipped)(), counted, device, strict)
    else:
        launcher = device.prepare(launch := shipped())
        if read_only := {array.position for array in arrays if not array.is_writable}:
            given = (launch.arguments[i] for i in sorted(_stored_through(launch.code)))
            if at_risk := [x for x in given if isinstance(x, Address) and x.position in read_only]:
                launcher = functools.partial(_refuse_writes, launcher, launch.code, device, at_risk)
    reachable = device if device.is_hardware else CPU
    if away := [array.position for array in arrays if array.memory is not reachable]:
        launcher = functools.partial(_launch_on_copies, launcher, device, away)
    return launcher


def _emulate(
    launch: Launch,
    counted: Callable[[], Launch] | None,
    device: EmulatorDevice,
    strict: bool,
    arrays: Arrays,
) -> None:
    """Checks change the code. So for a profile, the code that ships runs too, on copies."""
    code, counts = launch.code, wants_reports()
    copies = Mirror(arrays, CPU).arrays if counts and counted else ()
    device.note_host_writes(arrays)
    with checking(code.name, code.ptx) as handle:

        def on_fault(fault: KernelFault) -> None:
            if strict or not isinstance(fault, IndexPastAxis):
                handle(fault)
            elif isinstance(fault, IndexInsideArray):
                _warn(reworded(fault, code.name, code.ptx))

        options = {"on_fault": on_fault, "counts": counts and not counted}
        report: Report = device.run(launch, arrays, tracks_undefined=True, **options)
    if counts and counted:
        code = (launch := counted()).code
        with contextlib.redirect_stdout(io.StringIO()):
            report = device.run(launch, copies, on_fault=lambda fault: None)
    record_launch(code.name, device.name, code, report)


def _warn(fault: KernelFault) -> None:
    message = f"{fault.message}\n  nbops.kernel(..., strict=True) makes this a fault"
    warnings.warn_explicit(
        message, NbopsWarning, *(fault.source or ("<kernel>", 0)), registry=_warned
    )


def _launch_on_copies(
    launcher: Launcher, device: GpuDevice, away: list[int], arrays: Arrays
) -> None:
    """Copy the arrays that the device cannot reach there and back."""
    mirror = Mirror([arrays[position] for position in away], device)
    copies = dict(zip(away, mirror.arrays, strict=True))
    launcher([copies.get(position, array) for position, array in enumerate(arrays)])
    mirror.write_back()


def _refuse_writes(
    launcher: Launcher, code: Code, device: GpuDevice, at_risk: list[Address], arrays: Arrays
) -> None:
    """A GPU has no read-only memory: launch on copies, and wait to see whether they changed."""
    mirrors = {each: Mirror([arrays[each.position]], device) for each in at_risk}
    copies = {each.position: mirror.arrays[0] for each, mirror in mirrors.items()}
    launcher([copies.get(position, array) for position, array in enumerate(arrays)])
    for each, mirror in mirrors.items():
        if mirror.has_changed():
            message = f"a write to {each.name}, which is read-only\n  of kernel {code.name}"
            raise KernelFault("read-only", message)


@functools.lru_cache(_KERNELS_KEPT)
def _stored_through(code: Code) -> set[int]:
    """The parameters that some store's address may be derived from."""
    try:
        kernel = load_kernel(code.ptx, code.name)
    except Unsupported:
        return set(range(len(code.parameters)))
    origins = {origin for site in kernel.global_writes for origin in site.origins}
    return {i for i, symbol in enumerate(kernel.listing.params) if symbol in origins}
