"""Pool threads that wait in native code for one caller's kernels, so none needs the GIL to start.

Waking a thread and hearing back from it costs over 100 µs, a tenth of a 512 x 512 product. So a
helper watches its crew's board for a moment after each kernel, and only then goes back to sleep.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from concurrent.futures import Executor

import numpy as np

from nbops.runtime.cpu import cpu_jit
from nbops.runtime.cpu.host_memory import CACHE_LINE, address

LINGER_MICROSECONDS = 1000  # longer than the Python between the kernels of a layer
STAY_MICROSECONDS = 250_000  # then other callers get their turn, and an exit is not held up

# The words of a board.
KERNEL, ARGUMENT = 0, 1
SEATS = 2  # how many more helpers may join the running kernel
FINISHED = 3  # how many of those that joined are done
FAILED = 4
STATE = 5
DEPARTED = 6  # how many helpers have stopped watching

IDLE, BUSY, DISMISSED = range(3)  # no helper leaves a busy crew

_this_thread = threading.local()


class Crew:
    """For use by one thread."""

    def __init__(self, pool: Executor, helpers: int, scratch_bytes: int) -> None:
        self.helpers = helpers
        self.scratch_bytes = scratch_bytes  # on each thread
        self._pool = pool
        self._board = (ctypes.c_int64 * (DEPARTED + 1))()
        self._summoned = 0

    def run(self, kernel: cpu_jit.NativeFunction, argument: int, own_scratch: int) -> None:
        board, lead, assist = self._board, _loop("lead", 4), _loop("assist", 1)
        try:
            board[STATE] = BUSY  # first, so that none leaves between being counted and being needed
            while self._summoned - board[DEPARTED] < self.helpers:
                try:
                    self._pool.submit(lambda: assist(board, scratch(self.scratch_bytes)))
                except RuntimeError:  # at exit no thread starts; work alone
                    break
                self._summoned += 1
            lead(board, kernel.address, argument, self.helpers, own_scratch)
        finally:
            board[STATE] = IDLE

    def dismiss(self) -> None:
        """Give the threads back to the pool, for good."""
        self._board[STATE] = DISMISSED


def scratch(size: int) -> int:
    """The address of this thread's scratch memory, kept so that its pages fault only once."""
    if getattr(_this_thread, "size", -1) < size:
        _this_thread.memory = memory = np.zeros(size + CACHE_LINE, np.uint8)
        _this_thread.address = address(memory) + -address(memory) % CACHE_LINE
        _this_thread.size = size
    return _this_thread.address


@functools.cache
def _loop(name: str, numbers: int) -> cpu_jit.NativeFunction:
    def define() -> Callable[..., None]:
        from nbops.runtime.cpu import crew_loops

        return getattr(crew_loops, name)

    return cpu_jit.load(["crew", name], ["int64*"] + ["int64"] * numbers, define)
