"""Preparing a launch of compiled code. All that can be decided once is decided here."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from nbops.emulator.execution.kernel import load_kernel
from nbops.emulator.faults import KernelFault, Unsupported
from nbops.runtime.devices import CPU, Array
from nbops.runtime.devices.emulator_device import EmulatorDevice
from nbops.runtime.devices.gpu import Address, GpuDevice, Launch, Launcher
from nbops.runtime.toolchain.code import Code
from nbops.user_kernels.arguments import Description, arrays_among
from nbops.user_kernels.messages import reworded
from nbops.user_kernels.mirror import Mirror

Arrays = Sequence[Array]

_KERNELS_KEPT = 1024


class LaunchShape(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int = 0


def prepare(
    code: Code, shape: LaunchShape, described: Sequence[Description], device: GpuDevice
) -> Launcher:
    """A function that launches on arrays like those described, wherever they are."""
    parameters = tuple(part for argument in described for part in argument.parameters())
    launcher = device.prepare(Launch(code, *shape, parameters))
    arrays = list(arrays_among(described))
    if isinstance(device, EmulatorDevice):
        launcher = functools.partial(_emulate, launcher, code, device)
    elif read_only := {array.position for array in arrays if not array.is_writable}:
        given = (parameters[i] for i in sorted(_stored_through(code)))
        if at_risk := [x for x in given if isinstance(x, Address) and x.position in read_only]:
            launcher = functools.partial(_refuse_writes, launcher, code, device, at_risk)
    reachable = device if device.is_hardware else CPU
    if away := [array.position for array in arrays if array.memory is not reachable]:
        launcher = functools.partial(_launch_on_copies, launcher, device, away)
    return launcher


def _emulate(launcher: Launcher, code: Code, device: EmulatorDevice, arrays: Arrays) -> None:
    device.note_host_writes(arrays)
    try:
        launcher(arrays)
    except KernelFault as fault:
        raise reworded(fault, code) from None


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
