"""The suites pass right kernels and fail wrong ones. Small cases take NumPy's path on cpu."""

import functools
from collections import Counter

import numpy as np
import pytest

from nbops import kernels
from nbops.benchmark import runner
from nbops.benchmark.cases import Settings, check_and_time, deferred
from nbops.benchmark.resnet50_layers import distinct_layers
from nbops.benchmark.suites import SUITES, gemm, layer_inputs, limits
from nbops.kernels.search import self_test

UNTIMED = Settings("cpu", timed=False)


@pytest.fixture(autouse=True)
def small_cases(monkeypatch):
    layers = Counter(layer.resized(h=9, w=9, c=24, k=8) for layer in distinct_layers(2))
    monkeypatch.setattr(layer_inputs, "sized_layers", lambda _: layers)
    monkeypatch.setattr(gemm, "_CPU", [gemm.GemmShape(33, 20, 17), gemm.GemmShape(5, 9, 40, True)])


def rows_of(suite, settings=UNTIMED):
    rows = [runner.run_case(case, settings) for case in SUITES[suite].cases(settings)]
    assert rows
    return rows


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
@pytest.mark.parametrize("suite", ["gemm", "conv", "fused"])
def test_every_contender_agrees_with_the_reference(suite, dtype):
    for row in rows_of(suite, Settings("cpu", dtype_name=dtype, timed=False)):
        assert not row.failures
        assert {"nbops", "PyTorch"} <= row.errors.keys()


def test_the_limits_are_a_copy_and_a_gemm(monkeypatch):
    monkeypatch.setattr(limits, "_MIB", 64)
    monkeypatch.setattr(gemm, "square", lambda size: gemm.GemmShape(8, 8, 8))
    copy, product = rows_of("limits")
    assert (copy.flops, copy.bytes, copy.errors) == (0, 2 * 128 * 64, {"nbops": 0})
    assert (product.flops, product.failures) == (1024, [])


def test_the_self_test_suite_has_each_loop_of_a_gpu_and_reports_a_failure(monkeypatch):
    monkeypatch.setattr(self_test, "run", lambda _, check: "wrong" * (check.config.loop == "mma"))
    rows = rows_of("selftest", Settings("emulator:sm_90"))
    found = {(row.facts["loop"], *row.failures) for row in rows}
    assert found == {("wgmma",), ("mma", "wrong"), ("fma",)}


def spoil(monkeypatch, name, change):
    kernel = getattr(kernels, name)

    def spoiled(*args, **options):
        result = kernel(*args, **options)
        change(result)
        return result

    monkeypatch.setattr(kernels, name, spoiled)


def failed_contenders(row):
    return [failure.partition(":")[0] for failure in row.failures]


def test_one_wrong_element_fails_a_linear_kernel(monkeypatch):
    for name in ("gemm", "conv2d", "conv2d_dgrad", "conv2d_wgrad"):
        spoil(monkeypatch, name, lambda result: np.put(result, 7, 100))
    for row in rows_of("gemm") + rows_of("conv"):
        assert failed_contenders(row) == ["nbops"]


@pytest.mark.parametrize(
    "name", ["weight", "input", "gamma", "beta", "residual", "input2", "gamma2", "beta2"]
)
def test_each_fused_gradient_is_checked(monkeypatch, name):
    spoiled = []

    def change(gradients):
        gradient = getattr(gradients, name)
        spoiled.append(gradient is not None)
        if gradient is not None:
            gradient *= 1.001

    spoil(monkeypatch, "fused_dconv_drelu_dbn", change)
    assert [failed_contenders(row) == ["nbops"] for row in rows_of("fused")] == spoiled
    assert any(spoiled)


def test_a_nan_fails_in_a_channel_that_is_not_sampled(monkeypatch):
    spoil(monkeypatch, "fused_dconv_drelu_dbn", lambda result: np.put(result.input, 2, np.nan))
    assert all(failed_contenders(row) == ["nbops"] for row in rows_of("fused"))


def test_only_contenders_that_are_right_are_timed_and_on_rotating_buffers():
    seen = set()

    def right(x):
        seen.add(id(x))
        return 0.0

    contenders = {
        "nbops": deferred(right),
        "wrong": deferred(lambda x: 1.0),
        "raises": lambda inputs: functools.partial(divmod, 1, 0),
    }
    row = check_and_time(
        Settings("cpu"), contenders, (np.ones(3),), float, flops=1, nbytes=16 << 20
    )
    assert list(row.timings) == ["nbops"]
    assert failed_contenders(row) == ["wrong", "raises"]
    assert "ZeroDivisionError" in row.failures[1]
    assert len(seen) == 4
