"""Loaders: copying an operand's tile from global to shared memory, by cp.async or TMA."""

from nbops.kernels.cuda.device.layouts import Layout
from nbops.kernels.cuda.device.prologues import Prologue
from nbops.kernels.cuda.device.shared_tile import SharedTile, TileChunks
from nbops.kernels.cuda.device.tile_order import Span
from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    block_index,
    cp_async,
    device_function,
    length,
    load_words,
    mbarrier_expect,
    since_sm80,
    static_range,
    store_words,
    tma_load,
    with_field,
)

WARPGROUP = 128


class Loader(Struct):
    """Fills one operand's part of a stage: a tile for each array that its prologue combines."""

    tile: SharedTile
    layout: Layout
    prologue: Prologue

    chunks = 0  # that a thread copies in a step

    @property
    def size(self) -> int:
        """Bytes of shared memory per stage."""
        return self.prologue.inputs * self.tile.size

    @device_function
    def select(self, batch: Index) -> "Loader":
        return with_field(self, "layout", self.layout.select(batch))

    @device_function
    def start(self, stage: Index, span: Span, k: Index, arrival: Index, drives_tma: bool) -> Index:
        """Begin copying the tile at depth ``k``. TMA reports to the mbarrier ``arrival``.

        Returns a bit for each of this thread's chunks that is not padding.
        """
        raise NotImplementedError


class ChunkLoader(Loader):
    """Copies by cp.async. The compiler hoists the part of each address that is not of ``k``."""

    data: tuple[Pointer, ...]
    share: TileChunks

    @property
    def chunks(self) -> int:  # type: ignore[override]
        return self.share.count

    @device_function
    def start(self, stage: Index, span: Span, k: Index, arrival: Index, drives_tma: bool) -> Index:
        real = 0
        for chunk in static_range(self.chunks):
            target, row, column, reached = self.share.place(chunk, span, k)
            offset, exists = self.layout.locate(row, column)
            valid = reached & exists
            for i in static_range(length(self.data)):
                place, source = stage + i * self.tile.size + target, self.data[i] + offset
                if since_sm80():
                    cp_async(place, source, valid, self.layout.chunk_bytes(column))
                else:
                    store_words(place, load_words(source, self.tile.lanes, valid))
            real |= (1 << chunk) if valid else 0
        return real


class TmaLoader(Loader):
    """Copies by TMA, from one thread. It fills with zeros past the edges, and in the padding.

    The blocks of a ``cluster`` need the same tile, so each fetches some of its rows for them all.
    """

    slots: tuple[int, ...]  # among the kernel's tensor maps
    cluster: int

    @device_function
    def start(self, stage: Index, span: Span, k: Index, arrival: Index, drives_tma: bool) -> Index:
        tile = self.tile
        row, column = (span.outer, k) if tile.k_major else (k, span.outer)
        down = block_index() % self.cluster * (tile.rows // self.cluster)
        if drives_tma:
            mbarrier_expect(arrival, self.size)
            for panel in static_range(tile.panels):
                box = self.layout.box(row + down, column + panel * tile.panel_columns)
                target = stage + panel * tile.panel_bytes + down * tile.swizzle
                tma_load(target, self.slots, tile.size, box, arrival, self.cluster)
        return 0
