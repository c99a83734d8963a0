"""The kinds of tile: their Numba types, and where their elements lie."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from nbops.dtypes import BOOL, FLOAT32
from nbops.errors import TileError
from nbops.isa.words import Index, Word
from nbops.kernels.cuda.device.multipliers import WarpTiling
from nbops.kernels.cuda.device.shared_tile import SharedTile
from nbops.kernels.isa import thread_index
from nbops.kernels.isa.structs import Record
from nbops.llvm.instructions import Builder
from nbops.llvm.primitives import LlvmType
from nbops.llvm.scalars import BIT, SINGLE, WORD
from nbops.user_kernels.languages.tiled_launch import TARGET

Shape = tuple[int, int]
Grid = list[list[ir.Value]]  # what one thread holds, by row and then by column

SIDE = 16  # of the smallest tile
_MOST_HELD = 256  # registers for one tile: more than a thread has


def warps_of_block(oldest: int = 80) -> int:
    """How many warps hold the tiles: a power of two. Any further threads are free to load."""
    target = TARGET.get()
    if target is None:
        raise TileError("a kernel with tiles must be launched through nbops.kernel")
    capability = int(target.arch.removeprefix("sm_"))
    if capability < oldest or (oldest == 90 and capability != 90):
        needed = "sm_90" if oldest == 90 else f"sm_{oldest} or later"
        raise TileError(f"this needs {needed}; with no GPU, say device='emulator:sm_90'")
    threads = target.block[0]
    if threads < 32 or math.prod(target.block) != threads:
        raise TileError(f"tiles need a 1-D block of 32 threads or more, got {target.block}")
    target.has_tiles = True
    return 1 << (threads // 32).bit_length() - 1


def own_thread(builder: Builder, warps: int) -> Index:
    return Word(builder, thread_index(builder)) % (32 * warps)


def constant_shape(given: Any, ranks: tuple[int, ...] = (2,)) -> tuple[int, ...]:
    if not (isinstance(given, tuple) and len(given) in ranks):
        raise TileError(f"a tile's shape is a tuple of {' or '.join(map(str, ranks))} sizes")
    if not all(type(size) is int and size > 0 for size in given):
        raise TileError(
            "a tile's sizes must be positive constants: numbers, globals or closure variables, "
            "with any arithmetic done outside the kernel"
        )
    return given


class SharedType(LlvmType):
    """A tile in shared memory, or a ring of them. Its value is the address."""

    def __init__(
        self, stored: Shape, element: np.dtype, warps: int, stages: int = 0, flipped: bool = False
    ) -> None:
        self.stored, self.element, self.warps = stored, element, warps
        self.stages, self.flipped = stages, flipped
        self.shape = stored[::-1] if flipped else stored
        kind = (
            f"ring of {stages} shared tiles" if stages else "transposed " * flipped + "shared tile"
        )
        super().__init__(f"{kind} {element}{list(self.shape)} of {warps} warps", WORD)

    @property
    def layout(self) -> SharedTile:
        """As operand A, whose K runs along the rows."""
        return SharedTile(*self.shape, not self.flipped, self.element)

    @property
    def right_layout(self) -> SharedTile:
        """As operand B, whose K runs down the columns."""
        return SharedTile(self.shape[1], self.shape[0], self.flipped, self.element)


class RegisterType(LlvmType):
    """A tile that the block's threads hold as the tensor cores do. See ``WarpTiling``.

    One of a single row or column is held by every thread that has a place in that column or row.
    Neighbouring 16-bit elements share a word.
    """

    def __init__(self, shape: Shape, element: np.dtype, warps: int) -> None:
        rows, columns = self.shape = shape
        self.element, self.warps = element, warps
        if (rows > 1 and rows % (SIDE * warps)) or (columns > 1 and columns % SIDE):
            raise TileError(
                f"a register tile of {warps} warps has 1 row or a multiple of {SIDE * warps}, and "
                f"1 column or a multiple of {SIDE}; got {shape}"
            )
        self.tiling = WarpTiling(rows, columns, warps, 1, FLOAT32)
        self.is_packed = element.itemsize == 2
        self.height = max(2 * self.tiling.strips, 1)
        self.width = max(self.tiling.blocks_across * (1 if self.is_packed else 2), 1)
        if self.height * self.width > _MOST_HELD:
            raise TileError(f"a tile of {shape} does not fit the registers of {warps} warps")
        held = {FLOAT32: SINGLE, BOOL: BIT}.get(element, WORD)
        name = f"register tile {element}{list(shape)} of {warps} warps"
        super().__init__(name, Record([held] * (self.height * self.width)))

    def first(self, builder: Builder) -> tuple[Index, Index]:
        """The row and the column of this thread's first element."""
        thread = own_thread(builder, self.warps)
        return self.tiling.corner(thread // 32)[0] + thread % 32 // 4, thread % 4 * 2

    def down(self, slot: int) -> int:
        """How far below its first row a thread's row of that number is."""
        return slot // 2 * self.tiling.strip_pitch + slot % 2 * 8

    def across(self, slot: int) -> int:
        return slot // 2 * 8 + slot % 2


class Shared(NamedTuple):
    kind: SharedType
    address: Index


@dataclass(frozen=True)
class Held:
    """A register tile."""

    kind: RegisterType
    grid: Grid

    def fragment(self, strip: int, k: int) -> list[ir.Value]:
        """The four words of 16 rows by 16 columns of 16-bit elements, in mma's order."""
        return [self.grid[2 * strip + i % 2][k // 8 + i // 2] for i in range(4)]


def described(operand: Any) -> str:
    return f"a {operand.kind}" if hasattr(operand, "kind") else "a number or a tuple"


def one_shared(given: Any, name: str) -> Shared:
    if not isinstance(given, Shared) or given.kind.stages:
        raise TileError(f"{name} must be one shared tile, got {described(given)}")
    return given


def as_stored(given: Any, name: str) -> Shared:
    if one_shared(given, name).kind.flipped:
        raise TileError(f"{name} cannot be a transposed tile")
    return given
