"""Run the checkout's pytest tests on ``cuda``, and report them as rows of results."""

import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from nbops.benchmark import main_loops
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.gpu_check.isolation import NOT_RUN, kill_group
from nbops.benchmark.results import Row
from nbops.runtime.cache.store import cache_dir
from nbops.runtime.cpu import threads

WHOLE = "all"  # the name of the last row

# The most telling come first.
_FOLDERS = (
    *("kernels", "runtime", "nn", "interop", "ops", "autodiff", "compiler"),
    *("user_kernels", "testing", "test_isa.py"),
)
_MOST_WORKERS = 16  # each has a CUDA context
_SECONDS_PER_TEST = 300  # some compile tens of kernels
_LOG_TAIL = 30_000
_NO_TESTS_LEFT = 5  # pytest's status


class Selection(NamedTuple):
    marks: str
    every: int = 1  # take only every so many tests


def run(selection: Selection, gpu: int, done: Collection[str], deadline: float) -> list[Row]:
    """Run pytest. Returns a row for each test file that is not ``done``, then one for them all.

    A file that the time ran out on has no row, unless one of its tests failed.
    """
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Path(folder, "outcomes")
        outcomes.touch()
        status, log = _pytest(_command(selection, done, outcomes), gpu, deadline)
        complete_lines = outcomes.read_text().split("\n")[:-1]
    by_file: dict[str, dict[str, Any]] = defaultdict(dict)
    for outcome in map(json.loads, complete_lines):
        file, _, test = outcome["test"].partition("::")
        if not by_file[file].get(test, {}).get("failure"):  # the first failure names the cause
            by_file[file][test] = by_file[file].get(test, {}) | outcome
    rows = [_row(file, tests) for file, tests in by_file.items()]
    rows = [row for row in rows if row.failures != [NOT_RUN]]

    whole = Row(WHOLE)
    is_explained = any(row.failures for row in rows) or (status == _NO_TESTS_LEFT and done)
    if status is None:
        whole.failures.append(NOT_RUN)
    elif status and not is_explained:
        whole.failures.append(f"pytest exited with {status}\n{log[-_LOG_TAIL:]}")
    return [*rows, whole]


def _row(file: str, tests: dict[str, Any]) -> Row:
    failures = [f"{name}\n{test['failure']}" for name, test in tests.items() if test["failure"]]
    loops = sum((Counter(test.get("loops", {})) for test in tests.values()), Counter[str]())
    facts = {"passed": len(tests) - len(failures), "failed": len(failures)}
    facts |= {kind: loops[kind] for kind in main_loops.KINDS}
    if len(tests) < max(test.get("in_file", 0) for test in tests.values()):
        failures.append(NOT_RUN)
    return Row(file, facts=facts, failures=failures)


def _command(selection: Selection, done: Collection[str], outcomes: Path) -> list[str]:
    paths = [f"tests/{name}" for name in _FOLDERS if (CHECKOUT / "tests" / name).exists()]
    command = [sys.executable, "-m", "pytest", *(path for path in paths if path not in done)]
    command += [f"--ignore={file}" for file in done]
    command += ["-m", f"cuda and not network and {selection.marks}", f"--every={selection.every}"]
    command += ["-p", "nbops.benchmark.gpu_check.pytest_plugin", f"--outcomes={outcomes}"]
    command += ["-p", "no:nbops", "-p", "nbops_pytest"]  # whether or not nbops is installed
    command += ["-p", "no:cacheprovider", "--tb=short", "--continue-on-collection-errors"]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(min(threads.count(), _MOST_WORKERS)), "--max-worker-restart=64"]
    if importlib.util.find_spec("pytest_timeout"):  # a signal cannot interrupt a hung kernel
        command += [f"--timeout={_SECONDS_PER_TEST}", "--timeout-method=thread"]
    return command


def _pytest(command: list[str], gpu: int, deadline: float) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and the output so far."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": visible.split(",")[gpu] if visible else str(gpu),
        "FLAGS_cache_dir": str(cache_dir()),  # the tests and the suites share their kernels
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(CHECKOUT)])),
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    environment.pop("NBOPS_TEST_DEVICES", None)
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, cwd=CHECKOUT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            status = process.returncode
        finally:
            kill_group(process.pid)
            process.wait()
        log.seek(0)
        return status, log.read().decode(errors="replace")
