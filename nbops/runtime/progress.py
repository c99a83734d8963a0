"""Showing, on a terminal, that a long wait is a compile."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from contextvars import ContextVar

_QUIET_SECONDS = 2.0
_REFRESH_SECONDS = 0.5
_is_shown = ContextVar("is_shown", default=False)


class Progress:
    done = 0


@contextlib.contextmanager
def compiling(total: int = 1) -> Iterator[Progress]:
    """After two seconds, a line that goes again at the end. Of nested ones, the outermost shows."""
    progress, ended = Progress(), threading.Event()
    if _is_shown.get() or not (sys.stderr and sys.stderr.isatty()):
        yield progress
        return

    def show() -> None:
        started, line = time.monotonic(), ""
        while not ended.wait(_REFRESH_SECONDS if line else _QUIET_SECONDS):
            what = f"kernel {progress.done + 1} of {total}" if total > 1 else "a kernel"
            line = f"nbops: compiling {what} for the cache, {time.monotonic() - started:.0f} s"
            print(f"\r{line}", end="", file=sys.stderr, flush=True)
        if line:
            print(f"\r{' ' * len(line)}\r", end="", file=sys.stderr, flush=True)

    ticker, token = threading.Thread(target=show, daemon=True), _is_shown.set(True)
    ticker.start()
    try:
        yield progress
    finally:
        _is_shown.reset(token)
        ended.set()
        ticker.join()
