"""Exact points, the ends of each dtype's range, long sums, empty axes and scalars."""

import operator

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import ops

HALVES = [np.float16, ml_dtypes.bfloat16]
each_float = pytest.mark.parametrize("dtype", [*HALVES, np.float32, np.float64])


def by_pytorch(f, *arrays):
    """The result and the gradients for an upstream of ones, in float64."""
    inputs = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays]
    y = f(*inputs)
    return [part.detach().numpy() for part in (y, *torch.autograd.grad(y.sum(), inputs))]


def assert_within_rounding(found, wanted, dtype, roundings=4):
    info = ml_dtypes.finfo(dtype)
    for a, b in zip(found, wanted, strict=True):
        assert a.dtype == dtype
        with np.errstate(over="ignore"):
            a, b = a.astype(np.float64), np.asarray(b).astype(dtype).astype(np.float64)
        assert_allclose(a, b, roundings * float(info.eps), float(info.smallest_subnormal))


@each_float
def test_equal_values_have_no_spread_and_no_slope(run, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    x = np.array([[0] * 3, [0.1] * 3, [largest] * 3], dtype)
    for f in (lambda x: np.std(x, axis=1), lambda x: x.std(1, ddof=1), lambda x: x.var(1)):
        y, dx = run(f, x)
        assert not y.any()
        assert not dx.any()


def test_higher_derivatives_at_removable_points(run):
    assert_array_equal(run(nbops.grad(np.std), [2.0, 2, 2])[1], 0)
    assert_array_equal(run(ops.pow, [0, 1e-310, 2], [0.0, 0, 0])[1], 0)
    slope = nbops.grad(lambda a: np.logaddexp(a, 3.0))
    assert run(slope, 3.0) == [0.5, 0.25]
    y, da, db = run(np.logaddexp, [-np.inf, np.inf, 0, np.inf], [-np.inf, np.inf, -50, 1])
    assert_allclose(y, [-np.inf, np.inf, np.exp(-50), np.inf], 1e-15)
    assert_allclose([da, db], [[0, 0.5, 1, 1], [0, 0.5, np.exp(-50), 0]], 1e-15)


@each_float
def test_logarithms_and_powers_are_exact_at_whole_exponents(run, dtype):
    info = ml_dtypes.finfo(dtype)
    twos = np.arange(info.minexp, info.maxexp)
    powers = np.ldexp(1.0, twos).astype(dtype)
    assert_array_equal(run(np.log2, powers)[0], twos)
    assert_array_equal(run(np.exp2, twos.astype(dtype))[0], powers)
    tens = np.arange(int((info.nmant + 1) / np.log2(5)) + 1)  # those that the dtype holds
    powers = np.array([float(10 ** int(k)) for k in tens]).astype(dtype)
    assert_array_equal(run(lambda x: np.floor(np.log10(x)), powers)[0], tens)
    assert_array_equal(run(lambda k: 10**k, tens.astype(dtype))[0], powers)
    assert run(ops.norm, np.array([3, 4], dtype))[0] == 5


@each_float
def test_functions_do_not_overflow_before_their_results(run, dtype):
    largest = float(ml_dtypes.finfo(dtype).max)
    steep = np.array([np.log(largest) + 0.3, -np.log(largest) - 0.3, 1e-3], dtype)
    for name in ("sinh", "cosh"):
        wanted = [getattr(np, name)(steep.astype(np.longdouble))]
        wanted.append((np.cosh if name == "sinh" else np.sinh)(steep.astype(np.longdouble)))
        assert_within_rounding(run(getattr(np, name), steep), wanted, dtype)
    huge = np.array([largest, -largest], dtype)
    assert_within_rounding(run(ops.hardswish, huge), [[largest, 0], [1, 0]], dtype)


@each_float
@pytest.mark.parametrize(
    ("f", "reference"),
    [
        (ops.std, lambda x: x.std(correction=0)),
        (ops.norm, torch.linalg.vector_norm),
        (lambda x: ops.norm(x, 5), lambda x: torch.linalg.vector_norm(x, 5)),
    ],
)
def test_roots_of_sums_scale_with_their_input(run, dtype, f, reference):
    info, x = ml_dtypes.finfo(dtype), np.array([1.0, -2, 3])
    y, dx = by_pytorch(reference, x)
    for scale in (2.0 ** (info.maxexp - 3), 2.0 ** (info.maxexp // 2), 2.0**info.minexp):
        assert_within_rounding(run(f, (x * scale).astype(dtype)), [y * scale, dx], dtype, 8)


def test_a_variance_fits_though_its_sum_of_squares_does_not(run):
    x = np.float32([1.5e19, -1.5e19] * 2)
    assert_within_rounding(run(ops.var, x), by_pytorch(lambda x: x.var(correction=0), x), x.dtype)
    x = np.float32([1e37, -1e37])  # and a gradient though the variance does not
    assert_array_equal(run(ops.var, x)[1], x)


@pytest.mark.parametrize("dtype", [*HALVES, np.float32])
def test_a_zero_factor_hides_a_product_that_overflows(run, dtype):
    x = np.array([0, 0, *[100] * 25], dtype)
    assert_array_equal(run(ops.cumprod, x)[1], [1] + [0] * 26)
    assert not run(ops.prod, x)[1].any()


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"])
def test_a_python_number_is_not_rounded_to_16_bits_first(run, name, dtype):
    x, apply = np.array([-60000, 0.01, 0.5, 300], dtype), getattr(operator, name)
    for number in (70000, 257, 2.0**-27):
        for f in (lambda x, c=number: apply(x, c), lambda x, c=number: apply(c, x)):
            with np.errstate(all="ignore"):
                found = run(lambda x, f=f: f(x) + x * 0, x)[0]
                wanted = f(x.astype(np.float32)).astype(dtype)
            assert_within_rounding([found], [wanted], dtype, roundings=0)


def test_a_half_is_divided_by_a_large_number_however_that_is_given(run):
    x = np.full(70000, 0.5, np.float16)

    def in_place(x):
        total = x.sum()
        total /= 70000
        return total

    for f in (lambda x: x.sum() / 70000, lambda x: np.divide(x.sum(), 7e4), in_place):
        assert_within_rounding(run(f, x), [0.5, np.full(70000, 1 / 70000)], np.float16)


def test_traced_numbers_are_not_rounded_to_16_bits_first():
    x = np.full(70000, 0.5, np.float16)
    assert nbops.trace(lambda x: x.sum() / x.shape[0], nbops.Spec(("n",), "float16"))(x) == 0.5
    assert nbops.to_static(lambda x, count: x.sum() / count)(x, 7e4) == 0.5


def test_long_scans_and_scatters_keep_their_precision(run):
    count = 200_000
    x = np.full(count, 0.1, np.float32)
    sums = np.arange(1, count + 1) * float(x[0])
    assert_within_rounding(run(ops.cumsum, x, upstream=x), [sums, sums[::-1]], x.dtype)
    dx = run(lambda x: x[np.zeros(count, int)], x[:1], upstream=x)[1]
    assert_within_rounding([dx], [sums[-1:]], x.dtype)

    for x in (np.full(20_000, 1.0001, np.float32), np.float32([1e-30, 1e-30, 1e30, 1e30])):
        assert_within_rounding(run(ops.cumprod, x)[:1], [np.cumprod(x, dtype=np.float64)], x.dtype)


LIKE_PYTORCH = [
    (lambda x: ops.softmax(x, -1), lambda x: x.softmax(-1)),
    (lambda x: ops.log_softmax(x, 0), lambda x: x.log_softmax(0)),
    (lambda x: ops.logsumexp(x, -1), lambda x: x.logsumexp(-1)),
    (lambda x: np.cumsum(x, 0), lambda x: torch.atleast_1d(x).cumsum(0)),
    (lambda x: np.sum(x, -1) * np.prod(x, -1), lambda x: x.sum(-1) * x.prod(-1)),
    (lambda x: ops.norm(x, 3, -1), lambda x: torch.linalg.vector_norm(x, 3, -1)),
    (lambda x: ops.norm(x, np.inf, -1), lambda x: x.abs().sum(-1)),  # of one element or none
    (lambda x: np.hstack([x, x]), lambda x: torch.hstack([x, x])),
    (lambda x: np.take(x, []), lambda x: x.flatten()[:0]),
]


@pytest.mark.parametrize("shape", [(), (0,), (3, 0)])
def test_empty_axes_and_scalars(run, shape):
    x = np.full(shape, 1.5)
    for f, reference in LIKE_PYTORCH:
        for found, wanted in zip(run(f, x), by_pytorch(reference, x), strict=True):
            assert_allclose(found, wanted, 1e-15, strict=True)


def test_numbers_are_stacked_beside_tensors(run):
    y, dx = run(
        lambda x: np.vstack([np.hstack([2, x.sum(), x]), np.outer(x[0], [1.0] * 4)]), [3, 4]
    )
    assert_array_equal(y, [[2, 7, 3, 4], [3, 3, 3, 3]])
    assert_array_equal(dx, [6, 2])


def test_an_empty_batch_is_normalised(run):
    arrays = np.ones((0, 3)), np.ones(3), np.ones(3)
    wanted = by_pytorch(lambda x, w, b: F.batch_norm(x, None, None, w, b, True), *arrays)
    for found, part in zip(run(ops.batch_norm, *arrays), wanted, strict=True):
        assert_array_equal(found, part, strict=True)


@pytest.mark.parametrize("stage", ["trace", pytest.param("compile", marks=pytest.mark.sweep)])
def test_a_symbolic_axis_may_be_empty(stage):
    def f(x):
        return ops.softmax(x), ops.logsumexp(x, 1), ops.norm(x, np.inf, 1), ops.norm(x, axis=1)

    spec = nbops.Spec((2, "n"), "float64")
    program = nbops.compile(f, spec) if stage == "compile" else nbops.trace(f, spec)
    program = program if stage == "compile" else nbops.passes.decompose(program)
    probabilities, *reduced = program(np.ones((2, 0)))
    assert probabilities.shape == (2, 0)
    assert_array_equal(reduced, [[-np.inf] * 2, [0, 0], [0, 0]])
