"""``numpy.linalg`` at singular and tied points, against closed forms and finite differences."""

import itertools
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops.autodiff.traits import GradientError
from nbops.testing import gradcheck

RNG = np.random.default_rng(0)


def of_rank(rank, rows=4, columns=4):
    return (RNG.integers(-3, 4, (rows, rank)) @ RNG.integers(-3, 4, (rank, columns))).astype(float)


def leibniz(a):
    """The determinant as a polynomial."""
    size = a.shape[-1]
    return sum(
        round(np.linalg.det(np.eye(size)[list(order)])) * a[..., range(size), order].prod(-1)
        for order in itertools.permutations(range(size))
    )


@pytest.mark.parametrize("rank", range(5))
def test_det_has_two_derivatives_at_every_rank(rank):
    a = np.stack([of_rank(rank), np.eye(4), np.diag([0.0, 2, -3, 0])])
    for transform in (nbops.jacobian, nbops.hessian):
        assert_allclose(transform(np.linalg.det)(a), transform(leibniz)(a), 1e-9, 1e-9)


def test_det_at_a_singular_matrix_on_every_path(run):
    y, da = run(np.linalg.det, [[1, 2], [2, 4]])
    assert y == 0
    assert_allclose(da, [[4, -2], [-2, 1]])


def test_det_has_further_derivatives_or_raises():
    assert gradcheck(np.linalg.det, np.eye(3), order=4)
    with pytest.raises(np.linalg.LinAlgError):
        nbops.jacobian(nbops.hessian(np.linalg.det))(np.zeros((3, 3)))


def test_a_singular_matrix_leaves_the_rest_of_its_stack_alone(run):
    y, da = run(lambda a: np.linalg.slogdet(a).logabsdet, [np.zeros((2, 2)), np.diag([2, -4])])
    assert_allclose(y, [-math.inf, math.log(8)])
    assert not np.isfinite(da[0]).any()
    assert_allclose(da[1], np.diag([0.5, -0.25]))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("function", [np.linalg.inv, np.linalg.cholesky])
def test_no_answer_is_an_error(device, function):
    with pytest.raises(np.linalg.LinAlgError):
        function(nbops.tensor(np.zeros((2, 2)), device=device))


def test_tied_values_have_a_gradient_and_their_vectors_have_nan(run):
    tied = np.diag([2.0, 2.0, 5.0])
    for values in (np.linalg.eigvalsh, np.linalg.svdvals):
        assert_allclose(run(lambda a, f=values: (f(a) ** 2).sum(), tied)[1], 2 * tied, atol=1e-14)
    assert not np.isfinite(run(lambda a: np.linalg.eigh(a).eigenvectors, tied)[1]).all()


@pytest.mark.parametrize(
    ("function", "triangle"),
    [
        (np.linalg.cholesky, np.tril),
        (lambda a: np.linalg.cholesky(a, upper=True), np.triu),
        (lambda a: np.linalg.eigh(a)[1] ** 2, np.tril),
        (lambda a: np.linalg.eigvalsh(a, "U"), np.triu),
    ],
)
def test_only_the_triangle_that_numpy_reads_counts(function, triangle):
    a = RNG.uniform(0, 0.5, (3, 3)) + np.diag([2, 3, 4])
    assert gradcheck(function, a, order=2, forward=True)
    poisoned = np.where(triangle(np.ones((3, 3))), a, np.nan)
    y, pullback = nbops.vjp(function, poisoned)
    assert_allclose(y, function(a))
    assert_array_equal(pullback(y)[0], triangle(pullback(y)[0]))


@pytest.mark.parametrize("shape", [(5, 2), (2, 5), (3, 3)])
def test_the_full_svd_differentiates_the_null_space(shape):
    def projections(a):
        u, s, vh = np.linalg.svd(a)
        return u[:, len(s) :] @ u[:, len(s) :].T, vh[len(s) :].T @ vh[len(s) :], u[:, 0] ** 2

    assert gradcheck(projections, RNG.standard_normal(shape), order=2, forward=True)


def test_pinv_at_a_lower_rank_matches_pytorch():
    factors = RNG.standard_normal((5, 2)), RNG.standard_normal((2, 4))
    assert gradcheck(lambda a, b: np.linalg.pinv(a @ b, 1e-6), *factors, order=2, forward=True)
    a = torch.tensor(factors[0] @ factors[1], requires_grad=True)
    torch.linalg.pinv(a, rtol=1e-6).sum().backward()
    assert_allclose(nbops.grad(lambda a: np.linalg.pinv(a, 1e-6).sum())(a.detach().numpy()), a.grad)


def test_pinv_refuses_the_gradient_of_a_real_cutoff():
    with pytest.raises(GradientError, match="cut off singular values"):
        nbops.jacobian(lambda a: np.linalg.pinv(a, 0.5))(np.diag([1.0, 0.3]))
