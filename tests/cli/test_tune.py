"""``nbops tune`` and ``nbops cache``."""

import re

import numpy as np
import pytest

import nbops
from nbops import kernels, nn, passes
from nbops.benchmark.cases import Settings
from nbops.benchmark.suites import tuning
from nbops.cli import main
from nbops.kernels import dispatch, gpu_plans
from nbops.kernels.problems import ConvProblem
from nbops.kernels.search import offline
from nbops.kernels.search.cpu_choice import CpuTask
from nbops.kernels.search.requests import ConvRequest, GemmRequest
from nbops.kernels.search.tuner import Tuner
from nbops.runtime.timer import Timing
from nbops.tuning import results, search
from nbops.tuning.results import Key, Result, Trial


def run(*words):
    try:
        return main(list(map(str, words)))
    except SystemExit as refusal:
        return refusal.code


def save(cache, problem, seconds):
    result = Result(finished=True)
    result.add(Trial({"x": 1 if seconds else 2}, seconds, 3 if seconds else 0))
    with nbops.flags_guard({"cache_dir": cache}):
        results.save(Key(problem, "device", "v1"), result)


def test_a_modelled_file_comes_back_as_the_same_configs(tmp_path, capsys):
    path = tmp_path / "new" / "best.csv"
    words = "tune", "gemm", "4096,6144", "--m", "4:15", "--dtype", "int8", "--target", "h100"
    for _ in range(2):
        assert run(*words, "--output", path) == 0
    assert capsys.readouterr().out.count("(modelled") == 6
    rows = offline.read(path).rows
    assert [(r.m, r.k, r.n, r.milliseconds) for r in rows] == [
        (m, 4096, 6144, 0) for m in (4, 8, 12)
    ]
    model = kernels.gemm_config(8, 6144, 4096, "int8", target="h100")
    with nbops.flags_guard({"enable_blaslt_global_search": 1, "cublaslt_device_best_config": path}):
        config = kernels.gemm_config(7, 6144, 4096, "int8", device="emulator:sm_90")
    assert (config, config.source) == (model, "file")


@pytest.mark.sweep
def test_a_layer_of_resnet50_is_checked_at_a_size_that_the_emulator_can_run(capsys):
    assert run("tune", "resnet50", "--target", "a100", "--layers", "layer1.0.conv2") == 0
    printed = capsys.readouterr().out
    assert printed.count("256x56x56x64 3x3 to 64") == printed.count("modelled") == 5


def test_a_block_is_tuned_alone_and_as_a_step_calls_it(capsys, monkeypatch):
    monkeypatch.setattr(Tuner, "tune", lambda *_: [])
    assert run("tune", "resnet50", "--target", "a100", "--layers", "layer2.0") == 0
    assert re.findall(r"\] (.*): always", capsys.readouterr().out.replace(" float16", "")) == [
        "conv_bn 256x56x56x256 1x1 to 128",
        "fused_backward 256x56x56x256 1x1 to 128 conv_input grad_add residual",
        "conv_bn 256x56x56x256 1x1 to 128 prologue x2",
        "fused_backward 256x56x56x256 1x1 to 128 conv_input grad_add pending",
        "conv_bn 256x56x56x128 3x3 to 128 stride=2 padding=1 prologue",
        "fused_backward 256x56x56x128 3x3 to 128 stride=2 padding=1",
        "fused_backward 256x56x56x128 3x3 to 128 stride=2 padding=1 conv_input",
        "conv_bn 256x28x28x128 1x1 to 512 prologue",
        "fused_backward 256x28x28x128 1x1 to 512",
        "fused_backward 256x28x28x128 1x1 to 512 conv_input pending",
        "conv_bn 256x56x56x256 1x1 to 512 stride=2",
        "conv2d_wgrad 256x56x56x256 1x1 to 512 stride=2",
        "conv2d_dgrad 256x28x28x256 1x1 to 512",
        "conv2d_wgrad 256x56x56x256 1x1 to 512 stride=2 pending",
        "conv2d_dgrad 256x28x28x256 1x1 to 512 pending",
    ]


def test_resnet50_is_tuned_for_every_call_of_a_fused_step(capsys, monkeypatch):
    calls = set()

    def note(operation, device, problem, layouts, *options):
        if isinstance(problem, ConvProblem) and "pool" not in operation.name:
            calls.add(str(ConvRequest.of(operation, problem, layouts)))
        return compile_plan(operation, device, problem, layouts, *options)

    compile_plan = gpu_plans.compile_plan
    monkeypatch.setattr(gpu_plans, "compile_plan", note)
    monkeypatch.setattr(gpu_plans, "dry_run", [])
    model = nn.resnet50(rng=0).to("emulator")
    network = nn.staged(model, lambda f: nbops.to_static(f, [passes.fuse_resunit]))
    images = nbops.tensor(np.zeros((2, 224, 224, 3), np.float16), device="emulator")
    try:
        with np.errstate(all="ignore"):
            network(images).sum().backward()
    finally:
        dispatch.forget_plans()  # which launch nothing

    monkeypatch.setattr(Tuner, "tune", lambda *_: [])
    assert run("tune", "resnet50", "--target", "a100", "--batch", "2") == 0
    assert len(calls) == 60
    assert calls <= set(re.findall(r"\] (.*): always", capsys.readouterr().out))


def test_the_cpu_is_measured(capsys):
    assert (
        run("tune", "gemm", "512x512", "8x8", "--m", "64", "--device", "cpu", "--budget", 0.1) == 0
    )
    measured, skipped, _ = capsys.readouterr().out.splitlines()
    assert "measured" in measured
    assert "nothing to tune" in skipped


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gemm 4096 --target h100", "expected K,N"),
        ("gemm 8,0 --target h100", "whole number"),
        ("gemm 8,8 --m 9:3 --target h100", "ends before"),
        ("gemm 8,8 --budget nan --target h100", "seconds"),
        ("gemm 8,8 --target b200", "target must be"),
        ("gemm 8,100000 --target h100", "2**31"),
        ("gemm 1,1 --m 1:2000000000 --target h100", "at most"),
        ("gemm 8,8 --device cpu -o best.csv", "for GPUs"),
        (f"gemm 8,8 --target h100 -o {__file__}", "line"),
        ("resnet50 --target h100 --layers block9", "no layer"),
    ],
)
def test_bad_arguments_are_refused_before_any_search(words, message, capsys, monkeypatch):
    monkeypatch.setattr(search, "search", None)
    assert run("tune", *words.split()) == 2
    assert message in capsys.readouterr().err


def test_results_are_listed_merged_and_cleared(tmp_path, capsys):
    mine, theirs = tmp_path / "mine", tmp_path / "theirs"
    save(mine, "both", 2e-3)
    save(theirs, "both", None)
    save(theirs, "only theirs", None)
    (theirs / "tuning" / "cut short.json").write_text("{")
    (mine / "notes").mkdir()
    (mine / "notes" / "mine.json").write_text("{}")
    with nbops.flags_guard({"cache_dir": mine}):
        assert run("cache", "merge", theirs, tmp_path / "absent") == 2
        assert run("cache", "merge", theirs) == 0
        assert "skipped 1" in capsys.readouterr().out
        assert run("cache") == 0
        both, only_theirs, total = capsys.readouterr().out.splitlines()[2:]
        assert both.split()[-3:] == ["measured", "2", "x=1"]
        assert "modelled" in only_theirs
        assert total.startswith("2 ")
        assert run("cache", "clear", "--all") == 0
        assert not list(results.stored())
    assert (mine / "notes" / "mine.json").exists()
    assert len(list(results.stored(theirs))) == 2


def test_the_benchmark_suite_shows_no_time_on_the_emulator():
    row = next(tuning.cases(Settings("emulator", quick=True, peers=False))).run()
    assert (row.failures, row.timings, row.facts["source"]) == ([], {}, "model")


def test_the_suite_reports_where_the_model_put_the_winner(monkeypatch):
    times, seen = iter([3.0, 1.0, 2.0]), {}

    def timer(rivals, repeats):
        seen.update({config: next(times, 4.0) for config in rivals if config not in seen})
        return [Timing(seen[config], 0) for config in rivals]

    monkeypatch.setattr(CpuTask, "calls", lambda task, settings: task.config_of(settings))
    monkeypatch.setattr(search, "timer_for", lambda _: timer)
    monkeypatch.setattr(search, "_MOST_REPEATS", 3)
    (tuned,) = Tuner.of("cpu", None, 1000, afresh=True).tune(GemmRequest(64, 512, 513, "float32"))
    results.clear()
    facts = tuning.ranking(tuned)
    assert facts["winner's rank"] == f"2 of {facts['tried']}"
    assert 0 < facts["correlation"] < 1
