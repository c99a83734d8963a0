"""Loaders: copying an operand's tile from global to shared memory, by cp.async or TMA."""

from nbops.kernels.cuda.device.layouts import Layout
from nbops.kernels.cuda.device.shared_tile import SharedTile
from nbops.kernels.cuda.device.tile_order import Span
from nbops.kernels.cuda.device.transforms import Transform
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Struct,
    Vector,
    cp_async,
    device_function,
    length,
    load_shared,
    load_words,
    mbarrier_expect,
    since_sm80,
    static_range,
    store_shared,
    store_words,
    tabulate,
    thread_index,
    tma_load,
    with_field,
)


class Loader(Struct):
    """Copies by cp.async: a chunk per thread from every few rows, so a warp reads whole lines.

    Nothing is kept from step to step: the compiler hoists what does not depend on ``k``.
    """

    data: tuple[Pointer, ...]
    layout: Layout
    last: Index  # the last row or chunk along M or N
    tile: SharedTile
    threads: int

    @property
    def size(self) -> int:
        """Bytes of shared memory per stage."""
        return len(self.data) * self.tile.size

    @property
    def threads_per_row(self) -> int:
        return self.tile.swizzle // CHUNK

    @property
    def rows_per_pass(self) -> int:
        return self.threads // self.threads_per_row

    @property
    def chunks(self) -> int:
        """Per thread and step."""
        return self.tile.rows // self.rows_per_pass * self.tile.panels

    @device_function
    def select(self, batch: Index) -> "Loader":
        return with_field(self, "layout", self.layout.select(batch))

    @device_function
    def place(self, chunk: Index, span: Span, k: Index) -> tuple[Index, Index, Index, bool]:
        """A chunk's offset in the tile, its row and column, and whether K reaches it."""
        tile, thread = self.tile, thread_index() % self.threads
        row, column = thread // self.threads_per_row, thread % self.threads_per_row * tile.lanes
        down = chunk // tile.panels * self.rows_per_pass
        across = chunk % tile.panels * tile.panel_columns
        offset = tile.offset(row, column) + tile.offset(down, across)
        row, column = row + down, column + across
        # Past the edge along M or N, load the edge again: nobody stores those sums.
        if tile.k_major:
            return offset, min(span.outer + row, self.last), k + column, k + column < span.stop
        return offset, k + row, min(span.outer + column, self.last), k + row < span.stop

    @device_function
    def start(self, stage: Index, span: Span, k: Index, arrival: Index) -> Index:
        """Begin copying the tile at depth ``k``. Returns a bit for each chunk but padding."""
        real = 0
        for chunk in static_range(self.chunks):
            target, row, column, reached = self.place(chunk, span, k)
            offset, exists = self.layout.locate(row, column)
            for i in static_range(length(self.data)):
                copy(
                    stage + i * self.tile.size + target,
                    self.data[i] + offset,
                    reached & exists,
                    self.tile,
                )
            real |= (1 << chunk) if reached & exists else 0
        return real

    @device_function
    def finish(self, stage: Index, span: Span, k: Index, real: Index) -> None:
        """Called once this thread's copies have landed, before any other thread reads them."""
        return


@device_function
def copy(target: Index, source: Pointer, valid: bool, tile: SharedTile) -> None:
    if since_sm80():
        cp_async(target, source, valid)
    else:
        store_words(target, load_words(source, tile.lanes, valid))


class TransformingLoader(Loader):
    """A loader with a fused prologue. Each thread rewrites its own chunks, so needs no barrier.

    Padding is left alone: it is zero after the transform, not before.
    """

    transform: Transform
    last_column: Index

    @device_function
    def read(self, i: Index, address: Index) -> Vector:
        return load_shared(address + i * self.tile.size, self.tile.dtype, self.tile.lanes)

    @device_function
    def finish(self, stage: Index, span: Span, k: Index, real: Index) -> None:
        for chunk in static_range(self.chunks):
            target, _, column, _ = self.place(chunk, span, k)
            channel = self.layout.channel(min(column, self.last_column))
            inputs = tabulate(length(self.data), self.read, stage + target)
            values = self.transform.apply(0, inputs, channel)
            store_shared(stage + target, self.tile.dtype, values, real & (1 << chunk) != 0)


class TmaLoader(Struct):
    """Copies a plain matrix by TMA, from one thread. It fills with zeros past the edges."""

    layout: Layout
    tile: SharedTile
    threads: int
    slot: int  # among the kernel's tensor maps
    batched: Index  # 0 if all batch entries share one matrix
    batch: Index = 0

    chunks = 0

    @property
    def size(self) -> int:
        return self.tile.size

    @device_function
    def select(self, batch: Index) -> "TmaLoader":
        return with_field(self, "batch", batch * self.batched)

    @device_function
    def start(self, stage: Index, span: Span, k: Index, arrival: Index) -> Index:
        tile = self.tile
        row, column = (span.outer, k) if tile.k_major else (k, span.outer)
        if thread_index() % self.threads == 0:
            mbarrier_expect(arrival, tile.size)
            for panel in static_range(tile.panels):
                corner = column + panel * tile.panel_columns, row, self.batch
                tma_load(stage + panel * tile.panel_bytes, self.slot, corner, arrival)
        return 0

    @device_function
    def finish(self, stage: Index, span: Span, k: Index, real: Index) -> None:
        return
