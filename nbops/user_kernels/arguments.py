"""A launch's arguments as hashable descriptions, which give Numba's types and parameters."""

import enum
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbops.emulation import runs
from nbops.runtime.arrays import as_array, home_of
from nbops.runtime.devices import Array, Device, device_of, is_cupy
from nbops.runtime.devices.gpu import Address, Argument
from nbops.runtime.devices.gpu_specs import CHUNK
from nbops.runtime.devices.storage import address_of, is_writable

_PYTHON_NUMBERS = {bool: np.bool_, int: np.int64, float: np.float64, complex: np.complex128}


class ArrayArgument(NamedTuple):
    position: int  # among the launch's arrays
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    memory: Device  # `cpu` for a Tensor on the emulator
    is_writable: bool
    is_pointer: bool = False  # the kernel gets only its address

    @property
    def layout(self) -> str:
        """Numba's layout: C order, Fortran order or any other. Each is compiled separately."""
        axes = list(zip(self.shape, self.strides, strict=True))
        for order, fastest_first in (("C", axes[::-1]), ("F", axes)):
            if 0 in self.shape or _is_dense(fastest_first, self.dtype.itemsize):
                return order
        return "A"

    @property
    def kind(self) -> Any:
        return str(self.dtype), len(self.shape), self.layout

    def numba_type(self) -> Any:
        from numba.cuda import types

        # Never read-only: the emulator reports a write at its line, and one compile serves both.
        return types.Array(_numba_scalar(self.dtype, self.name), len(self.shape), self.layout)

    def parameters(self) -> Iterator[Argument]:
        if self.is_pointer:
            yield Address(self.position, self.name)
            return
        yield from (0, 0)  # the owners of the memory, which a kernel has none of
        yield from (int(np.prod(self.shape)), self.dtype.itemsize)
        yield Address(self.position, self.name)
        yield from (*self.shape, *self.strides)


class ScalarArgument(NamedTuple):
    name: str
    dtype: np.dtype
    bits: bytes  # -0.0 equals 0.0 as a number, and NaN not even itself

    @property
    def kind(self) -> Any:
        return str(self.dtype)

    def numba_type(self) -> Any:
        return _numba_scalar(self.dtype, self.name)

    def parameters(self) -> Iterator[Argument]:
        if self.dtype.kind == "c":
            yield from np.frombuffer(self.bits, f"f{self.dtype.itemsize // 2}")
        elif self.dtype in (np.float32, np.float64):
            yield from np.frombuffer(self.bits, self.dtype)
        else:
            yield int.from_bytes(self.bits, "little")


class TupleArgument(NamedTuple):
    python_type: type
    members: tuple["Description", ...]

    @property
    def kind(self) -> Any:
        return getattr(self.python_type, "_fields", ()), *(member.kind for member in self.members)

    def numba_type(self) -> Any:
        from numba.cuda import types

        members = [member.numba_type() for member in self.members]
        return types.BaseTuple.from_types(members, self.python_type)

    def parameters(self) -> Iterator[Argument]:
        for member in self.members:
            yield from member.parameters()


class TypedArgument(NamedTuple):
    """One that Numba knows by another type than that of the value which is passed."""

    type: Any
    kind: Any
    passed: "Description"

    def numba_type(self) -> Any:
        return self.type

    def parameters(self) -> Iterator[Argument]:
        return self.passed.parameters()


class MappedArgument(NamedTuple):
    """An array for TMA. Its tensor maps follow the kernel's other parameters."""

    array: ArrayArgument

    @property
    def kind(self) -> Any:
        return "tensor map", self.array.position, *self.array.kind[:2]

    def numba_type(self) -> Any:
        from nbops.kernels.isa.types import TensorMapType  # it loads Numba

        return TensorMapType(self.array.position, self.array.dtype, len(self.array.shape))

    def parameters(self) -> Iterator[Argument]:
        yield from self.array.shape


Description = ArrayArgument | ScalarArgument | TupleArgument | TypedArgument | MappedArgument


class Mapped(NamedTuple):
    """Wraps an array that is to be passed as tensor maps."""

    array: Any


class Pointer(NamedTuple):
    """Wraps an array that is to be passed as its address alone."""

    array: Any


class Typed(NamedTuple):
    """Wraps a value that is to have this type of Numba's."""

    type: Any
    value: Any


class Arguments:
    """A launch's arguments: their descriptions, and NumPy or CuPy views of the arrays in order."""

    def __init__(self, values: Sequence[Any], names: Sequence[str]) -> None:
        self.arrays: list[Array] = []
        self.homes: set[Device] = set()
        self.described = tuple(map(self._describe, values, names))

    def _describe(self, value: Any, name: str) -> Description:
        if type(value) is np.ndarray or is_cupy(value):
            return self._describe_array(value, name)
        if type(value) in _PYTHON_NUMBERS or _is_number(value):
            number = _as_numpy(value, name)
            return ScalarArgument(name, number.dtype, number.tobytes())
        if isinstance(value, Pointer):
            return self._describe_array(_unwrapped(value.array), name)._replace(is_pointer=True)
        if isinstance(value, Mapped):
            described = self._describe_array(_unwrapped(value.array), name)
            if self.arrays[-1].size and address_of(self.arrays[-1]) % CHUNK:
                raise ValueError(f"{name} must start on a multiple of {CHUNK} bytes for TMA")
            return MappedArgument(described)
        if isinstance(value, Typed):
            members = getattr(value.type, "instance_class", None)
            kind = str(value.type), repr([*members] if isinstance(members, enum.EnumType) else "")
            return TypedArgument(value.type, kind, self._describe(value.value, name))
        if isinstance(value, tuple):
            parts = (self._describe(part, f"{name}[{i}]") for i, part in enumerate(value))
            return TupleArgument(type(value), tuple(parts))
        if value is None or isinstance(value, np.void | enum.Enum):
            return self._describe(as_typed(value), name)
        return self._describe_array(_unwrapped(value), name)

    def _describe_array(self, value: Any, name: str) -> ArrayArgument:
        try:
            array = as_array(value, name)
        except TypeError as error:
            error.add_note("A kernel takes arrays, numbers, records, enums, None and tuples.")
            raise
        position, memory = len(self.arrays), device_of(array)
        self.arrays.append(array)
        self.homes.add(memory if array is value else home_of(value, array))
        layout = array.dtype, array.shape, array.strides
        return ArrayArgument(position, name, *layout, memory, is_writable(array))


def arrays_among(described: Sequence[Description]) -> Iterator[ArrayArgument]:
    for argument in described:
        if isinstance(argument, TupleArgument):
            yield from arrays_among(argument.members)
        elif isinstance(argument, TypedArgument):
            yield from arrays_among([argument.passed])
        elif isinstance(argument, MappedArgument):
            yield argument.array
        elif isinstance(argument, ArrayArgument):
            yield argument


def as_typed(value: Any) -> Typed:
    """None, a record or an enum's member, as Numba passes it."""
    from numba.cuda.typing.typeof import typeof

    if isinstance(value, np.void):
        return Typed(typeof(value), Pointer(np.asarray(value)))
    return Typed(typeof(value), 0 if value is None else value.value)


def _is_number(value: Any) -> bool:
    return isinstance(value, np.generic | int | float) and not isinstance(value, np.void)


def _unwrapped(value: Any) -> Any:
    """Look through ``cuda.In`` and its like, and through a device array under ``nbops emulate``."""
    cuda = sys.modules.get("numba.cuda")
    if cuda is not None and isinstance(value, cuda.In | cuda.Out | cuda.InOut):
        value = value.value
    if hasattr(value, "gpu_data") and (run := runs.current()) is not None:
        return run.gpu.lend(value)
    return value


def _as_numpy(number: Any, name: str) -> np.generic:
    if isinstance(number, np.generic):
        return number
    subclass_as = np.int64 if isinstance(number, int) else np.float64
    try:
        return _PYTHON_NUMBERS.get(type(number), subclass_as)(number)
    except OverflowError:
        if not 0 <= number < 1 << 64:
            raise ValueError(f"{name} is {number}, which does not fit in 64 bits") from None
        return np.uint64(number)


def _is_dense(axes: list[tuple[int, int]], step: int) -> bool:
    for size, stride in axes:
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def _numba_scalar(dtype: np.dtype, name: str) -> Any:
    from numba.cuda.np.numpy_support import from_dtype

    refusal = TypeError(f"{name} has dtype {dtype}, which a kernel cannot take")
    if dtype.hasobject:
        raise refusal
    try:
        return from_dtype(dtype)
    except Exception as error:  # Numba and numba.cuda each have a class for it
        raise refusal from error
