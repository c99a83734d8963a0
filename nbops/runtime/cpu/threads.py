"""The CPU thread pool, for work that runs without the GIL, and its truce with BLAS's own pool."""

import contextlib
import functools
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import threadpoolctl

from nbops import flags
from nbops.runtime.cpu import cpu_jit, crew

Item = TypeVar("Item")

_NO_LIMIT = 1024


class _State:
    """Made afresh after a fork, as the child inherits no threads and perhaps a held lock."""

    def __init__(self) -> None:
        self.helpers = max((os.cpu_count() or 1) - 1, 1)  # they start on demand
        self.pool = ThreadPoolExecutor(self.helpers, thread_name_prefix="nbops")
        self.started = False
        self.this_thread = threading.local()
        self.blas_lock = threading.Lock()
        self.blas_users = 0
        self.blas_before: list[int] = []  # the user's limits, while ours replace them


_state = _State()


def count() -> int:
    """How many threads a kernel may use now.

    That is ``FLAGS_num_threads`` if it is set. Otherwise it is the least of what the process's
    affinity, its container and NumPy's BLAS allow; the last follows ``OMP_NUM_THREADS`` and
    ``threadpoolctl.threadpool_limits``.
    """
    if flags.value("num_threads"):
        return min(flags.value("num_threads"), _NO_LIMIT)
    with _state.blas_lock:
        limits = _state.blas_before if _state.blas_users else _blas_limits()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, _container_limit(), *(limits or [_openmp_limit()]))


def run(work: Callable[[Item], object], items: Sequence[Item]) -> None:
    """Call ``work`` on every item, in no set order, on up to ``count()`` threads.

    The caller is one of them. Nothing is left running when this returns or raises.
    """
    state, waiting = _state, list(reversed(items))
    nested = getattr(state.this_thread, "is_working", False)
    helpers: list[Future[None]] = []

    def drain() -> None:
        state.this_thread.is_working = True
        try:
            for item in _taken_from(waiting):
                work(item)
        finally:
            waiting.clear()  # after a failure, the other threads stop too
            state.this_thread.is_working = nested

    try:
        if len(items) > 1 and not nested:
            state.started = True
            _dismiss_crew(state)
            with contextlib.suppress(RuntimeError):  # at exit no thread starts; work alone
                for _ in range(min(count(), len(items)) - 1):
                    helpers.append(state.pool.submit(drain))
        drain()
    finally:
        waiting.clear()
        helpers = [helper for helper in helpers if not helper.cancel()]
        _outlast(helpers)
    for helper in helpers:
        helper.result()


def run_native(
    kernel: cpu_jit.NativeFunction, argument: int, workers: int, scratch_bytes: int
) -> None:
    """Call ``kernel(argument, seat, scratch)`` on up to ``workers`` threads, and wait for them.

    The caller has seat 0. Any of the other seats may stay empty, so the kernel must share out its
    work among whoever turns up. ``scratch`` is the address of that thread's own memory.
    """
    state, scratch = _state, crew.scratch(scratch_bytes)
    if workers < 2 or getattr(state.this_thread, "is_working", False):
        kernel(argument, 0, scratch)
        return
    helpers, own = min(workers - 1, state.helpers), getattr(state.this_thread, "crew", None)
    if own is None or own.helpers != helpers or own.scratch_bytes < scratch_bytes:
        _dismiss_crew(state)
        own = state.this_thread.crew = crew.Crew(state.pool, helpers, scratch_bytes)
    state.started = True
    own.run(kernel, argument, scratch)


@contextlib.contextmanager
def blas_limit(brief: bool) -> Iterator[None]:
    """Hold BLAS to ``FLAGS_num_threads`` for a call, and to one thread if the call is ``brief``.

    BLAS's workers spin for many milliseconds after a call, on the cores that our next kernel
    needs. So a brief call leaves them asleep, in a process that uses our pool.
    """
    state = _state
    limit = 1 if brief and state.started else flags.value("num_threads")
    if not limit:
        yield
        return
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


def _dismiss_crew(state: _State) -> None:
    if own := vars(state.this_thread).pop("crew", None):
        own.dismiss()


def _taken_from(waiting: list[Item]) -> Iterator[Item]:
    with contextlib.suppress(IndexError):
        while True:
            yield waiting.pop()


def _outlast(helpers: list[Future[None]]) -> None:
    """Wait even through Ctrl-C: the helpers write to memory that the caller is about to free."""
    try:
        for helper in helpers:
            helper.exception()
    except KeyboardInterrupt:
        _outlast(helpers)
        raise


@functools.cache
def _blas_libraries() -> list[Any]:
    import numpy  # noqa: F401 (loads the BLAS that is looked for)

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
    global _state
    if _state.blas_users:
        _set_blas_limits(_state.blas_before)
    _state = _State()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh)
