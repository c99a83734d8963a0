"""The barrier of a cooperative launch, at which all blocks meet."""

import numpy as np

from nbops.emulator.checks.clocks import Clocks
from nbops.emulator.lanes import Lanes, Stall
from nbops.emulator.memory.shared_memory import SharedMemory
from nbops.emulator.ptx.types import Array


class GridBarrier:
    """It waits for no thread that has exited, but some thread of every block must arrive."""

    def __init__(self, alive: Array, clocks: Clocks, shared: SharedMemory) -> None:
        self._alive, self._clocks, self._shared = alive, clocks, shared
        self._arrived = np.zeros(alive.shape, bool)
        self._released = np.zeros(alive.shape, bool)  # and not yet past the instruction

    def sync(self, lanes: Lanes) -> None:
        self._arrived |= lanes.mask & ~self._released
        if (self._arrived | ~self._alive).all() and self._arrived.any(axis=1).all():
            self._released, self._arrived = self._arrived, np.zeros_like(self._arrived)
            self._clocks.sync_grid()
            self._shared.shadow.settle()
        if (lanes.mask & ~self._released).any():
            count = np.count_nonzero(self._arrived)
            raise Stall(self._arrived, f"at the grid's barrier, which only {count} threads reach")
        self._released &= ~lanes.mask
