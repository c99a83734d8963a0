"""``grad`` and its relatives."""

from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import Tensor, grad, ops

X = np.array([0.5, -1.0, 2.0])
Pair = namedtuple("Pair", "a b")


def test_nests_argnums_and_aux():
    def f(params, scale, *, shift):
        y = (params["w"] * params["rest"][0].a).sum() * scale + shift
        return y, {"twice": 2 * y, "label": "text"}

    params = {"w": X, "rest": [Pair(3.0, X), None]}
    (y, aux), (dparams, dscale) = nbops.value_and_grad(f, (0, -1), True)(params, 2.0, shift=1)
    assert (y, aux, dscale) == (10, {"twice": 20, "label": "text"}, 4.5)
    assert type(y) is type(aux["twice"]) is type(dparams["w"]) is np.ndarray
    assert_array_equal(dparams["w"], 6)
    assert (dparams["rest"][0].a, dparams["rest"][1]) == (3, None)
    assert_array_equal(dparams["rest"][0].b, np.zeros(3), strict=True)


def test_tensors_in_give_tensors_out():
    dx = grad(ops.sum)(nbops.tensor(X))
    assert type(dx) is Tensor
    assert not dx.requires_grad


def test_levels_are_not_confused():
    assert grad(lambda x: x * grad(lambda y: x + y)(1.0))(1.0) == 1
    assert grad(lambda x: x * grad(lambda y: x * y)(x))(3.0) == 6
    assert grad(lambda x: grad(lambda y: x * x)(2.0))(1.0) == 0
    assert grad(lambda x: nbops.value_and_grad(lambda y: x * y * y)(x)[0])(2.0) == 12
    assert grad(lambda x: grad(lambda y: (y, x * y), has_aux=True)(x)[1])(2.0) == 4
    assert grad(lambda a, b: a * b * b, (0, 1))(*[nbops.tensor(2.0)] * 2) == (4, 8)


def test_any_order():
    f = ops.sin
    for order in range(1, 7):
        f = grad(f)
        assert_allclose(f(0.3), np.sin(0.3 + order * np.pi / 2))


def test_backward_through_a_gradient_of_captured_weights():
    w = nbops.tensor(X, requires_grad=True)
    forces = grad(lambda x: (w * x**2).sum())(np.ones(3))
    assert w.grad is None
    (forces**2).sum().backward()
    assert_allclose(w.grad, 8 * X)


def test_a_pullback_can_be_called_again_and_differentiated():
    y, pullback = nbops.vjp(lambda a, b: {"p": a * b, "s": a.sum()}, X, X + 1)
    assert_array_equal(y["p"], X * (X + 1))
    assert_array_equal(pullback({"s": 2.0, "p": np.ones(3)}), [X + 3, X])
    assert_array_equal(pullback({"s": None, "p": X})[1], X * X)
    assert_array_equal(grad(lambda g: pullback({"s": 0.0, "p": g})[1].sum())(X), X)
    with pytest.raises(TypeError, match="keys"):
        pullback({"p": X})


def test_jacobian_and_hessian():
    matrix = np.arange(6.0).reshape(2, 3)
    slopes = 1 - np.tanh(matrix @ X) ** 2
    assert_allclose(nbops.jacobian(lambda x: np.tanh(matrix @ x))(X), slopes[:, None] * matrix)
    blocks = nbops.hessian(lambda x, s: (x**3).sum() * s, (0, 1))(X, 2.0)
    assert_allclose(blocks[0][0], np.diag(12 * X))
    assert_allclose([blocks[0][1], blocks[1][0]], [3 * X**2] * 2)
    assert blocks[1][1] == 0
    assert nbops.jacobian(lambda x: x[:0])(X).shape == (0, 3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: grad(ops.exp)(X), r"scalar result, got float64\[3\]"),
        (lambda: grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: grad(ops.exp, has_aux=True)(1.0), "pair"),
        (lambda: grad(ops.exp)(1), "argument 0 is int64"),
        (lambda: grad(lambda _, p: 0.0, 1)(0, {"w": [X, "text"]}), r"1\['w'\]\[1\] is str"),
        (lambda: grad(ops.exp, 1)(1.0), "argnums"),
    ],
)
def test_misuse_is_explained(attempt, message):
    with pytest.raises(TypeError, match=message):
        attempt()
