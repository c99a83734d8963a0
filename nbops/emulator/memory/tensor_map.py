"""TMA tensor maps, tiled and im2col, with the limits that the driver documents."""

import math
from collections.abc import Sequence

from nbops.emulator.faults import Unsupported
from nbops.emulator.memory.global_memory import extent
from nbops.emulator.ptx.types import Array


class TensorMap:
    """A tiled tensor map, passed to a kernel's 128-byte parameter. Outside the tensor is zero.

    `shape`, `box` and `element_strides` are in elements, innermost dimension first. `strides` are
    in bytes, for every dimension but the innermost. `swizzle` is a width in bytes: 0, 32, 64 or
    128. `array` gives the base address, the element type and the bounds.
    """

    BYTES, ALIGNMENT = 128, 64

    def __init__(
        self,
        array: Array,
        shape: Sequence[int],
        strides: Sequence[int],
        box: Sequence[int],
        swizzle: int = 0,
        element_strides: Sequence[int] | None = None,
    ) -> None:
        self.array = array
        self.address = array.ctypes.data
        self.shape = tuple(map(int, shape))
        self.strides = tuple(map(int, strides))
        self.box = tuple(map(int, box))
        self.swizzle = swizzle
        self.element_strides = tuple(map(int, element_strides or [1] * len(self.shape)))
        self._check_driver_limits()
        self._check_bounds()
        if self.element_strides[0] != 1:
            raise Unsupported("an element stride in the innermost dimension is not modelled")
        if self.swizzle and self.box[0] * array.itemsize != self.swizzle:
            raise Unsupported("a box that is narrower than its swizzle is not modelled")

    @property
    def box_bytes(self) -> int:
        steps = zip(self.box, self.element_strides, strict=True)
        return math.prod(-(-extent // step) for extent, step in steps) * self.array.itemsize

    def _check_driver_limits(self) -> None:
        rank, size = len(self.shape), self.array.itemsize
        lengths = (len(self.strides) + 1, len(self.box), len(self.element_strides))
        _need(1 <= rank <= 5, f"1 to 5 dimensions, got shape {self.shape}")
        _need(lengths == (rank,) * 3, f"{rank - 1} strides and a box and element strides of {rank}")
        _need(size in (1, 2, 4, 8), f"elements of 1, 2, 4 or 8 bytes, got {self.array.dtype}")
        _need(self.address % 16 == 0, "an array whose address is a multiple of 16")
        _need(all(1 <= n <= 2**32 for n in self.shape), f"extents of 1 to 2**32, got {self.shape}")
        _need(
            all(0 <= stride < 2**40 and stride % 16 == 0 for stride in self.strides),
            f"strides that are multiples of 16 below 2**40, got {self.strides}",
        )
        _need(all(1 <= n <= 256 for n in self.box), f"box extents of 1 to 256, got {self.box}")
        _need(
            all(1 <= n <= 8 for n in self.element_strides),
            f"element strides of 1 to 8, got {self.element_strides}",
        )
        row = self.box[0] * size
        _need(row % 16 == 0, f"box rows that are a multiple of 16 bytes, got {row}")
        _need(self.swizzle in (0, 32, 64, 128), f"a swizzle of 0, 32, 64 or 128: {self.swizzle}")
        _need(row <= (self.swizzle or row), f"box rows within the swizzle's width, got {row} bytes")

    def _check_bounds(self) -> None:
        steps = zip(self.shape[1:], self.strides, strict=True)
        reach = self.shape[0] * self.array.itemsize + sum((n - 1) * step for n, step in steps)
        held = extent(self.array)[1] - self.address
        _need(reach <= held, f"an array of {reach} bytes for its shape and strides, got {held}")


class Im2colMap(TensorMap):
    """An im2col tensor map over `[C, W, H, N]`. A copy takes `channels` of each of `pixels` pixels.

    Pixels are visited along W, then H, then N, `element_strides` apart, in a bounding box that is
    the image with its first corner moved by `lower` and its last by `upper`. Both are (W, H).
    """

    def __init__(
        self,
        array: Array,
        shape: Sequence[int],
        strides: Sequence[int],
        lower: Sequence[int],
        upper: Sequence[int],
        channels: int,
        pixels: int,
        swizzle: int = 0,
        element_strides: Sequence[int] | None = None,
    ) -> None:
        if len(shape) != 4 or (element_strides and element_strides[3] != 1):
            raise Unsupported("im2col is modelled for four dimensions, and for every image in turn")
        super().__init__(array, shape, strides, (channels, 1, 1, 1), swizzle, element_strides)
        self.lower, self.upper, self.pixels = tuple(lower), tuple(upper), pixels
        corners = (*self.lower, *self.upper)
        _need(len(corners) == 4, f"two corners of (W, H), got {lower} and {upper}")
        _need(all(-128 <= n < 128 for n in corners), f"corners of -128 to 127, got {corners}")
        sides = zip(self.shape[1:], lower, upper, strict=False)
        _need(all(first < n + last for n, first, last in sides), "a bounding box that is not empty")
        _need(1 <= pixels <= 1024, f"1 to 1024 pixels, got {pixels}")

    @property
    def box_bytes(self) -> int:
        return self.pixels * super().box_bytes


def _need(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"a tensor map needs {what}")
