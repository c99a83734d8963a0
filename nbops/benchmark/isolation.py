"""Running cases in child processes, so that a fault or a hang costs only its own case.

After an illegal address a CUDA context refuses all work, and only a new process gets a new one.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import time
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection

from nbops.benchmark import runner
from nbops.benchmark.contest import Settings
from nbops.benchmark.results import Row
from nbops.benchmark.suites import Suite
from nbops.runtime import threads

_MOST_COMPILERS = 16  # each holds a case's arrays on the GPU


class WorkerLost(Exception):
    """The child hung or died before it finished a case."""


class Worker:
    """A child that runs some of a suite's cases, by index, and sends back their rows."""

    def __init__(self, suite: Suite, settings: Settings, indices: Sequence[int]) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._rows, sender = context.Pipe(duplex=False)
        self._process = context.Process(target=_work, args=(suite, settings, indices, sender))
        self._process.start()
        sender.close()

    def next_row(self, seconds: float) -> Row:
        if not self._rows.poll(max(seconds, 0)):
            raise WorkerLost(f"stopped after {seconds:.0f} s without a result")
        try:
            return self._rows.recv()
        except EOFError:
            self._process.join(1)
            raise WorkerLost(f"its process died with status {self._process.exitcode}") from None

    def close(self) -> None:
        kill_group(self._process.pid)
        self._process.kill()  # it may not have made its group yet
        self._process.join()
        self._rows.close()


def kill_group(leader: int | None) -> None:
    """End a child of ours that leads a process group, and whatever it started."""
    if leader:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(leader, signal.SIGKILL)


def isolated_rows(
    suite: Suite, settings: Settings, *, seconds: float, seconds_per_case: float
) -> Iterator[Row]:
    """One row for every case. A case that there was no time for is a failure too."""
    deadline = time.monotonic() + seconds
    names = [case.name for case in runner.list_cases(suite, settings)]
    done = 0
    while done < len(names) and time.monotonic() < deadline:
        with contextlib.closing(Worker(suite, settings, range(done, len(names)))) as worker:
            is_sound = True
            while is_sound and done < len(names):
                try:
                    row = worker.next_row(min(seconds_per_case, deadline - time.monotonic()))
                except WorkerLost as lost:
                    row = Row(names[done], failures=[str(lost)])
                done, is_sound = done + 1, not row.failures
                yield row
    for name in names[done:]:
        yield Row(name, failures=["not run: the section's time ran out"])


def compile_ahead(suites: Sequence[Suite], settings: Settings, seconds: float) -> None:
    """Fill the code cache on many cores at once. What fails here fails again when it is timed."""
    deadline = time.monotonic() + seconds
    untimed = dataclasses.replace(settings, peers=False, timed=False)
    processes = min(threads.count(), _MOST_COMPILERS)
    total_weight = sum(suite.weight for suite in suites)
    with contextlib.ExitStack() as stack:
        workers = []
        for suite in suites:
            indices = range(len(runner.list_cases(suite, untimed)))
            shares = max(processes * suite.weight // total_weight, 1)
            for share in filter(None, (indices[first::shares] for first in range(shares))):
                worker = stack.enter_context(contextlib.closing(Worker(suite, untimed, share)))
                workers.append((worker, share))
        for worker, share in workers:
            with contextlib.suppress(WorkerLost):
                for _ in share:
                    worker.next_row(deadline - time.monotonic())


def _work(suite: Suite, settings: Settings, indices: Sequence[int], sender: Connection) -> None:
    os.setpgrp()
    cases = runner.list_cases(suite, settings)
    for index in indices:
        sender.send(runner.run_case(cases[index], settings))
