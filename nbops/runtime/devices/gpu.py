"""The interface that ``cuda`` and ``emulator`` share, and the description of a kernel launch."""

import abc
import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbops.runtime.devices.base import Device
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.devices.storage import Array
from nbops.runtime.toolchain.code import Code


class Address(NamedTuple):
    """The address of the first element of one of the call's arrays."""

    position: int
    name: str


class PixelBox(NamedTuple):
    """The pixels that im2col visits, as (W, H): how the image's corners move, and the steps."""

    lower: tuple[int, ...]
    upper: tuple[int, ...]
    steps: tuple[int, ...]


class TmaDescriptor(NamedTuple):
    """A descriptor for the copy engine (TMA), innermost dimension first."""

    array: Address
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes, for all but the innermost dimension
    box: tuple[int, ...]
    swizzle: int  # in bytes
    pixels: PixelBox | None = None  # for im2col, whose box is channels by pixels


Argument = Address | TmaDescriptor | int | float | np.generic
Launcher = Callable[[Sequence[Array]], None]


@dataclass(frozen=True)
class Launch:
    """A kernel launch, complete but for the arrays."""

    code: Code
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: tuple[Argument, ...]


class GpuDevice(Device, abc.ABC):
    spec: GpuSpec
    is_hardware = False
    driver_version = 0

    def side_stream(self) -> contextlib.AbstractContextManager[Any]:
        """For work of our own, which must neither wait for the caller's nor join its graph."""
        return contextlib.nullcontext()

    @abc.abstractmethod
    def prepare(self, launch: Launch) -> Launcher:
        """A function that launches on given arrays, while this device is active."""
