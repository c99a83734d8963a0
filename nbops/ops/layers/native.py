"""Choosing between array code and the compiled CPU kernels, for batch norm and max pooling."""

from typing import Any

from nbops.dtypes import FLOAT32, FLOAT64
from nbops.runtime.devices import CPU, Array, Device

SMALL_ELEMENTS = 1 << 18  # NumPy takes a millisecond or two for these, which is not worth a compile


def native_kernels(device: Device, x: Array) -> Any:
    """The module ``kernels.cpu.channelwise`` if it should be given ``x``, else None."""
    if device is CPU and x.size >= SMALL_ELEMENTS and x.dtype in (FLOAT32, FLOAT64):
        from nbops.kernels.cpu import channelwise  # it loads Numba

        return channelwise
    return None
