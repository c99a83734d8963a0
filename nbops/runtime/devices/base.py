"""What every device offers, and the ``cpu`` device."""

import contextlib
import functools
import importlib
from contextvars import ContextVar
from types import ModuleType
from typing import Any

import numpy as np

from nbops.dtypes import for_cupy, from_cupy
from nbops.runtime.devices.storage import Array, aligned, in_same_order, is_cupy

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
        if not is_cupy(array):
            return np.asarray(array)
        with array.device:  # whose current stream orders the copy after its work
            copy = in_same_order(lambda ordered: aligned(ordered).get(), array)
        return copy.view(from_cupy(copy.dtype)) if copy.dtype.names else copy

    def held_as(self, dtype: Any) -> np.dtype:
        """The dtype under which ``xp`` holds elements of this one."""
        return np.dtype(dtype) if self.xp is np else for_cupy(np.dtype(dtype))

    def empty(self, shape: tuple[int, ...], dtype: Any) -> Array:
        """Dense storage for a kernel to fill."""
        return self.xp.empty(shape, self.held_as(dtype))

    def synchronize(self) -> None:
        """Wait for the work queued on the caller's stream."""


CPU = Device("cpu")

#: The emulator that the running op is on. Its arrays are NumPy's, so they cannot tell.
ACTIVE_EMULATOR: ContextVar[Device | None] = ContextVar("active_emulator", default=None)
