"""Rewrites the emulator's error messages with Python's lines and array names, not PTX's."""

import linecache
import re

import numpy as np

from nbops.emulator.faults import KernelFault, Source
from nbops.runtime.toolchain.code import Code

_PLACE = re.compile(r"(?<= at )(.+):(\d+), PTX line \d+: .*")
_SHARED_BYTE = re.compile(
    r"(at )?byte (-?\d+) of the shared array ([\w$]+)(, which has \d+ bytes)?"
)
_SHARED_SYMBOL = re.compile(r"_cudapy_smem_\d+")


def quoted(source: Source) -> str:
    """A file and line, with the line's text where Python has it."""
    text = linecache.getline(*source).strip()
    return f"{source[0]}:{source[1]}" + (f": {text}" if text else "")


def reworded(fault: KernelFault, code: Code) -> KernelFault:
    from nbops.runtime.toolchain.user_compiler import shared_arrays

    arrays = shared_arrays(code.ptx)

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
    message += f"\n  of kernel {code.name}"
    return KernelFault(fault.kind, message, fault.ptx_line, fault.source)
