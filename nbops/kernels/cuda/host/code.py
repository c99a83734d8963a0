"""Compiling a kernel struct to PTX, through the disk cache."""

import functools

from nbops.kernels import isa
from nbops.kernels.cuda import device
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.isa.structs import StructType, entry_point, type_of
from nbops.runtime.toolchain import compiler
from nbops.runtime.toolchain.code import Code, cached_code
from nbops.version import device_code_version


def kernel_version() -> str:
    """Changes with the device code, and with nothing else."""
    return device_code_version(device.__name__)


def code_of(kernel: Kernel, name: str, arch: str) -> Code:
    arch += kernel.arch_suffix
    return _compile(name, type_of(kernel), arch, kernel.launch_bounds, kernel.cluster)


@functools.cache
def _compile(name: str, kind: StructType, arch: str, bounds: tuple[int, ...], cluster: int) -> Code:
    def generate() -> str:
        ptx = compiler.compile_ptx(name, *entry_point(kind), arch, launch_bounds=bounds)
        return isa.declare_hopper_features(ptx, cluster)

    return cached_code(name, arch, kind.description, generate)
