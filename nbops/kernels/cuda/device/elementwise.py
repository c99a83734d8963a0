"""Elementwise kernels: a transform on its own, and repacking to another layout."""

import numpy as np

from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.device.layouts import split_pixel
from nbops.kernels.cuda.device.transforms import Sink, Transform
from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    Vector,
    block_index,
    device_function,
    gather,
    length,
    load_words,
    scatter,
    static_range,
    store_words,
    tabulate,
    thread_index,
    unpack,
    within,
)

_THREADS = 256
ROWS_PER_THREAD = 4


class FlatKernel(Kernel):
    """A kernel of ``count`` independent threads."""

    count: Index
    lanes: int

    threads = _THREADS
    shared_bytes = 0

    @property
    def blocks(self) -> int:
        return ceil_div(self.count, self.threads)


class ChannelMap(FlatKernel):
    """Applies a transform. A thread keeps to one chunk of channels, and loads its vectors once.

    An output may be one of the inputs.
    """

    transform: Transform
    inputs: tuple[Pointer, ...]
    outputs: tuple[Sink, ...]
    chunks_per_row: Divisor
    chunks: Index

    @property
    def dtype(self) -> np.dtype:
        return self.inputs[0].dtype

    @device_function
    def run(self) -> None:
        thread = block_index() * self.threads + thread_index()
        if thread >= self.count:
            return
        channel = self.chunks_per_row.divide(thread)[1] * self.lanes
        fetched = tabulate(ROWS_PER_THREAD, self.fetch_row, thread)
        for row in static_range(ROWS_PER_THREAD):
            chunk = thread + row * self.count
            inputs = tabulate(length(self.inputs), self.widen, fetched[row])
            for output in static_range(length(self.outputs)):
                values = self.transform.apply(output, inputs, channel)
                self.outputs[output].put(chunk * self.lanes, values, chunk < self.chunks)

    @device_function
    def fetch_row(self, row: Index, thread: Index) -> tuple[Vector, ...]:
        return tabulate(length(self.inputs), self.fetch, thread + row * self.count)

    @device_function
    def fetch(self, i: Index, chunk: Index) -> Vector:
        return load_words(self.inputs[i] + chunk * self.lanes, self.lanes, chunk < self.chunks)

    @device_function
    def widen(self, i: Index, fetched: tuple[Vector, ...]) -> Vector:
        return unpack(fetched[i], self.dtype)


class RepackAxis(Struct):
    """One axis of a repack, counted in elements, or along the last axis in chunks."""

    packed_size: Divisor
    packed_stride: Index
    loose_size: Index
    loose_stride: Index
    columns: Index  # how far along a row one step moves: a chunk's worth, or 0


class Repacking(FlatKernel):
    """Copies between an array with any strides and a dense, aligned, zero-padded one.

    A thread moves one chunk of the dense array.
    """

    loose: Pointer
    packed: Pointer
    packing: bool

    @device_function
    def run(self) -> None:
        thread = block_index() * self.threads + thread_index()
        if thread >= self.count:
            return
        offset, places = self.locate(thread)
        if self.packing:
            store_words(self.packed + offset, gather(self.loose, places))
        else:
            scatter(self.loose, places, load_words(self.packed + offset, self.lanes))

    @device_function
    def locate(self, thread: Index) -> tuple[Index, tuple[tuple[Index, bool], ...]]:
        """The chunk's offset, and each lane's in the loose array, with whether it has one."""
        raise NotImplementedError


class Repack(Repacking):
    """The axes come in the order of the loose array's strides.

    So neighbouring threads touch neighbouring elements even when this transposes.
    """

    axes: tuple[RepackAxis, ...]
    row_size: Index
    row_stride: Index

    @device_function
    def locate(self, thread: Index) -> tuple[Index, tuple[tuple[Index, bool], ...]]:
        rest, loose, packed, remaining = thread, 0, 0, self.row_size
        for i in static_range(length(self.axes)):
            axis = self.axes[i]
            rest, position = axis.packed_size.divide(rest)
            loose += position * axis.loose_stride
            packed += position * axis.packed_stride
            remaining = remaining - position * axis.columns if position < axis.loose_size else 0
        return packed, tabulate(self.lanes, self.element, loose, remaining)

    @device_function
    def element(self, lane: Index, first: Index, remaining: Index) -> tuple[Index, bool]:
        return first + lane * self.row_stride, lane < remaining


class RepackPixels(Repacking):
    """A chunk holds ``pixels`` neighbours of an NHWC image that starts ``top`` and ``left`` in."""

    height: Divisor
    width: Divisor  # in chunks
    pixels: int
    channels: int
    top: Index
    left: Index
    loose_sizes: tuple[Index, ...]
    loose_strides: tuple[Index, ...]

    @device_function
    def locate(self, thread: Index) -> tuple[Index, tuple[tuple[Index, bool], ...]]:
        image, y, x = split_pixel(thread, self.height, self.width)
        row, column = y - self.top, x * self.pixels - self.left
        line = image * self.loose_strides[0] + row * self.loose_strides[1]
        exists = (image < self.loose_sizes[0]) & within(row, self.loose_sizes[1])
        return thread * self.lanes, tabulate(self.lanes, self.element, line, column, exists)

    @device_function
    def element(self, lane: Index, line: Index, left: Index, exists: bool) -> tuple[Index, bool]:
        pixel, channel = lane // self.channels, lane % self.channels
        offset = line + (left + pixel) * self.loose_strides[2] + channel * self.loose_strides[3]
        return offset, exists & (pixel < self.pixels) & within(left + pixel, self.loose_sizes[2])
