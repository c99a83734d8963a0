"""An operand's swizzled tile in shared memory, which ldmatrix, wgmma and TMA all accept."""

import numpy as np

from nbops.kernels.isa import CHUNK, Index, Struct, device_function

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
        return min(self.columns * self.itemsize, WIDEST_SWIZZLE)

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
