"""What each thread does in a run of ``cpu_runner``, for Numba to compile."""

from nbops.compiler.execution.cpu_runner import (
    COUNTERS,
    HEADER,
    KERNELS,
    LINE,
    SCRATCH,
    SCRATCH_BYTES,
    WORKERS,
)
from nbops.runtime.cpu.intrinsics import call_at, fetch_add, peek, wait_for, words_at


def schedule(address: int, seat: int, _: int) -> None:
    """Go through the kernels in order.

    A kernel's tiles are dealt out in equal shares, so a thread tends to meet the data that it
    wrote, and then it helps with the others' shares. It waits for tiles and never for threads, so
    any number of threads may turn up, however late.
    """
    state = words_at(address)
    workers, scratch = state[WORKERS], state[SCRATCH] + seat * state[SCRATCH_BYTES]
    for k in range(state[KERNELS]):
        entry = HEADER + 4 * k
        kernel, table = state[entry], words_at(address + 8 * state[entry + 1])
        tiles, grain = state[entry + 2], state[entry + 3]
        done = state[COUNTERS] + LINE * k * (workers + 1)
        for turn in range(workers):
            share = (seat + turn) % workers
            claimed = done + LINE * (share + 1)
            begin, end = -(-tiles * share // workers), -(-tiles * (share + 1) // workers)
            while begin + peek(state, claimed) < end:
                first = begin + fetch_add(state, claimed, grain)
                last = min(first + grain, end)
                if first < last:
                    call_at(kernel, (table, first, last, scratch))
                    fetch_add(state, done, last - first)
        wait_for(state, done, tiles)
