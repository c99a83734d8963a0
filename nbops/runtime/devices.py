"""The devices, by name. Importing this loads neither Numba nor CuPy."""

import contextlib
import functools
import importlib
import re
import sys
from types import ModuleType
from typing import Any

import numpy as np

Array = Any  # a NumPy or a CuPy array

_NAME = re.compile(r"cpu|cuda(?::(?P<index>\d+))?|emulator(?::(?P<arch>sm_\d+))?")
_NOTHING_TO_ACTIVATE = contextlib.nullcontext()


class Device:
    """Where arrays live and kernels run. This base class is the ``cpu`` device."""

    xp: ModuleType = np
    math: ModuleType = np  # ``xp``, but with NumPy's answers for special values
    _special_module = "scipy.special"

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"<nbops device {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_device, (self.name,)

    @functools.cached_property
    def special(self) -> ModuleType:
        """SciPy's special functions, or their twins for this device's arrays."""
        return importlib.import_module(self._special_module)

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        """Make this the device that ``xp`` allocates and launches on."""
        return _NOTHING_TO_ACTIVATE

    def asarray(self, array: Any) -> Array:
        """The array on this device, copied only if it lives elsewhere."""
        return self.to_numpy(array)

    def to_numpy(self, array: Any) -> np.ndarray:
        if is_cupy(array):
            return device_of(array).to_numpy(array)
        return np.asarray(array)

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Dense storage for a kernel to fill."""
        return self.xp.empty(shape, dtype)

    def synchronize(self) -> None:
        """Wait for the work queued on the caller's stream."""


CPU = Device("cpu")


def is_cupy(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def device_of(array: Array) -> Device:
    return _cuda_device(array.device.id) if is_cupy(array) else CPU


def get_device(name: str | Device) -> Device:
    """The device called ``name``. Plain ``"cuda"`` is the caller's current GPU."""
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f"device must be a string such as 'cpu', got {type(name).__name__}")
    if name == "cuda":
        from nbops.runtime.cuda_device import current_index

        return _cuda_device(current_index())
    return _named_device(name)


def has_gpu() -> bool:
    from nbops.runtime.cuda_device import count

    return count() > 0


@functools.cache
def _named_device(name: str) -> Device:
    match = _NAME.fullmatch(name)
    if match is None:
        raise ValueError(
            f"device must be 'cpu', 'cuda', 'cuda:N', 'emulator' or 'emulator:sm_XX', got {name!r}"
        )
    if name == "cpu":
        return CPU
    if match["index"]:
        return _cuda_device(int(match["index"]))
    return _emulator_device(match["arch"] or "sm_80")


@functools.cache
def _cuda_device(index: int) -> Device:
    from nbops.runtime.cuda_device import CudaDevice

    return CudaDevice(index)


@functools.cache
def _emulator_device(arch: str) -> Device:
    from nbops.runtime.emulator_device import EmulatorDevice

    return EmulatorDevice(arch)
