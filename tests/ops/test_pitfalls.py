"""Inputs on which other libraries have shipped wrong answers, on every path."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import ops

INF, NAN = np.inf, np.nan
pytestmark = pytest.mark.filterwarnings("error")


def column(values, dtype):
    return np.array(values, dtype)[:, None]


def test_batch_norm_does_not_cancel(run):
    x = column([20000, 20001, 20002, 20003], np.float32)
    assert_allclose(
        run(ops.batch_norm, x)[0][:, 0], [-1.341635, -0.447212, 0.447212, 1.341635], 2e-6
    )
    assert run(lambda x: ops.batch_norm(x, return_stats=True)[2], x)[0] == 1.25
    assert run(ops.var, x)[0] == 1.25


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_constant_channel_normalises_to_zero(run, dtype):
    x = column([3000001.1 if dtype == np.float64 else 3000001] * 7, dtype)
    assert_array_equal(run(ops.batch_norm, x)[0], 0)
    assert_array_equal(run(ops.layer_norm, x.T)[0], 0)


def test_batch_norm_of_one_value(run):
    with pytest.raises(ValueError, match="more than 1 value"):
        run(ops.batch_norm, [[7.0]])
    y = run(lambda x: ops.batch_norm(x, None, None, np.ones(1), np.full(1, 4.0)), [[7.0]])[0]
    assert_allclose(y, 2.999996, 1e-6)


def test_half_precision_batch_norm_widens(run):
    x = column([-400, 400, -400, 400], np.float16)
    assert_array_equal(run(ops.batch_norm, x)[0][:, 0], [-1, 1, -1, 1])
    assert run(lambda x: ops.batch_norm(x, return_stats=True)[2], x)[0] == 160000

    x = np.zeros((2, 256, 256, 2), np.float16)
    x[:, :, 1::2] = 1
    _, dx, dgamma, dbeta = run(ops.batch_norm, x, np.ones(2, np.float32), np.zeros(2, np.float32))
    assert_allclose(dx, 0, atol=1e-6)
    assert_allclose(dgamma, 0, atol=1e-2)
    assert_array_equal(dbeta, [131072, 131072])


def test_long_sums_keep_their_precision(run):
    y, dx = run(ops.mean, np.ones(70000, np.float16))
    assert y == 1
    assert_array_equal(dx, np.float16(1 / 70000))
    assert_allclose(run(lambda x: x.sum(0), np.full((300000, 2), 0.1, np.float32))[0], 30000, 1e-6)


def test_relu_keeps_nan_and_stops_infinite_gradients(run):
    y, dx = run(ops.relu, [NAN, -2, 0, 3], upstream=np.array([1, INF, 1, 1]))
    assert_array_equal(y, [NAN, 0, 0, 3])
    assert_array_equal(dx[1:], [0, 0, 1])


@pytest.mark.parametrize(
    ("f", "slopes"),
    [
        (ops.sigmoid, [0, 0.25, 0]),
        (ops.silu, [0, 0.5, 1]),
        (ops.gelu, [0, 0.5, 1]),
        (lambda x: ops.gelu(x, "tanh"), [0, 0.5, 1]),
        (ops.softplus, [0, 0.5, 1]),
    ],
)
def test_saturated_activations_have_finite_slopes(run, f, slopes):
    assert_array_equal(run(f, [-800, 0, 800])[1], slopes)
    assert_array_equal(run(f, np.float32([-1e30, 0, 1e30]))[1], slopes)
    curvature = run(nbops.grad(lambda x: f(x).sum()), [-800, 800])[1]
    assert_array_equal(curvature, 0)


def test_logsumexp_with_infinities(run):
    y, dx = run(lambda x: ops.logsumexp(x, 1), [[-INF, -INF], [0, -INF], [INF, 1], [900, 900]])
    assert_allclose(y, [-INF, 0, INF, 900.693147])
    assert_array_equal(dx, [[0, 0], [1, 0], [1, 0], [0.5, 0.5]])


@pytest.mark.parametrize("three", [3, np.array(3.0)])
def test_pow_at_zero(run, three):
    def f(x):
        return (1 + x ** (three - 1)) ** three

    for derivative in (0, 6, 0, 72):
        assert run(f, 0.0)[1] == derivative
        f = nbops.grad(f)


def test_the_branch_not_taken_does_not_overflow(run):
    y, dx = run(ops.elu, [-1, 800])
    assert_allclose(y, [-0.632121, 800], 1e-6)
    assert_allclose(dx, [0.367879, 1], 2e-6)


def test_a_fully_masked_row(run):
    y, dx = run(ops.softmax, [[0, 0], [-INF, -INF]], upstream=np.array([[1.0, 0], [0, 0]]))
    assert_array_equal(y, [[0.5, 0.5], [0, 0]])
    assert_array_equal(dx, [[0.25, -0.25], [0, 0]])
    _, dx = run(lambda x: ops.cross_entropy(x, np.array([0, -100])), [[0, 0], [-INF, -INF]])
    assert_array_equal(dx, [[-0.5, 0.5], [0, 0]])


def test_ties(run):
    assert_allclose(run(ops.max, [4, 1, 4, 4])[1], [1 / 3, 0, 1 / 3, 1 / 3])
    assert_array_equal(run(lambda x: ops.clip(x, 0, 2), [-1, 0, 1, 2, 3])[1], [0, 1, 1, 1, 0])
    assert_array_equal(run(ops.maximum, [1, 2], [1, 0])[1:], [[0.5, 1], [0.5, 0]])
    assert_allclose(run(lambda x: (x / 3).max(), np.float16([1, 2, 2]))[1], [0, 1 / 6, 1 / 6], 1e-3)
    _, dx = run(lambda x: ops.max_pool2d(x, 2, padding=1), np.full((1, 3, 3, 1), -INF))
    assert_array_equal(dx[0, :, :, 0], [[1, 1, 0], [1, 1, 0], [0, 0, 0]])


def test_products_and_norms_at_zero(run):
    assert_array_equal(run(ops.prod, [2, 0, 5])[1], [0, 10, 0])
    assert_array_equal(run(nbops.grad(ops.prod), [0, 0, 5])[1], [5, 5, 0])
    assert run(lambda x: nbops.hessian(ops.prod)(x)[0, 1], [0, 0, 0])[1].tolist() == [0, 0, 1]
    assert_array_equal(run(ops.norm, [0, 0])[1], [0, 0])


@pytest.mark.parametrize(
    ("dilation", "stride", "dx"), [(1, 3, [2, 5, 0, 2, 5, 0, 0]), (2, 2, [2, 0, 7, 0, 7, 0, 5])]
)
def test_cells_that_no_window_covers_get_zero(dilation, stride, dx):
    x, w = np.arange(1.0, 8).reshape(1, 1, 7, 1), np.array([2.0, 5]).reshape(1, 1, 1, 2)
    found = nbops.grad(lambda x: ops.conv2d(x, w, stride, 0, dilation).sum())(x)
    assert_array_equal(found.ravel(), dx)
