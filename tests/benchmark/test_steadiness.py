"""A benchmark says when it cannot be trusted. The timings here are made up."""

import os
import subprocess
import sys

import pytest

import nbops
from nbops.benchmark import environment, report, steadiness
from nbops.benchmark.results import OURS, Results, Row, Table
from nbops.runtime.devices import CPU
from nbops.runtime.timer import Timing

LIMITS = [
    Row("copy", bytes=10**9, timings={OURS: Timing(1, 0)}),
    Row("GEMM", flops=10**9, timings={OURS: Timing(1, 0)}),
]


def rendered(row):
    tables = [
        Table(name, name, "cpu", "float32", x) for name, x in (("limits", LIMITS), ("x", [row]))
    ]
    return report.render(Results({}, tables), tables[1])


def measured(monkeypatch, spreads, busy=False):
    monkeypatch.setattr(steadiness, "is_busy", lambda: busy)
    attempts = ({OURS: Timing(1, spread), "peer": Timing(2, 0)} for spread in spreads)
    return steadiness.steadiest(lambda: next(attempts), 3)


def test_an_unsteady_timing_is_repeated(monkeypatch):
    text = rendered(Row(timings=measured(monkeypatch, [0.5, 0.1])))
    assert "2.00x" in text and "?" not in text


def test_one_that_stays_unsteady_is_marked(monkeypatch):
    timings = measured(monkeypatch, [0.5, 0.3, 0.4])
    assert timings[OURS].spread == 0.3
    assert "2.00x?" in rendered(Row(timings=timings))


def test_a_busy_machine_gets_a_mark_and_no_mean(monkeypatch):
    text = rendered(Row(timings=measured(monkeypatch, [0, 0, 0], busy=True)))
    assert "2.00x?" in text and "busy" in text and "geometric mean" not in text


@pytest.mark.parametrize(
    "work, said",
    [
        ({"flops": 274 * 10**7}, "withheld"),
        ({"flops": 274 * 10**7, "facts": {"algorithm": "winograd"}}, "274% by Winograd"),
        ({"bytes": 120 * 10**7}, "120% by reading"),
        ({"bytes": 274 * 10**7}, "withheld"),
    ],
)
def test_no_row_passes_its_limit_without_a_reason(work, said):
    text = rendered(Row(timings={OURS: Timing(1, 0)}, **work))
    assert said in text and ("274%" in said or "274%" not in text)


@pytest.mark.sweep
def test_processes_that_spin_make_the_machine_busy():
    command = [sys.executable, "-uc", "print(); [0 for _ in iter(int, 1) if 0]"]
    count = 3 * len(os.sched_getaffinity(0))
    spinning = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(count)]
    try:
        for process in spinning:
            process.stdout.readline()
        with nbops.flags_guard({"num_threads": count // 3}):
            assert steadiness.is_busy()
    finally:
        for process in spinning:
            process.kill()
            process.communicate()


def test_the_heading_names_the_peers_kernels_and_what_may_slow_them(monkeypatch):
    monkeypatch.setenv("OPENBLAS_CORETYPE", "Haswell")
    heading = report.heading(Results(environment.describe(CPU)))
    assert "NumPy runs" in heading and "OPENBLAS_CORETYPE is set" in heading
