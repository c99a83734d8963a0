"""Tiles of an image in shared memory, with their halo, for the direct convolutions.

A tile's outputs are a dilation apart, so its windows are dense in what it copies. A data gradient
sees its input with zeros between the pixels. So every case is a plain window sliding over a tile.
"""

import numpy as np

from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.epilogues import lanes_of
from nbops.kernels.cuda.device.layouts import split_pixel
from nbops.kernels.cuda.device.transforms import Transform
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Struct,
    Vector,
    device_function,
    length,
    load_shared,
    load_words,
    static_range,
    store_shared,
    tabulate,
    thread_index,
    unpack,
    where,
)

_LOADS_IN_FLIGHT = 4


class TileAxis(Struct):
    """Output ``i`` under tap ``t`` reads ``(origin + i * stride + t * dilation) / upsampling``."""

    taps: int
    stride: int
    outputs: int  # of a tile
    origin: Index
    dilation: Index
    upsampling: Divisor
    input_size: Index
    output_size: Index
    offsets: Divisor  # tiles whose outputs interleave
    tiles: Divisor

    @property
    def extent(self) -> int:
        """The inputs of a tile."""
        return (self.outputs - 1) * self.stride + self.taps

    @device_function
    def first_output(self, tile: Index) -> Index:
        stretch, offset = self.offsets.divide(tile)
        return stretch * self.outputs * self.dilation + offset

    @device_function
    def output(self, first: Index, i: Index) -> tuple[Index, bool]:
        position = first + i * self.dilation
        return position, position < self.output_size

    @device_function
    def input(self, first: Index, i: Index) -> tuple[Index, bool]:
        spread = self.origin + first * self.stride + i * self.dilation
        position, between = self.upsampling.divide(max(spread, 0))
        return position, (spread >= 0) & (between == 0) & (position < self.input_size)


class Corner(Struct):
    """A tile's first output, and a thread's first channel."""

    image: Index
    top: Index
    left: Index
    channel: Index


class ImageTile(Struct):
    """``chunks`` chunks of each pixel. A thread writes and reads one of those, in any pixel."""

    y: TileAxis
    x: TileAxis
    chunks: int
    threads: int
    channels: Index
    data: tuple[Pointer, ...]
    transform: Transform

    @property
    def dtype(self) -> np.dtype:
        return self.data[0].dtype

    @property
    def lanes(self) -> int:
        return lanes_of(self.dtype)

    @property
    def pixels(self) -> int:
        return self.y.extent * self.x.extent

    @property
    def size(self) -> int:
        return self.pixels * self.chunks * CHUNK

    @property
    def pixels_per_pass(self) -> int:
        return self.threads // self.chunks

    @device_function
    def corner(self, tile: Index, channel: Index) -> Corner:
        image, row, column = split_pixel(tile, self.y.tiles, self.x.tiles)
        return Corner(image, self.y.first_output(row), self.x.first_output(column), channel)

    @device_function
    def fill(self, start: Index, corner: Corner) -> None:
        """Copy and transform the tile. Padding is zero after the transform."""
        step, channel = self.pixels_per_pass, min(corner.channel, self.channels - self.lanes)
        for first in range(thread_index() // self.chunks, self.pixels, _LOADS_IN_FLIGHT * step):
            fetched = tabulate(_LOADS_IN_FLIGHT, self.fetch, first, corner)
            for i in static_range(_LOADS_IN_FLIGHT):
                (words, exists), pixel = fetched[i], first + i * step
                inputs = tabulate(length(self.data), self.widen, words)
                values = where(exists, self.transform.apply(0, inputs, channel), 0)
                store_shared(self.address(start, pixel), self.dtype, values, pixel < self.pixels)

    @device_function
    def read(self, i: Index, start: Index, row: Index, left: Index) -> Vector:
        """The pixel ``i`` to the right of ``left``, or the last of the row."""
        pixel = row * self.x.extent + min(left + i, self.x.extent - 1)
        return load_shared(self.address(start, pixel), self.dtype, self.lanes)

    @device_function
    def address(self, start: Index, pixel: Index) -> Index:
        return start + (pixel * self.chunks + thread_index() % self.chunks) * CHUNK

    @device_function
    def fetch(self, i: Index, first: Index, corner: Corner) -> tuple[tuple[Vector, ...], bool]:
        pixel = first + i * self.pixels_per_pass
        y, has_row = self.y.input(corner.top, pixel // self.x.extent)
        x, has_column = self.x.input(corner.left, pixel % self.x.extent)
        exists = has_row & has_column & (pixel < self.pixels) & (corner.channel < self.channels)
        place = (corner.image * self.y.input_size + y) * self.x.input_size + x
        offset = place * self.channels + corner.channel
        return tabulate(length(self.data), self.fetch_array, offset, exists), exists

    @device_function
    def fetch_array(self, i: Index, offset: Index, exists: bool) -> Vector:
        return load_words(self.data[i] + offset, self.lanes, exists)

    @device_function
    def widen(self, i: Index, words: tuple[Vector, ...]) -> Vector:
        return unpack(words[i], self.dtype)
