import functools
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from nbops import flags_guard
from nbops.runtime.cpu import cpu_jit, threads
from nbops.runtime.cpu.job_queue import ParallelLoop
from nbops.runtime.cpu.scheduler import JobQueue

ARRIVED, EXPECTED, FAILING_TASK, FIRST_TASK = range(4)


def define_meet():
    from nbops.runtime.cpu.atomics import atomic_load, fetch_add, microseconds, yield_core

    def meet(words, task, last, scratch):
        """Wait for the expected number of tasks to start, then sign with the scratch's address."""
        start = microseconds()
        fetch_add(words, ARRIVED, 1)
        while atomic_load(words, ARRIVED) < words[EXPECTED] and microseconds() - start < 30_000_000:
            yield_core()
        if task == words[FAILING_TASK]:
            raise ValueError
        for _ in range(20 * task):  # so that the caller is done first
            yield_core()
        fetch_add(words, FIRST_TASK + task, scratch)

    return meet


def define_follow():
    from nbops.runtime.cpu.atomics import yield_core

    def follow(row, first, last, scratch):
        """Add one more than the least of the 50 numbers before this row."""
        least = row[-1]
        for i in range(50):
            least = min(least, row[-1 - i])
        yield_core()
        for task in range(first, last):
            row[task] += least + 1

    return follow


@functools.cache
def kernel(define):
    source = [Path(__file__).read_text(), define.__name__]
    return cpu_jit.load(source, ["int64*"] + ["int64"] * 3, define)


def meet(workers, expected, failing_task=-1, scratch_bytes=64, shared_scratch=0):
    """Run a task for each worker. Returns the scratch address that each task was given."""
    words = np.array([0, expected, failing_task] + [0] * workers)
    queue = JobQueue([ParallelLoop(kernel(define_meet).address, 0, workers)], scratch_bytes)
    queue.run(words.ctypes.data, workers, shared_scratch)
    assert words[ARRIVED] == workers
    return words[FIRST_TASK:].copy()


def threads_in(workers, expected):
    return len(set(meet(workers, expected)))


def run_script(script):
    command = [
        sys.executable,
        "-c",
        f"from tests.runtime.test_scheduler import meet, threads_in\n{script}",
    ]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=100)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_each_thread_has_its_own_scratch(large_pool, workers):
    for size in (64, 64, 1 << 20, 64):
        addresses = meet(workers, workers, scratch_bytes=size)
        assert addresses.all()
        assert not (addresses % 64).any()
        assert (np.diff(np.sort(addresses)) >= size).all()
    shared = meet(workers, workers, scratch_bytes=100, shared_scratch=5000)
    assert sorted(shared) == [5000 + 100 * thread for thread in range(workers)]


@pytest.mark.parametrize("in_order", [False, True])
@pytest.mark.parametrize("workers", [1, 4, 9])
def test_every_task_runs_once_and_after_the_loop_before_it(large_pool, workers, in_order):
    address, rows = kernel(define_follow).address, np.zeros((9, 50), np.int64)
    loops = [ParallelLoop(address, 50 * row, 50, row, in_order) for row in range(1, 9)]
    queue = JobQueue([*loops[:3], ParallelLoop(address, 50, 0), *loops[3:]], 0)
    for _ in range(20):
        rows[:] = 0
        queue.run(rows.ctypes.data, workers)
        assert (rows == np.arange(9)[:, None]).all()


def test_a_smaller_team_follows_a_larger_one(large_pool):
    assert threads_in(6, 6) == 6
    assert {threads_in(2, 2) for _ in range(50)} == {2}


def test_whoever_comes_is_waited_for_when_callers_compete(large_pool):
    def call(workers):
        for _ in range(300):
            assert meet(workers, 1).all()

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(call, [2, 4, 6]))


@pytest.mark.parametrize("task", [0, 1])
def test_a_failure_is_raised_and_the_team_goes_on(large_pool, task):
    with pytest.raises(RuntimeError, match="raised an exception"):
        meet(2, 2, failing_task=task)
    assert threads_in(2, 2) == 2


def test_workers_go_back_to_the_pool_by_themselves_and_are_called_again(large_pool):
    for _ in range(2):
        assert threads_in(6, 6) == 6
        all_free = threading.Barrier(5, timeout=30)
        list(threads.pool.executor.map(lambda barrier: barrier.wait(), [all_free] * 5))


def test_a_kernel_inside_pooled_work_stays_on_its_thread(large_pool):
    counts = []
    with flags_guard({"num_threads": 2}):
        threads.run(lambda _: counts.append(threads_in(4, 1)), range(20))
    assert counts == [1] * 20


def test_a_daemon_thread_that_never_stops_does_not_hold_up_the_exit():
    script = """
import threading
def forever():
    while True:
        meet(2, 1)
        started.set()
started = threading.Event()
threading.Thread(target=forever, daemon=True).start()
print(started.wait())
"""
    assert run_script(script) == b"True\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_team_works_after_a_fork_and_at_exit():
    script = """
import atexit, os
assert threads_in(2, 2) == 2
if os.fork() == 0:
    os._exit(int(threads_in(2, 2) != 2))
assert os.wait()[1] == 0
atexit.register(lambda: print(threads_in(2, 1)))
"""
    assert run_script(script) == b"1\n"
