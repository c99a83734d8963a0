import numpy as np
import pytest
import torch

from nbops import kernels
from nbops.kernels.geometry import ConvGeometry
from tests.kernels import reference
from tests.kernels.reference import FLOATS, ON_WGMMA, assert_close, fenced, normal, wide

GEOMETRIES = {
    "pointwise": ((2, 5, 7, 16), (24, 16, 1, 1), {}),
    "pointwise, stride 2": ((2, 7, 6, 8), (16, 8, 1, 1), {"stride": 2}),
    "3x3": ((2, 9, 7, 24), (40, 24, 3, 3), {"padding": 1}),
    "3x3, no padding": ((3, 6, 11, 5), (7, 5, 3, 3), {}),
    "3x3, wide padding": ((1, 3, 4, 8), (8, 8, 3, 3), {"padding": ((3, 0), (2, 4))}),
    "3x3, stride 2": ((2, 8, 9, 16), (8, 16, 3, 3), {"stride": 2, "padding": 1}),
    "dilated": ((1, 9, 8, 8), (8, 8, 3, 3), {"padding": 2, "dilation": 2}),
    "stem": ((1, 15, 14, 3), (16, 3, 7, 7), {"stride": 2, "padding": 3}),
    "stem, even taps": (
        (2, 12, 17, 2),
        (9, 2, 2, 6),
        {"stride": (1, 4), "padding": ((0, 0), (1, 2))},
    ),
    "whole panels": ((3, 7, 6, 64), (64, 64, 3, 3), {"padding": 1}),
    "whole panels, strided": (
        (2, 9, 8, 128),
        (64, 128, 3, 2),
        {"stride": (2, 3), "padding": ((2, 0), (1, 1)), "dilation": (1, 2)},
    ),
    "lopsided": (
        (2, 9, 11, 3),
        (5, 3, 2, 3),
        {"stride": (3, 2), "padding": ((0, 2), (3, 1)), "dilation": (1, 2)},
    ),
}


def check_all_three(rng, shapes, dtype, device, store=np.asarray):
    x_shape, weight_shape, options = shapes
    x, weight = normal(rng, x_shape, dtype), normal(rng, weight_shape, dtype)
    exact = wide(x, True), wide(weight, True)
    y = reference.conv2d(*exact, **options)
    dy = normal(rng, tuple(y.shape), dtype)
    dx, dw = torch.autograd.grad(y, exact, wide(dy))

    x, weight, dy = store(x), store(weight), store(dy)
    options = {**options, "device": device}
    assert_close(kernels.conv2d(x, weight, **options), y, dtype)
    assert_close(kernels.conv2d_dgrad(dy, weight, x_shape, **options), dx, dtype)
    assert_close(kernels.conv2d_wgrad(x, dy, weight_shape, **options), dw, dtype)


@pytest.mark.parametrize("name", GEOMETRIES)
def test_geometries(device, dtype, rng, name):
    check_all_three(rng, GEOMETRIES[name], dtype, device, fenced if "stem" in name else np.asarray)


@pytest.mark.parametrize("channels", [8, pytest.param(64, marks=ON_WGMMA)])  # by cp.async, by TMA
def test_random_geometries(device, dtype, rng, channels):
    for _ in range(12):
        taps, stride, dilation = (tuple(rng.integers(1, 5, 2).tolist()) for _ in range(3))
        padding = tuple(map(tuple, rng.integers(0, 3, (2, 2)).tolist()))
        reach = (np.array(taps) - 1) * dilation + 1
        x_shape = (2, *(reach + rng.integers(0, 7, 2)).tolist(), channels)
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        check_all_three(rng, (x_shape, (channels, channels, *taps), options), dtype, device)


def test_a_pixel_beside_a_stems_window_stays_out_of_it(device, dtype):
    x = np.ones((1, 3, 13, 3), dtype)
    x[:, :, 7] = np.inf
    y = kernels.conv2d(x, np.ones((8, 3, 1, 7), dtype), (1, 2), device=device)
    assert y[0, 0, :, 0].tolist() == [21, np.inf, np.inf, np.inf]


def test_a_stride_far_longer_than_the_image(device, dtype, rng):
    options = {"stride": (100_000, 9), "padding": ((1, 1), (2, 8))}
    check_all_three(rng, ((2, 4, 3, 8), (8, 8, 3, 3), options), dtype, device)


@pytest.mark.parametrize("element", FLOATS, ids=str)
@pytest.mark.quick_on()  # the fused kernels' tests run the same three products in each type
def test_dtypes(device, rng, element):
    check_all_three(rng, ((1, 5, 6, 8), (8, 8, 3, 3), {"padding": 1}), element, device)


@pytest.mark.quick_on_cuda
def test_awkward_storage(device, dtype, rng, store):
    check_all_three(rng, ((2, 4, 3, 8), (8, 8, 2, 2), {}), dtype, device, store)


@pytest.mark.quick_on_cuda
def test_the_weight_gradient_is_stored_channels_last(device, dtype, rng):
    x, dy = normal(rng, (1, 4, 4, 8), dtype), normal(rng, (1, 3, 3, 16), dtype)
    dw = kernels.conv2d_wgrad(x, dy, (16, 8, 2, 2), device=device)
    assert dw.transpose(0, 2, 3, 1).flags.c_contiguous


def with_unit_gradient(x, weight, device, **options):
    y = kernels.conv2d(x, weight, device=device, **options)
    dx = kernels.conv2d_dgrad(np.ones_like(y), weight, x.shape, device=device, **options)
    dw = kernels.conv2d_wgrad(x, np.ones_like(y), weight.shape, device=device, **options)
    return [result.ravel().tolist() for result in (y, dx, dw)]


@pytest.mark.quick_on_cuda
def test_cells_between_windows_get_zero(device, dtype):
    x = np.arange(1, 8, dtype=dtype).reshape(1, 1, 7, 1)
    weight = np.array([2, 5], dtype).reshape(1, 1, 1, 2)
    results = with_unit_gradient(x, weight, device, stride=3)
    assert results == [[12, 33], [2, 5, 0, 2, 5, 0, 0], [5, 7]]
    _, dx, _ = with_unit_gradient(x, weight, device, stride=2, dilation=2)
    assert dx == [2, 0, 7, 0, 7, 0, 5]


def test_rows_past_the_last_window_get_zero(device, dtype):
    x = np.arange(1, 7, dtype=dtype).reshape(1, 6, 1, 1)
    weight = np.array([1, 2, 3], dtype).reshape(1, 1, 3, 1)
    assert with_unit_gradient(x, weight, device, stride=2)[:2] == [[14, 26], [1, 2, 4, 2, 3, 0]]


def test_odd_channels_let_no_filler_in(device, dtype):
    x = fenced(np.arange(1, 6, dtype=dtype).reshape(1, 1, 1, 5))
    weight = fenced(np.repeat([1, 2, 3], 5).astype(dtype).reshape(3, 5, 1, 1))
    assert with_unit_gradient(x, weight, device) == [[15, 30, 45], [6] * 5, [1, 2, 3, 4, 5] * 3]


def test_one_channel_with_channels_last_weights(device, dtype):
    x = np.arange(1, 10, dtype=dtype).reshape(1, 3, 3, 1)
    weight = np.arange(1, 9, dtype=dtype).reshape(2, 2, 2, 1).transpose(0, 3, 1, 2)
    y = kernels.conv2d(x, weight, device=device)[0].transpose(2, 0, 1)
    assert y.tolist() == [[[37, 47], [67, 77]], [[85, 111], [163, 189]]]


@pytest.mark.parametrize("n, h, c, k", [(0, 4, 3, 2), (2, 0, 3, 2), (2, 4, 0, 2), (2, 4, 3, 0)])
@pytest.mark.quick_on_cuda
def test_empty_arrays(device, dtype, n, h, c, k):
    x, weight = np.ones((n, h, 4, c), dtype), np.ones((k, c, 3, 3), dtype)
    y, dx, dw = with_unit_gradient(x, weight, device, padding=1)
    assert (y, dx, dw) == ([0] * (n * h * 4 * k), [0] * x.size, [0] * weight.size)


@pytest.mark.parametrize(
    "given, stride, padding",
    [
        (2, 1, ((2, 2), (2, 2))),
        ((1, 2), 1, ((1, 1), (2, 2))),
        ([[0, 1], [2, 3]], 1, ((0, 1), (2, 3))),
        ((0, 1, 2, 3), 1, ((0, 1), (2, 3))),
        ("valid", 1, ((0, 0), (0, 0))),
        ("same", 1, ((1, 1), (1, 2))),
        ("same", 2, ((0, 1), (1, 2))),
    ],
)
def test_forms_of_padding(given, stride, padding):
    assert ConvGeometry.parse((1, 8, 9, 1), (1, 1, 3, 4), stride, given).padding == padding
