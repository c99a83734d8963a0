"""The scheduler of native CPU kernels: it runs a queue of parallel loops on the thread pool.

Waking a thread and hearing back from it costs over 100 µs, a tenth of a 512 x 512 product. So each
calling thread has a team of workers, which poll in native code for a moment after each run. They
need no GIL to join the next. Their code is in ``worker_loops``.
"""

import array
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbops.llvm.host import CACHE_LINE
from nbops.runtime.cpu import cpu_jit, openmp, threads
from nbops.runtime.cpu.host_memory import address
from nbops.runtime.cpu.job_queue import BUSY, DEPARTED, DISMISSED, IDLE, STATE, ParallelLoop

_this_thread = threading.local()


class JobQueue:
    """Parallel loops to run one after another, any number of times and from any threads.

    Each thread's kernels get ``scratch_bytes`` of memory. Keep the kernels alive meanwhile.
    """

    def __init__(self, loops: Sequence[ParallelLoop], scratch_bytes: int) -> None:
        self._words = array.array("q", itertools.chain((len(loops), scratch_bytes), *loops))
        self._address, self._loops = self._words.buffer_info()[0], len(loops)
        self._scratch_bytes, self._caller = scratch_bytes, _native("caller", 5)

    def run(self, data: int, most_threads: int, shared_scratch: int = 0) -> None:
        """Run every task on the tables at the address ``data``. The caller is one of the threads.

        ``shared_scratch`` is the address of scratch memory for all, in place of each thread's own.
        """
        own_bytes = 0 if shared_scratch else self._scratch_bytes
        team = _team(most_threads - 1, own_bytes) if most_threads > 1 else None
        count = 1 if team is None else team.size + 1
        run = scratch(CACHE_LINE * (1 + self._loops * (count + 1)) + own_bytes)
        if team is None:
            self._caller(None, self._address, data, 1, run, shared_scratch)
        else:
            team.run(self._caller, self._address, data, count, run, shared_scratch)


class WorkerTeam:
    """The workers that one calling thread has borrowed from the pool."""

    def __init__(self, pool: threads.ThreadPool, size: int, scratch_bytes: int) -> None:
        self.size, self.scratch_bytes = size, scratch_bytes
        self._pool = pool
        self._mailbox = (ctypes.c_int64 * (DEPARTED + 1))()
        self._submitted = 0

    def run(self, caller: cpu_jit.NativeFunction, *arguments: int) -> None:
        mailbox, worker = self._mailbox, _native("worker", 1)
        try:
            mailbox[STATE] = BUSY  # first, so that none leaves between being counted and needed
            while self._submitted - mailbox[DEPARTED] < self.size:
                if not self._pool.submit(lambda: worker(mailbox, scratch(self.scratch_bytes))):
                    break
                self._submitted += 1
            caller(mailbox, *arguments)
        finally:
            mailbox[STATE] = IDLE

    def dismiss(self) -> None:
        """Give the workers back to the pool, for good."""
        self._mailbox[STATE] = DISMISSED


class BorrowedTeam(NamedTuple):
    """Another library's threads, which join each run and then go back to it."""

    lender: openmp.OpenMp
    size: int
    scratch_bytes: int

    def run(self, caller: cpu_jit.NativeFunction, *arguments: int) -> None:
        mailbox, worker = (ctypes.c_int64 * (DEPARTED + 1))(), _native("worker", 1)
        mailbox[STATE] = BUSY
        memory = [scratch(self.scratch_bytes, f"worker {number}") for number in range(self.size)]
        with self.lender.helping(lambda number: worker(mailbox, memory[number]), self.size):
            try:
                caller(mailbox, *arguments)
            finally:
                mailbox[STATE] = DISMISSED


def scratch(size: int, user: str = "own") -> int:
    """Return the address of this thread's scratch memory, which is kept to spare page faults."""
    kept = _this_thread.__dict__
    if user not in kept or kept[user][1] < size:
        memory = np.zeros(size + CACHE_LINE, np.uint8)
        kept[user] = address(memory) + -address(memory) % CACHE_LINE, size, memory
    return kept[user][0]


def release_scratch() -> None:
    _this_thread.__dict__.clear()


def _team(workers: int, scratch_bytes: int) -> WorkerTeam | BorrowedTeam | None:
    """This thread's team, or None inside ``threads.run``, which has the cores busy already."""
    pool = threads.pool
    if pool.this_thread.is_working:
        return None
    if lender := openmp.borrowed(workers + 1):
        return BorrowedTeam(lender, workers, scratch_bytes)
    size, team = min(workers, pool.size), pool.this_thread.team
    if team is None or team.size != size or team.scratch_bytes < scratch_bytes:
        pool.dismiss_team()
        team = pool.this_thread.team = WorkerTeam(pool, size, scratch_bytes)
    return team


@functools.cache
def _native(name: str, numbers: int) -> cpu_jit.NativeFunction:
    def define() -> Callable[..., None]:
        from nbops.runtime.cpu import worker_loops

        return getattr(worker_loops, name)

    return cpu_jit.load(["scheduler", name], ["int64*"] + ["int64"] * numbers, define)
