"""Helpers for writing ops: axes, shape rules, dtype conversion and elementwise wrappers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbops.autodiff import views
from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, apply_binary, apply_unary, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT32, FLOAT64, INT64, floating, is_float, wide
from nbops.ir import Kind, Op, Spec, dims
from nbops.ir.dims import Dim, Shape
from nbops.ir.op import Attrs
from nbops.runtime.devices import Array, Device, device_of, is_cupy

Function = Callable[..., Any]
Axis = int | Sequence[int] | None
Axes = tuple[int, ...]

spec = Spec.unchecked

SHORT_SUM = 256  # terms that float32 can add one after another with no error to speak of


def same_as_first(x: Any, *others: Any, **attrs: Any) -> Spec:
    return spec(x.shape, x.dtype)


def broadcast_result(*operands: Any, **attrs: Any) -> Spec:
    return spec(dims.broadcast_shapes(*[x.shape for x in operands]), operands[-1].dtype)


def one_axis(axis: int, ndim: int) -> int:
    axis = operator.index(axis)
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return axis % ndim


def some_axes(axis: Axis, ndim: int) -> Axes:
    """Axes, sorted and not negative. None is all of them, and a scalar's 0 or -1 is none."""
    return _some_axes(tuple(axis) if isinstance(axis, list) else axis, ndim)


@functools.lru_cache(maxsize=1024, typed=True)
def _some_axes(axis: Axis, ndim: int) -> Axes:
    if axis is None or (not ndim and axis in (0, -1, (0,), (-1,))):
        return tuple(range(ndim))
    axes = [one_axis(each, ndim) for each in (axis if isinstance(axis, Sequence) else [axis])]
    if len(set(axes)) != len(axes):
        raise ValueError(f"axis names an axis twice: {axis}")
    return tuple(sorted(axes))


def as_shape(shape: Any) -> Shape:
    if isinstance(shape, tuple | list) or getattr(shape, "ndim", 0) > 0:
        return tuple(map(dims.as_dim, shape))
    return (dims.as_dim(shape),)


def count_along(shape: Shape, axes: Axes) -> Dim:
    return math.prod([shape[axis] for axis in axes])


def replaced(shape: Shape, axis: int, *sizes: Dim) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def narrow(x: Any, dtype: np.dtype) -> Any:
    if x.dtype == dtype:
        return x
    return device_of(x).math.astype(x, dtype) if is_cupy(x) else x.astype(dtype)


def widen(x: Any) -> Any:
    """16-bit floats as float32, so that a composite rounds once and its sums do not overflow."""
    return narrow(x, wide(x.dtype))


def float_operand(x: Any) -> Any:
    """An operand that is, or has been made, floating-point."""
    x = operand(x)
    return narrow(x, floating(x.dtype))


def index_operand(x: Any) -> Any:
    """An operand, where an empty list holds integers."""
    return np.empty(0, INT64) if isinstance(x, list | tuple) and not x else operand(x)


def integer_operand(x: Any, name: str) -> Any:
    x = index_operand(x)
    if x.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, got {x.dtype}")
    return x


def masked(x: Array, keep: Array) -> Array:
    """``where(keep, x, 0)`` on arrays, with no branch to mispredict. It clears NaNs too."""
    return (x.view(f"u{x.dtype.itemsize}") * keep).view(x.dtype)


def in_float32(function: Function) -> Function:
    """Make an array function compute 16-bit floats in float32."""

    def forward(device: Device, *arrays: Array, **attrs: Any) -> Array:
        dtype = arrays[-1].dtype
        if dtype.itemsize != 2 or not is_float(dtype):
            return function(device, *arrays, **attrs)
        result = function(device, *map(widen, arrays), **attrs)
        return result.astype(dtype) if result.dtype == FLOAT32 else result

    return forward


def in_float64(function: Function) -> Function:
    """Make an array function compute all floats in float64."""

    def forward(device: Device, *arrays: Array, **attrs: Any) -> Array:
        dtype = arrays[-1].dtype
        if not is_float(dtype):
            return function(device, *arrays, **attrs)
        return narrow(function(device, *[narrow(x, FLOAT64) for x in arrays], **attrs), dtype)

    return forward


def elementwise(name: str, forward: Function | str, **options: Any) -> Op:
    """An elementwise primitive. A string names its ufunc, the same in NumPy and CuPy."""
    if isinstance(forward, str):
        options["on_cpu"] = getattr(np, forward)
        forward = in_float32(functools.partial(_ufunc, forward))
    options = {"infer": broadcast_result, "promote_from": 0, **options}
    return define(name, forward=forward, kind=Kind.ELEMENTWISE, **options)


def _ufunc(name: str, device: Device, *arrays: Array) -> Array:
    return getattr(device.math, name)(*arrays)


def view(op: Op, x: Any, attrs: Attrs) -> Tensor:
    """Apply an op whose result shares its operand's memory in NumPy."""
    return views.link(apply_unary(op, x, attrs), x, op, attrs)


def named(function: Function, op: Op, doc: str) -> Function:
    function.__name__ = function.__qualname__ = op.name
    function.__doc__ = doc
    return function


def unary(op: Op, doc: str) -> Callable[[Any], Tensor]:
    """The public function of an op with one operand."""
    if op.rule is None:
        return named(lambda x: apply(op, (x,)), op, doc)
    return named(lambda x: apply_unary(op, x), op, doc)


def binary(op: Op, doc: str) -> Callable[[Any, Any], Tensor]:
    """The public function of an op with two operands."""
    if op.rule is None:
        return named(lambda a, b: apply(op, (a, b)), op, doc)
    return named(lambda a, b: apply_binary(op, a, b), op, doc)
