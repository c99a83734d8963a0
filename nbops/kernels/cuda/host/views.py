"""Stand-ins for arrays during planning: shape, strides and dtype, but no address."""

import math
from dataclasses import dataclass, replace

import numpy as np

from nbops.kernels.cuda.device.divisor import round_up
from nbops.kernels.cuda.device.epilogues import lanes_of
from nbops.kernels.isa import Buffer
from nbops.runtime.devices.gpu import Address


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def padded(size: int, dtype: np.dtype) -> int:
    """Rounded up to whole chunks."""
    return round_up(size, lanes_of(dtype))


@dataclass(frozen=True)
class View(Buffer):
    index: int  # among the call's arrays
    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    dtype: np.dtype
    aligned: bool = True  # the first element, to a chunk
    axes: tuple[int, ...] | None = None  # how the array itself is transposed, if it is

    @property
    def address(self) -> Address:
        return Address(self.index, self.name)

    @property
    def nbytes(self) -> int:
        distinct = (size for size, stride in zip(self.shape, self.strides, strict=True) if stride)
        return math.prod(distinct) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return self.aligned and all(size == 1 or has == needs for size, has, needs in axes)

    def transpose(self, *order: int) -> "View":
        return replace(
            self,
            shape=tuple(self.shape[axis] for axis in order),
            strides=tuple(self.strides[axis] for axis in order),
            axes=tuple((self.axes or range(len(order)))[axis] for axis in order),
        )

    def split(self, axis: int, parts: int, size: int) -> "View":
        """The start of an axis as ``parts`` x ``size``: for kernels, and not for a result."""
        stride, before, after = self.strides[axis], slice(axis), slice(axis + 1, None)
        shape = *self.shape[before], parts, size, *self.shape[after]
        strides = *self.strides[before], size * stride, stride, *self.strides[after]
        return replace(self, shape=shape, strides=strides, axes=None)

    def swap_last_axes(self) -> "View":
        return self.transpose(*range(len(self.shape) - 2), -1, -2)
