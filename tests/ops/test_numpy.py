"""Indexing, promotion and NumPy's own functions, against NumPy; and bad arguments."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import Spec, ops

X = np.random.default_rng(0).uniform(0.5, 2, (3, 4))
bounds = st.none() | st.integers(-6, 6)
slices = st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, -1, -3]))
arrays = st.sampled_from([[0, 2, 2], np.array([[1], [-3]]), np.array([True, False, True]), []])
entries = st.integers(-4, 3) | slices | arrays | st.sampled_from([None, ..., True, np.False_])


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(entries, max_size=5).map(tuple))
def test_indexing_and_its_gradient_match_numpy(index):
    x = np.arange(108.0).reshape(3, 4, 3, 3)
    try:
        wanted = x[index]
    except IndexError:
        with pytest.raises((IndexError, ValueError)):
            nbops.tensor(x)[index]
        return
    y, pullback = nbops.vjp(lambda x: x[index], x)
    assert_array_equal(y, wanted, strict=True)
    dx = np.zeros_like(x)
    np.add.at(dx, index, wanted + 1)
    assert_array_equal(pullback(wanted + 1)[0], dx)
    assert nbops.trace(lambda x: x[index], x).outputs[0].shape == wanted.shape


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(slices)
def test_a_slice_of_a_symbolic_axis_has_the_right_length(index):
    program = nbops.trace(lambda x: x[index], Spec(("n",), "int64"))
    with nbops.flags_guard({"cinn_check_jit_instruction_shape": True}):
        for size in range(9):
            assert_array_equal(program(np.arange(size)), np.arange(size)[index])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.sum(x * np.tanh(x)),
        lambda x: X.T @ x + np.float32(2) * np.dot(x.T, X),
        lambda x: np.concatenate([x, X], axis=1).mean(axis=0, keepdims=True),
        lambda x: np.where(np.logical_and(x > 1, np.isfinite(x)), np.power(x, 3), np.abs(-x)),
        lambda x: np.clip(x, a_min=0.7, a_max=1.5) + np.maximum(x, 1) + np.reciprocal(x),
        lambda x: np.linalg.norm(x, axis=1) * np.std(x, 1, ddof=1) + np.amax(x, 1),
        lambda x: np.moveaxis(np.stack(np.split(x, 2, axis=1)), 0, -1),
        lambda x: np.tan(x / 2) + np.sinh(x) * np.cosh(x) + np.log2(x) + np.log10(x) + np.exp2(x),
        lambda x: np.outer(np.diff(x[0]), np.take(x, [5, 1])) * np.ceil(x[0, 0]),
        lambda x: np.add.reduce(np.pad(x, 1)) * np.size(x) + np.prod(x) + np.cumsum(x)[-2],
        lambda x: np.logaddexp(np.hstack([x, X]), 1) * np.vstack([np.hstack([x[0], x[1]])] * 3),
        lambda x: x[x > 1] * np.ones_like(x).sum() + x[0][np.argsort(x[0])][0],
    ],
)
def test_numpy_functions_are_differentiated(f):
    assert_allclose(f(nbops.tensor(X)), f(X), 1e-13, strict=True)
    assert nbops.testing.gradcheck(f, X)


@pytest.mark.parametrize(
    "f",
    [
        np.unwrap,
        np.asarray,
        np.spacing,
        lambda x: np.array([x[0, 0], 1.0]),
        lambda x: np.exp(x, out=np.empty((3, 4))),
        lambda x: np.sum(x, where=X > 1),
        lambda x: float(x[0, 0]),
        lambda x: x.numpy(),
        lambda x: nbops.kernels.gemm(x, X.T),
    ],
)
def test_no_gradient_is_lost_silently(f):
    for follow in (nbops.grad(lambda x: f(x).sum()), lambda x: nbops.trace(f, x)):
        with pytest.raises(TypeError, match=r"(?s)nbops\.ops.*test_numpy\.py"):
            follow(X)
    assert np.isfinite(f(nbops.tensor(X, requires_grad=True).detach())).all()


DTYPES = ["bool", "int8", "uint8", "int64", "float16", "float32", "float64"]


@pytest.mark.parametrize("left", DTYPES)
def test_promotion_is_numpys(left):
    a = np.ones(2, left)
    for b in [2, 2.5, np.float32(2), *(np.ones(2, right) for right in DTYPES)]:
        for f in (lambda a, b: a * b, lambda a, b: (b + a).sum()):
            assert f(nbops.tensor(a), b).dtype == f(a, b).dtype
            assert nbops.trace(f, a, b)(a, b).dtype == f(a, b).dtype


def test_dropout_is_fair_and_set_by_its_seed():
    x = np.ones((200, 200))
    first, again, other = (ops.dropout(x, 0.3, seed=seed).numpy() for seed in (5, np.array(5), 6))
    assert_array_equal(first, again)
    assert set(np.unique(first)) == {0, 1 / 0.7}
    assert abs((first == 0).mean() - 0.3) < 0.01
    for neighbour in (other, np.roll(first, 1), np.roll(other, 1)):
        assert abs(np.corrcoef(first.ravel(), neighbour.ravel())[0, 1]) < 0.02
    assert_array_equal(ops.dropout(x, 1, seed=0), 0)
    assert_array_equal(ops.dropout(x, training=False, seed=0), x)


IMAGE = np.ones((1, 4, 4, 2))


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x + X.T, "broadcast"),
        (lambda x: x @ x, "matmul"),
        (lambda x: x.reshape(5, -1), "reshape"),
        (lambda x: x.sum(2), "axis 2 is out of bounds"),
        (lambda x: x.sum((0, -2)), "twice"),
        (lambda x: x.transpose(0, 0), "not an order"),
        (lambda x: x[3], "out of bounds"),
        (lambda x: x[0.5], "must be integers"),
        (lambda x: x[:0].max(0), "zero-size|empty"),
        (lambda x: ops.split(x, 2), "does not divide"),
        (lambda x: ops.concatenate([x, x.T]), "differ only along axis 0"),
        (lambda x: ops.stack([x, x.T]), "one shape"),
        (lambda x: ops.broadcast_to(x, (4,)), "broadcast|dimensions"),
        (lambda x: ops.pad(x, -1), "0 or more"),
        (lambda x: ops.gather(x, x), "must hold integers"),
        (lambda x: ops.scatter_add(x, [0], x), "use index_add"),
        (lambda x: ops.gelu(x, "fast"), "'none' or 'tanh'"),
        (lambda x: ops.norm(x, 1), "not supported"),
        (lambda x: ops.layer_norm(x, np.ones(3)), "normalised shape"),
        (lambda x: ops.batch_norm(x, np.ones(3)), "gamma"),
        (lambda x: ops.batch_norm(x, mean=np.ones(4)), "both mean and var"),
        (lambda x: ops.group_norm(x, 3), "3 groups"),
        (lambda x: ops.dropout(x, 1.5, seed=0), "between 0 and 1"),
        (lambda x: ops.mse_loss(x, x[0]), "one shape"),
        (lambda x: ops.cross_entropy(x, [0, 1]), "one label for each row"),
        (lambda x: ops.linear(x, x.T), r"\[out, in\]"),
        (lambda x: ops.conv2d(IMAGE, np.ones((1, 3, 1, 1))), "NHWC"),
        (lambda x: ops.max_pool2d(IMAGE, 2, padding=2), "smaller than the window"),
        (lambda x: x * np.ones(4, complex), "complex"),
        (lambda x: x + x.to("emulator"), "on cpu and emulator"),
    ],
)
def test_bad_arguments_are_named_eagerly_and_when_traced(f, message):
    for attempt in (lambda: f(nbops.tensor(X)), lambda: nbops.trace(f, X)):
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            attempt()


@pytest.mark.parametrize("device", ["cpu", "emulator"])
@pytest.mark.parametrize("label", [-1, 4])
def test_labels_out_of_range_are_refused(device, label):
    x = nbops.tensor(X, device=device)
    with pytest.raises(IndexError, match="out of bounds"):
        ops.cross_entropy(x, [0, 1, label])
    with pytest.raises(IndexError, match="out of bounds"):
        ops.embedding([label], x.T)
