"""Seeded random programs, and the comparison of a compiled function with the eager one."""

import numpy as np

import nbops
from nbops import ops

TOLERANCE = {"float64": 1e-9, "float32": 2e-4, "float16": 4e-3, "bfloat16": 3e-2}

UNARY = [
    *(ops.tanh, ops.sigmoid, ops.erf, ops.abs, ops.relu, ops.gelu, ops.silu, ops.negative),
    *(ops.softplus, ops.square, ops.elu, ops.sign),
    lambda x: ops.exp(ops.clip(x, -3, 2)),
    lambda x: ops.log(x * x + 0.5),
    lambda x: ops.sqrt(abs(x) + 1),
    lambda x: ops.sin(ops.tanh(x)),
    lambda x: (abs(x) + 1) ** -1.5,
    lambda x: x * 0,
]
BINARY = [
    *(ops.add, ops.subtract, ops.multiply, ops.maximum, ops.minimum),
    lambda a, b: a / (b * b + 1),
    lambda a, b: ops.where(a > 0.1, a, b),
    lambda a, b: ops.where((a != a) | ~(b < 0.2), 1, b),
]


def assert_close(actual, expected, tolerance=None):
    actual, expected = (x.numpy() if isinstance(x, nbops.Tensor) else x for x in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = tolerance or TOLERANCE[expected.dtype.name]
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)


def on(device, *arrays):
    return [nbops.tensor(array, device=device) for array in arrays]


def check(function, *arguments, compiled=None):
    """Compare with the eager run, and return the names of the kernels launched."""
    with nbops.profile() as recorded:
        actual = (compiled or nbops.compile(function))(*arguments)
    with np.errstate(all="ignore"):
        expected = function(*arguments)
    for pair in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (actual, expected)), strict=True
    ):
        assert_close(*pair)
    return [launch.name for launch in recorded.launches]


def _axes(rng, x):
    return tuple(int(k) for k in rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)])


def _step(rng, values, has_empty_axes):
    """Every value has three axes, each of size 1 or of the program's size for it."""
    x, y = values[-1 - rng.integers(min(len(values), 3))], values[rng.integers(len(values))]
    axis, kind = int(rng.integers(3)), rng.integers(12)
    if kind < 2:
        return UNARY[rng.integers(len(UNARY))](x)
    if kind < 6:
        return BINARY[rng.integers(len(BINARY))](x, y)
    if kind < 8:
        reduce = [ops.sum, ops.mean, ops.max, ops.min][rng.integers(2 if has_empty_axes else 4)]
        axes = _axes(rng, x)
        return ops.expand_dims(reduce(x, axes), sorted(axes))
    if kind == 8 and not has_empty_axes:
        return [ops.softmax, ops.log_softmax][rng.integers(2)](x, _axes(rng, x))
    if kind == 9:
        order = rng.permutation(3)
        moved = ops.tanh(ops.transpose(x, order))
        moved = moved.ravel().reshape(moved.shape) if rng.integers(2) else moved
        return ops.transpose(moved, np.argsort(order))
    if kind == 10:
        return ops.flip(x, axis) + ops.slice(ops.pad(y, 1), 1, -1)[:, :-2, 2:]
    return ops.slice(ops.concatenate([x, x * 2], axis), step=2, axis=axis)


def random_function(seed, steps, has_empty_axes=False):
    def function(*inputs):
        rng, values = np.random.default_rng(seed), list(inputs)
        for _ in range(steps):
            values.append(_step(rng, values, has_empty_axes))
        return values[-1], values[-2], values[len(inputs) + steps // 2]

    return function


def random_inputs(rng, shape, masks, dtype, device, special):
    arrays = []
    for mask in masks:
        array = rng.standard_normal(
            [size if kept else 1 for size, kept in zip(shape, mask, strict=True)]
        )
        if special and array.size > 20:
            array.flat[rng.integers(array.size, size=3)] = np.nan, np.inf, -np.inf
        arrays.append(array.astype(dtype))
    return on(device, *arrays)
