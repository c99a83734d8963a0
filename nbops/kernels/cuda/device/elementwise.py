"""Elementwise kernels: a transform on its own, and repacking to another layout."""

import numpy as np

from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.kernel import Kernel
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


class Repack(FlatKernel):
    """Copies between an array with any strides and a dense, aligned, zero-padded one.

    A thread moves one chunk of the dense array. The axes come in the order of the loose array's
    strides, so neighbouring threads touch neighbouring elements even when this transposes.
    """

    loose: Pointer
    packed: Pointer
    axes: tuple[RepackAxis, ...]
    row_size: Index
    row_stride: Index
    packing: bool

    @device_function
    def run(self) -> None:
        rest = block_index() * self.threads + thread_index()
        if rest >= self.count:
            return
        loose, packed, remaining = 0, 0, self.row_size
        for i in static_range(length(self.axes)):
            axis = self.axes[i]
            rest, position = axis.packed_size.divide(rest)
            loose += position * axis.loose_stride
            packed += position * axis.packed_stride
            remaining = remaining - position * axis.columns if position < axis.loose_size else 0
        places = tabulate(self.lanes, self.element, loose, remaining)
        if self.packing:
            store_words(self.packed + packed, gather(self.loose, places))
        else:
            scatter(self.loose, places, load_words(self.packed + packed, self.lanes))

    @device_function
    def element(self, lane: Index, first: Index, remaining: Index) -> tuple[Index, bool]:
        return first + lane * self.row_stride, lane < remaining
