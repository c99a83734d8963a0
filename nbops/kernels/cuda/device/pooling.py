"""Max pooling and its backward, with the batch norm and the ReLU before the pool if wanted."""

import math

import numpy as np

from nbops.dtypes import INT32
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.elementwise import FlatKernel
from nbops.kernels.cuda.device.layouts import split_pixel
from nbops.kernels.cuda.device.transforms import BatchNormGradient, Sink, Transform
from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    Vector,
    block_index,
    device_function,
    is_nan,
    load,
    load_bytes,
    load_words,
    pack,
    static_range,
    store,
    store_bytes,
    tabulate,
    thread_index,
    unpack,
    where,
    within,
    zeros,
)

_LOWEST = -math.inf


class PoolAxis(Struct):
    size: Divisor
    positions: Divisor
    padding: Index
    taps: int
    stride: int

    @property
    def overlap(self) -> int:
        """The most windows that hold one pixel."""
        return -(-self.taps // self.stride)

    @device_function
    def holder(self, pixel: Index, i: Index) -> tuple[Index, Index, bool]:
        """The ``i``-th window back from ``pixel``, its tap there, and whether both exist."""
        position = (pixel + self.padding) // self.stride - i
        tap = pixel + self.padding - position * self.stride
        return position, tap, within(position, self.positions.value) & (tap < self.taps)


class Pool(FlatKernel):
    """A thread has one chunk of the result. Taps are numbered along rows."""

    source: Pointer
    out: Pointer
    winners: Pointer  # a byte for each pooled element
    y: PoolAxis
    x: PoolAxis
    chunks_per_pixel: Divisor

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @device_function
    def offset(self, pixel: Index, chunk: Index) -> Index:
        return (pixel * self.chunks_per_pixel.value + chunk) * self.lanes


class MaxPool(Pool):
    """The first of a tie wins, and a NaN is a maximum."""

    transform: Transform
    picked: Sink  # gets the winners as they were before the transform

    tap_dtype = INT32

    @device_function
    def run(self) -> None:
        thread, y, x = block_index() * self.threads + thread_index(), self.y, self.x
        if thread >= self.count:
            return
        window, chunk = self.chunks_per_pixel.divide(thread)
        image, row, column = split_pixel(window, y.positions, x.positions)
        top, left = row * y.stride - y.padding, column * x.stride - x.padding
        first_row = max(0 - top, 0)
        won = zeros(self.tap_dtype, self.lanes) + (first_row * x.taps + max(0 - left, 0))
        picked = zeros(self.dtype, self.lanes)
        best = picked + _LOWEST
        for r in range(first_row, min(y.size.value - top, y.taps)):
            line = (image * y.size.value + top + r) * x.size.value
            fetched = tabulate(x.taps, self.fetch, line, left, chunk)
            for s in static_range(x.taps):
                given = unpack(fetched[s], self.dtype)
                exact = self.transform.apply(0, (given,), chunk * self.lanes)
                rounded = unpack(pack(exact, self.dtype), self.dtype)  # ties as if it were stored
                value = where(within(left + s, x.size.value), rounded, _LOWEST)
                loses = (value <= best) | is_nan(best)
                best, picked = where(loses, best, value), where(loses, picked, given)
                won = where(loses, won, r * x.taps + s)
        store(self.out + thread * self.lanes, best)
        store_bytes(self.winners + thread * self.lanes, won)
        self.picked.put(thread * self.lanes, picked, True)

    @device_function
    def fetch(self, s: Index, line: Index, left: Index, chunk: Index) -> Vector:
        first = self.source + self.offset(line + left + s, chunk)
        return load_words(first, self.lanes, within(left + s, self.x.size.value))


class MaxUnpool(Pool):
    """Gathers from the windows that hold a pixel, so it needs no atomics."""

    @device_function
    def run(self) -> None:
        thread, y, x = block_index() * self.threads + thread_index(), self.y, self.x
        if thread >= self.count:
            return
        pixel, chunk = self.chunks_per_pixel.divide(thread)
        image, row, column = split_pixel(pixel, y.size, x.size)
        total = zeros(self.dtype, self.lanes)
        for i in range(y.overlap):
            window, r, is_held = y.holder(row, i)
            line = (image * y.positions.value + window) * x.positions.value
            fetched = tabulate(x.overlap, self.fetch, line, column, chunk, is_held)
            for j in static_range(x.overlap):
                words, won, s = fetched[j]
                total += where(won == r * x.taps + s, unpack(words, self.dtype), 0)
        store(self.out + thread * self.lanes, self.finish(total, thread * self.lanes, chunk))

    @device_function
    def fetch(
        self, j: Index, line: Index, column: Index, chunk: Index, in_row: bool
    ) -> tuple[Vector, Vector, Index]:
        window, s, is_held = self.x.holder(column, j)
        offset, valid = self.offset(line + window, chunk), in_row & is_held
        words = load_words(self.source + offset, self.lanes, valid)
        return words, load_bytes(self.winners + offset, self.lanes, valid), s

    @device_function
    def finish(self, g: Vector, offset: Index, chunk: Index) -> Vector:
        return g


class NormUnpool(MaxUnpool):
    """Goes on through a batch norm, whose sums were taken over the winners alone."""

    gradient: BatchNormGradient
    input: Pointer
    share: np.floating  # of the pixels that are left after the pool, by which its means are off
    inverse: np.floating

    @device_function
    def finish(self, g: Vector, offset: Index, chunk: Index) -> Vector:
        inputs = g * self.inverse, load(self.input + offset, self.lanes)
        return self.gradient.apply(0, inputs, chunk * self.lanes) * self.share
