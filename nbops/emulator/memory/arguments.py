"""Parameter memory: packing a launch's arguments, and initialising global variables."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbops.emulator.memory.global_memory import Buffers, GlobalBuffer
from nbops.emulator.memory.tensor_map import TensorMap
from nbops.emulator.ptx.linker import Listing, Symbol
from nbops.emulator.ptx.parser import Variable
from nbops.emulator.ptx.types import FLOATS, TYPES, Array


class RawArgument(NamedTuple):
    """A parameter's bytes, such as a struct's, and the arrays that pointers among them lead to."""

    data: bytes
    arrays: list[Array]


class ParameterSpace:
    """The memory that holds a launch's arguments."""

    def __init__(self, listing: Listing, addressed: set[Symbol]) -> None:
        self._listing, self._addressed = listing, addressed
        self.bytes = aligned_bytes(listing.param_bytes, TensorMap.ALIGNMENT)
        self.address = self.bytes.ctypes.data
        self.tensor_maps: dict[int, TensorMap] = {}  # by the address of their parameter

    def bind(self, args: Sequence[object], names: Sequence[str] | None) -> Buffers:
        """Store the arguments, and return what a kernel can reach through each."""
        listing = self._listing
        if len(args) != (count := len(listing.params)):
            raise TypeError(f"{listing.entry.name} takes {count} arguments, got {len(args)}")
        if names is None:
            names = [f"args[{position}]" for position in range(count)]
        if len(names) != count:
            raise ValueError(f"got {len(names)} names for {count} arguments")
        return {
            symbol: self._store(symbol, value, name)
            for symbol, value, name in zip(listing.params, args, names, strict=True)
        }

    def _store(self, symbol: Symbol, value: object, name: str) -> list[GlobalBuffer]:
        buffers = []
        if isinstance(value, TensorMap):
            self.tensor_maps[self.address + symbol.offset] = value
            buffers.append(GlobalBuffer(name, value.array))
        elif isinstance(value, np.ndarray):
            buffers.append(GlobalBuffer(name, value))
        elif isinstance(value, RawArgument):
            buffers += [GlobalBuffer(f"the allocation of {name}", array) for array in value.arrays]
        data = self.bytes[symbol.offset : symbol.offset + symbol.variable.size]
        data[:] = np.frombuffer(_packed(value, symbol.variable, name), np.uint8)
        if symbol in self._addressed:
            data.flags.writeable = False
            buffers.append(GlobalBuffer(symbol.variable.name, data, is_argument=False))
        return buffers


def aligned_bytes(size: int, align: int) -> Array:
    spare = np.zeros(size + align, np.uint8)
    start = -spare.ctypes.data % align
    return spare[start : start + size]


def _packed(value: object, param: Variable, name: str) -> bytes:
    """An argument as the parameter's declared type. An array is its first element's address."""
    if isinstance(value, RawArgument):
        value = value.data
    if isinstance(value, TensorMap):
        if (param.size, param.align % value.ALIGNMENT) != (value.BYTES, 0):
            raise TypeError(f"{name} is a TensorMap, which needs 128 bytes aligned to 64")
        return bytes(value.BYTES)
    if isinstance(value, np.ndarray):
        if param.size != 8 or param.type in FLOATS or value.dtype.hasobject:
            raise TypeError(f"{name} is an array of {value.dtype}, but must be a .{param.type}")
        return value.ctypes.data.to_bytes(8, "little")
    if isinstance(value, int | np.integer | np.bool_) and param.type not in FLOATS:
        number, bits = int(value), 8 * param.size
        if not -(1 << bits - 1) <= number < 1 << bits:
            raise ValueError(f"{name} is {number}, which does not fit its {bits}-bit parameter")
        return (number % (1 << bits)).to_bytes(param.size, "little")
    is_number = isinstance(value, int | float | np.integer | np.floating)
    if is_number and param.type in FLOATS:
        return np.array(value, TYPES[param.type]).tobytes()
    if isinstance(value, np.generic | bytes):
        raw = value if isinstance(value, bytes) else value.tobytes()
        if len(raw) == param.size:
            return raw
    if is_number and param.type in ("b16", "b32", "b64"):  # how newer compilers declare floats
        return np.array(value, f"f{param.size}").tobytes()
    raise TypeError(
        f"{name} is a {type(value).__name__}, which does not fit a .{param.type} parameter "
        f"of {param.size} bytes"
    )
