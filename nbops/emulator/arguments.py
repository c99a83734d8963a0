"""The bytes of a kernel's parameters and variables."""

from typing import NamedTuple

import numpy as np

from nbops.emulator.dtypes import FLOATS, TYPES, Array, literal_bits, storage
from nbops.emulator.faults import Unsupported
from nbops.emulator.parser import Variable
from nbops.emulator.tensor_map import TensorMap


class RawArgument(NamedTuple):
    """A parameter's bytes, such as a struct's, and the arrays that pointers among them lead to."""

    data: bytes
    arrays: list[Array]


def aligned_bytes(size: int, align: int) -> Array:
    spare = np.zeros(size + align, np.uint8)
    start = -spare.ctypes.data % align
    return spare[start : start + size]


def pack_argument(value: object, param: Variable, name: str) -> bytes:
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


def initial_bytes(variable: Variable) -> Array:
    data = aligned_bytes(variable.size, max(variable.align, 16))
    try:
        values = [literal_bits(text, variable.type) for text in variable.initializer]
    except ValueError:
        raise Unsupported(f"the initializer of {variable.name} is not modelled") from None
    data.view(storage(variable.type))[: len(values)] = values
    data.flags.writeable = variable.space == "global"
    return data
