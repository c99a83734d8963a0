"""Tile scheduling: which tile of the result, and which split of K, each unit of work covers."""

from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.isa import Index, Struct, device_function


class Span(Struct):
    """What one operand's loader covers: from ``outer`` along M or N, and up to ``stop`` along K."""

    outer: Index
    stop: Index
    leads: bool  # whether this is the first of the tiles that load the same elements


class Work(Struct):
    batch: Index
    split: Index
    row_tile: Index  # counted across batch entries
    row: Index
    column: Index
    start: Index
    stop: Index


class TileOrder(Struct):
    """Visits tiles down a band of rows, then across, so that concurrent blocks share L2.

    The blocks of a cluster take tiles one above the other, and count here as one taller tile.
    """

    tile_m: int
    tile_n: int
    cluster: int
    tiles_m: Index
    band_height: Index
    band: Divisor  # tiles in a full band
    tiles: Divisor
    splits: Divisor
    split_depth: Index
    depth: Index
    count: Index  # of units of work

    @device_function
    def work(self, unit: Index) -> Work:
        rest, tile = self.tiles.divide(unit // self.cluster)
        batch, split = self.splits.divide(rest)
        band, position = self.band.divide(tile)
        top = band * self.band_height
        height = min(self.band_height, self.tiles_m - top)
        row_tile, column_tile = top + position % height, position // height
        row_tile = row_tile * self.cluster + unit % self.cluster
        start = split * self.split_depth
        return Work(
            batch,
            split,
            batch * self.tiles_m * self.cluster + row_tile,
            row_tile * self.tile_m,
            column_tile * self.tile_n,
            start,
            start + min(self.split_depth, self.depth - start),
        )
