"""A pool of processes that compile kernels into the disk cache, ahead of their use.

They are fresh interpreters: a fork is unsafe once CUDA is up, and ``multiprocessing`` would run
the user's script again.
"""

import contextlib
import importlib
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbops.runtime.cache.store import cache_dir

_MOST_WORKERS = 16  # each holds a compiler, of some 300 MB
_COMMAND = "from nbops.tuning.workers import serve; serve()"


class Job(NamedTuple):
    identity: str  # jobs with the same identity compile the same code
    function: str  # "module:name"
    arguments: tuple[Any, ...]  # in JSON's types


_done: set[tuple[str, str]] = set()
_open_pool: ContextVar["Pool | None"] = ContextVar("open_pool", default=None)


def spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min((cores or 1) - 1, _MOST_WORKERS)


class Pool:
    """A pool of compiling processes, each started only when there is a job for it."""

    def __init__(self, size: int) -> None:
        self._threads = ThreadPoolExecutor(size, "nbops-compile") if size else None
        self._jobs: dict[str, Future[None]] = {}
        self._processes: dict[int, subprocess.Popen[str]] = {}
        self._lock = threading.Lock()
        self._closed = False
        self._cache = str(cache_dir())

    def submit(self, job: Job) -> Future[None] | None:
        """None if there is nothing to wait for.

        A job never fails: whoever needs its code then compiles it, and meets the error there.
        """
        if self._threads is None or (self._cache, job.identity) in _done:
            return None
        if job.identity not in self._jobs or self._jobs[job.identity].cancelled():
            self._jobs[job.identity] = self._threads.submit(self._run, job)
        return self._jobs[job.identity]

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.kill()
        if self._threads is not None:
            self._threads.shutdown(cancel_futures=True)
        for process in self._processes.values():
            _reap(process)

    def _run(self, job: Job) -> None:
        with contextlib.suppress(OSError):
            process = self._own_process()
            if process is not None and process.stdin and process.stdout:
                print(json.dumps([job.function, job.arguments]), file=process.stdin, flush=True)
                if process.stdout.readline():
                    _done.add((self._cache, job.identity))
                else:
                    process.wait()

    def _own_process(self) -> "subprocess.Popen[str] | None":
        thread = threading.get_ident()
        with self._lock:
            if self._closed:
                return None
            if thread in self._processes and self._processes[thread].poll() is not None:
                _reap(self._processes.pop(thread))
            if thread not in self._processes:
                self._processes[thread] = self._start()
            return self._processes[thread]

    def _start(self) -> "subprocess.Popen[str]":
        environment = os.environ | {
            "FLAGS_cache_dir": self._cache,
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        }
        return subprocess.Popen(
            [sys.executable, "-P", "-c", _COMMAND],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=environment,
            text=True,
        )


def _reap(process: "subprocess.Popen[str]") -> None:
    with contextlib.suppress(OSError), process:  # closes its pipes and waits
        pass


@contextlib.contextmanager
def pool() -> Iterator[Pool]:
    """The pool of the enclosing ``with``, or a new one. Many searches can so share workers."""
    if (enclosing := _open_pool.get()) is not None:
        yield enclosing
        return
    opened = Pool(spare_cores())
    token = _open_pool.set(opened)
    try:
        yield opened
    finally:
        _open_pool.reset(token)
        opened.close()


def serve() -> None:
    """A worker's life: one job per line, until the parent closes the pipe or dies."""
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)  # a compiler's chatter must not pass for a reply
        for line in sys.stdin:
            function, arguments = json.loads(line)
            module, _, name = function.partition(":")
            with contextlib.suppress(Exception):
                getattr(importlib.import_module(module), name)(*arguments)
            print("done", file=replies, flush=True)
