"""The repository's kernel tests on one device, as rows of results."""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from nbops.benchmark.isolation import kill_group
from nbops.benchmark.results import Row
from nbops.runtime import threads

ROOT = Path(__file__).parents[2]

_NEEDS_NETWORK = "tests/kernels/test_example.py"
_MOST_WORKERS = 16  # each has a CUDA context
_SECONDS_PER_TEST = 60
_LOG_TAIL = 30_000
_OUTCOMES = "PASSED|FAILED|ERROR|SKIPPED"
# pytest -v prints "test OUTCOME [ 5%]", and under xdist "[gw0] [ 5%] OUTCOME test".
_VERDICTS = (
    re.compile(rf"^(?P<test>\S+::.*?) (?P<outcome>{_OUTCOMES})\b.*%\]$", re.MULTILINE),
    re.compile(rf"^\[gw\d+\] \[.*?\] (?P<outcome>{_OUTCOMES}) (?P<test>.*?) *$", re.MULTILINE),
)


def run(device: str, selection: str, seconds: float) -> list[Row]:
    """A row for each test file, and one for the whole run, whose failure holds the log's end."""
    status, log = _pytest(device, selection, seconds)
    rows: dict[str, Row] = {}
    totals: Counter[str] = Counter()
    verdicts = (found for pattern in _VERDICTS for found in pattern.finditer(log))
    last_outcomes = {verdict["test"]: verdict["outcome"].lower() for verdict in verdicts}
    for name, outcome in last_outcomes.items():
        file, _, test = name.partition("::")
        row = rows.setdefault(file, Row(file))
        row.facts[outcome] = row.facts.get(outcome, 0) + 1
        totals[outcome] += 1
        if outcome in ("failed", "error"):
            row.failures.append(test)
    whole = Row("all", facts=dict(totals))
    if status != 0 or not totals["passed"]:
        ending = f"was stopped after {seconds:.0f} s" if status is None else f"exited with {status}"
        whole.failures.append(f"pytest {ending}, {totals['passed']} passed\n{log[-_LOG_TAIL:]}")
    return [*(rows[file] for file in sorted(rows)), whole]


def _pytest(device: str, selection: str, seconds: float) -> tuple[int | None, str]:
    """The exit status, or None if time ran out, and the output so far."""
    command = [sys.executable, "-u", "-m", "pytest", selection, f"--ignore={_NEEDS_NETWORK}"]
    command += ["-v", "--tb=short", "--color=no", "-p", "no:cacheprovider"]
    command += ["-k", f"[{device} or -{device}"]  # the tests that take the device as a parameter
    if importlib.util.find_spec("xdist") and device.startswith("cuda"):
        command += ["-n", str(min(threads.count(), _MOST_WORKERS)), "--max-worker-restart=64"]
        command += ["-p", "nbops.benchmark.pytest_faults"]
    if importlib.util.find_spec("pytest_timeout"):  # a signal cannot interrupt a hung kernel
        command += [f"--timeout={_SECONDS_PER_TEST}", "--timeout-method=thread"]
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = (
        os.environ | one_thread | {"NBOPS_TEST_DEVICES": device, "PYTHONPATH": search_path}
    )
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True
        )
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            status = process.returncode
        finally:
            kill_group(process.pid)
            process.wait()
        log.seek(0)
        return status, log.read().decode(errors="replace")
