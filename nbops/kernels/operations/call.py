"""One call of an operation: its arguments validated, and their way to a device and back."""

import contextlib
import math
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT8S, FLOATS, is_float8, vector_dtype
from nbops.kernels.operations.parsing import one_dtype_of
from nbops.kernels.operations.schema import ArrayParameter, Arrays, Operation
from nbops.kernels.problems import INDEX_LIMIT, shape_of
from nbops.runtime.arrays import as_array, as_kind_of, home_of, stream_of
from nbops.runtime.devices import CPU, Array, Device, device_of
from nbops.runtime.devices.storage import aligned, assign, is_aligned, is_writable, may_overlap

Shape = tuple[int, ...]

_READ_BY_PLANNING = {"device", "config", "exhaustive_search"}


class Call:
    """A call's arguments, with other libraries' arrays as NumPy or CuPy ``views``."""

    def __init__(self, operation: Operation, given: dict[str, Any], device: Device | None) -> None:
        self.operation, self._given = operation, given
        self._found: list[tuple[str, ArrayParameter, Any]] = []
        operation.map(lambda *each: self._found.append(each), given)
        self._kind = self._found[0][2]
        numbers = {n: x for n, each, x in self._found if each.may_be_number and isinstance(x, Real)}
        with stream_of(self._kind):
            arrays = {name: as_array(x, name) for name, _, x in self._found if name not in numbers}
            beside = device_of(arrays[operation.leader])
            with beside.activate():
                arrays |= {name: beside.asarray(np.float64(x)) for name, x in numbers.items()}
        self._arrays = arrays
        self.views = given | operation.map(lambda name, *_: arrays[name], given)
        self._home = _common_home({name: home_of(x, arrays[name]) for name, _, x in self._found})
        self.device = device or self._home
        #: Whether the kernels can work on the caller's arrays where they are.
        self.shares_memory = self.device is self._home or self.device.xp is self._home.xp is np

    def validate(self) -> Any:
        """Raise if any argument is wrong, or else return the problem."""
        operation, arrays = self.operation, self._arrays
        dtype = one_dtype_of(operation.dtypes, operation.leader, arrays[operation.leader].dtype)
        names = self._given.keys() - operation.arrays.keys() - _READ_BY_PLANNING
        self.problem = operation.problem(arrays, dtype, **{n: self._given[n] for n in names})
        self._sizes = self.problem.sizes
        for name, parameter, _ in self._found:
            self._check(name, parameter)
        self.result_shape = shape_of(operation.result, self._sizes)
        self._check_size("the result", self.result_shape)
        self.is_empty = 0 in self.result_shape or not all(x.size for x in arrays.values())
        return self.problem

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes the device and the caller's stream current."""
        with stream_of(self._kind), self.device.activate():
            yield

    def send(self) -> Arrays:
        """The arrays as the kernels take them: on their device, with vectors widened."""
        sent = self.operation.map(self._send, self._given)
        for name, parameter in self.operation.arrays.items():
            is_needed = parameter.zero_if_absent and not self._missing(parameter)
            if is_needed and sent[name] is None:
                shape = shape_of(str(parameter.axes), self._sizes)
                sent[name] = self.device.xp.zeros(shape, vector_dtype(self.problem.dtype))
        return sent

    def receive(self, result: Any) -> Any:
        """An array, or a record of arrays, as the caller expects it."""
        if result is None:
            return None
        if isinstance(result, tuple):
            return type(result)(*map(self.receive, result))
        result = result if self.shares_memory else self._home.asarray(result)
        if "out" not in self._arrays:
            return as_kind_of(self._kind, result)
        if result is not self._arrays["out"]:
            assign(self._arrays["out"], result)
        return self._given["out"]

    def _send(self, name: str, parameter: ArrayParameter, given: Any) -> Array | None:
        array = self._arrays[name]
        if parameter.kind == "out":
            inputs = [x for other, x in self._arrays.items() if other != name]
            in_place = self.shares_memory and is_aligned(array) and is_free(array, inputs)
            return array if in_place else None
        array = array if self.shares_memory else self.device.asarray(array)
        array = array if self.device is CPU else aligned(array)  # or a GPU would fault on it
        if parameter.kind == "vector" and array.dtype != (wide := vector_dtype(self.problem.dtype)):
            array = array.astype(wide)
        if parameter.may_be_number and not array.ndim:
            return self.device.xp.broadcast_to(array, shape_of(str(parameter.axes), self._sizes))
        return array

    def _missing(self, parameter: ArrayParameter) -> list[str]:
        return [name for name in parameter.needs if name not in self._arrays]

    def _check(self, name: str, parameter: ArrayParameter) -> None:
        array, dtype = self._arrays[name], self.problem.dtype
        if parameter.needs and (missing := self._missing(parameter)):
            raise ValueError(f"{' and '.join(missing)} must be given with {name}")
        if parameter.kind in ("vector", "operands"):
            one_dtype_of(FLOATS, name, array.dtype)
        elif parameter.kind == "out":
            one_dtype_of((self.problem.out_dtype.name,), name, array.dtype)
        elif parameter.kind == "data" and is_float8(dtype):
            one_dtype_of(FLOAT8S, name, array.dtype)
        elif parameter.kind == "data" and array.dtype != dtype:
            leader = self.operation.leader
            raise TypeError(f"{name} must have the dtype of {leader}, {dtype}, got {array.dtype}")
        if parameter.axes and array.shape != (shape := shape_of(parameter.axes, self._sizes)):
            _check_broadcast(name, parameter, array.shape, shape)
        if parameter.kind == "out":
            _check_writable(array)
        if self.device is not CPU:
            self._check_size(name, array.shape)
            self._check_span(name, array)

    def _check_size(self, name: str, shape: tuple[int, ...]) -> None:
        if self.device is not CPU and math.prod(shape) >= INDEX_LIMIT:
            raise ValueError(
                f"{name} must have fewer than 2**31 elements on {self.device.name}, got the shape "
                f"{shape}; split it along the batch"
            )

    def _check_span(self, name: str, array: Array) -> None:
        steps = zip(array.shape, array.strides, strict=True)
        span = sum((size - 1) * abs(stride) for size, stride in steps) // array.itemsize + 1
        if self.shares_memory and array.size and span >= INDEX_LIMIT:
            raise ValueError(
                f"{name} must span fewer than 2**31 elements on {self.device.name}, got {span}; "
                "pass a contiguous copy"
            )


def _check_broadcast(name: str, parameter: ArrayParameter, given: Shape, shape: Shape) -> None:
    if parameter.kind == "operands":
        pairs = zip(given[::-1], shape[::-1], strict=False)
        if len(given) > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise ValueError(f"{name} must broadcast to the shape {shape}, got {given}")
    elif given or not parameter.may_be_number:
        raise ValueError(f"{name} must have the shape {shape}, got {given}")


def is_free(out: Array, inputs: list[Array]) -> bool:
    """Whether a kernel may write to ``out`` while it reads ``inputs``."""
    for array in inputs:
        if may_overlap(out, array):
            return False
    return is_writable(out)


def _common_home(homes: dict[str, Device]) -> Device:
    first, home = next(iter(homes.items()))
    if home is CPU:  # NumPy arrays may join a Tensor on the emulator, in host memory
        home = next((each for each in homes.values() if each is not CPU and each.xp is np), CPU)
    for name, each in homes.items():
        if each is not home and not (each is CPU and home.xp is np):
            raise ValueError(
                f"{name} must be on the device of {first}, {home.name}, got {each.name}"
            )
    return home


def _check_writable(out: Array) -> None:
    if not is_writable(out):
        raise ValueError("out must be writable, got a read-only array")
    reach = out.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride < reach and out.size:
            raise ValueError(f"out must not overlap itself, got the strides {out.strides}")
        reach += (size - 1) * stride
