"""cuModuleLoadData and cuLaunchKernel on the emulator: kernels by name, arguments as bytes."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from nbops.emulator.counters import Report
from nbops.emulator.execution.kernel import load_kernel
from nbops.emulator.execution.launch import execute
from nbops.emulator.execution.limits import STATIC_SHARED_BYTES, check_launch
from nbops.emulator.faults import KernelFault
from nbops.emulator.geometry import Geometry
from nbops.emulator.memory.allocations import Allocations
from nbops.emulator.memory.arguments import RawArgument
from nbops.emulator.memory.variables import Variables
from nbops.emulator.ptx.parser import parse
from nbops.emulator.state import LaunchOptions


class LoadedModule:
    """A module's PTX, on a GPU of one architecture with this memory."""

    def __init__(
        self, ptx: str, arch: str, memory: Allocations, tracks_undefined: bool = False
    ) -> None:
        self.ptx, self.arch, self.memory = ptx, arch, memory
        self.tracks_undefined = tracks_undefined
        self._functions: dict[str, LoadedFunction] = {}

    def function(self, name: str) -> "LoadedFunction":
        if name not in self._functions:
            self._functions[name] = LoadedFunction(self, name)
        return self._functions[name]

    @functools.cached_property
    def variables(self) -> Variables:
        parsed = [function.listing.variables for function in self._functions.values()]
        return Variables(parsed[0] if parsed else parse(self.ptx).variables)


class LoadedFunction:
    def __init__(self, module: LoadedModule, name: str) -> None:
        self.module, self.name = module, name
        self._kernel = load_kernel(module.ptx, name, module.tracks_undefined)
        self.listing, self.syncs_grid = self._kernel.listing, self._kernel.tables.syncs_grid
        self.checks_unwritten_shared = True
        self.static_shared_bytes = self.listing.static_shared_bytes
        # A launch that needs more must raise this first.
        self.max_dynamic_shared_bytes = STATIC_SHARED_BYTES - self.static_shared_bytes

    def read_arguments(self, table: int) -> list[bytes]:
        """Copies of the arguments that a table like cuLaunchKernel's points to."""
        sizes = [symbol.variable.size for symbol in self.listing.params]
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

    def run(self, geometry: Geometry, arguments: Sequence[object], **options: Any) -> Report:
        """Run the kernel with `LaunchOptions`. Bytes lead to the allocations that they point into.

        A kernel that loads addresses from memory can reach every allocation.
        """
        memory = self.module.memory
        bound = [
            RawArgument(given, memory.pointed_to(given)) if isinstance(given, bytes) else given
            for given in arguments
        ]
        options |= {"heap": memory, "variables": self.module.variables}
        options["checks_unwritten_shared"] = self.checks_unwritten_shared
        return execute(self._kernel, geometry, bound, LaunchOptions(**options))
