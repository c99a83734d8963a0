"""The layout of a generated kernel's only argument, a table of 64-bit integers.

It holds the number of tiles; then a ``TiledAxis`` for each coordinate of a tile; then for each
operand a ``BufferRef`` and its stride along each coordinate. Distances are in bytes.
"""

from typing import NamedTuple


class TiledAxis(NamedTuple):
    tiles: int
    size: int
    per_tile: int

    @classmethod
    def cut(cls, size: int, per_tile: int) -> "TiledAxis":
        return cls(-(-size // per_tile), size, per_tile)

    @classmethod
    def whole(cls, size: int) -> "TiledAxis":
        """An axis that is one tile, even if it is empty."""
        return cls(1, size, size)


class BufferRef(NamedTuple):
    buffer: int  # replaced by its address before each launch; negative for a number
    offset: int  # or a number's bits
    row_stride: int
    column_stride: int


def axis_entry(axis: int, field: str) -> int:
    return 1 + axis * len(TiledAxis._fields) + TiledAxis._fields.index(field)


def operand_entry(rank: int, operand: int) -> int:
    return axis_entry(rank, "tiles") + operand * (len(BufferRef._fields) + rank)
