"""Choosing between array code and the device's own kernels, for batch norm and max pooling."""

from typing import Any

from nbops.dtypes import FLOAT32, FLOAT64
from nbops.runtime.devices import CPU, Array, Device

SMALL_ELEMENTS = 1 << 18  # NumPy takes a millisecond or two for these, which is not worth a compile


def native_kernels(device: Device, *arrays: Array) -> Any:
    """``kernels.cpu.channelwise``, or its like for a GPU, if it should get the arrays."""
    if arrays[0].size < SMALL_ELEMENTS:
        return None
    if device is not CPU:
        from nbops.kernels.gpu_channelwise import Channelwise, can_index

        return Channelwise(device) if all(map(can_index, arrays)) else None
    if arrays[0].dtype in (FLOAT32, FLOAT64):
        from nbops.kernels.cpu import channelwise  # it loads Numba

        return channelwise
    return None
