"""Writes through views, against NumPy."""

import contextlib
import gc
import random
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import ops, tensor

X = np.arange(1.0, 13).reshape(3, 4) / 4


def chained_assignment(x):
    y = np.zeros_like(x)
    y[0][1] = x[0][1] ** 2
    y.T[2][[0, 2]] = x[1, :2] * x[2, :2]
    y.reshape(2, 6)[1, ::2] += x[0, 0]
    y.ravel()[-1] = 7
    return y


def computed_positions(x):
    y = x * x
    y[np.argmax(x[:, 0])][1:] *= x[0, 0]
    return y


def rows(x):
    y = x * x
    for row in y:
        row *= 3
    for column in list(y.T):
        column += x[:, 0]
    return y


def rows_see_earlier_turns(x):
    y = x * x
    for position, row in enumerate(y):
        y[(position + 1) % 3] += row
    return y


def parts_and_overlapping_views(x):
    y = x * x
    (left, right), top, spread = np.split(y, 2, axis=1), y[0], np.broadcast_to(y[1], (3, 4))
    left *= right
    right -= 1
    top **= 2
    return y * spread + np.hstack([right, left]) * top


def views_of_views(x):
    y = x * x
    inner = np.squeeze(np.swapaxes(np.flip(y, 0)[None, 1:], 0, 2)[::2])
    inner *= x[:2, :2]
    last = np.unstack(np.moveaxis(y[0].reshape(2, 2), 0, 1))[1]
    last /= 2
    return y


def views_outlive_their_base(x):
    y = x * x
    row, column = y[1], y[:, 2]
    del y
    row *= x[0]
    return column


def out_arguments(x):
    y = x * x
    np.multiply(y[0], x[1], out=y[2])
    np.exp(x[0, 0], out=y[:, 1])
    np.sum(x * x, axis=0, out=y[0])
    return y


def copies_are_no_views(x):
    y = x * x
    copies = [y.flatten(), y.copy(), +y, y.astype(y.dtype), y[[0, 1]], y[0, 0], next(iter(y[0]))]
    for position in range(len(copies)):
        copies[position] += 1
    return y * sum(each.sum() for each in copies)


def strides_decide_what_a_reshape_is(x):
    y, across = x * x, (x * x).T
    dense, trimmed = across.copy(), +y[:, :2]
    across += dense
    trimmed *= 2
    flat = [across.reshape(-1), dense.ravel(), trimmed.ravel(), y[0, ::2].ravel()]
    for each in [*flat, y[:, ::2].reshape(-1)]:
        each *= 3
    return y * across.T * dense.T * trimmed.sum()


TRACEABLE = [
    rows,
    parts_and_overlapping_views,
    views_of_views,
    views_outlive_their_base,
    out_arguments,
    copies_are_no_views,
]
EAGER_ONLY = [
    computed_positions,
    chained_assignment,
    rows_see_earlier_turns,
    strides_decide_what_a_reshape_is,
]
W = np.random.default_rng(0).uniform(1, 2, 12)


def weighted(f):
    return lambda x: (y := f(x).ravel()) @ W[: len(y)]


def complex_step(f, x):
    """The gradient of the program on NumPy's own arrays, exact to rounding."""
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-30j
    return np.array([f(x + step).imag * 1e30 for step in steps]).reshape(x.shape)


@pytest.mark.parametrize("f", TRACEABLE + EAGER_ONLY)
def test_values_and_gradients_are_numpys(f):
    for device in ("cpu", "emulator"):
        assert_allclose(f(tensor(X, device=device)).numpy(), f(X), 1e-14)
    assert_allclose(nbops.grad(weighted(f))(X), complex_step(weighted(f), X), 1e-12)
    assert nbops.testing.gradcheck(f, X, order=2)


@pytest.mark.parametrize(
    "stage", [nbops.to_static, pytest.param(nbops.compile, marks=pytest.mark.sweep)]
)
@pytest.mark.parametrize("f", TRACEABLE)
def test_traced_values_and_gradients_are_numpys(f, stage):
    assert_allclose(stage(f)(X), f(X), 1e-14)
    assert_allclose(nbops.grad(weighted(stage(f)))(X), complex_step(weighted(f), X), 1e-12)


def test_a_symbolic_view_is_written_through():
    def f(x):
        y = x * x
        tail = y[1:, None].T
        tail *= 3
        return y

    program = nbops.trace(f, nbops.Spec(("n", 4), "float64"))
    for size in (0, 1, 3):
        assert_array_equal(program(X[:size]), f(X[:size]))


def test_a_write_to_a_base_leaves_its_earlier_views():
    for index in (0, (0, slice(1, None)), (None, 0)):
        y = tensor(X)
        row, corner = y[0], y.T[1:][:, 0]
        y[index] += 1
        assert_array_equal(row, X[0])
        assert_array_equal(corner, X[0, 1:])
        assert y[0, 1] == X[0, 1] + 1
    row = y[0]
    y *= 0
    assert row[1] == X[0, 1] + 1


def test_a_base_that_a_write_cannot_reach_raises_when_it_is_read():
    y = tensor(X)
    old = y[0]
    y += 1
    new = y[1]
    old *= 2
    assert_array_equal(old, 2 * X[0])
    for stale in (y, new):
        reads = [repr, list, np.sum, np.sort, np.asarray, tensor, ops.exp, nbops.Tensor.detach]
        for read in [*reads, lambda y: 1 + y, lambda y: y[0], nbops.to_static(lambda y: y)]:
            with pytest.raises(RuntimeError, match=r"stale.*before an earlier write"):
                repr(read(stale))

    y = tensor(X, requires_grad=True) * 2
    with nbops.no_grad():
        row = y[0]
    row[0] = 1
    with pytest.raises(RuntimeError, match=r"stale.*no_grad"):
        y.sum()


@pytest.mark.parametrize("take", [lambda y: y.reshape(-1), lambda y: y[y[:, 0].argmax()]])
def test_a_view_that_a_trace_cannot_follow_leaves_its_base_stale(take):
    def f(x, read_base):
        y = x * x
        view = take(y)
        view += 1
        return y if read_base else view

    assert_array_equal(nbops.to_static(f)(X, False), f(X, False))
    with pytest.raises(RuntimeError, match=r"stale.*reshape"):
        nbops.to_static(f)(X, True)


def test_a_view_is_as_protected_as_its_base():
    def f(x):
        row = x[0]
        row *= x[1]
        return x.sum()

    w = tensor(X, requires_grad=True)
    with pytest.raises(ValueError, match="no_grad"):
        f(w)
    for attempt in (f, lambda x: f(w)):
        with pytest.raises(TypeError, match="mutate"):
            nbops.trace(attempt, X)
    for gradient in (nbops.grad(f), nbops.to_static(nbops.grad(f))):  # grad has its own argument
        assert_allclose(gradient(w.detach()), complex_step(f, X))
    assert_array_equal(w.detach(), X)
    with nbops.no_grad():
        w.T[1][2] = 0
    (w * w).sum().backward()
    assert_array_equal(w.grad[2], 2 * X[2] * [1, 0, 1, 1])


def test_parameters_may_be_views_of_one_buffer():
    buffer = tensor(X)
    first, rest = buffer[0], buffer[1:]
    first.requires_grad = True
    rest *= 2
    (first * rest).sum().backward()
    with nbops.no_grad():
        first -= first.grad
    assert_array_equal(buffer, [X[0] - 2 * X[1:].sum(0), *2 * X[1:]])


def test_views_need_no_collector_and_no_recursion():
    gc.disable()
    try:
        y = tensor(X)
        a, b = y[0], y.T
        a += 1
        b += 1
        references = [weakref.ref(each) for each in (y, a, b)]
        del a, b
        assert not y._views
        del y
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()
    deep = y = tensor(X)
    for _ in range(1500):
        deep = deep.T
    deep[0][0] = 9
    assert y[0, 0] == 9


def _index(rng, shape):
    choices = [slice(None), slice(1, None), slice(None, None, -1), slice(None, None, 2)]
    index = [rng.choice([*choices, rng.randrange(size)]) if size else choices[0] for size in shape]
    return (*[None] * (rng.random() < 0.1), *index[: rng.randint(1, len(shape))], ...)


def _derived(rng, y):
    if not y.ndim:
        return [y[None]]
    return rng.choice(
        [
            lambda: [y[_index(rng, y.shape)]],
            lambda: [y[_index(rng, y.shape)]],
            lambda: [y.T],
            lambda: [y.ravel()],
            lambda: [y.reshape(rng.choice([(-1,), y.shape[::-1]]))],
            lambda: [y.copy(), y.astype(y.dtype)],
            lambda: np.split(y, [1], rng.randrange(y.ndim)),
            lambda: list(y)[:2] if y.ndim > 1 else [np.flip(y)],
        ]
    )()


def random_program(seed, x, assigns=True):
    """Takes views and writes through them. None that has views of its own is written to."""
    rng = random.Random(seed)
    free, bases = [x * x, x.T * 2], []
    for _ in range(12):
        factor = rng.choice(free + bases).sum() / 50 + x[1, 1]
        if rng.random() < 0.55:
            y = rng.choice(free + bases)
            bases += [each for each in free if each is y]
            free = [each for each in free if each is not y] + _derived(rng, y)
            continue
        y, form = rng.choice(free), rng.randrange(4 if assigns else 2)
        if form == 0 or not y.ndim:
            y *= factor
        elif form == 1:
            np.subtract(y, factor, out=y)
        elif form == 2:
            y[_index(rng, y.shape)] = factor
        else:
            y[_index(rng, y.shape)] += factor
    return sum((y.flatten() * np.arange(1, y.size + 1)).sum() for y in free + bases)


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 1000), marks=pytest.mark.sweep)], ids=str
)
def test_random_programs_match_numpy(seeds):
    traced = 0
    for seed in seeds:
        for assigns in (True, False):
            f = lambda x, seed=seed, assigns=assigns: random_program(seed, x, assigns)  # noqa: E731
            wanted = f(X), complex_step(f, X)
            found = [nbops.value_and_grad(f)(X)]
            if not assigns:
                with contextlib.suppress(nbops.autodiff.views.StaleError):
                    found.append(nbops.trace(nbops.value_and_grad(f), X)(X))
                    traced += 1
            for value, gradient in found:
                assert_allclose(value, wanted[0], 1e-10, err_msg=f"seed {seed}")
                assert_allclose(gradient, wanted[1], 1e-8, 1e-9, err_msg=f"seed {seed}")
    assert traced > len(seeds) / 3  # the others write to one side of a reshape, and read the other
