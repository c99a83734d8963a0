"""A caching allocator for host arrays, so that a training step takes no page faults.

Every view of an array refers to the array that owns the memory. So when the pool alone refers to a
block, no earlier result lies in it.
"""

import ctypes
import math
import os
import sys
import threading

import numpy as np

from nbops.llvm.host import CACHE_LINE

_word_at = ctypes.c_size_t.from_address

_UNMAPPED_WHEN_FREED = 1 << 24  # bytes: glibc's malloc keeps no two such blocks
_SMALLEST = 1 << 15  # bytes; malloc keeps smaller blocks mapped anyway
_MOST_BYTES = 1 << 30  # tracked, whether in use or not; the longest unused sizes are dropped first
_MOST_NEW_BYTES = 1 << 28
_MOST_OF_A_SIZE = 64
_PAGE = 4096
_SKEW = 5 * CACHE_LINE  # arrays at equal offsets in their pages would compete for cache sets


def _references(blocks: list[np.ndarray], position: int) -> int:
    return sys.getrefcount(blocks[position])


_UNUSED = _references([np.empty(0)], 0)


class _BlockPool:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.blocks: dict[int, list[np.ndarray]] = {}  # by size, with the latest used last
        self.bytes = 0
        self.new_bytes = 0  # allocated since a block was last used again

    def take(self, size: int) -> tuple[np.ndarray, int]:
        """Return a free block, and its position among those of its size."""
        with self.lock:
            blocks = self.blocks[size] = self.blocks.pop(size, [])
            for position in range(len(blocks)):
                if _references(blocks, position) == _UNUSED:
                    self.new_bytes = 0
                    return blocks[position], position
            self.note_new(size)
            block = np.empty(size, np.uint8)
            if len(blocks) == _MOST_OF_A_SIZE:
                self.bytes -= blocks.pop(0).size
            blocks.append(block)
            self.bytes += size
            while self.bytes > _MOST_BYTES:
                self.bytes -= sum(map(len, self.blocks.pop(next(iter(self.blocks)))))
            return block, len(blocks) - 1

    def note_new(self, size: int) -> None:
        """Count an allocation. After many with no reuse, free blocks only add to the peak."""
        self.new_bytes += size
        if self.new_bytes > _MOST_NEW_BYTES:
            self.release()

    def release(self) -> None:
        with self.lock:
            self.new_bytes = 0
            for blocks in self.blocks.values():
                for position in reversed(range(len(blocks))):
                    if _references(blocks, position) == _UNUSED:
                        self.bytes -= blocks.pop(position).size


_pool = _BlockPool()


def address(array: np.ndarray) -> int:
    """``array.ctypes.data``, read from the array's C structure in a fraction of the time."""
    return _word_at(id(array) + object.__basicsize__).value


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like ``numpy.empty``, but on a cache line, so that no vector straddles two.

    Only what malloc would not keep is pooled. It can pass memory from one size to another, which
    holds a ResNet-50 step's peak a sixth lower.
    """
    size = math.prod(shape) * dtype.itemsize
    if size >= _UNMAPPED_WHEN_FREED:
        return pooled(shape, dtype)
    _pool.note_new(size)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address(memory) % CACHE_LINE)


def pooled(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Like ``numpy.empty``, for a size that comes again. A large array starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST:
        return np.empty(shape, dtype)
    step = 1 << (size.bit_length() - 4)  # sizes within an eighth of each other share blocks
    block, position = _pool.take(-(-size // step) * step + _PAGE)
    return np.ndarray(shape, dtype, block, (position * _SKEW - address(block)) % _PAGE)


def release() -> None:
    """Free the cached blocks that no array uses."""
    _pool.release()


def skewed(offset: int) -> int:
    """Align and pad an offset, so that the buffers in one array use different cache sets."""
    return -(-offset // CACHE_LINE) * CACHE_LINE + _SKEW


def _start_afresh() -> None:
    global _pool
    _pool = _BlockPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
