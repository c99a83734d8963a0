import multiprocessing
import subprocess
import sys
import time

import pytest

from nbops.benchmark import gpu_check, isolation, kernel_tests
from nbops.benchmark.contest import Settings
from nbops.benchmark.results import Results, Row, Table
from nbops.benchmark.suites import SUITES, Suite
from nbops.runtime.devices import has_gpu

UNRULY = Suite("tests.benchmark.unruly_suite", is_default=False, weight=1)


def test_the_rehearsal_passes_every_section(tmp_path, monkeypatch):
    monkeypatch.setenv("OUT", str(tmp_path))
    command = [sys.executable, "-m", "nbops.benchmark.gpu_check", "--rehearse", "--seconds=3000"]
    finished = subprocess.run(command, cwd=kernel_tests.ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    (path,) = tmp_path.iterdir()
    tables = {table.suite: table for table in Results.load(path).tables}
    assert list(tables) == ["tests", *SUITES]
    assert tables["tests"].rows[-1].facts == {"passed": 1}
    assert [row.case.split()[1] for row in tables["loops"].rows] == ["mma", "wgmma"]
    assert list(tables["fused"].rows[0].errors) == ["nbops", "unfused", "PyTorch"]
    assert not any(table.timed_rows for table in tables.values())


def test_a_fault_costs_one_case_and_the_next_gets_a_new_process():
    rows = isolation.isolated_rows(UNRULY, Settings("cpu"), seconds=600, seconds_per_case=600)
    first, raises, second, dies = rows
    assert first.facts["process"] != second.facts["process"]
    assert "ZeroDivisionError" in raises.failures[0]
    assert (dies.case, dies.failures) == ("dies", ["its process died with status 9"])


def test_a_hang_is_stopped_and_what_it_crowded_out_is_reported():
    settings = Settings("cpu", quick=True)
    hangs, after = isolation.isolated_rows(UNRULY, settings, seconds=2, seconds_per_case=600)
    assert "without a result" in hangs.failures[0]
    assert "not run" in after.failures[0]
    assert not multiprocessing.active_children()


def test_sections_share_the_time_and_save_as_they_go(tmp_path):
    path, limits = tmp_path / "results.json", []

    def rows(seconds):
        limits.append(seconds)
        yield Row("kept")
        assert Results.load(path).tables[-1].rows == [Row("kept")]
        raise LookupError("broken section")

    sections = [gpu_check.Section(Table(name, name, "cpu", "float32"), 1, rows) for name in "ab"]
    gpu_check.run_sections(sections, Results({}), path, time.monotonic() + 1e6)
    assert limits == pytest.approx([5e5, 1e6], rel=1e-3)
    failures = [row.failures[0].splitlines()[0] for row in Results.load(path).failed_rows]
    assert failures == ["the section: LookupError: broken section"] * 2


def test_compiling_ahead_shares_out_every_case(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(isolation.threads, "count", lambda: 2)
    isolation.compile_ahead([UNRULY], Settings("cpu"), seconds=600)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "b", "c"]
    assert not multiprocessing.active_children()


FAULTING_TESTS = """
import sys
from unittest import mock

import pytest

synchronize = sys.modules.setdefault("cupy", mock.Mock()).cuda.runtime.deviceSynchronize

@pytest.mark.parametrize("device", ["cuda", "cpu"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_size(device, size):
    if size == 2:
        synchronize.side_effect = RuntimeError("an illegal address")
    synchronize()
"""


def test_a_kernel_test_that_faults_the_gpu_fails_alone(tmp_path, monkeypatch):
    (tmp_path / "test_some.py").write_text(FAULTING_TESTS)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # for a quick start
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    monkeypatch.setattr(kernel_tests, "ROOT", tmp_path)
    monkeypatch.setattr(kernel_tests.threads, "count", lambda: 1)
    file, whole = kernel_tests.run("cuda", "test_some.py", seconds=600)
    assert (file.facts, file.failures) == ({"passed": 2, "failed": 1}, ["test_size[2-cuda]"])
    assert "an illegal address" in whole.failures[0]


def test_without_a_gpu_it_stops_at_once(tmp_path, capsys):
    if has_gpu():
        pytest.skip("there is a GPU")
    assert gpu_check.main(["--out", str(tmp_path / "results.json")]) == 2
    assert "needs an NVIDIA GPU" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
