"""The grid, clusters and blocks of a launch, and a thread's coordinates in them.

The blocks of a cluster share memory and barriers, so they run side by side as one wide block.
Elsewhere in the emulator a "block" is such a row of threads, and its parts are "ranks".
"""

import math

import numpy as np

from nbops.emulator.lanes import IN_BLOCK, THREAD_BITS, WARP

Dim3 = tuple[int, int, int]

RANK_SHIFT = 24  # a shared address holds its block's rank from this bit on, as on the hardware


class Geometry:
    def __init__(self, grid: Dim3, block: Dim3, shared_bytes: int, ranks: int = 1) -> None:
        self.grid, self.block = grid, block
        self.shared_bytes = shared_bytes  # dynamic
        self.ranks = ranks  # blocks in a cluster, which lie along x
        self.blocks, self.threads = math.prod(grid) // ranks, math.prod(block)
        self.rank_width = -(-self.threads // WARP) * WARP
        self.width = ranks * self.rank_width
        self.warps = self.width // WARP
        self.rank, self.thread = np.divmod(np.arange(self.width)[None], self.rank_width)

    def describe_thread(self, first_block: int, thread_id: int) -> str:
        rank, thread = divmod(thread_id & IN_BLOCK, self.rank_width)
        block = (first_block + (thread_id >> THREAD_BITS)) * self.ranks + rank
        return (
            f"thread {_coordinates(thread, self.block)} of block {_coordinates(block, self.grid)}"
        )


def _coordinates(number: int, shape: Dim3) -> str:
    if shape[1:] == (1, 1):
        return str(number)
    x, y, z = number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])
    return f"({x}, {y})" if shape[2] == 1 else f"({x}, {y}, {z})"
