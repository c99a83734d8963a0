"""An operand's swizzled tile in shared memory, which ldmatrix, wgmma and TMA all accept."""

import math

import numpy as np

from nbops.kernels.cuda.device.tile_order import Span
from nbops.kernels.isa import CHUNK, Index, Struct, device_function, thread_index

WIDEST_SWIZZLE = 128


class SharedTile(Struct):
    """A swizzled tile. Rows run as in global memory, cut into panels at most 128 bytes wide.

    Within a panel, a chunk's position is XORed with its row, so that eight rows of one column fall
    into eight different groups of banks.
    """

    outer: int  # the tile's extent along M for operand A, along N for B
    depth: int
    k_major: bool
    dtype: np.dtype

    @property
    def rows(self) -> int:
        return self.outer if self.k_major else self.depth

    @property
    def columns(self) -> int:
        return self.depth if self.k_major else self.outer

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def lanes(self) -> int:
        """Elements in a chunk."""
        return CHUNK // self.itemsize

    @property
    def swizzle(self) -> int:
        """A panel's width in bytes."""
        return math.gcd(self.columns * self.itemsize, WIDEST_SWIZZLE)

    @property
    def panel_columns(self) -> int:
        return self.swizzle // self.itemsize

    @property
    def panels(self) -> int:
        return self.columns // self.panel_columns

    @property
    def panel_bytes(self) -> int:
        return self.rows * self.swizzle

    @property
    def size(self) -> int:
        return self.panels * self.panel_bytes

    @device_function
    def offset(self, row: Index, column: Index) -> Index:
        linear = row * self.swizzle + column % self.panel_columns * self.itemsize
        swizzled = linear ^ ((linear >> 3) & (self.swizzle - CHUNK))
        return column // self.panel_columns * self.panel_bytes + swizzled

    @device_function
    def at(self, outer: Index, k: Index) -> Index:
        return self.offset(outer, k) if self.k_major else self.offset(k, outer)

    @device_function
    def moved(self, offset: Index, outer: Index, k: Index) -> Index:
        """``offset`` moved by a constant whose bits its own coordinates do not share.

        Only the swizzled bits need an XOR; the rest becomes the instruction's immediate.
        """
        distance = self.at(outer, k)
        swizzled = distance & (self.swizzle - CHUNK)
        return (offset ^ swizzled) + (distance - swizzled)

    @device_function
    def left_origin(self, row: Index, lane: Index) -> Index:
        """What a lane gives ldmatrix for 16 rows of A. mma.sync wants the rows to change first."""
        return self.matrix_row(row + lane // 8 % 2 * 8, lane // 16, lane)

    @device_function
    def right_origin(self, column: Index, lane: Index) -> Index:
        """The same for 16 columns of B, where K changes first."""
        return self.matrix_row(column + lane // 16 * 8, lane // 8 % 2, lane)

    @device_function
    def matrix_row(self, outer: Index, k_half: Index, lane: Index) -> Index:
        """Each lane names one stored row of an 8x8 matrix."""
        row, k = lane % 8, k_half * self.lanes
        return self.at(outer + row, k) if self.k_major else self.at(outer, k + row)

    @device_function
    def descriptor(self, start: Index, outer: Index) -> Index:
        """The lower word of wgmma's: the address, and the distance between panels, in chunks."""
        address = (start + self.at(outer, 0)) & 0x3FFFF
        return (address >> 4) | (self.panel_bytes >> 4 << 16)


class TileChunks(Struct):
    """How threads share a tile: each has a chunk of every few rows, so a warp has whole lines."""

    tile: SharedTile
    threads: int
    last: Index  # the last row or chunk along M or N

    @property
    def threads_per_row(self) -> int:
        return self.tile.swizzle // CHUNK

    @property
    def rows_per_pass(self) -> int:
        return self.threads // self.threads_per_row

    @property
    def count(self) -> int:
        """Per thread."""
        return self.tile.rows // self.rows_per_pass * self.tile.panels

    @device_function
    def position(self, chunk: Index) -> tuple[Index, Index, Index]:
        """A chunk's offset, row and column in the tile."""
        return self.position_for(thread_index() % self.threads, chunk)

    @device_function
    def position_for(self, thread: Index, chunk: Index) -> tuple[Index, Index, Index]:
        tile = self.tile
        row, column = thread // self.threads_per_row, thread % self.threads_per_row * tile.lanes
        down = chunk // tile.panels * self.rows_per_pass
        across = chunk % tile.panels * tile.panel_columns
        outer, k = (down, across) if tile.k_major else (across, down)
        return tile.moved(tile.offset(row, column), outer, k), row + down, column + across

    @device_function
    def place(self, chunk: Index, span: Span, k: Index) -> tuple[Index, Index, Index, bool]:
        """Its offset in the tile, its row and column in the operand, and whether K reaches it."""
        offset, row, column = self.position(chunk)
        # Past the edge along M or N, load the edge again: nobody stores those sums.
        if self.tile.k_major:
            return offset, min(span.outer + row, self.last), k + column, k + column < span.stop
        return offset, k + row, min(span.outer + column, self.last), k + row < span.stop
