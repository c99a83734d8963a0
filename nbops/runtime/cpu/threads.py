"""The CPU thread pool, its size, and the limit on BLAS's own threads while ours are in use."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import numpy  # noqa: F401 (loads the BLAS whose threads are counted)
import threadpoolctl

from nbops import flags
from nbops.runtime.cpu import openmp

Item = TypeVar("Item")

_NO_LIMIT = 1024
_UNLIMITED = contextlib.nullcontext()
_SECONDS_IN_USE = 0.5  # longer than a worker polls before it must be woken again


class _ThreadState(threading.local):
    is_working = False  # inside ``run``
    team: Any = None  # the scheduler's workers that poll for this thread's kernels


class ThreadPool:
    """The process's worker threads. A forked child gets a new pool, as it inherits no threads."""

    def __init__(self) -> None:
        self.size = max((os.cpu_count() or 1) - 1, 1)  # they start on demand
        self.executor = ThreadPoolExecutor(self.size, thread_name_prefix="nbops")
        self.last_woken = -math.inf  # when a worker was last asked for
        self.this_thread = _ThreadState()
        self.blas_lock = threading.Lock()
        self.blas_users = 0
        self.blas_before: list[int] = []  # the user's limits, while ours replace them

    def submit(self, work: Callable[[], None]) -> Future[None] | None:
        """Queue work for a worker. Returns None at exit, when no thread can start."""
        self.last_woken = time.monotonic()
        try:
            return self.executor.submit(work)
        except RuntimeError:
            return None

    def dismiss_team(self) -> None:
        """Free the workers that are polling for the calling thread's kernels."""
        if self.this_thread.team is not None:
            self.this_thread.team.dismiss()
            self.this_thread.team = None


pool = ThreadPool()


def count() -> int:
    """How many threads a kernel may use now.

    That is ``FLAGS_num_threads`` if it is set. Otherwise it is the least of what the process's
    affinity, its container and NumPy's BLAS allow; the last follows ``OMP_NUM_THREADS`` and
    ``threadpoolctl.threadpool_limits``.
    """
    if wanted := flags.value("num_threads"):
        return min(wanted, _NO_LIMIT)
    with pool.blas_lock:
        limits = pool.blas_before if pool.blas_users else _blas_limits()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _container_limit(), *(limits or [_openmp_limit()]))


def run(work: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Call a Python function on every item, in no set order, on up to ``count()`` threads.

    The caller is one of them. Nothing is left running when this returns or raises. For native
    kernels, see ``scheduler``.
    """
    state, waiting = pool, list(reversed(items))
    nested = state.this_thread.is_working
    workers: list[Future[None]] = []

    def drain() -> None:
        state.this_thread.is_working = True
        try:
            for item in _taken_from(waiting):
                work(item)
        finally:
            waiting.clear()  # after a failure, the other threads stop too
            state.this_thread.is_working = nested

    wanted = min(count(), len(items)) if len(items) > 1 and not nested else 1
    if lender := openmp.borrowed(wanted):
        with lender.helping(lambda _: drain(), wanted - 1):
            drain()
        return
    try:
        if wanted > 1:
            state.dismiss_team()
            for _ in range(wanted - 1):
                if worker := state.submit(drain):
                    workers.append(worker)
        drain()
    finally:
        waiting.clear()
        workers = [worker for worker in workers if not worker.cancel()]
        _join(workers)
    for worker in workers:
        worker.result()


def blas_limit(brief: bool) -> contextlib.AbstractContextManager[None]:
    """Hold BLAS to ``FLAGS_num_threads`` for a call, and to one thread if the call is ``brief``.

    BLAS's workers spin for many milliseconds after a call, on the cores that our next kernel
    needs. So a brief call leaves them asleep, while our pool is in use.
    """
    is_in_use = time.monotonic() - pool.last_woken < _SECONDS_IN_USE
    limit = 1 if brief and is_in_use else flags.value("num_threads")
    return _blas_held_to(limit) if limit else _UNLIMITED


@contextlib.contextmanager
def _blas_held_to(limit: int) -> Iterator[None]:
    state = pool
    with state.blas_lock:
        if not state.blas_users:
            state.blas_before = _blas_limits()
            _set_blas_limits([min(limit, before) for before in state.blas_before])
        state.blas_users += 1
    try:
        yield
    finally:
        with state.blas_lock:
            state.blas_users -= 1
            if not state.blas_users:
                _set_blas_limits(state.blas_before)


def _taken_from(waiting: list[Item]) -> Iterator[Item]:
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.pop()


def _join(workers: list[Future[None]]) -> None:
    """Wait even through Ctrl-C: the workers write to memory that the caller is about to free."""
    try:
        for worker in workers:
            worker.exception()
    except KeyboardInterrupt:
        _join(workers)
        raise


@functools.cache
def _blas_libraries() -> list[Any]:
    return threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers


def _blas_limits() -> list[int]:
    return [library.get_num_threads() or _NO_LIMIT for library in _blas_libraries()]


def _set_blas_limits(limits: list[int]) -> None:
    for library, limit in zip(_blas_libraries(), limits, strict=True):
        library.set_num_threads(limit)


def _openmp_limit() -> int:
    text = os.environ.get("OMP_NUM_THREADS", "")
    return max(int(text), 1) if text.isdecimal() else _NO_LIMIT


@functools.cache
def _container_limit() -> int:
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return math.ceil(int(quota) / int(period))
    except (OSError, ValueError):  # no such file, or a quota of "max"
        return _NO_LIMIT


def _start_afresh() -> None:
    global pool
    if pool.blas_users:
        _set_blas_limits(pool.blas_before)
    pool = ThreadPool()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
