import os
import subprocess
import sys
import threading
import time

import pytest
import threadpoolctl

from nbops import flags_guard
from nbops.runtime.cpu import threads


@pytest.fixture
def two_threads():
    with flags_guard({"num_threads": 2}):
        yield


def blas_limits():
    return {library.get_num_threads() for library in threads._blas_libraries()}


def test_items_run_once_each_and_side_by_side(two_threads):
    meeting, seen = threading.Barrier(2, timeout=30), []

    def work(item):
        meeting.wait()
        seen.append(item)

    threads.run(work, range(10))
    assert sorted(seen) == list(range(10))


def test_one_thread_means_the_caller():
    seen = set()
    with flags_guard({"num_threads": 1}):
        threads.run(lambda _: seen.add(threading.get_ident()), range(50))
    assert seen == {threading.get_ident()}


def test_nested_work_stays_on_its_thread(two_threads):
    pairs = []

    def outer(_):
        own = threading.get_ident()
        threads.run(lambda _: pairs.append((own, threading.get_ident())), range(5))

    threads.run(outer, range(4))
    assert len(pairs) == 20
    assert all(own == inner for own, inner in pairs)


@pytest.mark.parametrize("caller_fails", [True, False])
def test_a_failure_is_raised_after_the_other_thread_has_stopped(two_threads, caller_fails):
    meeting, finished, caller = threading.Barrier(2, timeout=30), [], threading.get_ident()

    def work(item):
        meeting.wait()
        if (threading.get_ident() == caller) == caller_fails:
            raise IndexError("from the work")
        time.sleep(0.05)
        finished.append(item)

    with pytest.raises(IndexError, match="from the work"):
        threads.run(work, range(2))
    assert len(finished) == 1


def test_threadpoolctl_limits_are_followed_unless_the_flag_is_set():
    with threadpoolctl.threadpool_limits(1):
        assert threads.count() == 1
        with flags_guard({"num_threads": 3}):
            assert threads.count() == 3


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs processor affinity")
def test_affinity_is_followed():
    cores = os.sched_getaffinity(0)
    with threadpoolctl.threadpool_limits(2):
        os.sched_setaffinity(0, [min(cores)])
        try:
            assert threads.count() == 1
        finally:
            os.sched_setaffinity(0, cores)


def test_blas_is_held_back_and_released():
    with flags_guard({"num_threads": 2}):
        threads.run(abs, range(2))  # starts the pool
    with threadpoolctl.threadpool_limits(2):
        before = threads.count()
        with threads.blas_limit(brief=False):
            assert blas_limits() == {2}
        with threads.blas_limit(brief=True), threads.blas_limit(brief=True):
            assert (blas_limits(), threads.count()) == ({1}, before)
        with flags_guard({"num_threads": 1}), threads.blas_limit(brief=False):
            assert blas_limits() == {1}
        assert blas_limits() == {2}


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_the_pool_works_after_a_fork_and_at_exit():
    script = """
import atexit, os, threading
from nbops import set_flags
from nbops.runtime.cpu import threads
set_flags({"num_threads": 2})
meeting = threading.Barrier(2, timeout=30)
threads.run(lambda _: meeting.wait(), range(2))
if os.fork() == 0:
    threads.run(lambda _: meeting.wait(), range(2))
    os._exit(0)
assert os.wait()[1] == 0
atexit.register(threads.run, print, "ab")
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert finished.stdout.split() == [b"a", b"b"]
