"""Read-only arrays on a GPU, which has no such thing. A Tensor is one."""

import functools
from collections.abc import Sequence

from nbops.emulator.execution.kernel import load_kernel
from nbops.emulator.faults import KernelFault, Unsupported
from nbops.runtime.devices import Array
from nbops.runtime.devices.gpu import Address, GpuDevice, Launch, Launcher
from nbops.runtime.devices.storage import is_writable
from nbops.runtime.toolchain.code import Code
from nbops.user_kernels.mirror import Mirror

_KERNELS_KEPT = 1024


def guarded(launcher: Launcher, launch: Launch, device: GpuDevice) -> Launcher:
    """A launcher that refuses a write to a read-only array, as the emulator does.

    It costs nothing where the PTX shows that an array is only read. Otherwise the kernel gets a
    copy, and the launch waits to see whether that changed.
    """
    addresses = [(i, each) for i, each in enumerate(launch.arguments) if isinstance(each, Address)]

    def run(arrays: Sequence[Array]) -> None:
        at_risk = [
            each
            for parameter, each in addresses
            if not is_writable(arrays[each.position]) and parameter in _stored_through(launch.code)
        ]
        if not at_risk:
            launcher(arrays)
            return
        mirrors = {each: Mirror([arrays[each.position]], device) for each in at_risk}
        copies = {each.position: mirror.arrays[0] for each, mirror in mirrors.items()}
        launcher([copies.get(position, array) for position, array in enumerate(arrays)])
        for each, mirror in mirrors.items():
            if mirror.has_changed():
                message = f"a write to {each.name}, which is read-only"
                raise KernelFault("read-only", f"{message}\n  of kernel {launch.code.name}")

    return run


@functools.lru_cache(_KERNELS_KEPT)
def _stored_through(code: Code) -> set[int]:
    """The parameters that some store's address may be derived from."""
    try:
        kernel = load_kernel(code.ptx, code.name)
    except Unsupported:
        return set(range(len(code.parameters)))
    origins = {origin for site in kernel.global_writes for origin in site.origins}
    return {i for i, symbol in enumerate(kernel.listing.params) if symbol in origins}
