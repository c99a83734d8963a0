"""Run cases in child processes, so that a fault or a hang costs only its own case.

After an illegal address a CUDA context refuses all work, and only a new process gets a new one.
"""

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from nbops.benchmark import runner
from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.results import Row
from nbops.benchmark.suites import Suite

NOT_RUN = "not run"
_MOST_HANGS = 2  # after which a suite's other cases leave the time to other suites

Run = Callable[[Case, Settings], Row]


class WorkerLost(Exception):
    """The child died before it finished a case."""


class WorkerHung(WorkerLost):
    """The child gave no result in time."""


class Worker:
    """A child process that runs some of a suite's cases, by index, and sends back their rows."""

    def __init__(self, suite: Suite, settings: Settings, indices: Sequence[int], run: Run) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self._rows, sender = context.Pipe(duplex=False)
        arguments = suite, settings, indices, run, sender
        self._process = context.Process(target=_work, args=arguments)
        self._process.start()
        sender.close()

    def next_row(self, seconds: float) -> Row:
        if not self._rows.poll(max(seconds, 0)):
            raise WorkerHung(f"stopped after {seconds:.0f} s without a result")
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
    suite: Suite, settings: Settings, indices: Sequence[int], deadline: float
) -> Iterator[tuple[int, Row]]:
    """Run these cases in child processes, and yield their rows until the deadline."""
    names = [case.name for case in suite.cases(settings)]
    pending, hangs = list(indices), 0
    while pending and hangs < _MOST_HANGS and time.monotonic() < deadline:
        with contextlib.closing(Worker(suite, settings, pending, runner.run_case)) as worker:
            is_sound = True
            while is_sound and pending:
                try:
                    row = worker.next_row(min(suite.seconds_per_case, deadline - time.monotonic()))
                except WorkerLost as lost:
                    if time.monotonic() >= deadline:
                        return  # the case is not to blame
                    hangs += isinstance(lost, WorkerHung)
                    row = Row(names[pending[0]], failures=[str(lost)])
                is_sound = not row.failures
                yield pending.pop(0), row


def _work(
    suite: Suite, settings: Settings, indices: Sequence[int], run: Run, sender: Connection
) -> None:
    os.setpgrp()
    cases = list(suite.cases(settings))
    for index in indices:
        sender.send(run(cases[index], settings))
