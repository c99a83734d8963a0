"""Depthwise convolution, and that of any groups narrower than a chunk, by plain multiply-adds.

Memory binds these, so each input is copied and transformed once for a tile, and a thread slides its
window over a run of pixels in registers. A block keeps to a slab of channels, and takes many tiles.
"""

from typing import Any

import numpy as np

from nbops.dtypes import accumulator
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.epilogues import Epilogue, Place
from nbops.kernels.cuda.device.image_tiles import Corner, ImageTile
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.device.monoids import State, Sums, add
from nbops.kernels.cuda.device.reduce import Finisher, Fold
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Registers,
    Struct,
    Vector,
    barrier,
    block_index,
    device_function,
    fma,
    gather,
    join,
    length,
    load_shared,
    pack,
    registers,
    scatter,
    shared_memory,
    static_range,
    store,
    store_words,
    tabulate,
    thread_index,
    zeros,
)

RUN = 4  # neighbouring outputs of a thread


class DirectKernel(Kernel):
    image: ImageTile
    width: int  # of a group
    segment: int  # taps of a row that are in registers together
    slabs: Divisor
    strips: Index  # blocks for each slab
    tiles: Index

    @property
    def threads(self) -> int:
        return self.image.threads

    @property
    def blocks(self) -> int:
        return self.slabs.value * self.strips

    @property
    def dtype(self) -> np.dtype:
        return self.image.dtype

    @property
    def runs_across(self) -> int:
        return self.image.x.outputs // RUN

    @property
    def runs(self) -> int:
        return self.image.y.outputs * self.runs_across

    @property
    def reach(self) -> int:
        """The inputs of a run, under one segment."""
        return (RUN - 1) * self.image.x.stride + self.segment

    @device_function
    def share(self) -> tuple[Index, Index]:
        """This block's first tile, and this thread's first channel."""
        (strip, slab), chunks = self.slabs.divide(block_index()), self.image.chunks
        return strip, (slab * chunks + thread_index() % chunks) * self.image.lanes

    @device_function
    def member(self, x: Vector, j: Index) -> Vector:
        """Channel ``j`` of each group, in all the lanes of that group."""
        return join(tabulate(length(x), self.lane_of_member, x, j))

    @device_function
    def lane_of_member(self, lane: Index, x: Vector, j: Index) -> Vector:
        return x[lane // self.width * self.width + j]


class FilterStrides(Struct):
    """Where a weight is. A data gradient exchanges the two channels, and reverses the taps."""

    start: Index
    group: Index
    output: Index  # within a group
    input: Index
    row: Index
    column: Index


class DirectConvolution(DirectKernel):
    """A convolution or its data gradient."""

    weight: Pointer
    strides: FilterStrides
    filters: Index
    filter_rows: Index  # not a constant, or ptxas would unroll them and hold every weight at once
    epilogue: Epilogue

    @property
    def terms(self) -> int:
        return self.image.y.taps * self.image.x.taps * self.width

    @property
    def shared_bytes(self) -> int:
        return self.image.size + self.terms * self.image.chunks * CHUNK

    @device_function
    def run(self) -> None:
        (strip, channel), image = self.share(), self.image
        self.copy_filters(channel)
        for tile in range(strip, self.tiles, self.strips):
            corner = self.open_tile(tile, channel)
            for run in range(thread_index() // image.chunks, self.runs, image.pixels_per_pass):
                sums, fetched, places = self.convolve(corner, run)
                for i in static_range(RUN):
                    self.epilogue.finish(sums[i], fetched[i], places[i])

    @device_function
    def open_tile(self, tile: Index, channel: Index) -> Corner:
        corner = self.image.corner(tile, channel)
        barrier(0, self.threads)  # the last one has been read
        self.image.fill(shared_memory(), corner)
        barrier(0, self.threads)
        return corner

    @device_function
    def copy_filters(self, channel: Index) -> None:
        image, strides = self.image, self.strides
        for term in range(thread_index() // image.chunks, self.terms, image.pixels_per_pass):
            tap, j = term // self.width, term % self.width
            first = tap // image.x.taps * strides.row + tap % image.x.taps * strides.column
            places = tabulate(image.lanes, self.weight_at, channel, first + j * strides.input)
            store_words(self.filter_address(term), gather(self.weight, places))

    @device_function
    def weight_at(self, lane: Index, channel: Index, first: Index) -> tuple[Index, bool]:
        group, strides = channel // self.width + lane // self.width, self.strides
        offset = strides.start + first + group * strides.group + lane % self.width * strides.output
        return offset, channel + lane < self.filters

    @device_function
    def filter_address(self, term: Index) -> Index:
        return self.image.address(shared_memory() + self.image.size, term)

    @device_function
    def convolve(self, corner: Corner, run: Index) -> tuple[tuple[Vector, ...], Any, Any]:
        """A run's sums, what its epilogue has fetched, and their places."""
        image, row, left = self.image, run // self.runs_across, run % self.runs_across * RUN
        places = tabulate(RUN, self.place, corner, row, left)
        fetched = tabulate(RUN, self.fetch, places)
        sums = registers(RUN, zeros(self.dtype, image.lanes))
        for r in range(self.filter_rows):
            for first in static_range(0, image.x.taps, self.segment):
                start = row * image.y.stride + r, left * image.x.stride + first
                line = tabulate(self.reach, image.read, shared_memory(), start[0], start[1])
                for s in static_range(self.segment):
                    if first + s < image.x.taps:
                        self.add_tap(sums, line, s, r * image.x.taps + first + s)
        return tabulate(RUN, _element, sums), fetched, places

    @device_function
    def add_tap(self, sums: Registers, line: tuple[Vector, ...], s: Index, tap: Index) -> None:
        for j in static_range(self.width):
            address = self.filter_address(tap * self.width + j)
            weights = load_shared(address, self.dtype, self.image.lanes)
            for i in static_range(RUN):
                sums[i] = fma(self.member(line[i * self.image.x.stride + s], j), weights, sums[i])

    @device_function
    def place(self, i: Index, corner: Corner, row: Index, left: Index) -> Place:
        image, channels = self.image, self.image.channels
        y, has_row = image.y.output(corner.top, row)
        x, has_column = image.x.output(corner.left, left + i)
        pixel = (corner.image * image.y.output_size + y) * image.x.output_size + x
        valid = has_row & has_column & (corner.channel < channels)
        column = min(corner.channel, channels - image.lanes)
        return Place(0, column, pixel * channels + corner.channel, valid, 0)

    @device_function
    def fetch(self, i: Index, places: tuple[Place, ...]) -> Any:
        return self.epilogue.fetch(places[i])


@device_function
def _element(i: Index, values: Registers) -> Vector:
    return values[i]


class ReducingConvolution(DirectConvolution):
    """Also totals the epilogue's terms for each channel, in a fixed order."""

    monoid: Sums
    partials: Pointer  # [strips, parts, channels]

    @property
    def fold(self) -> Fold:
        return Fold(self.monoid, self.threads)

    @property
    def shared_bytes(self) -> int:
        return max(super().shared_bytes, self.fold.size)

    @device_function
    def run(self) -> None:
        (strip, channel), monoid, image = self.share(), self.monoid, self.image
        self.copy_filters(channel)
        held, row = monoid.neutral(), thread_index() // image.chunks
        for tile in range(strip, self.tiles, self.strips):
            corner = self.open_tile(tile, channel)
            for run in range(row, self.runs, image.pixels_per_pass):
                held = self.add_run(held, corner, run)
        barrier(0, self.threads)
        held = self.fold.apply(held, row, image.chunks, image.pixels_per_pass)
        first = self.partials + (strip * monoid.parts * image.channels + channel)
        monoid.store(first, image.channels, held, (row == 0) & (channel < image.channels))

    @device_function
    def add_run(self, held: State, corner: Corner, run: Index) -> State:
        monoid, (sums, fetched, places) = self.monoid, self.convolve(corner, run)
        origin = monoid.origin(held, self.epilogue.values(sums[0], places[0]))
        total, count = monoid.no_terms(), run - run
        for i in static_range(RUN):
            finished = self.epilogue.finish(sums[i], fetched[i], places[i])
            total = add(total, monoid.terms(finished, origin, places[i].valid))
            count = count + 1 if places[i].valid else count
        return monoid.absorb(held, origin, total, count)


class DirectWeightGradient(DirectKernel):
    """A thread has one segment of a row of taps. Each of ``teams`` takes some of a tile's runs."""

    gradient: ImageTile
    teams: int
    partials: Pointer  # [strips, taps, width, channels]

    @property
    def segments(self) -> int:
        """In a row."""
        return -(-self.image.x.taps // self.segment)

    @property
    def team_size(self) -> int:
        return self.image.y.taps * self.segments * self.image.chunks

    @property
    def sums(self) -> int:
        return self.segment * self.width

    @property
    def monoid(self) -> Sums:
        return Sums(1, self.image.lanes, accumulator(self.dtype))

    @property
    def fold(self) -> Fold:
        return Fold(self.monoid, self.threads)

    @property
    def shared_bytes(self) -> int:
        return max(self.image.size + self.gradient.size, self.fold.size)

    @device_function
    def run(self) -> None:
        (strip, channel), image = self.share(), self.image
        team, own = (
            thread_index() // self.team_size,
            thread_index() % self.team_size // image.chunks,
        )
        r, first = own // self.segments, own % self.segments * self.segment
        sums = registers(self.sums, zeros(self.dtype, image.lanes))
        for tile in range(strip, self.tiles, self.strips):
            corner = image.corner(tile, channel)
            image.fill(shared_memory(), corner)
            self.gradient.fill(shared_memory() + image.size, corner)
            barrier(0, self.threads)
            for run in range(team, self.runs, self.teams):
                self.add_run(sums, corner, run, r, first)
            barrier(0, self.threads)
        for i in static_range(self.sums):
            (total,) = self.fold.apply((sums[i],), team, self.team_size, self.teams)
            term = ((strip * image.y.taps + r) * image.x.taps + first) * self.width + i
            exists = (first + i // self.width < image.x.taps) & (channel < image.channels)
            store(self.partials + (term * image.channels + channel), total, exists & (team == 0))
            barrier(0, self.threads)

    @device_function
    def add_run(self, sums: Registers, corner: Corner, run: Index, r: Index, first: Index) -> None:
        image, row, left = self.image, run // self.runs_across, run % self.runs_across * RUN
        start = row * image.y.stride + r, left * image.x.stride + first
        line = tabulate(self.reach, image.read, shared_memory(), start[0], start[1])
        for i in static_range(RUN):
            dy = self.gradient.read(i, shared_memory() + image.size, row, left)
            # Past the edge dy is zero, but an infinity in x would still show.
            if image.y.output(corner.top, row)[1] & image.x.output(corner.left, left + i)[1]:
                for term in static_range(self.sums):
                    x = line[i * image.x.stride + term // self.width]
                    sums[term] = fma(self.member(x, term % self.width), dy, sums[term])


class ToFilters(Finisher):
    """Stores the totals of ``DirectWeightGradient`` as a channels-last weight."""

    out: Pointer
    channels: Divisor
    filters: Index
    terms: Index

    @property
    def dtype(self) -> np.dtype:
        return self.out.dtype

    @device_function
    def finish(self, position: Index, total: State) -> None:
        term, channel = self.channels.divide(position)
        places = tabulate(length(total[0]), self.element, term, channel)
        scatter(self.out, places, pack(total[0], self.dtype))

    @device_function
    def element(self, lane: Index, term: Index, channel: Index) -> tuple[Index, bool]:
        return (channel + lane) * self.terms + term, channel + lane < self.filters
