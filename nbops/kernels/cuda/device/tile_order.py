"""Tile scheduling: which tile of the result, and which split of K, each unit of work covers."""

from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.isa import Index, Struct, device_function


class Span(Struct):
    """What one operand's loader covers: from ``outer`` along M or N, and up to ``stop`` along K."""

    outer: Index
    stop: Index


class Work(Struct):
    batch: Index
    split: Index
    row_tile: Index  # counted across batch entries
    row: Index
    column: Index
    start: Index
    stop: Index


class TileOrder(Struct):
    """Visits tiles down a band of rows, then across, so that concurrent blocks share L2."""

    tile_m: int
    tile_n: int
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
        rest, tile = self.tiles.divide(unit)
        batch, split = self.splits.divide(rest)
        band, position = self.band.divide(tile)
        top = band * self.band_height
        height = min(self.band_height, self.tiles_m - top)
        row_tile, column_tile = top + position % height, position // height
        start = split * self.split_depth
        return Work(
            batch,
            split,
            batch * self.tiles_m + row_tile,
            row_tile * self.tile_m,
            column_tile * self.tile_n,
            start,
            start + min(self.split_depth, self.depth - start),
        )
