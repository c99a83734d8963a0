"""The scheduler's native loops, for Numba to compile: what the caller and each worker run."""

from typing import Any

from numba import types

from nbops.llvm.cpu import reader
from nbops.runtime.cpu import atomics, cpu_jit
from nbops.runtime.cpu.atomics import atomic_load, exchange, fetch_add, wait_for, words_at
from nbops.runtime.cpu.job_queue import (
    BUSY,
    DATA,
    DEPARTED,
    DISMISSED,
    FAILED,
    FINISHED,
    FIRST_LOOP,
    LINE_WORDS,
    LOOPS,
    QUEUE,
    RUN,
    SCRATCH_BYTES,
    SHARED_SCRATCH,
    STATE,
    THREADS,
    VACANCIES,
    ParallelLoop,
)

_LINGER_MICROSECONDS = 1000  # longer than the Python between the kernels of a layer
_STAY_MICROSECONDS = 250_000  # then other callers get their turn, and an exit is not held up
_LOOP_WORDS = len(ParallelLoop._fields)

_loop_at = reader(types.NamedUniTuple(types.int64, _LOOP_WORDS, ParallelLoop))


@cpu_jit.jit
def _work(run: Any, thread: int, scratch: int) -> None:
    """Claim and run tasks, loop by loop.

    A thread starts on its own range, so it tends to meet the data that it wrote, and then steals
    from the others'. It waits for tasks and never for threads, so any may turn up, however late.
    """
    queue = words_at(run[QUEUE])
    if run[SHARED_SCRATCH]:
        scratch = run[SHARED_SCRATCH] + thread * queue[SCRATCH_BYTES]
    for index in range(queue[LOOPS]):
        loop = _loop_at(run[QUEUE] + 8 * (FIRST_LOOP + index * _LOOP_WORDS))
        table, ranges = words_at(run[DATA]) + loop.table, 1 if loop.in_order else run[THREADS]
        done = LINE_WORDS * (1 + index * (run[THREADS] + 1))
        for turn in range(ranges):
            own = (thread + turn) % ranges
            claimed = done + LINE_WORDS * (own + 1)
            begin, end = -(-loop.tasks * own // ranges), -(-loop.tasks * (own + 1) // ranges)
            while begin + atomic_load(run, claimed) < end:
                first = begin + fetch_add(run, claimed, loop.grain)
                last = min(first + loop.grain, end)
                if first < last:
                    if not atomics.call_at(loop.kernel, table, first, last, scratch):
                        exchange(run, FAILED, 1)
                    fetch_add(run, done, last - first)
        if index < queue[LOOPS] - 1:  # after the last, the caller waits for the workers themselves
            wait_for(run, done, loop.tasks)


def caller(mailbox: Any, queue: int, data: int, threads: int, address: int, shared: int) -> None:
    """Set up a run at ``address``, offer it to the workers, work, and wait for those that joined.

    The caller's own scratch memory follows the run's counters. Alone, it needs no mailbox.
    """
    run, lines = words_at(address), 1 + words_at(queue)[LOOPS] * (threads + 1)
    run[QUEUE], run[DATA], run[THREADS] = queue, data, threads
    run[SHARED_SCRATCH], run[FAILED] = shared, 0
    for line in range(1, lines):
        run[line * LINE_WORDS] = 0
    if threads > 1:
        mailbox[RUN], mailbox[FINISHED] = address, 0
        exchange(mailbox, VACANCIES, threads - 1)
    _work(run, 0, address + 8 * LINE_WORDS * lines)
    if threads > 1:
        joined = threads - 1 - max(exchange(mailbox, VACANCIES, 0), 0)
        wait_for(mailbox, FINISHED, joined)
    if run[FAILED]:
        raise RuntimeError


def worker(mailbox: Any, scratch: int) -> None:
    """Poll the mailbox and join each run, until the team is idle for a while or dismissed."""
    arrived = last_busy = atomics.microseconds()
    while True:
        thread = fetch_add(mailbox, VACANCIES, -1) if atomic_load(mailbox, VACANCIES) > 0 else 0
        if thread > 0:  # the caller now waits for this thread, so the run's memory stays
            _work(words_at(mailbox[RUN]), thread, scratch)
            fetch_add(mailbox, FINISHED, 1)
        now, state = atomics.microseconds(), atomic_load(mailbox, STATE)
        if state == BUSY or thread > 0:
            last_busy = now
        is_due = now - last_busy > _LINGER_MICROSECONDS or now - arrived > _STAY_MICROSECONDS
        if state != BUSY and (is_due or state == DISMISSED):
            fetch_add(mailbox, DEPARTED, 1)
            if atomic_load(mailbox, STATE) != BUSY:
                return
            fetch_add(mailbox, DEPARTED, -1)  # the caller may have counted this thread just before
        atomics.yield_core()
