import multiprocessing
import os
import subprocess
import sys
import time

import pytest

from nbops.benchmark.cases import Settings
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.gpu_check import command as gpu_check
from nbops.benchmark.gpu_check import gpu_tests, isolation
from nbops.benchmark.gpu_check.isolation import NOT_RUN
from nbops.benchmark.gpu_check.sections import NAMES
from nbops.benchmark.results import Results, Row, Table
from nbops.benchmark.suites import Suite
from nbops.runtime.devices import has_gpu
from nbops.runtime.toolchain import compiler

UNRULY = Suite("tests.benchmark.unruly_suite", is_default=False)
NEVER = time.monotonic() + 1e6


def rehearsal(folder, *arguments):
    command = [sys.executable, "-m", "nbops.benchmark.gpu_check", "--rehearse", *arguments]
    options = {"cwd": CHECKOUT, "env": os.environ | {"OUT": str(folder)}}
    finished = subprocess.run(command, capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    tables = Results.load(folder / "gpu-check-rehearsal.json").tables
    assert all(table.rows and not table.timed_rows for table in tables)
    return {table.suite: table for table in tables}, finished.stdout


def test_a_rehearsal_runs_both_of_hoppers_loops_and_reports_no_speed(tmp_path):
    tables, printed = rehearsal(tmp_path, "loops")
    assert [row.facts["loop"] for row in tables["loops"].rows] == ["mma", "wgmma TMA"]
    assert "Main loops in loops: wgmma 1, mma 1, TMA 1" in printed
    assert "Nothing was timed" in printed
    assert "FLOP" not in printed


@pytest.mark.sweep
def test_the_rehearsal_passes_every_section(tmp_path):
    tables, _ = rehearsal(tmp_path)
    assert tuple(tables) == NAMES
    assert list(tables["fused"].rows[0].errors) == ["nbops", "unfused"]
    assert "images/s" not in tables["resnet50"].rows[0].facts


def test_a_fault_costs_one_case_and_the_next_gets_a_new_process():
    rows = dict(isolation.isolated_rows(UNRULY, Settings("cpu"), range(4), NEVER))
    first, raises, second, dies = rows.values()
    assert first.facts["process"] != second.facts["process"]
    assert "ZeroDivisionError" in raises.failures[0]
    assert (dies.case, dies.failures) == ("dies", ["its process died with status 9"])


def test_hangs_are_stopped_and_the_deadline_blames_no_case():
    settings, impatient = Settings("cpu", quick=True), UNRULY._replace(seconds_per_case=0.5)
    rows = dict(isolation.isolated_rows(impatient, settings, range(3), NEVER))
    assert ["without a result" in row.failures[0] for row in rows.values()] == [True, True]
    assert not list(isolation.isolated_rows(UNRULY, settings, range(3), time.monotonic() + 0.5))
    assert not multiprocessing.active_children()


class Counting:
    """A section of two cases, which has time for ``budget`` of them."""

    def __init__(self, name, budget):
        self.name, self.budget, self.ran = name, budget, []

    def blank_table(self):
        rows = [Row(case, failures=[NOT_RUN]) for case in "xy"]
        return Table(self.name, self.name, "cpu", "float32", rows)

    def fill(self, table, deadline):
        pending = [index for index, row in enumerate(table.rows) if row.failures]
        for index in pending[: self.budget]:
            self.ran.append(table.rows[index].case)
            table.rows[index] = Row(table.rows[index].case)
            yield


def test_a_second_run_goes_on_unless_the_first_finished_or_the_code_changed(tmp_path):
    path = tmp_path / "results.json"

    def run(*budgets, source="old"):
        sections = [Counting(name, budget) for name, budget in zip("ab", budgets, strict=True)]
        results = gpu_check.resumed(path, {"source": source}, sections)
        gpu_check.run_sections(sections, results, path, NEVER)
        assert Results.load(path) == results
        return ["".join(section.ran) for section in sections], gpu_check.summary(results, path)

    ran, summary = run(2, 1)
    assert (ran, "Not finished: b." in summary) == (["xy", "x"], True)
    ran, summary = run(2, 2)
    assert (ran, "Not finished" in summary) == (["", "y"], False)
    assert run(1, 1)[0] == ["x", "x"]
    assert run(1, 1, source="new")[0] == ["x", "x"]


def test_a_broken_section_is_a_row_and_the_next_still_runs(tmp_path):
    sections, path = [Counting("a", "broken"), Counting("b", 2)], tmp_path / "results.json"
    gpu_check.run_sections(sections, gpu_check.resumed(path, {}, sections), path, NEVER)
    broken, sound = Results.load(path).tables
    assert broken.rows[-1].failures[0].startswith("the section: TypeError")
    assert sound.rows == [Row("x"), Row("y")]


COMPILED_AHEAD = """
import time
from nbops.benchmark import runner
from nbops.benchmark.gpu_check import precompile
from nbops.benchmark.cases import Settings
from nbops.benchmark.suites import SUITES
from nbops.runtime.toolchain import assembler, compiler
from nbops.tuning.workers import Pool

suite, settings, pool = SUITES["loops"], Settings("emulator", quick=True, peers=False), Pool(1)
assert precompile.compile_ahead(suite, settings, [0], pool, time.monotonic() + 600) == 1
pool.close()
del compiler.compile_ptx, assembler.assemble
assert runner.run_case(next(suite.cases(settings)), settings).failures == []
"""


def test_after_compiling_ahead_a_case_needs_no_compiler(tmp_path):
    environment = os.environ | {"FLAGS_cache_dir": str(tmp_path)}
    command = [sys.executable, "-c", COMPILED_AHEAD]
    subprocess.run(command, cwd=CHECKOUT, env=environment, check=True)


FAULTING_TESTS = """
import sys
from unittest import mock

import pytest

synchronize = sys.modules.setdefault("cupy", mock.Mock()).cuda.runtime.deviceSynchronize

@pytest.mark.cuda
@pytest.mark.parametrize("size", [1, 2, 3])
def test_size(size):
    if size == 2:
        synchronize.side_effect = RuntimeError("an illegal address")
    synchronize()
"""


def test_a_test_that_faults_the_gpu_fails_alone_and_finished_files_are_left(tmp_path, monkeypatch):
    folder = tmp_path / "tests" / "kernels"
    folder.mkdir(parents=True)
    for name in ("test_some.py", "test_done.py"):
        (folder / name).write_text(FAULTING_TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = cuda")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # for a quick start
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT))
    monkeypatch.setattr(gpu_tests, "CHECKOUT", tmp_path)
    monkeypatch.setattr(gpu_tests.threads, "count", lambda: 1)
    done = ["tests/kernels/test_done.py"]
    file, whole = gpu_tests.run(gpu_tests.Selection("not sweep"), 0, done, NEVER)
    assert (file.facts["passed"], file.facts["failed"], whole.failures) == (2, 1, [])
    assert file.failures[0].startswith("test_size[2]\n")
    assert "an illegal address" in file.failures[0]


def test_nvvm_comes_from_the_toolkit_of_nvcc_if_it_has_no_wheel(tmp_path, monkeypatch):
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho '#$ TOP=/opt/toolkit/bin/..' >&2")
    (tmp_path / "nvcc").chmod(0o755)
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    compiler._find_toolkit.__wrapped__()
    assert "CUDA_HOME" not in os.environ
    monkeypatch.setattr(compiler, "installed_versions", lambda packages: {})
    compiler._find_toolkit.__wrapped__()
    assert os.environ["CUDA_HOME"] == "/opt/toolkit"


def test_without_a_gpu_it_stops_at_once(tmp_path, capsys):
    if has_gpu():
        pytest.skip("there is a GPU")
    assert gpu_check.main(["--out", str(tmp_path / "results.json")]) == 2
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
