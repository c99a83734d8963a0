"""Masks of active threads, and the arrays that hold a value for each thread.

Everything that is per thread is an array that broadcasts to (blocks, threads of a block). A value
that is the same in every block has one row, and one that is the same in a whole block has one
column, so loop counters and shared-memory addresses are computed once for all blocks.
"""

from functools import cached_property, lru_cache

import numpy as np

from nbops.emulator.ptx.types import Array

WARP = 32
# A thread's id is its block's number shifted by this, plus its number in the block.
THREAD_BITS = 12
IN_BLOCK = (1 << THREAD_BITS) - 1
_LARGEST_REMEMBERED = 1024  # threads in a batch


def pack(parts: list[Array]) -> Array:
    """Put registers side by side along a new last axis."""
    shape = np.broadcast_shapes(*{part.shape for part in parts})
    packed = np.empty((*shape, len(parts)), parts[0].dtype)
    for position, part in enumerate(parts):
        packed[..., position] = part
    return packed


def spread(value: Array, shape: tuple[int, ...]) -> Array:
    """``np.broadcast_to`` as a copy, which is quicker for the small arrays met here."""
    if value.shape == shape:
        return value
    result = np.empty(shape, value.dtype)
    result[...] = value
    return result


def largest(values: Array) -> int:
    """``int(values.max())``, in a fifth of its time on a small array."""
    return values.item() if values.size == 1 else values.item(values.argmax())


def smallest(values: Array) -> int:
    return values.item() if values.size == 1 else values.item(values.argmin())


def one_row_if_equal(value: Array) -> Array:
    """Drop the block axis of a value that is the same in every block."""
    if len(value) > 1 and not np.count_nonzero(value != value[0]):
        return value[:1]
    return value


def warps_of(mask: Array) -> Array:
    """Which warps have a thread in the mask."""
    return np.asarray(mask.reshape(len(mask), -1, WARP).any(axis=2))


class Lanes:
    """An immutable set of a batch's threads. `mask` has one row or a row for each block."""

    def __init__(self, mask: Array, blocks: int) -> None:
        self.mask = mask
        self.blocks = blocks
        self.width = mask.shape[1]
        self._count = int(np.count_nonzero(mask))
        self.full = self._count == mask.size
        self._positions: dict[int, Array] = {}
        self._ids: dict[int, Array] = {}

    def where(self, condition: Array) -> "Lanes | None":
        """The threads for which the condition holds: this very object if all, None if none."""
        if condition.size == 1:
            return self if condition.item() else None
        mask = self.mask & condition
        count = np.count_nonzero(mask)
        if count == 0:
            return None
        if count * len(self.mask) == self._count * len(mask):
            return self
        return self._like(mask)

    def without(self, ids: Array) -> "Lanes | None":
        kept = np.ones((self.blocks, self.width), bool)
        kept[ids >> THREAD_BITS, ids & IN_BLOCK] = False
        return self.where(kept)

    def union(self, other: "Lanes") -> "Lanes":
        return self._like(self.mask | other.mask)

    def _like(self, mask: Array) -> "Lanes":
        """A loop on few threads splits them the same few ways, so such sets are made once."""
        if self.blocks * self.width <= _LARGEST_REMEMBERED:
            return _remembered(mask.tobytes(), self.width, self.blocks)
        return Lanes(one_row_if_equal(mask), self.blocks)

    @cached_property
    def key(self) -> bytes:
        return b"" if self.full else self.mask.tobytes()

    @cached_property
    def warps(self) -> Array:
        return warps_of(self.mask)

    @cached_property
    def warp_count(self) -> int:
        return int(np.count_nonzero(self.warps)) * (self.blocks // len(self.mask))

    @cached_property
    def whole_warps(self) -> bool:
        return self.full or self._count == WARP * np.count_nonzero(self.warps)

    def positions(self, rows: int) -> Array:
        """The threads' indices in a flattened (rows, width) array."""
        if rows not in self._positions:
            self._positions[rows] = np.flatnonzero(spread(self.mask, (rows, self.width)))
        return self._positions[rows]

    def ids(self, rows: int) -> Array:
        if rows not in self._ids:
            block, thread = np.divmod(self.positions(rows), self.width)
            self._ids[rows] = block << THREAD_BITS | thread
        return self._ids[rows]

    def pick(self, value: Array, rows: int) -> Array:
        """The flat list of these threads' values."""
        if value.size == 1:
            return value.repeat(self._count * rows // len(self.mask))
        value = spread(value, (rows, self.width))
        return value.ravel() if self.full else value.take(self.positions(rows))

    def place(self, values: Array, rows: int) -> Array:
        """Undo `pick`. Other threads get any value. `values` may have a leading block axis."""
        if values.size == 1:
            return values.reshape(1, 1)
        if not self.full:
            placed = np.zeros((*values.shape[:-1], rows * self.width), values.dtype)
            placed[..., self.positions(rows)] = values
            values = placed
        return values.reshape(-1, self.width)


@lru_cache(4096)
def _remembered(mask: bytes, width: int, blocks: int) -> Lanes:
    return Lanes(one_row_if_equal(np.frombuffer(mask, bool).reshape(-1, width)), blocks)


class Stall(Exception):
    """Raised by an instruction that some threads cannot finish yet. It will be run again."""

    def __init__(self, waiting: Array, reason: str, can_time_out: bool = False) -> None:
        self.waiting = waiting
        self.reason = reason
        self.can_time_out = can_time_out
