"""Loaded code, in the shape of cuda.core's ``ObjectCode`` and ``Kernel``."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from nbops.emulation.images import Image
from nbops.emulator.execution.driver import LoadedFunction, LoadedModule
from nbops.emulator.execution.limits import MAX_THREADS
from nbops.emulator.memory.allocations import Allocations
from nbops.errors import import_extra
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.toolchain.code import resources_in


class Library:
    def __init__(
        self, image: Image, spec: GpuSpec, memory: Allocations, handle_for: Callable[[Any], int]
    ) -> None:
        self.image, self.spec, self.handle_for = image, spec, handle_for
        self.module = LoadedModule(image.ptx, spec.arch, memory, tracks_undefined=True)
        self.handle = handle_for(self)

    def get_kernel(self, name: str) -> "Kernel":
        return Kernel(self, name)


class Kernel:
    def __init__(self, library: Library, entry: str) -> None:
        self.image, self.name = library.image, library.image.name or entry
        self._entry, self._module, self._spec = entry, library.module, library.spec
        self.handle = library.handle_for(self)

    @property
    def function(self) -> LoadedFunction:
        return self._module.function(self._entry)

    @property
    def attributes(self) -> Any:
        """For ``forall``, which need not wait for the assembler's count of registers."""
        bounds = self.function.listing.entry.directives.get("maxntid", (MAX_THREADS,))
        return SimpleNamespace(max_threads_per_block=math.prod(bounds))

    @functools.cached_property
    def resources(self) -> tuple[int, int, int, int, int]:
        """Registers, bytes of shared, local and constant memory, and the most threads a block."""
        core = import_extra("cuda.core", "cu13")
        objects, options = self.image.link_inputs()
        options = options or core.LinkerOptions(arch=self._spec.arch)
        verbose = dataclasses.replace(options, verbose=True, ptxas_options="-v", no_cache=True)
        linker = core.Linker(*objects, options=verbose)
        linker.link("cubin")
        used = resources_in(linker.get_info_log(), self._spec.arch)
        variables = self.function.listing.variables.values()
        constant_bytes = sum(variable.size for variable in variables if variable.space == "const")
        sizes = range(self.attributes.max_threads_per_block, 0, -32)
        threads = next(size for size in sizes if self._spec.blocks_per_sm(size, used.registers, 0))
        return used.registers, used.static_shared_bytes, used.stack_bytes, constant_bytes, threads

    def blocks_per_sm(self, threads: int, shared_bytes: int) -> int:
        registers, static_bytes, *_ = self.resources
        return self._spec.blocks_per_sm(threads, registers, static_bytes + shared_bytes)
