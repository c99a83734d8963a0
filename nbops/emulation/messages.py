"""Rewrites the emulator's error messages with Python's lines and array names, not PTX's."""

import re

import numpy as np

from nbops.emulator.faults import KernelFault
from nbops.errors import quoted
from nbops.runtime.toolchain.marks import shared_arrays

_PLACE = re.compile(r"(?<= at )(.+):(\d+), PTX line \d+: .*")
_SHARED_BYTE = re.compile(
    r"(at )?byte (-?\d+) of the shared array ([\w$]+)(, which has \d+ bytes)?"
)
_MANGLED = re.compile(r"(?<=the shared array )_Z[\w$]+")
_REFUSAL = re.compile(r"/\* refused: (.*?) \*/")  # see kernels.isa.for_users.checked
_SHARED_SYMBOL = re.compile(r"_cudapy_smem_\d+")


def reworded(fault: KernelFault, kernel: str, ptx: str) -> KernelFault:
    arrays = shared_arrays(ptx)

    def element(found: re.Match[str]) -> str:
        at, offset, symbol, is_outside = found.groups()
        if symbol not in arrays:
            return found[0]
        name, shape, itemsize = arrays[symbol]
        position = int(offset) // itemsize
        if is_outside:
            return f"{at}element {position} of the shared array {name}, of shape {tuple(shape)}"
        index = ", ".join(map(str, np.unravel_index(position, shape)))
        return f"the shared array {name}[{index}]"

    message = _SHARED_BYTE.sub(element, fault.message)
    message = _SHARED_SYMBOL.sub(lambda found: arrays.get(found[0], [found[0]])[0], message)
    message = _PLACE.sub(lambda found: quoted((found[1], int(found[2]))), message)
    message = _MANGLED.sub(lambda found: _last_name(found[0]), message)
    if fault.kind == "trap" and (refusal := _REFUSAL.search(_line(ptx, fault.ptx_line))):
        message = message.replace("the kernel stopped itself", refusal[1])
    message += f"\n  of kernel {kernel}"
    return KernelFault(fault.kind, message, fault.ptx_line, fault.source)


def _line(ptx: str, number: int | None) -> str:
    return ptx.split("\n")[number - 1] if number else ""


def _last_name(mangled: str) -> str:
    """A C++ variable's own name, which ends its symbol and follows its length."""
    for length in re.finditer(r"E(\d+)", mangled):
        name, rest = (
            mangled[length.end() :][: int(length[1])],
            mangled[length.end() :][int(length[1]) :],
        )
        if len(name) == int(length[1]) and re.fullmatch(r"(_+\d+_?)?", rest):
            return name
    return mangled
