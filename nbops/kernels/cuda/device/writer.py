"""Writing a tile: accumulators pass through shared memory and the epilogue to coalesced stores."""

from typing import Any

from nbops.kernels.cuda.device.epilogues import Epilogue, Place
from nbops.kernels.cuda.device.layouts import Layout
from nbops.kernels.cuda.device.monoids import State, Sums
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


class Destination(Struct):
    """The result matrix, with its columns padded to whole chunks."""

    layout: Layout
    rows: Index
    columns: Index
    lanes: int

    @device_function
    def select(self, batch: Index) -> "Destination":
        return with_field(self, "layout", self.layout.select(batch))

    @device_function
    def place(self, row: Index, column: Index) -> Place:
        offset, exists = self.layout.locate(row, column)
        valid = exists & (row < self.rows) & (column < self.columns)
        return Place(min(row, self.rows - 1), min(column, self.columns - self.lanes), offset, valid)


class TileWriter(Struct):
    """Stores a tile. Each warp rearranges 16 rows at a time in its own patch of shared memory."""

    warps: WarpTiling
    epilogue: Epilogue
    destination: Destination
    split_stride: Index  # from one part of a split reduction to the next

    @property
    def slab_columns(self) -> int:
        wanted = self.epilogue.row_bytes // self.epilogue.dtype.itemsize
        return min(self.warps.width, max(wanted, NARROWEST_SLAB))

    @property
    def itemsize(self) -> int:
        return self.warps.dtype.itemsize

    @property
    def slab_bytes(self) -> int:
        return 16 * self.slab_columns * self.itemsize

    @property
    def staging_bytes(self) -> int:
        return self.warps.threads // 32 * self.slab_bytes

    @property
    def size(self) -> int:
        return self.staging_bytes

    @property
    def lanes_per_row(self) -> int:
        return self.slab_columns // self.epilogue.lanes

    @property
    def passes(self) -> int:
        return 16 * self.lanes_per_row // 32

    @property
    def piece_lanes(self) -> int:
        return min(self.epilogue.lanes, CHUNK // self.itemsize)

    @property
    def pieces(self) -> int:
        return self.epilogue.lanes // self.piece_lanes

    @device_function
    def write(self, sums: Registers, work: Work, scratch: Index) -> None:
        destination = self.destination.select(work.batch)
        staging = scratch + thread_index() // 32 * self.slab_bytes
        top, left = self.warps.corner(thread_index() // 32)
        for column in static_range(0, self.warps.width, self.slab_columns):
            total = self.start_columns()
            for strip in static_range(self.warps.strips):
                row = top + strip * self.warps.strip_pitch
                places = tabulate(self.passes, self.place, destination, work, row, left + column)
                fetched = tabulate(self.passes, self.fetch, places)
                self.stage(sums, strip * self.warps.blocks_across + column // 8, staging)
                sync_warp()
                for i in static_range(self.passes):
                    values = join(tabulate(self.pieces, self.unstage, i, staging))
                    total = self.add(total, self.epilogue.finish(values, fetched[i], places[i]))
                sync_warp()
            self.finish_columns(total, left + column, scratch)
        self.finish_tile(work, scratch)

    @device_function
    def position(self, i: Index) -> tuple[Index, Index]:
        """The row and first column of the slab that this thread finishes in pass ``i``."""
        turn = i * 32 + thread_index() % 32
        return turn // self.lanes_per_row, thread_index() % self.lanes_per_row * self.epilogue.lanes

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
    def stage(self, sums: Registers, first_block: Index, staging: Index) -> None:
        lane = thread_index() % 32
        for j in static_range(self.slab_columns // 8):
            block = sums[first_block + j]
            for half in static_range(2):
                offset = self.slab_offset(lane // 4 + 8 * half, 8 * j + lane % 4 * 2)
                store_shared(staging + offset, self.warps.dtype, portion(block, 2 * half, 2))

    @device_function
    def unstage(self, piece: Index, i: Index, staging: Index) -> Vector:
        row, column = self.position(i)
        offset = self.slab_offset(row, column + piece * self.piece_lanes)
        return load_shared(staging + offset, self.warps.dtype, self.piece_lanes)

    @device_function
    def start_columns(self) -> Any:
        pass

    @device_function
    def add(self, total: Any, term: Any) -> Any:
        pass

    @device_function
    def finish_columns(self, total: Any, left: Index, scratch: Index) -> None:
        pass

    @device_function
    def finish_tile(self, work: Work, scratch: Index) -> None:
        pass


class ReducingWriter(TileWriter):
    """Also combines the epilogue's terms down each column, in a fixed order and with no atomics."""

    monoid: Sums
    narrow: Sums  # the same over a single chunk of columns
    partials: Pointer  # [row tiles, parts, columns]

    @property
    def part_bytes(self) -> int:
        return self.warps.tile_n * self.itemsize

    @property
    def warp_bytes(self) -> int:
        return self.monoid.parts * self.part_bytes

    @property
    def size(self) -> int:
        return self.staging_bytes + self.warps.warps_m * self.warp_bytes

    @property
    def runs(self) -> int:
        return self.warps.tile_n // self.monoid.lanes

    @property
    def shuffles(self) -> int:
        return (32 // self.lanes_per_row).bit_length() - 1

    @device_function
    def start_columns(self) -> State:
        return self.monoid.neutral()

    @device_function
    def add(self, total: State, term: State) -> State:
        return self.monoid.merge(total, term)

    @device_function
    def finish_columns(self, total: State, left: Index, scratch: Index) -> None:
        for level in static_range(self.shuffles):
            total = self.monoid.merge(total, shuffle_xor(total, self.lanes_per_row << level))
        row, column = self.position(0)
        strip = thread_index() // 32 % self.warps.warps_m
        first = scratch + self.staging_bytes + strip * self.warp_bytes
        run = (left + column) // self.monoid.lanes
        self.monoid.store_shared(first + run * CHUNK, self.runs * CHUNK, total, row == 0)

    @device_function
    def finish_tile(self, work: Work, scratch: Index) -> None:
        monoid, columns = self.narrow, self.destination.columns
        barrier(_WRITERS_BARRIER, self.warps.threads)
        for slot in range(thread_index(), self.warps.tile_n // monoid.lanes, self.warps.threads):
            first = scratch + self.staging_bytes + slot * CHUNK
            total = monoid.load_shared(first, self.part_bytes)
            for strip in static_range(1, self.warps.warps_m):
                other = monoid.load_shared(first + strip * self.warp_bytes, self.part_bytes)
                total = monoid.merge(total, other)
            run, chunk = slot % self.runs, slot // self.runs
            column = work.column + run * self.monoid.lanes + chunk * monoid.lanes
            partial = self.partials + (work.row_tile * monoid.parts * columns + column)
            monoid.store(partial, columns, total, column < columns)
        # A persistent block goes on to another tile, and writes here again.
        barrier(_WRITERS_BARRIER, self.warps.threads)
