"""Grouped and depthwise convolutions, and ReLU6, in the plain and the fused kernels."""

import numpy as np
import pytest
import torch

import nbops
from nbops import kernels
from nbops.dtypes import FLOAT16
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search import self_test
from nbops.kernels.search.gpu_trials import plan_of
from nbops.kernels.search.requests import ConvRequest
from nbops.runtime.devices.gpu_specs import target_spec
from tests.kernels import reference
from tests.kernels.reference import FLOATS, ON_MMA, assert_close, fenced, normal, wide
from tests.kernels.test_conv import check_all_three, with_unit_gradient
from tests.kernels.test_fused_backward import Unit, resolve
from tests.kernels.test_fused_forward import check_conv_bn

IN_SWEEP = pytest.mark.quick_on()  # on a GPU, where each is three more compiles
SAME, HALVED = {"padding": 1}, {"padding": 1, "stride": 2}
LOPSIDED = {"stride": (3, 2), "padding": ((0, 2), (3, 1)), "dilation": (1, 2)}


def grouped(image, groups, inputs, outputs, taps, options):
    return (
        (*image, groups * inputs),
        (groups * outputs, inputs, *taps),
        options | {"groups": groups},
    )


@pytest.mark.parametrize(
    "shapes",
    [
        pytest.param(grouped((2, 11, 19), 75, 1, 1, (3, 3), SAME), id="depthwise", marks=ON_MMA),
        pytest.param(grouped((2, 9, 8), 5, 4, 4, (3, 3), HALVED), id="fours", marks=ON_MMA),
        pytest.param(grouped((2, 9, 8), 3, 8, 16, (3, 3), HALVED), id="chunks", marks=ON_MMA),
        pytest.param(grouped((2, 7, 9), 3, 3, 5, (2, 3), LOPSIDED), id="ragged", marks=ON_MMA),
        *(
            pytest.param(shapes, id=name, marks=IN_SWEEP)
            for name, shapes in {
                "depthwise, stride 2": grouped((2, 21, 34), 24, 1, 1, (3, 3), HALVED),
                "depthwise, 7x7": grouped((1, 9, 10), 16, 1, 1, (7, 7), {"padding": 3}),
                "depthwise, lopsided": grouped((2, 9, 11), 3, 1, 1, (2, 3), LOPSIDED),
                "depthwise, dilated": grouped(
                    (1, 9, 14), 8, 1, 1, (3, 3), {"padding": 12, "dilation": 12}
                ),
                "depthwise, 1x1": grouped((2, 5, 6), 9, 1, 1, (1, 1), {}),
                "depthwise, a long line": grouped((2, 1, 1100), 8, 1, 1, (1, 31), {}),
                "a long stride": grouped((2, 4, 3), 8, 1, 1, (3, 3), SAME | {"stride": 1000}),
                "a multiplier": grouped((2, 6, 5), 6, 1, 2, (3, 3), SAME),
                "pairs": grouped((2, 6, 5), 7, 2, 2, (3, 5), SAME),
                "pointwise": grouped((2, 6, 5), 4, 16, 8, (1, 1), {}),
                "wide": grouped((1, 13, 12), 2, 72, 40, (3, 3), SAME),
            }.items()
        ),
    ],
)
def test_geometries(device, dtype, rng, shapes):
    check_all_three(rng, shapes, dtype, device, fenced)


@IN_SWEEP
def test_random_geometries(device, dtype, rng):
    for inputs, outputs in [(1, 1), (1, 1), (2, 2), (4, 4), (8, 8), (8, 8), (5, 2), (1, 3)]:
        taps, stride, dilation = (tuple(rng.integers(1, 5, 2).tolist()) for _ in range(3))
        padding = tuple(map(tuple, rng.integers(0, 3, (2, 2)).tolist()))
        image = (2, *((np.array(taps) - 1) * dilation + rng.integers(1, 12, 2)).tolist())
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        shapes = grouped(image, int(rng.integers(2, 12)), inputs, outputs, taps, options)
        check_all_three(rng, shapes, dtype, device)


@pytest.mark.parametrize("element", FLOATS, ids=str)
@pytest.mark.parametrize("width", [1, 8])
@IN_SWEEP
def test_dtypes(device, rng, element, width):
    check_all_three(rng, grouped((1, 5, 6), 3, width, width, (3, 3), SAME), element, device)


@pytest.mark.parametrize("width", [1, 8])
@IN_SWEEP
def test_awkward_storage(device, dtype, rng, store, width):
    check_all_three(rng, grouped((2, 4, 3), 8, width, width, (2, 2), {}), dtype, device, store)


@pytest.mark.parametrize("width", [1, 4, 8])
@IN_SWEEP
def test_an_infinity_stays_in_its_group_and_its_windows(device, dtype, width):
    x, weight = np.ones((1, 3, 6, 4 * width), dtype), np.ones((4 * width, width, 3, 3), dtype)
    x[0, 1, 0, width] = x[0, 1, 5] = np.inf  # no window of stride 2 reaches the last column
    y, _, dw = with_unit_gradient(x, weight, device, groups=4, stride=2)
    spoilt = np.zeros((2, 4, width), bool)
    spoilt[0, 1] = True
    assert y == np.where(spoilt, np.inf, 9 * width).ravel().tolist()
    wanted = np.full(weight.shape, 2.0)
    wanted[width : 2 * width, 0, 1, 0] = np.inf
    assert dw == wanted.ravel().tolist()


FUSED = [
    pytest.param(20, 1, 1, SAME, id="depthwise", marks=ON_MMA),
    pytest.param(3, 8, 16, HALVED, id="chunks", marks=ON_MMA),
    pytest.param(5, 4, 4, HALVED, id="fours", marks=IN_SWEEP),
    pytest.param(23, 3, 5, SAME, id="ragged", marks=IN_SWEEP),
    pytest.param(1, 16, 24, SAME, id="no groups", marks=IN_SWEEP),
]


@pytest.mark.parametrize("groups, inputs, outputs, conv", FUSED)
def test_the_fused_forward(device, dtype, rng, groups, inputs, outputs, conv):
    shape, options = (3, 13, 18, groups * inputs), {"groups": groups, "activation": "relu6", **conv}
    prologue = "mean", "scale", "bias"
    check_conv_bn(rng, dtype, device, shape, 3, prologue, filters=groups * outputs, **options)


@pytest.mark.parametrize("groups, inputs, outputs, conv", FUSED)
@pytest.mark.parametrize("mode", ["plain", pytest.param("dual", marks=IN_SWEEP)])
def test_the_fused_backward(device, dtype, rng, groups, inputs, outputs, conv, mode):
    shape, options = (3, 13, 18, groups * inputs), {"groups": groups, "activation": "relu6", **conv}
    unit = Unit(rng, dtype, mode, mode == "dual", shape, 3, groups * outputs, **options)
    assert 0.1 < (unit.forward()[0] == 6).double().mean() < 0.9
    unit.check(unit.run(device))


@pytest.mark.parametrize("width", [1, 8])
@IN_SWEEP
def test_a_pending_gradient(device, dtype, rng, width):
    pending = Unit(rng, dtype).run(device, defer=True).input
    x, weight = normal(rng, (2, 6, 5, 16), dtype), normal(rng, (16, width, 3, 3), dtype)
    exact, options = (wide(x, True), wide(weight, True)), {"padding": 1, "groups": 16 // width}
    dx, dw = torch.autograd.grad(reference.conv2d(*exact, **options), exact, wide(resolve(pending)))
    assert_close(
        kernels.conv2d_dgrad(pending, weight, x.shape, **options, device=device), dx, dtype
    )
    assert_close(
        kernels.conv2d_wgrad(x, pending, weight.shape, **options, device=device), dw, dtype
    )


@ON_MMA
def test_relu6_stops_at_6_and_keeps_nan(device, dtype):
    x = np.array([[-np.inf, -1, 0, 5.5, 6, 7, np.inf, np.nan]], dtype)
    y = kernels.fused_scale_bias_add_relu(
        x, np.ones(8), np.zeros(8), activation="relu6", device=device
    )
    np.testing.assert_equal(y, [[0, 0, 0, 5.5, 6, 6, 6, np.nan]])


@pytest.mark.parametrize("n, c, k", [(0, 4, 2), (2, 0, 2), (2, 4, 0)])
def test_empty_arrays(n, c, k):
    x, weight = np.ones((n, 3, 4, c)), np.ones((k, c // 2, 3, 3))
    y, dx, dw = with_unit_gradient(x, weight, "cpu", padding=1, groups=2)
    assert (y, dx, dw) == ([0] * (n * 12 * k), [0] * x.size, [0] * weight.size)


@pytest.mark.parametrize(
    "shape, groups, error, message",
    [
        ((4, 2, 1, 1), 4, ValueError, "groups must divide the 6 channels of x and the 4 filters"),
        ((4, 6, 1, 1), 2, ValueError, r"weight must be \[K, 3, R, S\].* in 2 groups"),
        ((4, 6, 1, 1), 0, ValueError, "groups must be at least 1"),
        ((4, 3, 1, 1), 2.0, TypeError, "groups must hold whole numbers"),
    ],
)
def test_bad_groups(shape, groups, error, message):
    with pytest.raises(error, match=message):
        kernels.conv2d(np.ones((1, 2, 2, 6)), np.ones(shape), groups=groups)


def test_a_bad_activation():
    with pytest.raises(ValueError, match="activation must be 'relu' or 'relu6', got 'gelu'"):
        kernels.fused_scale_bias_add_relu(*np.ones((3, 2)), activation="gelu")


@pytest.mark.parametrize("stride", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_depthwise_moves_little_more_than_its_arrays(rng, stride):
    """By the sectors that warps ask for, which counts a halo each time that it is read."""
    x, weight = normal(rng, (2, 32, 32, 64), FLOAT16), normal(rng, (64, 1, 3, 3), FLOAT16)
    dy = normal(rng, (2, 32 // stride, 32 // stride, 64), FLOAT16)
    options = {"stride": stride, "padding": 1, "groups": 64, "device": "emulator"}
    for call in (
        lambda: kernels.conv2d(x, weight, **options),
        lambda: kernels.conv2d_dgrad(dy, weight, x.shape, **options),
        lambda: kernels.conv2d_wgrad(x, dy, weight.shape, **options),
    ):
        with nbops.profile() as profile:
            call()
        reports = [launch.report for launch in profile.launches]
        assert 32 * sum(r.sectors for r in reports) < 1.3 * (x.nbytes + dy.nbytes + weight.nbytes)
        assert reports[0].bank_conflicts == 0


@pytest.mark.sweep
def test_a_search_and_its_reference_take_groups(rng):
    x_shape, weight_shape, options = grouped((4, 20, 20), 6, 8, 8, (3, 3), SAME)
    with nbops.flags_guard({"search_budget": 1}):
        for device, dtype in (("cpu", np.float32), ("emulator", FLOAT16)):
            x, weight = normal(rng, x_shape, dtype), normal(rng, weight_shape, dtype)
            y = kernels.conv2d(x, weight, **options, exhaustive_search=True, device=device)
            assert_close(y, reference.conv2d(wide(x), wide(weight), **options), dtype)


def test_large_filters_get_a_tile_that_fits_or_the_tiled_kernel():
    spec, random = target_spec("sm_75"), np.random.default_rng(0)
    for _ in range(30):
        width, groups = random.choice([1, 1, 2, 4]).item(), int(random.integers(2, 99))
        r, s = random.choice([1, 3, 7, 16, 31, 32], 2).tolist()
        r, s = random.choice([(r, s), (1, 1024 // width), (32, 32 // width)]).tolist()
        stride, margin = (tuple(random.integers(1, top, 2).tolist()) for top in (5, 300))
        sizes = r + margin[0], s + margin[1], groups * width, groups * width, r, s
        geometry = ConvGeometry(1, *sizes, stride, groups=groups)
        for operation in ("conv2d", "fused_backward"):
            for step in plan_of(ConvRequest(operation, geometry, "float16"), spec)[0].steps:
                assert step.kernel.shared_bytes <= spec.shared_per_block
                assert step.kernel.threads % 32 == 0 and step.kernel.threads <= 256


@pytest.mark.parametrize("operation", ["conv_bn", "fused_backward"])
def test_a_gpu_has_self_tests_for_a_grouped_product(operation):
    spec, geometry = target_spec("sm_90"), ConvGeometry(8, 28, 28, 64, 64, 3, 3, groups=4)
    steps = plan_of(ConvRequest(operation, geometry, "float16"), spec)[0].steps
    checks = [self_test.checks_for(x.product, x.config, spec) for x in steps if x.product]
    assert checks and all(checks)
