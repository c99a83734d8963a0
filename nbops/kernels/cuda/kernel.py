"""A struct that can be launched, and how it becomes code."""

import functools
from pathlib import Path
from typing import Any

from nbops.kernels import isa
from nbops.kernels.isa.structs import StructType, entry_point, type_of
from nbops.runtime import compiler
from nbops.runtime.code import Code, cached_code, source_hash


def kernel_version() -> str:
    """Changes with any source that a GPU kernel is compiled from."""
    return source_hash(Path(__file__).parent, Path(isa.__file__).parent, Path(compiler.__file__))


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

    return cached_code(name, arch, [kind.description, kernel_version()], generate)
