"""Only sound arrays reach generated code, and it writes all of each result."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import Spec, ops
from nbops.ir import REGISTRY
from tests.compiler.programs import assert_close, on
from tests.compiler.simulation import simulated

DEVICES = pytest.mark.parametrize("device", ["cpu", "emulator"])
X = np.arange(1.0, 13).reshape(3, 4)


def squares(x):
    return ops.sum(x * x)


@DEVICES
def test_a_cotangent_may_be_a_numpy_scalar(device):
    compiled = nbops.compile(squares)
    for outside, factor in [(lambda y: y * 2, 2), (lambda y: y + y, 2), (lambda y: -y, -1)]:
        x = nbops.tensor(X, device=device, requires_grad=True)
        outside(compiled(x)).backward()
        assert_array_equal(x.grad.numpy(), factor * 2 * X)
        assert_array_equal(
            nbops.grad(lambda x, f=outside: f(compiled(x)))(x).numpy(), x.grad.numpy()
        )


def test_what_is_not_an_array_is_refused(monkeypatch):
    class Impostor:
        shape, strides, dtype, flags = X.shape, X.strides, X.dtype, X.flags

    monkeypatch.setattr(REGISTRY["cumsum"], "on_cpu", lambda x, **attrs: Impostor())
    with pytest.raises(TypeError, match=r"needs an array there, got .*Impostor"):
        nbops.compile(lambda x: squares(ops.cumsum(x, 0)))(X)


@DEVICES
def test_arguments_that_are_packed_or_byte_swapped(device):
    records = np.zeros(X.shape, [("flag", "u1"), ("value", "f8")])
    records["value"] = X
    compiled = nbops.compile(squares, Spec(X.shape, "float64", device=device))
    for x in (records["value"], X.astype(">f8"), nbops.tensor(X)):
        assert compiled(x).item() == (X * X).sum()


def test_sizes_that_kernels_cannot_take_are_refused():
    def spread(x):
        return ops.broadcast_to(x.sum(), (x.shape[0] - 5,) * 2).sum(0)

    with simulated(), pytest.raises(ValueError, match="negative size"):
        nbops.compile(spread, Spec(("n", 4), "float64"))(X)
    with pytest.raises(ValueError, match=r"fewer than 2\*\*31 rows"):
        nbops.compile(lambda x: x.sum(0)).source(Spec((2**40, 8)))


def twins(x, axis):
    return ops.sum(x, axis, keepdims=True), ops.sum(x, axis), ops.mean(x, axis)


def check_twins(device, dtype, axis):
    x = np.random.default_rng(0).uniform(1, 2, (5, 37)).astype(dtype)
    expected = (x.sum(axis, float, keepdims=True), x.sum(axis, float), x.mean(axis, float))
    for y, wanted in zip(nbops.compile(twins)(*on(device, x), axis), expected, strict=True):
        assert_close(y, np.asarray(wanted, dtype))


@DEVICES
def test_equal_results_are_each_written(device):
    check_twins(device, "float16", 0)


@pytest.mark.parametrize("small_tiles", [False, True])
@pytest.mark.parametrize("axis", [0, 1, None])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_equal_results_over_any_axes(dtype, axis, small_tiles):
    with simulated(small_tiles):
        check_twins("cpu", dtype, axis)


def test_a_half_precision_sum_of_a_broadcast():
    x = np.broadcast_to(np.float16(0.5), (30, 9))
    with simulated():
        assert nbops.compile(ops.sum)(x).item() == 135


@DEVICES
def test_relu_of_booleans(device):
    x = np.array([True, False])
    assert_array_equal(nbops.compile(ops.relu)(*on(device, x)).numpy(), x, strict=True)


@pytest.mark.parametrize("name", ["floor_divide", "remainder", "pow"])
def test_booleans_that_numpy_computes_as_int8(name):
    a, b = np.array([True, False]), np.array([True, True])
    found = nbops.compile(lambda a, b: getattr(ops, name)(a, b) ^ b)(a, b)
    assert_array_equal(found, getattr(np, name)(a, b) ^ b, strict=True)


def test_a_bfloat16_that_is_not_finite_becomes_the_integer_that_it_does_eagerly():
    x = np.array([np.nan, np.inf, -2.5], ml_dtypes.bfloat16)
    with simulated(), np.errstate(invalid="ignore"):
        assert_array_equal(nbops.compile(lambda x: x.astype("int32"))(x), x.astype("int32"))


def test_booleans_that_numpy_refuses():
    with pytest.raises(TypeError, match="boolean negative"):
        nbops.compile(lambda x: ops.negative(-x))(X > 2)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32"])
def test_every_op_takes_the_booleans_and_integers_that_it_takes_eagerly(dtype):
    x, count = nbops.tensor((X[:, :3] % 3).astype(dtype)), 0
    for name in ops.__all__:
        for others in [(), (x,), (x, x), (1,), (True,), (1.5,)]:

            def function(x, op=getattr(ops, name), others=others):  # noqa: B008
                results = op(x, *others)
                return list(results) if isinstance(results, list | tuple) else [results]

            try:
                with np.errstate(all="ignore"):
                    expected = function(x)
            except (TypeError, ValueError, IndexError):
                continue
            with simulated():
                for y, wanted in zip(nbops.compile(function)(x), expected, strict=True):
                    assert y.dtype == wanted.dtype, name
                    assert_allclose(y, wanted, 1e-9, 1e-12, err_msg=name)
            count += 1
    assert count > 150
