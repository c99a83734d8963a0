"""Every suite of every page runs. `make sweep` does so with none of the stand-ins below."""

import functools
import re
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

import nbops
from nbops import nn
from nbops.benchmark import pages, steadiness
from nbops.benchmark.environment import CHECKOUT
from nbops.benchmark.resnet50_layers import distinct_layers, layers
from nbops.benchmark.results import Results
from nbops.benchmark.suites import compiled, layer_inputs, tuning
from nbops.benchmark.suites.gemm import square
from nbops.cli import main
from nbops.kernels.search import cpu_choice
from nbops.kernels.search.requests import GemmRequest
from nbops.runtime import timer
from tests.nn import torch_resnet


def in_this_process(function, *arguments, **environment):
    return function(*arguments)


def tiny(layer):
    return layer.resized(h=9, w=9, c=24, k=8)


def shrink_autodiff(page, patch):
    patch(page, "FIRST_GRADIENT", dict.fromkeys(page.FIRST_GRADIENT, "pass"))
    patch(page.gc, "collect", lambda: 0)


def shrink_compile(page, patch):
    for library in (nbops, torch):
        patch(library, "compile", lambda function, **_: function)
    patch(torch.compiler, "reset", lambda: None)
    patch(compiled, "chain", lambda s, name, _, chain=compiled.chain: chain(s, name, (4, 8)))
    patch(page, "FIRST_STEP", "pass")


def shrink_cpu(page, patch):
    patch(page, "layers", lambda batch: map(tiny, layers(batch)))
    patch(torch_resnet, "resnet50", lambda: torch.nn.Conv2d(3, 8, 1))
    patch(page, "fuse_residual_blocks", lambda model: model)
    patch(layer_inputs, "sized_layers", lambda _: Counter(map(tiny, distinct_layers(2))))


def shrink_emulator(page, patch):
    patch(page, "LOOP", 10)
    patch(page, "in_new_process", lambda timed, _, sizes, **__: timed(False, sizes))


def shrink_numba_suite(page, patch):
    suite = page.numba_suite
    tests = {"test_a.py::test_b": suite.Outcome("passed", 1.0)}
    tests["test_intrinsics.py::Test::test_issue_9229"] = suite.Outcome("failed", 1.0)
    faults = [{"kind": "race", "file": "/test_exception.py", "line": 1}]
    patch(suite, "run", lambda *_, **__: suite.Finished(tests, faults))


def planned_reports(plan):
    """The plans' own figures stand in for the emulator's, which would take many compiles."""
    import _counts

    counts = {"bank_conflicts": 0, "footprint_by_argument": {}, "instructions": {"mov": 1}}
    return [SimpleNamespace(footprint_bytes=_counts.footprint(x), **counts) for x in plan.steps]


def shrink_fold_accuracy(page, patch):
    patch(page, "PIXELS_PER_BLOCK", 64)


def shrink_footprint(page, patch):
    patch(page._plans, "emulate", planned_reports)


def shrink_groups(page, patch):
    patch(page, "CALLS", {"conv2d": ()})
    patch(page, "NARROW", [(3, 8, 1, 1)])
    patch(page, "DEPTHWISE", page.NARROW)


def shrink_pytorch(page, patch):
    patch(page, "BACKENDS", dict.fromkeys(page.BACKENDS))
    patch(page, "BATCH", 2)
    patch(page, "in_new_process", in_this_process)


def shrink_training_step(page, patch):
    """A step of one GEMM, which other tests compile too."""
    plan = page._plans.plan(GemmRequest(2048, 2048, 2048, "float16"), page.H100)
    step = page._dry_step.Launched("gemm", 0, plan.steps[0])
    around = [page._dry_step.Launched(name, 1) for name in ("normalise", "convert_each")]
    calls = [(SimpleNamespace(name="gemm"),)]
    recording = page._dry_step.Recording([around[0], step, around[1]], calls)
    patch(page, "recorded", lambda *_: recording)
    patch(page, "at_batch_2", lambda *_: plan)
    patch(page._plans, "emulate", planned_reports)


def shrink_launch_cost(page, patch):
    patch(page, "CALLS", page.CALLS[:1])


def shrink_machine_code(page, patch):
    """One GEMM in all, which other tests compile too. It stands in for Triton's as well."""
    spec, small = page.target_spec("sm_80"), GemmRequest(128, 128, 128, "float16")
    (step,) = page._plans.plan(small, spec).steps
    peer = SimpleNamespace(name=step.name, asm={"ptx": step.code(spec).ptx})
    patch("tests.emulator.triton_matmul.compile_matmul", lambda *_: peer)
    patch(page, "MMA", [step.config])
    patch(page, "WGMMA", [step.config])
    patch(page, "LARGE", (128, 128, 128))
    patch(page, "ARCHES", ["sm_80"])
    operations = {request.operation for request in page.default_requests(quick=True)}
    assert operations >= {"gemm", "conv_bn", "fused_backward"}
    patch(page, "default_requests", lambda quick: [small])


def shrink_resnet50(page, patch):
    for library, model in ((nn, nn.ResNet), (torch_resnet, torch_resnet.ResNet)):
        patch(library, "resnet50", functools.partial(model, (1,), 10, bottleneck=True, width=4))
    patch(page, "in_new_process", in_this_process)
    patch(page, "resident_peak", functools.partial(next, iter(range(page.resident_peak(), 2**60))))


def shrink_tuning(page, patch):
    """Each search has only NumPy to choose, so nothing is compiled."""
    patch("nbops.kernels.cpu.config.algorithms", lambda problem: ("blas",))
    patch(cpu_choice, "is_worth_tuning", lambda problem: True)
    patch(tuning, "_CPU", [square(16)])
    patch(page, "distinct_layers", lambda batch: map(tiny, distinct_layers(batch)))


@pytest.fixture
def shrunk(monkeypatch, tmp_path):
    """Load a page, with small sizes and stand-ins for what takes seconds to compile or start."""
    monkeypatch.setattr(pages, "RESULTS", tmp_path)
    monkeypatch.setattr(timer, "wait_for_idle_threads", lambda: None)
    monkeypatch.setattr(steadiness, "is_busy", lambda: False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()

    def load(name):
        page = pages.load(name)
        globals()[f"shrink_{name}"](sys.modules[name], monkeypatch.setattr)
        return page

    yield load
    torch.set_num_threads(threads)


@pytest.mark.parametrize("name", pages.NAMES)
def test_a_quick_page_runs_every_suite_and_saves_no_page(name, shrunk, tmp_path):
    page, saved = shrunk(name), tmp_path / "results.json"
    status = main(["bench", "--page", name, "--quick", "--json", str(saved)])
    results = Results.load(saved)
    assert not status, "\n".join(text for row in results.failed_rows for text in row.failures)
    assert [table.suite for table in results.tables] == [*page.suites, "goals"]
    assert all(row.timings or row.facts for table in results.tables for row in table.rows)
    assert list(tmp_path.iterdir()) == [saved]


def test_a_full_run_rewrites_the_page_unless_a_case_fails(shrunk, tmp_path, monkeypatch):
    page, footprint = shrunk("footprint"), sys.modules["footprint"]
    assert main(["bench", "--page", "footprint"]) == 0
    text = (tmp_path / "footprint.md").read_text()
    assert '`make bench ARGS="--page footprint"` on ' in text
    assert text.count("\n## ") == len(page.suites) + 1
    assert re.search(r"\| dual\+add +\| +5 \|", text)

    (tmp_path / "footprint.md").unlink()
    monkeypatch.setattr(footprint._plans, "emulate", None)
    assert main(["bench", "--page", "footprint"]) == 1
    assert not list(tmp_path.iterdir())


def test_each_script_has_a_page_and_each_page_a_script():
    for pattern in ("[!_]*.py", "results/*.md"):
        assert {path.stem for path in (CHECKOUT / "bench").glob(pattern)} == set(pages.NAMES)


@pytest.mark.sweep
@pytest.mark.parametrize("name", pages.NAMES)
def test_a_script_runs(name, tmp_path):
    command = [sys.executable, CHECKOUT / "bench" / f"{name}.py", "--quick"]
    finished = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "Goals" in finished.stdout
