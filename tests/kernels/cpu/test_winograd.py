"""Winograd keeps a NaN or an infinity to its own windows, and can be turned off."""

import numpy as np
import pytest
import torch

import nbops
from nbops import kernels
from nbops.dtypes import FLOAT32
from nbops.kernels.cpu import blas_conv, config
from nbops.kernels.cpu.config import ConvProblem, CpuConfig
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search import cpu_choice, policy
from nbops.kernels.search.requests import ConvRequest
from nbops.tuning import results
from tests.kernels import reference
from tests.kernels.reference import assert_close, normal, wide

SHAPES = {"x": (2, 9, 10, 5), "weight": (35, 5, 3, 3), "dy": (2, 9, 10, 35)}


@pytest.fixture
def arrays(force_native, rng):
    force_native(CpuConfig("winograd", rows=30, columns=32, depth=32))
    return {name: normal(rng, shape, FLOAT32) for name, shape in SHAPES.items()}


def plain(x, weight, dy):
    return (
        kernels.conv2d(x, weight, padding=1),
        kernels.conv2d_dgrad(dy, weight, x.shape, padding=1),
        kernels.conv2d_wgrad(x, dy, weight.shape, padding=1),
    )


def by_pytorch(x, weight, dy):
    x, weight = wide(x, requires_grad=True), wide(weight, requires_grad=True)
    y = reference.conv2d(x, weight, padding=1)
    return y, *torch.autograd.grad(y, (x, weight), wide(dy))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, -1, 1, 2])
@pytest.mark.parametrize("holder", SHAPES)
def test_only_the_windows_that_hold_it_are_spoilt(arrays, holder, place, value):
    arrays[holder][1, place, place, place] = value
    for found, expected in zip(plain(**arrays), by_pytorch(**arrays), strict=True):
        assert_close(found, expected, FLOAT32)


@pytest.mark.parametrize("value", [1e37, 3e37, 1e38, 3e38])
def test_a_transform_that_overflows(arrays, value):
    arrays["x"][0, 3, 4, 0] = value
    arrays["weight"], arrays["dy"] = np.tanh(arrays["weight"]), np.tanh(arrays["dy"])
    assert all(np.isfinite(found).all() for found in plain(**arrays))


@pytest.mark.parametrize("holder", SHAPES)
def test_the_fused_kernels(arrays, holder, rng):
    arrays[holder][1, 2, 1, 2] = np.inf
    x, weight, dy = arrays.values()
    bn = reference.random_batch_norm(rng, x.shape, FLOAT32)
    y, dx, dw = by_pytorch(x, weight, dy)

    forward = kernels.fused_scale_bias_relu_conv_bn(x, weight, *np.ones((4, 35)), padding=1)
    assert_close(forward.output, y, FLOAT32)
    backward = kernels.fused_dconv_drelu_dbn(
        dy, weight, bn, padding=1, residual=np.zeros_like(x), conv_input=x
    )
    is_active = (bn.input - bn.mean) * bn.inv_std * bn.gamma + bn.beta > 0
    assert_close(backward.residual, np.where(is_active, dx, 0), FLOAT32)
    assert_close(backward.weight, dw, FLOAT32)


def test_finite_data_is_computed_once(arrays, monkeypatch):
    for name in ("forward", "dgrad", "wgrad"):
        monkeypatch.delattr(blas_conv, name)
    for found, expected in zip(plain(**arrays), by_pytorch(**arrays), strict=True):
        assert_close(found, expected, FLOAT32)


def test_the_flag_turns_it_off_even_where_it_won_a_search(tmp_path):
    geometry = ConvGeometry.parse((16, 56, 56, 64), (64, 64, 3, 3), 1, 1)
    problem, request = ConvProblem(geometry, FLOAT32), ConvRequest("conv2d", geometry, "float32")
    won = results.Result(finished=True)
    won.add(results.Trial({"algorithm": "winograd", "rows": 48, "columns": 64, "depth": 64}, 1e-3))
    with nbops.flags_guard({"cache_dir": tmp_path, "search_budget": 0}):
        results.save(cpu_choice.key_of(request), won)
        assert cpu_choice.choose(request, True, policy.epoch(True)).algorithm == "winograd"
        with nbops.flags_guard({"FLAGS_allow_winograd": False}):
            assert cpu_choice.choose(request, True, policy.epoch(True)) is None
            assert config.default(problem).algorithm == "tiled"
            assert "winograd" not in {choice.algorithm for choice in config.candidates(problem)}
