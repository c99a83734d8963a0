"""The tape on cuda."""

import numpy as np
from numpy.testing import assert_allclose

import nbops
from nbops import ops

X = np.array([0.5, -1.0, 2.0])


def test_a_third_derivative_is_the_closed_form(gpu):
    def slope(f):
        return nbops.grad(lambda x: f(x).sum())

    found = slope(slope(slope(lambda x: x * np.exp(x))))(gpu.asarray(X))
    assert_allclose(nbops.tensor(found).numpy(), (3 + X) * np.exp(X), 1e-14)


def test_gradients_cross_between_the_host_and_two_gpus(machine):
    x = nbops.tensor(X, requires_grad=True)
    ((x.to("cuda:0") ** 2).to("cuda:1") * x.to("cuda:1")).sum().backward()
    assert x.grad.device == "cpu"
    assert_allclose(x.grad.numpy(), 3 * X**2)


def test_a_custom_rule_passes_gradcheck(gpu):
    @nbops.custom_vjp
    def cube(x):
        return x * x * x

    cube.defvjp(lambda g, y, x: 3 * g * ops.square(x))
    assert nbops.testing.gradcheck(cube, nbops.tensor(X, device="cuda"), order=2)
