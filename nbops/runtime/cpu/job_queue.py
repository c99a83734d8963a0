"""The memory that the scheduler's Python side and its native loops share, as 64-bit words."""

from typing import NamedTuple

from nbops.llvm.host import CACHE_LINE

LINE_WORDS = CACHE_LINE // 8  # a counter has a cache line to itself


class ParallelLoop(NamedTuple):
    """Tasks that run in parallel, as calls of ``kernel(table, first, last, scratch)``.

    A loop starts when all the tasks of the one before it have finished.
    """

    kernel: int  # the address of a ``cpu_jit.NativeFunction``
    table: int  # where the kernel's first argument points, in words from the start of the data
    tasks: int
    grain: int = 1  # how many tasks a thread claims at a time
    in_order: bool = False  # whether they start in order, or each thread begins on its own range


# A job queue is these, and then the fields of each loop.
LOOPS, SCRATCH_BYTES, FIRST_LOOP = range(3)

# A run of a queue is a line of these, and then for each loop: a count of its finished tasks, and a
# count of the claimed ones in each thread's range.
QUEUE, DATA, THREADS, SHARED_SCRATCH, FAILED = range(5)

# A worker team's mailbox.
RUN = 0  # the address of the current run
VACANCIES = 1  # how many more workers may join it
FINISHED = 2  # how many of those that joined are done
STATE = 3
DEPARTED = 4  # how many workers have stopped polling

IDLE, BUSY, DISMISSED = range(3)  # no worker leaves a busy team
