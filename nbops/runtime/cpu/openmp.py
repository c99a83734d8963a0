"""Borrowing another library's OpenMP threads, in place of our pool's.

They spin for milliseconds after each of that library's ops, on the cores that our threads would
need. Working on them instead makes a network that mixes its ops with ours a tenth quicker.
"""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

_Body = ctypes.CFUNCTYPE(None, ctypes.py_object)


class OpenMp(NamedTuple):
    runtime: Any
    threads: int  # that its owner uses. Another number would stop and start some at every op

    @contextlib.contextmanager
    def helping(self, work: Callable[[int], None], workers: int) -> Iterator[None]:
        """Call ``work`` on other threads, with numbers below ``workers``, and then wait."""
        numbers, errors = iter(range(workers)), []

        def body() -> None:
            try:
                if (number := next(numbers, None)) is not None:
                    work(number)
            except BaseException as error:  # which ctypes would only print
                errors.append(error)

        started: list[None] = []
        try:
            # In one call, so that Ctrl-C cannot come between the start and the note of it.
            started.extend(map(self.runtime.GOMP_parallel_start, [_call], [body], [self.threads]))
            yield
        finally:
            if started:
                self.runtime.GOMP_parallel_end()
        if errors:
            raise errors[0]


class _Lent(threading.local):
    openmp: OpenMp | None = None


_lent = _Lent()
_call = _Body(lambda body: body())


@contextlib.contextmanager
def lending(library: str, threads: int) -> Iterator[None]:
    """Offer this thread's kernels the OpenMP that a loaded shared library uses, if it uses one."""
    before, runtime = _lent.openmp, _runtime_of(library)
    _lent.openmp = runtime and OpenMp(runtime, threads)
    try:
        yield
    finally:
        _lent.openmp = before


def borrowed(threads: int) -> OpenMp | None:
    """The OpenMP on offer, if it has that many threads."""
    return _lent.openmp if _lent.openmp and 1 < threads <= _lent.openmp.threads else None


@functools.cache
def _runtime_of(library: str) -> Any:
    """GNU's entry points, which LLVM's and Intel's runtimes have too."""
    runtime = ctypes.CDLL(library)
    if not hasattr(runtime, "GOMP_parallel_start"):
        return None
    runtime.GOMP_parallel_start.argtypes = _Body, ctypes.py_object, ctypes.c_uint
    runtime.GOMP_parallel_start.restype = runtime.GOMP_parallel_end.restype = None
    return runtime
