"""The reduction kernel: combines split-K parts or batch-norm sums, in a fixed order."""

from typing import Any

from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.epilogues import Epilogue, Place
from nbops.kernels.cuda.device.kernel import Kernel
from nbops.kernels.cuda.device.monoids import State, Sums
from nbops.kernels.cuda.device.writer import Destination
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Struct,
    barrier,
    block_index,
    device_function,
    load_words,
    shared_memory,
    static_range,
    tabulate,
    thread_index,
    unpack,
    within,
)

_THREADS = 256
_LOADS_IN_FLIGHT = 4


class Rows(Struct):
    """What a reduction combines: ``count`` rows of ``size`` columns."""

    monoid: Sums
    count: Index
    size: Index

    @device_function
    def fetch(self, row: Index, position: Index, valid: bool) -> Any:
        raise NotImplementedError

    @device_function
    def state(self, fetched: Any) -> State:
        return fetched


class Partials(Rows):
    partials: Pointer  # [count, parts, size]

    @device_function
    def fetch(self, row: Index, position: Index, valid: bool) -> State:
        start = self.partials + (row * self.monoid.parts * self.size + position)
        return self.monoid.load(start, self.size, valid)


class Pixels(Rows):
    """An array's pixels, many to a row. Each goes through an epilogue, as a product's sums do."""

    epilogue: Epilogue
    source: Pointer
    elements: Index
    channels: Divisor

    @device_function
    def fetch(self, row: Index, position: Index, valid: bool) -> Any:
        offset, channel = row * self.size + position, self.channels.divide(position)[1]
        place = Place(row, channel, offset, valid & within(offset, self.elements), 0)
        words = load_words(self.source + offset, self.monoid.lanes, place.valid)
        return words, self.epilogue.fetch(place), place

    @device_function
    def state(self, fetched: Any) -> State:
        words, inputs, place = fetched
        finished = self.epilogue.finish(unpack(words, self.epilogue.dtype), inputs, place)
        return self.monoid.of_row(finished, place.valid)


class Finisher(Struct):
    @device_function
    def finish(self, position: Index, total: State) -> None:
        raise NotImplementedError


class Fold(Struct):
    """Merges the states of a block's rows of threads into the first, through shared memory."""

    monoid: Sums
    threads: int

    @property
    def pitch(self) -> int:
        return self.threads * CHUNK

    @property
    def size(self) -> int:
        return self.monoid.parts * self.monoid.chunks * self.pitch

    @device_function
    def apply(self, total: State, row: Index, width: Index, height: Index) -> State:
        """``height`` is a power of two."""
        # The lower half of the rows hands over to the upper; each slot is written only once.
        monoid, slot, half = self.monoid, shared_memory() + thread_index() * CHUNK, height // 2
        while half > 0:
            monoid.store_shared(slot, self.pitch, total, (row >= half) & (row < 2 * half))
            barrier(0, self.threads)
            if row < half:
                below = slot + half * width * CHUNK
                total = monoid.merge(total, monoid.load_shared(below, self.pitch))
            half //= 2
        return total


class Reduce(Kernel):
    """Combines rows. Each of ``height`` rows of threads takes every ``height``-th."""

    rows: Rows
    width: Divisor
    height: Index
    finisher: Finisher
    threads: int = _THREADS

    @classmethod
    def of(cls, rows: Rows, finisher: Finisher, tallest: int = _THREADS // 2) -> "Reduce":
        # Tall enough that few loads wait on each other; wide enough to read whole sectors.
        height = min(1 << (ceil_div(rows.count, _LOADS_IN_FLIGHT) - 1).bit_length(), tallest)
        return cls(rows, Divisor.of(_THREADS // height), height, finisher)

    @classmethod
    def of_partials(cls, monoid: Sums, partials: Pointer, finisher: Finisher) -> "Reduce":
        count, _, size = partials.shape
        return cls.of(Partials(monoid, count, size, partials), finisher)

    @property
    def blocks(self) -> int:
        return ceil_div(self.rows.size, self.width.value * self.rows.monoid.lanes)

    @property
    def fold(self) -> Fold:
        return Fold(self.rows.monoid, self.threads)

    @property
    def shared_bytes(self) -> int:
        return self.fold.size

    @device_function
    def run(self) -> None:
        rows, monoid = self.rows, self.rows.monoid
        row, column = self.width.divide(thread_index())
        position = (block_index() * self.width.value + column) * monoid.lanes
        total = monoid.neutral()
        for first in range(row, rows.count, _LOADS_IN_FLIGHT * self.height):
            fetched = tabulate(_LOADS_IN_FLIGHT, self.fetch, first, position)
            for i in static_range(_LOADS_IN_FLIGHT):
                total = monoid.merge(total, rows.state(fetched[i]))
        total = self.fold.apply(total, row, self.width.value, self.height)
        if (row == 0) & (position < rows.size):
            self.finisher.finish(position, total)

    @device_function
    def fetch(self, i: Index, first: Index, position: Index) -> Any:
        rows, row = self.rows, first + i * self.height
        return rows.fetch(row, position, (row < rows.count) & (position < rows.size))


class ToPartials(Finisher):
    """Stores the totals of ``Pixels``: a partial for each pixel of a row."""

    monoid: Sums
    partials: Pointer
    channels: Divisor

    @device_function
    def finish(self, position: Index, total: State) -> None:
        (pixel, channel), pitch = self.channels.divide(position), self.channels.value
        first = self.partials + (pixel * self.monoid.parts * pitch + channel)
        self.monoid.store(first, pitch, total, True)


class SplitResult(Finisher):
    """Runs a split GEMM's real epilogue."""

    epilogue: Epilogue
    destination: Destination
    rows: Divisor
    columns: Divisor

    @device_function
    def finish(self, position: Index, total: State) -> None:
        line, column = self.columns.divide(position)
        batch, row = self.rows.divide(line)
        place = self.destination.select(batch).place(row, column)
        self.epilogue.finish(total[0], self.epilogue.fetch(place), place)
