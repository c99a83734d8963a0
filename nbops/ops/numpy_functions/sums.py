"""Products, differences and averages along axes."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbops.autodiff.dispatch import operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import dims
from nbops.ops.common import Axis, Function, count_along, float_operand, narrow, some_axes
from nbops.ops.contractions import Term, contract, einsum, of_one_type
from nbops.ops.creation import arange, filled
from nbops.ops.elementwise.arithmetic import multiply
from nbops.ops.elementwise.logic import where
from nbops.ops.numpy_functions.arranging import moveaxis
from nbops.ops.reductions.primitives import reduced_shape
from nbops.ops.shapes import layout, slicing
from nbops.ops.shapes.diagonals import diagonal
from nbops.ops.shapes.sorting import sort


def tensordot(a: Any, b: Any, axes: Any = 2) -> Tensor:
    a, b = of_one_type([a, b], "tensordot")
    if isinstance(axes, int | np.integer):
        axes = tuple(range(-axes, 0)), tuple(range(axes))
    left, right = (normalize_axis_tuple(x, y.ndim) for x, y in zip(axes, (a, b), strict=True))
    labels = [left[right.index(at)] if at in right[: len(left)] else ~at for at in range(b.ndim)]
    first, second = Term(a, tuple(range(a.ndim))), Term(b, tuple(labels))
    reason = f"tensordot: the axes {left} of {a.shape} and {right} of {b.shape} should be alike"
    dims.unify_shapes(first.sizes(left), tuple(b.shape[axis] for axis in right), reason)
    return contract(first, second, {*first.labels, *labels} - {*left}).array.copy()


def _inner(a: Any, b: Any) -> Tensor:
    return tensordot(a, b, (-1, -1) if operand(a).ndim and operand(b).ndim else 0)


def vecdot(a: Any, b: Any, *, axis: int = -1) -> Tensor:
    a, b = (moveaxis(x, axis, -1) for x in of_one_type([a, b], "vecdot"))
    dims.require(a.shape[-1], "equals", b.shape[-1], "vecdot: the vectors should be as long")
    return einsum("...i,...i", a, b)


def outer(a: Any, b: Any) -> Tensor:
    a, b = operand(a), operand(b)
    return multiply(a.reshape(a.size, 1), b.reshape(b.size))


def _kron(a: Any, b: Any) -> Tensor:
    a, b = of_one_type([a, b], "kron")
    ndim = max(a.ndim, b.ndim)
    pairs = list(zip(*[(1,) * (ndim - x.ndim) + x.shape for x in (a, b)], strict=True))
    coarse = a.reshape([size for first, _ in pairs for size in (first, 1)])
    fine = b.reshape([size for _, second in pairs for size in (1, second)])
    return (coarse * fine).reshape(list(map(math.prod, pairs))).copy()


def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tensor:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = of_one_type([a, b], "cross")
    u, v = layout.unstack(a, axis=axisa), layout.unstack(b, axis=axisb)
    if not {len(u), len(v)} <= {2, 3}:
        raise ValueError(f"cross needs vectors of 2 or 3 elements, got {len(u)} and {len(v)}")
    if len(u) == len(v) == 2:
        return u[0] * v[1] - u[1] * v[0]
    u, v = ([*each, filled(a, (), 0)] for each in (u, v))
    parts = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return layout.stack(parts, axisc)


def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return diagonal(a, offset, axis1, axis2).sum(-1, dtype)


def _diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    for _ in range(n):
        a = slicing.slice(a, 1, axis=axis) - slicing.slice(a, None, -1, axis=axis)
    return a


def _gradient(f: Tensor, *, axis: Any = None) -> Tensor | tuple[Tensor, ...]:
    def along(x: Tensor, axis: int) -> Tensor:
        dims.require(x.shape[axis], "is at least", 2, "gradient needs two points along an axis")
        first, last = (
            _diff(slicing.slice(x, *ends, axis=axis), 1, axis) for ends in ((0, 2), (-2,))
        )
        inside = (slicing.slice(x, 2, axis=axis) - slicing.slice(x, None, -2, axis=axis)) / 2
        return layout.concatenate([first, inside, last], axis)

    axes = range(f.ndim) if axis is None else normalize_axis_tuple(axis, f.ndim)
    slopes = tuple(along(float_operand(f), each) for each in axes)
    return slopes[0] if len(slopes) == 1 else slopes


def _linspace(start: Any, stop: Any, num: int = 50, endpoint: bool = True) -> Tensor:
    span = float_operand(np.subtract(stop, start))
    dims.require(num, "is at least", 0, "linspace: num cannot be negative")
    steps = arange(num, device=span._device).reshape(num, *[1] * span.ndim)
    last = dims.larger(num - bool(endpoint), 1)
    return where(steps == last, stop, narrow(steps, span.dtype) * (span / last) + start)


def _median(a: Tensor, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    x, axes = float_operand(a), some_axes(axis, a.ndim)
    count, shape = count_along(x.shape, axes), reduced_shape(x.shape, axes, False)
    rows = sort(moveaxis(x, axes, range(-len(axes), 0)).reshape(*shape, count))
    middle = rows[..., dims.larger(count - 1, 0) // 2 : count // 2 + 1].mean(-1)
    y = where((rows != rows).any(-1), math.nan, middle)
    return y.reshape(reduced_shape(x.shape, axes, keepdims)).copy()


FUNCTIONS: dict[str, Function] = {
    "tensordot": tensordot,
    "inner": _inner,
    "vdot": lambda a, b: tensordot(layout.ravel(a), layout.ravel(b), 1),
    "vecdot": vecdot,
    "outer": outer,
    "kron": _kron,
    "cross": cross,
    "trace": trace,
    "diff": _diff,
    "gradient": _gradient,
    "linspace": _linspace,
    "median": _median,
}
