"""Layouts: from a GEMM's row and column to an address. A convolution is an implicit GEMM.

A layout presents an array as a matrix whose columns are contiguous for at least one chunk.
``select(batch)`` gives the matrix of one batch entry, whose ``locate(row, column)`` gives an
element's offset and whether it exists. Offsets are sums of a row's part and a column's part, so
the compiler lifts out of the main loop whichever part does not change. For TMA,
``box(row, column)`` gives the same element's coordinates in a tensor map.
"""

from typing import Self

from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Struct,
    device_function,
    length,
    opaque,
    static_range,
    within,
)

Box = tuple[tuple[Index, ...], tuple[Index, ...]]  # a corner, innermost first; im2col's offsets


class Layout(Struct):
    @device_function
    def select(self, batch: Index) -> "Layout":
        return self

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        raise NotImplementedError

    @device_function
    def box(self, row: Index, column: Index) -> Box:
        raise NotImplementedError

    @device_function
    def chunk_bytes(self, column: Index) -> Index:
        """How much of the chunk at ``column`` belongs to the matrix."""
        return CHUNK

    @device_function
    def channel(self, column: Index) -> Index:
        return column

    @device_function
    def group_count(self) -> Index:
        """How many batch entries share a pixel's channels."""
        return 1

    @device_function
    def depth(self, longest: Index) -> Index:
        """The length of the reduction, when this is operand A."""
        return longest


class BatchAxis(Struct):
    size: Divisor
    stride: Index


class Matrix(Layout):
    stride: Index
    batch: tuple[BatchAxis, ...] = (BatchAxis(Divisor.of(1), 0),)  # fastest first
    start: Index = 0

    @device_function
    def select(self, batch: Index) -> "Matrix":
        start = self.start
        for axis in static_range(length(self.batch)):
            batch, position = self.batch[axis].size.divide(batch)
            start += position * self.batch[axis].stride
        return Matrix(self.stride, self.batch, start)

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        return self.start + row * self.stride + column, True


class MatrixStack(Layout):
    """Matrices whose strides are in a tensor map."""

    batched: Index  # 0 if all batch entries share one matrix
    batch: Index = 0

    @device_function
    def select(self, batch: Index) -> "MatrixStack":
        return MatrixStack(self.batched, batch * self.batched)

    @device_function
    def box(self, row: Index, column: Index) -> Box:
        return (column, row, self.batch), ()


class Window(Struct):
    """One axis: position ``i`` under tap ``t`` reads ``origin + i * stride + t * dilation``."""

    size: Index
    positions: Divisor
    taps: Divisor
    origin: Index
    stride: Index
    dilation: Index
    lowest: Index  # the least that position 0 reads, which is where im2col's offsets start


@device_function
def split_pixel(row: Index, height: Divisor, width: Divisor) -> tuple[Index, Index, Index]:
    line, x = width.divide(row)
    image, y = height.divide(line)
    return image, y, x


@device_function
def split_tap(position: Index, width: Divisor, channels: Divisor) -> tuple[Index, Index, Index]:
    tap, channel = channels.divide(position)
    tap_y, tap_x = width.divide(tap)
    return tap_y, tap_x, channel


class Patches(Layout):
    """An NHWC image as im2col would lay it out: a row per window, a column per tap and channel."""

    y: Window
    x: Window
    channels: Divisor
    columns: Index

    @classmethod
    def of_input(cls, conv: ConvGeometry, *more: Index) -> Self:
        axes = zip((conv.h, conv.w), (conv.p, conv.q), (conv.r, conv.s), strict=True)
        y, x = (
            Window(
                size,
                Divisor.of(positions),
                Divisor.of(taps),
                -conv.padding[axis][0],
                conv.stride[axis],
                conv.dilation[axis],
                -conv.padding[axis][0],
            )
            for axis, (size, positions, taps) in enumerate(axes)
        )
        return cls(y, x, Divisor.of(conv.c), conv.r * conv.s * conv.c, *more)

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        return self.pixel(row, column)

    @device_function
    def pixel(self, row: Index, column: Index) -> tuple[Index, bool]:
        y, x, channels = self.y, self.x, self.channels.value
        image, window_y, window_x = split_pixel(row, y.positions, x.positions)
        top, left = y.origin + window_y * y.stride, x.origin + window_x * x.stride
        corner = ((image * y.size + top) * x.size + left) * channels

        tap_y, tap_x, channel = split_tap(column, x.taps, self.channels)
        down, right = tap_y * y.dilation, tap_x * x.dilation
        reach = (down * x.size + right) * channels + channel
        exists = within(opaque(top) + opaque(down), y.size)
        return opaque(corner) + opaque(reach), exists & within(opaque(left) + opaque(right), x.size)

    @device_function
    def box(self, row: Index, column: Index) -> Box:
        y, x = self.y, self.x
        image, window_y, window_x = split_pixel(row, y.positions, x.positions)
        tap_y, tap_x, channel = split_tap(column, x.taps, self.channels)
        tap_y = min(tap_y, y.taps.value - 1)  # past the last column, an offset could overflow
        corner = channel, x.lowest + window_x * x.stride, y.lowest + window_y * y.stride, image
        right, down = x.origin + tap_x * x.dilation, y.origin + tap_y * y.dilation
        return corner, (right - x.lowest, down - y.lowest)

    @device_function
    def channel(self, column: Index) -> Index:
        return self.channels.divide(column)[1]

    @device_function
    def depth(self, longest: Index) -> Index:
        return self.columns


class GroupedPatches(Patches):
    """Patches of an image that has several pixels to a chunk. A window ends inside its last one.

    The rest of that chunk is left out, as an infinity there would spoil even a weight of zero.
    """

    last_bytes: Index

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        return self.pixel(row, column)[0], True  # the image holds its own padding

    @device_function
    def chunk_bytes(self, column: Index) -> Index:
        _, tap_x, _ = split_tap(column, self.x.taps, self.channels)
        return self.last_bytes if tap_x == self.x.taps.value - 1 else CHUNK
