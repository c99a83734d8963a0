"""The devices, by name. Importing this loads neither Numba nor CuPy."""

import copyreg
import functools
import re

from nbops.runtime.devices.base import CPU as CPU
from nbops.runtime.devices.base import Device as Device
from nbops.runtime.devices.storage import Array as Array
from nbops.runtime.devices.storage import is_cupy as is_cupy

_NAME = re.compile(r"cpu|cuda(?::(?P<index>\d+))?|emulator(?::(?P<arch>sm_\d+))?")


def device_of(array: Array) -> Device:
    return _cuda_device(array.device.id) if is_cupy(array) else CPU


def get_device(name: str | Device) -> Device:
    """The device called ``name``. Plain ``"cuda"`` is the caller's current GPU."""
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f"device must be a string such as 'cpu', got {type(name).__name__}")
    if name == "cuda":
        from nbops.runtime.devices.cuda_device import current_index

        return _cuda_device(current_index())
    return _named_device(name)


def has_gpu() -> bool:
    from nbops.runtime.devices.cuda_device import count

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
    from nbops.runtime.devices.cuda_device import CudaDevice

    return _pickled_by_name(CudaDevice(index))


@functools.cache
def _emulator_device(arch: str) -> Device:
    from nbops.runtime.devices.emulator_device import EmulatorDevice

    return _pickled_by_name(EmulatorDevice(arch))


def _pickled_by_name(device: Device) -> Device:
    """Devices are compared by identity, so a copy of one must be itself."""
    copyreg.pickle(type(device), lambda same: (get_device, (same.name,)))
    return device


_pickled_by_name(CPU)
