"""A generated kernel's call: its source, its tiles and its operands, less their addresses."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbops.compiler.codegen.table import BufferRef, TiledAxis, operand_entry
from nbops.compiler.codegen.text import KernelSource
from nbops.compiler.execution.layouts import Sizes, StridedView
from nbops.dtypes import is_float, wide

#: Gives a dense array that lasts until the node that asked for it has run.
Temporary = Callable[[Sizes, np.dtype], StridedView]


class TiledOperand(NamedTuple):
    place: BufferRef
    strides: Sequence[int]  # from tile to tile, along each coordinate

    @classmethod
    def number(cls, value: float, dtype: np.dtype, rank: int) -> "TiledOperand":
        held = np.full((), value, wide(dtype))
        bits = held.view(f"i{held.itemsize}") if is_float(dtype) else held
        return cls(BufferRef(-1, int(bits), 0, 0), (0,) * rank)


class KernelCall(NamedTuple):
    source: KernelSource
    axes: Sequence[TiledAxis]
    operands: Sequence[TiledOperand]
    work: int  # roughly, in vector lanes of arithmetic
    scratch_bytes: int = 0  # for each CPU thread

    @property
    def tiles(self) -> int:
        return math.prod([axis.tiles for axis in self.axes])

    def table(self) -> list[int]:
        entries = [self.tiles]
        for axis in self.axes:
            entries += axis
        for place, strides in self.operands:
            entries += place
            entries += strides
        return entries

    def buffers(self) -> list[tuple[int, int]]:
        """The table's entries that name a buffer, and those buffers."""
        return [
            (operand_entry(len(self.axes), position), place.buffer)
            for position, (place, _) in enumerate(self.operands)
            if place.buffer >= 0
        ]
