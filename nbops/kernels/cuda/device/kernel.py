"""A struct that can be launched, and how it becomes code."""

import functools
from typing import Any

from nbops.kernels import isa
from nbops.kernels.isa.structs import StructType, entry_point, type_of
from nbops.runtime.toolchain import compiler
from nbops.runtime.toolchain.code import Code, cached_code
from nbops.version import device_code_version


def kernel_version() -> str:
    """Changes with the device code, and with nothing else."""
    return device_code_version(__package__)


class Kernel(isa.Struct):
    """Also has ``blocks``, ``threads``, ``shared_bytes``, and a device function ``run``."""

    arch_suffix = ""  # "a" for instructions that only this architecture has

    @property
    def launch_bounds(self: Any) -> tuple[int, ...]:
        return (self.threads,)

    def code(self, name: str, arch: str) -> Code:
        return _compile(name, type_of(self), arch + self.arch_suffix, self.launch_bounds)


@functools.cache
def _compile(name: str, kind: StructType, arch: str, bounds: tuple[int, ...]) -> Code:
    def generate() -> str:
        ptx = compiler.compile_ptx(name, *entry_point(kind), arch, launch_bounds=bounds)
        return isa.declare_tensor_maps(ptx)

    return cached_code(name, arch, kind.description, generate)
