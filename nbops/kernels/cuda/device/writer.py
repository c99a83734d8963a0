"""Writing a tile: accumulators pass through shared memory and the epilogue to coalesced stores."""

import math
from typing import Any

from nbops.kernels.cuda.device.epilogues import Epilogue, Place
from nbops.kernels.cuda.device.layouts import Layout
from nbops.kernels.cuda.device.monoids import Sums, add
from nbops.kernels.cuda.device.multipliers import WarpTiling
from nbops.kernels.cuda.device.tile_order import Work
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Registers,
    Struct,
    Vector,
    barrier,
    device_function,
    join,
    load_shared,
    portion,
    shuffle_xor,
    static_range,
    store_shared,
    sync_warp,
    tabulate,
    thread_index,
    with_field,
)

NARROWEST_SLAB = 32  # the swizzle needs rows of at least 128 bytes
_WRITERS_BARRIER = 1
_LINE_BYTES = 128
_SWIZZLED = 0x70  # the bits of an offset that a slab's swizzle changes


class Destination(Struct):
    """The result matrix, with its columns padded to whole chunks."""

    layout: Layout
    rows: Index
    columns: Index
    lanes: int
    batch: Index = 0

    @device_function
    def select(self, batch: Index) -> "Destination":
        return Destination(self.layout.select(batch), self.rows, self.columns, self.lanes, batch)

    @device_function
    def place(self, row: Index, column: Index) -> Place:
        offset, exists = self.layout.locate(row, column)
        valid = exists & (row < self.rows) & (column < self.columns)
        channel = self.layout.channel(min(column, self.columns - self.lanes))
        return Place(min(row, self.rows - 1), channel, offset, valid, self.batch)


class Writer(Struct):
    """Finishes a block's tiles, in shared memory of its own from ``begin`` to ``end``."""

    warps: WarpTiling
    teams: int  # sets of those warps, each with tiles of its own
    epilogue: Epilogue
    destination: Destination

    @property
    def threads(self) -> int:
        return self.teams * self.warps.threads

    @property
    def size(self) -> int:
        raise NotImplementedError

    @device_function
    def begin(self, scratch: Index) -> None:
        return

    @device_function
    def prefetch(self, work: Work) -> None:
        """Called before the tile's main loop."""
        return

    @device_function
    def write(self, sums: Registers, work: Work, scratch: Index) -> None:
        raise NotImplementedError

    @device_function
    def end(self, first: Work, scratch: Index) -> None:
        return


class TileWriter(Writer):
    """Each warp rearranges 16 rows at a time, so that a thread finishes a chunk of one row."""

    split_stride: Index  # from one part of a split reduction to the next

    @property
    def slab_columns(self) -> int:
        wanted = self.epilogue.row_bytes // self.epilogue.dtype.itemsize
        return math.gcd(self.warps.width, max(wanted, NARROWEST_SLAB))

    @property
    def itemsize(self) -> int:
        return self.warps.dtype.itemsize

    @property
    def slab_bytes(self) -> int:
        return 16 * self.slab_columns * self.itemsize

    @property
    def staging_bytes(self) -> int:
        return self.threads // 32 * self.slab_bytes

    @property
    def size(self) -> int:
        return self.staging_bytes

    @property
    def lanes_per_row(self) -> int:
        return self.slab_columns // self.epilogue.lanes

    @property
    def rows_per_pass(self) -> int:
        return 32 // self.lanes_per_row

    @property
    def passes(self) -> int:
        return 16 // self.rows_per_pass

    @property
    def piece_lanes(self) -> int:
        return min(self.epilogue.lanes, CHUNK // self.itemsize)

    @property
    def pieces(self) -> int:
        return self.epilogue.lanes // self.piece_lanes

    @device_function
    def write(self, sums: Registers, work: Work, scratch: Index) -> None:
        staging = scratch + thread_index() // 32 * self.slab_bytes
        for column in static_range(0, self.warps.width, self.slab_columns):
            for strip in static_range(self.warps.strips):
                places, fetched = self.open_slab(sums, work, strip, column, staging)
                for i in static_range(self.passes):
                    self.epilogue.finish(self.unstage(i, staging), fetched[i], places[i])
                sync_warp()

    @device_function
    def open_slab(
        self, sums: Registers, work: Work, strip: Index, column: Index, staging: Index
    ) -> tuple[tuple[Place, ...], Any]:
        """Stage a slab's sums. Returns this thread's places in it, and their inputs."""
        top, left = self.warps.corner(thread_index() // 32)
        row, destination = top + strip * self.warps.strip_pitch, self.destination.select(work.batch)
        places = tabulate(self.passes, self.place, destination, work, row, left + column)
        fetched = tabulate(self.passes, self.fetch, places)
        self.stage(sums, strip * self.warps.blocks_across + column // 8, staging)
        sync_warp()
        return places, fetched

    @device_function
    def position(self, i: Index) -> tuple[Index, Index]:
        """The row and first column of the slab that this thread finishes in pass ``i``."""
        row, run = thread_index() % 32 // self.lanes_per_row, thread_index() % self.lanes_per_row
        return row + i * self.rows_per_pass, run * self.epilogue.lanes

    @device_function
    def place(
        self, i: Index, destination: Destination, work: Work, top: Index, left: Index
    ) -> Place:
        row, column = self.position(i)
        place = destination.place(work.row + top + row, work.column + left + column)
        return with_field(place, "offset", place.offset + work.split * self.split_stride)

    @device_function
    def fetch(self, i: Index, places: tuple[Place, ...]) -> Any:
        return self.epilogue.fetch(places[i])

    @device_function
    def slab_offset(self, row: Index, column: Index) -> Index:
        """Swizzled so that neither four rows of a block nor eight runs of a row share a bank."""
        linear = (row * self.slab_columns + column) * self.itemsize
        by_run = (linear >> 3) & 16 if self.pieces > 1 else 0
        return linear ^ ((row & 1) << 6) ^ ((row & 2) << 4) ^ by_run

    @device_function
    def moved(self, offset: Index, row: Index, column: Index) -> Index:
        """``offset`` moved by a constant, which but for its swizzled bits becomes an immediate."""
        distance = self.slab_offset(row, column)
        return (offset ^ (distance & _SWIZZLED)) + (distance - (distance & _SWIZZLED))

    @device_function
    def stage(self, sums: Registers, first_block: Index, staging: Index) -> None:
        lane = thread_index() % 32
        own = self.slab_offset(lane // 4, lane % 4 * 2)
        for j in static_range(self.slab_columns // 8):
            block = sums[first_block + j]
            for half in static_range(2):
                address = staging + self.moved(own, 8 * half, 8 * j)
                store_shared(address, self.warps.dtype, portion(block, 2 * half, 2))

    @device_function
    def unstage(self, i: Index, staging: Index) -> Vector:
        row, column = self.position(0)
        return self.read(self.slab_offset(row, column), i * self.rows_per_pass, staging)

    @device_function
    def read(self, offset: Index, down: Index, staging: Index) -> Vector:
        return join(tabulate(self.pieces, self.read_piece, offset, down, staging))

    @device_function
    def read_piece(self, piece: Index, offset: Index, down: Index, staging: Index) -> Vector:
        address = staging + self.moved(offset, down, piece * self.piece_lanes)
        return load_shared(address, self.warps.dtype, self.piece_lanes)


class ReducingWriter(TileWriter):
    """Also combines the epilogue's terms down each column, in a fixed order and with no atomics.

    A block's tiles all have the same columns. Each warp keeps its own totals from tile to tile, so
    warps meet only at the end.
    """

    monoid: Sums
    narrow: Sums  # the same over a single chunk of columns
    partials: Pointer  # [blocks for each column, parts, columns]

    @property
    def part_bytes(self) -> int:
        return self.warps.width * self.itemsize

    @property
    def warp_bytes(self) -> int:
        return self.monoid.parts * self.part_bytes

    @property
    def size(self) -> int:
        return self.staging_bytes + self.threads // 32 * self.warp_bytes

    @property
    def runs(self) -> int:
        return self.warps.width // self.monoid.lanes

    @property
    def shuffles(self) -> int:
        return self.rows_per_pass.bit_length() - 1

    @property
    def line_columns(self) -> int:
        return min(_LINE_BYTES // self.epilogue.dtype.itemsize, self.warps.tile_n)

    @device_function
    def totals(self, scratch: Index, warp: Index, column: Index) -> Index:
        """Where a warp keeps the totals of the run of its columns that starts at ``column``."""
        run = column // self.monoid.lanes
        return scratch + self.staging_bytes + warp * self.warp_bytes + run * CHUNK

    @device_function
    def begin(self, scratch: Index) -> None:
        for column in range(
            thread_index() % 32 * self.monoid.lanes, self.warps.width, 32 * self.monoid.lanes
        ):
            first = self.totals(scratch, thread_index() // 32, column)
            self.monoid.store_shared(first, self.runs * CHUNK, self.monoid.neutral(), True)
        sync_warp()

    @device_function
    def prefetch(self, work: Work) -> None:
        destination, across = (
            self.destination.select(work.batch),
            self.warps.tile_n // self.line_columns,
        )
        lines = self.warps.tile_m * across
        for first in static_range(0, lines, self.warps.threads):
            line = (first + thread_index() % self.warps.threads) % lines
            row, column = line // across, line % across * self.line_columns
            self.epilogue.prefetch(destination.place(work.row + row, work.column + column))

    @device_function
    def write(self, sums: Registers, work: Work, scratch: Index) -> None:
        monoid, pitch, warp = self.monoid, self.runs * CHUNK, thread_index() // 32
        staging, (row, across) = scratch + warp * self.slab_bytes, self.position(0)
        for column in static_range(0, self.warps.width, self.slab_columns):
            kept = self.totals(scratch, warp, column + across)
            total, origin = monoid.no_terms(), monoid.no_terms()[0]
            for strip in static_range(self.warps.strips):
                places, fetched = self.open_slab(sums, work, strip, column, staging)
                if monoid.has_origin & (strip == 0):
                    top = self.read(self.slab_offset(0, across), 0, staging)
                    sample = self.epilogue.values(top, places[0])
                    origin = monoid.origin(monoid.load_shared(kept, pitch), sample)
                for i in static_range(self.passes):
                    finished = self.epilogue.finish(self.unstage(i, staging), fetched[i], places[i])
                    total = add(total, monoid.terms(finished, origin, places[i].valid))
                sync_warp()
            for level in static_range(self.shuffles):
                total = add(total, shuffle_xor(total, self.lanes_per_row << level))
            if row == 0:
                held = monoid.load_shared(kept, pitch)
                monoid.store_shared(
                    kept, pitch, monoid.absorb(held, origin, total, self.rows(work)), True
                )

    @device_function
    def rows(self, work: Work) -> Index:
        """How many of this warp's rows the result has."""
        left = self.destination.rows - work.row - self.warps.corner(thread_index() // 32)[0]
        count = left - left
        for strip in static_range(self.warps.strips):
            count += min(max(left - strip * self.warps.strip_pitch, 0), 16)
        return count

    @device_function
    def end(self, first: Work, scratch: Index) -> None:
        monoid, warps, columns = self.narrow, self.warps, self.destination.columns
        layout = self.destination.layout.select(first.batch)
        pitch, slots = columns * layout.group_count(), warps.width // monoid.lanes  # of one warp
        barrier(_WRITERS_BARRIER, self.threads)
        for position in range(thread_index(), warps.warps_n * slots, self.threads):
            side, slot = position // slots, position % slots
            total = monoid.neutral()
            for warp in static_range(self.teams * warps.warps_m):  # teams have no second side
                held = self.totals(scratch, side * warps.warps_m + warp, 0) + slot * CHUNK
                total = monoid.merge(total, monoid.load_shared(held, self.part_bytes))
            run, chunk = slot % self.runs, slot // self.runs
            column = (
                first.column + side * warps.width + run * self.monoid.lanes + chunk * monoid.lanes
            )
            partial = self.partials + (
                first.row_tile * monoid.parts * pitch + layout.channel(column)
            )
            monoid.store(partial, pitch, total, column < columns)
