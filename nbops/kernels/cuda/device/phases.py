"""The layouts of a convolution's data gradient (dgrad), with one phase for each stride offset.

With a stride, only some filter taps ever meet a given input pixel: which ones depends on the
pixel's *phase*, its position modulo the stride. Each phase is a dense stride-1 convolution of its
own, so no inserted zero is ever multiplied. The phases are the batch entries of one launch.
"""

import math

from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.layouts import Box, Layout, Patches, Window, split_pixel, split_tap
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.isa import Index, Struct, device_function


class Taps(Struct):
    """The taps of one axis that meet one phase: ``first``, ``first + step``, and so on."""

    first: Index
    step: Index
    count: Index
    divisor: Divisor  # of the count, or of 1 if there are none


class PhaseAxis(Struct):
    """Tap ``t`` meets phase ``p`` when ``t * dilation = p + padding`` modulo the stride."""

    input_size: Index
    output_size: Index
    filter_size: Index
    padding: Index
    dilation: Index
    stride: Divisor
    positions: Divisor  # pixels per phase, rounded up
    common: Divisor  # the greatest common divisor of stride and dilation
    step: Divisor  # stride / common
    inverse: Index  # of dilation / common, modulo step
    most_taps: Divisor
    fewer_taps: Divisor  # a phase has the most taps, one fewer, or none
    lowest: Index  # the least output position that the first pixel of any phase reads

    @classmethod
    def of(cls, conv: ConvGeometry, axis: int) -> "PhaseAxis":
        size, stride, dilation = (conv.h, conv.w)[axis], conv.stride[axis], conv.dilation[axis]
        filter_size = (conv.r, conv.s)[axis]
        # Once only the first window meets the image, a longer stride just adds empty phases.
        stride = min(stride, size + conv.padding[axis][0])
        dilation = dilation if filter_size > 1 else 1
        common = math.gcd(stride, dilation)
        step = stride // common
        most = ceil_div(filter_size, step)
        return cls(
            input_size=size,
            output_size=(conv.p, conv.q)[axis],
            filter_size=filter_size,
            padding=conv.padding[axis][0],
            dilation=dilation,
            stride=Divisor.of(stride),
            positions=Divisor.of(ceil_div(size, stride)),
            common=Divisor.of(common),
            step=Divisor.of(step),
            inverse=pow(dilation // common, -1, step),
            most_taps=Divisor.of(most),
            fewer_taps=Divisor.of(max(most - 1, 1)),
            lowest=ceil_div(conv.padding[axis][0] - (filter_size - 1) * dilation, stride),
        )

    @device_function
    def taps(self, phase: Index) -> Taps:
        step = self.step.value
        multiple, remainder = self.common.divide(phase + self.padding)
        first = self.step.divide(self.step.divide(multiple)[1] * self.inverse)[1]
        count = self.step.divide(self.filter_size - first + step - 1)[0] if remainder == 0 else 0
        divisor = self.most_taps if count == self.most_taps.value else self.fewer_taps
        return Taps(first, step, count, divisor)

    @device_function
    def window(self, phase: Index, taps: Taps) -> Window:
        """Each later tap reads an earlier output, so the window runs backwards."""
        # Shifted by whole strides, so that the dividend is never negative.
        shifted = phase + self.padding + taps.first * self.dilation * (self.stride.value - 1)
        origin = self.stride.divide(shifted)[0] - taps.first * self.dilation
        back = 0 - self.common.divide(self.dilation)[0]
        return Window(self.output_size, self.positions, taps.divisor, origin, 1, back, self.lowest)


class Phases(Layout):
    y: PhaseAxis
    x: PhaseAxis
    filters: Divisor
    channels: Index

    @classmethod
    def of(cls, conv: ConvGeometry) -> "Phases":
        return cls(PhaseAxis.of(conv, 0), PhaseAxis.of(conv, 1), Divisor.of(conv.k), conv.c)


class GradientPatches(Phases):
    """Operand A: the output gradient's patches."""

    @device_function
    def select(self, batch: Index) -> Patches:
        phase_y, phase_x = self.x.stride.divide(batch)
        y, x = self.y.taps(phase_y), self.x.taps(phase_x)
        columns = y.count * x.count * self.filters.value
        return Patches(self.y.window(phase_y, y), self.x.window(phase_x, x), self.filters, columns)

    @device_function
    def channel(self, column: Index) -> Index:
        return self.filters.divide(column)[1]


class FilterRows(Layout):
    """A KRSC filter with a row per tap of one phase and filter, and a column per channel."""

    filter: Phases
    y: Taps
    x: Taps

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        (_, tap, k), _ = self.box(row, column)
        taps = self.filter.y.filter_size * self.filter.x.filter_size
        return (k * taps + tap) * self.filter.channels + column, True

    @device_function
    def box(self, row: Index, column: Index) -> Box:
        tap_y, tap_x, k = split_tap(row, self.x.divisor, self.filter.filters)
        r, s = self.y.first + tap_y * self.y.step, self.x.first + tap_x * self.x.step
        return (column, r * self.filter.x.filter_size + s, k), ()


class PhaseFilter(Phases):
    """Operand B: the filter, read in place."""

    @device_function
    def select(self, batch: Index) -> FilterRows:
        phase_y, phase_x = self.x.stride.divide(batch)
        return FilterRows(self, self.y.taps(phase_y), self.x.taps(phase_x))


class PixelRows(Layout):
    """The input pixels of one phase."""

    image: Phases
    phase_y: Index
    phase_x: Index

    @device_function
    def locate(self, row: Index, column: Index) -> tuple[Index, bool]:
        y, x = self.image.y, self.image.x
        image, i, j = split_pixel(row, y.positions, x.positions)
        h, w = i * y.stride.value + self.phase_y, j * x.stride.value + self.phase_x
        pixel = (image * y.input_size + h) * x.input_size + w
        return pixel * self.image.channels + column, (h < y.input_size) & (w < x.input_size)


class PhasePixels(Phases):
    """The result: the input gradient."""

    @device_function
    def select(self, batch: Index) -> PixelRows:
        phase_y, phase_x = self.x.stride.divide(batch)
        return PixelRows(self, phase_y, phase_x)


def only_phase(conv: ConvGeometry) -> tuple[Patches, FilterRows]:
    """Both operands for a stride of 1, so that the kernel need not work out the phase."""
    filters = Phases.of(conv)
    y, x = (
        Window(a.output_size, a.positions, a.most_taps, a.padding, 1, -a.dilation, a.lowest)
        for a in (filters.y, filters.x)
    )
    taps = (Taps(0, 1, window.taps.value, window.taps) for window in (y, x))
    return Patches(y, x, filters.filters, conv.r * conv.s * conv.k), FilterRows(filters, *taps)
