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

ARRIVED, EXPECTED, FAILING_SEAT, FIRST_SEAT = range(4)
SEATS = 6


def define():
    from nbops.runtime.cpu.intrinsics import fetch_add, give_way, microseconds, peek, words_at

    def meet(address, seat, scratch):
        """Wait for the expected number of threads, then sign in with the scratch's address."""
        words, start = words_at(address), microseconds()
        fetch_add(words, ARRIVED, 1)
        while peek(words, ARRIVED) < words[EXPECTED] and microseconds() - start < 30_000_000:
            give_way()
        if seat == words[FAILING_SEAT]:
            raise ValueError
        for _ in range(20 * seat):  # so that the caller is done first
            give_way()
        fetch_add(words, FIRST_SEAT + seat, scratch)

    return meet


@functools.cache
def kernel():
    return cpu_jit.load(Path(__file__).read_text(), ["int64"] * 3, define)


def meet(workers, expected, failing_seat=-1, scratch_bytes=64):
    """How many threads came, and what those that finished wrote."""
    words = np.array([0, expected, failing_seat] + [0] * SEATS)
    threads.run_native(kernel(), words.ctypes.data, workers, scratch_bytes)
    return words[ARRIVED], words[FIRST_SEAT:].copy()


def run_script(script):
    command = [sys.executable, "-c", f"from tests.runtime.test_crew import meet\n{script}"]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], timeout=100)


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_each_seat_is_one_thread_with_its_own_scratch(large_pool, workers):
    for size in (64, 64, 1 << 20, 64):
        arrived, addresses = meet(workers, workers, scratch_bytes=size)
        assert arrived == workers
        assert addresses[:workers].all()
        assert not addresses[workers:].any()
        assert not (addresses % 64).any()
        assert (np.diff(np.sort(addresses[:workers])) >= size).all()


def test_a_smaller_crew_follows_a_larger_one(large_pool):
    assert meet(6, 6)[0] == 6
    assert {meet(2, 2)[0] for _ in range(50)} == {2}


def test_whoever_comes_is_waited_for_when_callers_compete(large_pool):
    def call(workers):
        for _ in range(300):
            arrived, addresses = meet(workers, 1)
            assert 1 <= np.count_nonzero(addresses) == arrived <= workers

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(call, [2, 4, 6]))


@pytest.mark.parametrize("seat", [0, 1])
def test_a_failure_is_raised_and_the_crew_goes_on(large_pool, seat):
    with pytest.raises(RuntimeError, match="raised an exception"):
        meet(2, 2, failing_seat=seat)
    assert meet(2, 2)[0] == 2


def test_helpers_go_back_to_the_pool_by_themselves_and_are_called_again(large_pool):
    for _ in range(2):
        assert meet(6, 6)[0] == 6
        all_free = threading.Barrier(5, timeout=30)
        list(threads._state.pool.map(lambda barrier: barrier.wait(), [all_free] * 5))


def test_a_kernel_inside_pooled_work_stays_on_its_thread(large_pool):
    counts = []
    with flags_guard({"num_threads": 2}):
        threads.run(lambda _: counts.append(meet(4, 1)[0]), range(20))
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
def test_a_crew_works_after_a_fork_and_at_exit():
    script = """
import atexit, os
assert meet(2, 2)[0] == 2
if os.fork() == 0:
    os._exit(int(meet(2, 2)[0] != 2))
assert os.wait()[1] == 0
atexit.register(lambda: print(meet(2, 1)[0]))
"""
    assert run_script(script) == b"1\n"
