"""Seeded random programs, and the comparison of a compiled function with the eager one."""

import contextlib
import functools
from typing import NamedTuple

import numpy as np

import nbops
from nbops import ops
from nbops.dtypes import is_float
from nbops.runtime.devices import get_device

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


# Mixed programs: any rank and dtype, with each step checked on its own.

DTYPES = [*TOLERANCE, "float64", "float32", "float32", "float16"]
DTYPES += ["bool", "int32", "int64", "uint8"]
SMALL_SIZES = [1, 2, 3, 3, 4, 5, 9]
REDUCTIONS = [ops.sum, ops.sum, ops.mean, ops.max, ops.min, ops.prod, ops.any, ops.all, ops.var]
REDUCTIONS += [ops.std, ops.norm]
MORE_UNARY = [ops.floor, ops.invert, ops.relu, ops.leaky_relu, ops.hardswish, ops.stop_gradient]
MORE_UNARY += [ops.ones_like, ops.ravel, ops.transpose, lambda x: x * 1, lambda x: x**3]
MORE_UNARY += [lambda x: x + True, lambda x: 3 - x, lambda x: x * 0.3, lambda x: x > 0]
MORE_UNARY += [lambda x: np.cosh(ops.tanh(x)), lambda x: np.log10(abs(x) + 1), lambda x: x / 70000]
MORE_BINARY = [ops.equal, ops.less, ops.greater_equal, ops.bitwise_and, ops.bitwise_or]
MORE_BINARY += [ops.bitwise_xor, ops.floor_divide, ops.remainder, ops.matmul]
MORE_BINARY += [lambda a, b: a @ b.mT, lambda a, b: ops.where(a, b, 2)]


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def _reduction(rng, x):
    """Twins too: results that are equal, or differ only in their dtype or their axes of size 1."""
    axes = _axes(rng, x)
    return [
        functools.partial(pick(rng, REDUCTIONS), axis=axes, keepdims=pick(rng, [True, False]))
        for _ in range(rng.integers(1, 3))
    ]


def _along_an_axis(rng, x):
    axis, dtype = int(rng.integers(x.ndim)), pick(rng, DTYPES)
    order, (start, stop) = rng.permutation(x.ndim), rng.integers(-3, 4, 2).tolist()
    step = pick(rng, [1, 1, 2, -1, -2])

    def cut(x, *bounds):
        return ops.slice(x, *bounds, axis=axis)

    def written_through_a_view(x):
        y = x.copy()
        part = cut(y, start, None, step)
        part *= part
        return y

    return [
        written_through_a_view,
        lambda x: ops.softmax(x, axis),
        lambda x: ops.log_softmax(x, axis),
        lambda x: ops.logsumexp(x, axis),
        lambda x: ops.cumsum(x, axis),
        lambda x: ops.argmax(x, axis),
        lambda x: ops.sum(x, axis, dtype),
        lambda x: ops.transpose(x, order),
        lambda x: ops.expand_dims(x, axis),
        lambda x: ops.flip(x, axis),
        lambda x: ops.pad(x, (0, 1), constant_values=1),
        lambda x: ops.broadcast_to(x, (2, *x.shape)),
        lambda x: ops.concatenate([cut(x, start), cut(x, None, start)], axis),
        lambda x: ops.stack([x, x], axis),
        lambda x: ops.split(x, [1], axis)[start % 2],
        lambda x: x.reshape(x.shape[axis], -1),
        lambda x: x * x.shape[axis],
        lambda x: x + x.shape[axis] / 7 // 1,
        lambda x: cut(x, start or None, stop or None, step),
        lambda x: cut(x, x.shape[axis] // 2),
    ]


class Step(NamedTuple):
    function: object
    operands: tuple

    def __call__(self, values):
        return self.function(*[values[k] for k in self.operands])


def _proposals(rng, values):
    first, second = len(values) - 1 - rng.integers(min(len(values), 4)), rng.integers(len(values))
    x, kind = values[first], rng.integers(12)
    if kind < 4:
        operands = tuple(rng.permutation([first, second]))
        return [Step(pick(rng, BINARY if kind < 3 else MORE_BINARY), operands)]
    if kind < 5:
        functions = [functools.partial(ops.cast, dtype=pick(rng, DTYPES))]
    elif kind < 7 or not x.ndim:
        functions = [pick(rng, UNARY + MORE_UNARY)]
    else:
        functions = _reduction(rng, x) if kind < 9 else [pick(rng, _along_an_axis(rng, x))]
    return [Step(function, (first,)) for function in functions]


def _strided(rng, array):
    """The same values, laid out in one of several ways."""
    kind = rng.integers(6) if array.ndim else None
    if kind == 0:
        return np.asfortranarray(array)
    return np.repeat(array[..., ::-1], 2, -1)[..., ::-2] if kind == 1 else array


def _epsilon(tensors):
    """The tolerance of the narrowest float."""
    return max([TOLERANCE.get(x.dtype.name, 0) for x in tensors])


class MixedProgram:
    """Returns every intermediate, and is differentiated from outside.

    Each step is checked against the eager op on the results that the compiled function gave for its
    operands. So no rounding error grows, or flips a later comparison.
    """

    def __init__(self, seed, steps, device="cpu"):
        rng = self.rng = np.random.default_rng(seed)
        self.device, rank = device, rng.integers(1, 4)
        self.sizes = {name: pick(rng, SMALL_SIZES) for name in "abc"[:rank]}
        self.sizes[pick(rng, "abc"[:rank])] = pick(rng, [*SMALL_SIZES, 16, 19, 40])
        symbolic = {name for name in self.sizes if rng.random() < 0.7 and seed % 3 == 0}
        self.specs = []
        for position in range(3):
            shape = [name if name in symbolic else size for name, size in self.sizes.items()]
            if position:
                shape = [size if rng.random() < 0.8 else 1 for size in shape]
                shape = shape[pick(rng, [0, 0, 0, 1, rank]) :]
            self.specs.append(nbops.Spec(shape, pick(rng, DTYPES)))
        self.steps, values = [], self.inputs(self.sizes)
        while len(self.steps) < steps:
            for step in _proposals(rng, values):
                with (
                    contextlib.suppress(TypeError, ValueError, OverflowError),
                    np.errstate(all="ignore"),
                ):
                    if (y := step(values)).size <= 1000 and y.ndim <= 4:
                        values.append(y)
                        self.steps.append(step)

    def __call__(self, *inputs):
        values = list(inputs)
        for step in self.steps:
            values.append(step(values))
        return values[len(inputs) :]

    def array(self, shape, dtype):
        array = self.rng.standard_normal(shape) * (1 if is_float(dtype) else 3)
        if is_float(dtype) and np.size(array) > 8 and self.rng.random() < 0.1:
            array.flat[self.rng.integers(array.size, size=3)] = np.nan, np.inf, 0
        array = array > 0 if dtype.kind == "b" else abs(array) if dtype.kind == "u" else array
        return _strided(self.rng, np.asarray(array).astype(dtype))

    def inputs(self, sizes):
        device = get_device(self.device)
        shapes = [[sizes.get(str(size), size) for size in spec.shape] for spec in self.specs]
        arrays = map(self.array, shapes, [spec.dtype for spec in self.specs])
        return [nbops.Tensor(array, device) for array in arrays]  # ``tensor`` would copy

    def check(self, staged):
        """``staged`` is this, compiled. With symbolic sizes it is also run on others."""
        with np.errstate(all="ignore"):
            self._check_on(staged, self.inputs(self.sizes))
            if not all(type(size) is int for spec in self.specs for size in spec.shape):
                inputs = self.inputs({name: pick(self.rng, [0, 1, 2, 7]) for name in self.sizes})
                try:
                    self(*inputs)
                except (ValueError, IndexError):
                    return
                self._check_on(staged, inputs)

    def _check_on(self, staged, inputs):
        leaves = [x for x in inputs if is_float(x.dtype) and self.rng.random() < 0.7]
        for leaf in leaves:
            leaf.requires_grad = True
        actual, values = staged(*inputs), list(inputs)
        for step, y in zip(self.steps, actual, strict=True):
            expected = step(values)
            assert_close(y, expected)
            assert y.requires_grad == expected.requires_grad
            values.append(nbops.Tensor(y._data, y._device, expected._record))

        used = [k for k, y in enumerate(actual) if y.requires_grad and self.rng.random() < 0.6]
        if used:
            losses, twice = {k: self._loss(actual[k]) for k in used}, self.rng.random() < 0.15
            both = actual, values[len(inputs) :]
            gradients = [_gradients(results, losses, leaves, twice) for results in both]
            tolerance = _epsilon([x for x in values if x.requires_grad])
            for found, expected in zip(*gradients, strict=True):
                assert_close(found, expected, tolerance)

    def _loss(self, y):
        """Between them, these hand back cotangents that are scalars, broadcasts and views."""
        weights = self.array(y.shape, y.dtype)
        losses = [ops.sum, lambda y: ops.sum(y * weights), lambda y: ops.sum(y.T * weights.T)]
        return pick(self.rng, [*losses, lambda y: ops.sum(y) * 2, lambda y: ops.sum(y + y)])


def _gradients(results, losses, leaves, twice):
    """If ``twice``, the gradient of the gradients' sum is added."""
    for leaf in leaves:
        leaf.grad = None
    sum(loss(results[k]) for k, loss in losses.items()).backward(create_graph=twice)
    if slopes := [x.grad.sum() for x in leaves if x.grad is not None and x.grad.requires_grad]:
        sum(slopes).backward()
    return [ops.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
