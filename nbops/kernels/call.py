"""One call of a public kernel: its arrays by name, their checks, and their way there and back."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbops.dtypes import FLOATS
from nbops.kernels.backend import Backend, backend_for
from nbops.runtime.arrays import as_array, as_kind_of, home_of, stream_of
from nbops.runtime.devices import CPU, Array, get_device
from nbops.runtime.devices.storage import aligned

INDEX_LIMIT = 2**31  # GPU kernels address elements with 32-bit integers


def one_of(dtypes: Sequence[str]) -> str:
    *others, last = map(str, dtypes)
    return f"{', '.join(others)} or {last}" if others else last


def members(name: str, record: Any, kind: Any) -> dict[str, Any]:
    """The arrays of a record such as ``SavedBatchNorm``, under names such as ``bn.mean``."""
    if not isinstance(record, kind):
        raise TypeError(f"{name} must be a kernels.{kind.__name__}, got {type(record).__name__}")
    return {f"{name}.{field}": array for field, array in record._asdict().items()}


def present(**optional: Any) -> dict[str, Any]:
    return {name: value for name, value in optional.items() if value is not None}


class Call:
    """Results are of the first argument's kind, and go back to its device."""

    def __init__(self, device: str | None, given: dict[str, Any]) -> None:
        first, self._kind = next(iter(given.items()))
        with stream_of(self._kind):
            self.arrays = {name: as_array(value, name) for name, value in given.items()}
        homes = {name: home_of(value, self.arrays[name]) for name, value in given.items()}
        self.home = homes[first]
        if self.home is CPU:  # NumPy arrays may join a Tensor on the emulator, in host memory
            on_host = (home for home in homes.values() if home is not CPU and home.xp is np)
            self.home = next(on_host, CPU)
        self.device = self.home if device is None else get_device(device)
        for name, home in homes.items():
            if home is not self.home and not (home is CPU and self.home.xp is np):
                raise ValueError(
                    f"{name} must be on the device of {first}, {self.home.name}, got {home.name}"
                )
            self.check_size(name, self.arrays[name].shape)
            if self.shares_memory and self.device is not CPU:
                self._check_span(name)

    def __getitem__(self, name: str) -> Array:
        return self.arrays[name]

    def __contains__(self, name: str) -> bool:
        return name in self.arrays

    @property
    def shares_memory(self) -> bool:
        """Whether the kernels can work on the caller's arrays where they are."""
        return self.device is self.home or (self.device.xp is np and self.home.xp is np)

    def dtype(self, name: str, allowed: Sequence[str] = FLOATS) -> np.dtype:
        if self[name].dtype.name not in allowed or not self[name].dtype.isnative:
            raise TypeError(f"{name} must be {one_of(allowed)}, got {self[name].dtype}")
        return self[name].dtype

    def check_like(self, leader: str, name: str, shape: tuple[int, ...] | None = None) -> None:
        """If ``name`` was given, it has the dtype of ``leader``, and its shape or ``shape``."""
        if name not in self:
            return
        if self[name].dtype != self[leader].dtype:
            raise TypeError(
                f"{name} must have the dtype of {leader}, {self[leader].dtype}, "
                f"got {self[name].dtype}"
            )
        self.check_shape(name, self[leader].shape if shape is None else shape)

    def check_shape(self, name: str, shape: tuple[int, ...]) -> None:
        if self[name].shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, got {self[name].shape}")

    def check_vectors(self, length: int, *names: str) -> None:
        """Those of ``names`` that were given hold one float for each of ``length`` channels."""
        for name in names:
            if name in self:
                self.dtype(name)
                self.check_shape(name, (length,))

    def check_size(self, name: str, shape: tuple[int, ...]) -> None:
        if self.device is not CPU and math.prod(shape) >= INDEX_LIMIT:
            raise ValueError(
                f"{name} must have fewer than 2**31 elements on {self.device.name}, got the shape "
                f"{shape}; split it along the batch"
            )

    def _check_span(self, name: str) -> None:
        array = self[name]
        steps = zip(array.shape, array.strides, strict=True)
        span = sum((size - 1) * abs(stride) for size, stride in steps) // array.itemsize + 1
        if array.size and span >= INDEX_LIMIT:
            raise ValueError(
                f"{name} must span fewer than 2**31 elements on {self.device.name}, got {span}; "
                "pass a contiguous copy"
            )

    @contextlib.contextmanager
    def running(self) -> Iterator[Backend]:
        """The device's kernels, with that device and the caller's stream made current."""
        with stream_of(self._kind), self.device.activate():
            yield backend_for(self.device)

    def send(self, name: str, dtype: np.dtype | None = None) -> Array:
        """The argument on the kernels' device, or None if it was not given."""
        if name not in self:
            return None
        array = self[name] if self.shares_memory else self.device.asarray(self[name])
        return array if dtype is None or dtype == array.dtype else aligned(array).astype(dtype)

    def zeros(self, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        return self.device.xp.zeros(shape, dtype)

    def bring_home(self, array: Array) -> Array:
        return array if self.shares_memory else self.home.asarray(array)

    def receive(self, result: Any) -> Any:
        """An array, or a record of arrays, as the caller expects it."""
        if result is None:
            return None
        if isinstance(result, tuple):
            return type(result)(*map(self.receive, result))
        return as_kind_of(self._kind, self.bring_home(result))
