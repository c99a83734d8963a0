"""cuModuleLoadData and cuLaunchKernel on the emulator: kernels by name, arguments as bytes."""

import ctypes
from collections.abc import Sequence

from nbops.emulator.counters import Report
from nbops.emulator.execution.kernel import load_kernel
from nbops.emulator.execution.launch import execute
from nbops.emulator.execution.limits import STATIC_SHARED_BYTES, check_launch
from nbops.emulator.faults import KernelFault
from nbops.emulator.geometry import Geometry
from nbops.emulator.memory.allocations import Allocations
from nbops.emulator.memory.arguments import RawArgument
from nbops.emulator.memory.tensor_map import TensorMap


class LoadedModule:
    """A module's PTX, on a GPU of one architecture with this memory."""

    def __init__(self, ptx: str, arch: str, memory: Allocations) -> None:
        self.ptx, self.arch, self.memory = ptx, arch, memory
        self._functions: dict[str, LoadedFunction] = {}

    def function(self, name: str) -> "LoadedFunction":
        if name not in self._functions:
            self._functions[name] = LoadedFunction(self, name)
        return self._functions[name]


class LoadedFunction:
    def __init__(self, module: LoadedModule, name: str) -> None:
        self.module, self.name = module, name
        self._kernel = load_kernel(module.ptx, name)
        self.checks_unwritten_shared = True
        self.static_shared_bytes = self._kernel.listing.static_shared_bytes
        # A launch that needs more must raise this first.
        self.max_dynamic_shared_bytes = STATIC_SHARED_BYTES - self.static_shared_bytes

    def read_arguments(self, table: int) -> list[bytes]:
        """Copies of the arguments that a table like cuLaunchKernel's points to."""
        sizes = [symbol.variable.size for symbol in self._kernel.listing.params]
        pointers = (ctypes.c_void_p * len(sizes)).from_address(table)
        return list(map(ctypes.string_at, pointers, sizes))

    def check(self, geometry: Geometry) -> None:
        """Raise for a launch that the driver would refuse at once."""
        check_launch(self._kernel, self.module.arch, geometry)
        if (shared_bytes := geometry.shared_bytes) > self.max_dynamic_shared_bytes:
            raise KernelFault(
                "launch",
                f"{shared_bytes} bytes of dynamic shared memory; {self.name} has opted in to "
                f"{self.max_dynamic_shared_bytes}",
            )

    def run(self, geometry: Geometry, arguments: Sequence[bytes | TensorMap]) -> Report:
        """Run the kernel, which can reach the allocations that its arguments point into.

        One that loads addresses from memory can reach them all.
        """
        memory = self.module.memory
        bound = [
            RawArgument(given, memory.pointed_to(given)) if isinstance(given, bytes) else given
            for given in arguments
        ]
        loads_addresses = any(None in site.origins for site in self._kernel.tables.sites)
        elsewhere, checks = memory.blocks() if loads_addresses else (), self.checks_unwritten_shared
        return execute(
            self._kernel, geometry, bound, elsewhere=elsewhere, checks_unwritten_shared=checks
        )
