"""The grid and block of a launch, and a thread's coordinates in them."""

import math

from nbops.emulator.lanes import IN_BLOCK, THREAD_BITS, WARP

Dim3 = tuple[int, int, int]


class Geometry:
    def __init__(self, grid: Dim3, block: Dim3, shared_bytes: int) -> None:
        self.grid, self.block = grid, block
        self.shared_bytes = shared_bytes  # dynamic
        self.blocks, self.threads = math.prod(grid), math.prod(block)
        self.warps = -(-self.threads // WARP)
        self.width = self.warps * WARP

    def describe_thread(self, first_block: int, thread_id: int) -> str:
        thread = _coordinates(thread_id & IN_BLOCK, self.block)
        block = _coordinates(first_block + (thread_id >> THREAD_BITS), self.grid)
        return f"thread {thread} of block {block}"


def _coordinates(number: int, shape: Dim3) -> str:
    if shape[1:] == (1, 1):
        return str(number)
    x, y, z = number % shape[0], number // shape[0] % shape[1], number // (shape[0] * shape[1])
    return f"({x}, {y})" if shape[2] == 1 else f"({x}, {y}, {z})"
