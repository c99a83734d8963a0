"""Telling timings that can be trusted from those of a busy or unsteady machine."""

import hashlib
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

from nbops.runtime.cpu import threads
from nbops.runtime.timer import Timing, wait_for_idle_threads

Timings = dict[str, Timing]

WIDEST_SPREAD = 0.15
ATTEMPTS = 3
_BUSY = "wall clock, on a busy machine"  # a timing's method
_PROBE_SECONDS = 0.05
_LEAST_SHARE = 0.8  # of a core, for each thread


def was_busy(timings: Iterable[Timing]) -> bool:
    return any(timing.method == _BUSY for timing in timings)


def is_doubtful(*timings: Timing) -> bool:
    return was_busy(timings) or any(timing.spread > WIDEST_SPREAD for timing in timings)


def steadiest(measure: Callable[[], Timings], attempts: int) -> Timings:
    """Measure until there is no doubt. What is kept is the steadiest, whoever it favours."""
    found = []
    for _ in range(attempts):
        busy_before, timings = is_busy(), measure()
        if busy_before or is_busy():
            timings = {name: timing._replace(method=_BUSY) for name, timing in timings.items()}
        found.append(timings)
        if not is_doubtful(*timings.values()):
            break
    return min(found, key=lambda x: (was_busy(x.values()), max(t.spread for t in x.values())))


def is_busy() -> bool:
    """Whether other work keeps our threads off their cores. It takes two probes to say so."""
    wait_for_idle_threads()
    return all(_share_of_cores() < _LEAST_SHARE for _ in range(2))


def _share_of_cores() -> float:
    data, count = bytes(1 << 20), threads.count()
    used, end = time.process_time(), time.perf_counter() + _PROBE_SECONDS

    def spin(_: int) -> None:
        while time.perf_counter() < end:
            hashlib.sha256(data)  # which lets go of the GIL

    with ThreadPoolExecutor(count) as own:  # waking the kernels' pool would hold BLAS back
        own.map(spin, range(count))
    return (time.process_time() - used) / (_PROBE_SECONDS * count)
