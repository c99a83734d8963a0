"""Cumulative sums and products, in float64, as each step's error stays in all the rest."""

from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply_unary, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT64, INT64, as_dtype, is_float
from nbops.ir import Op
from nbops.ops.common import (
    Axes,
    count_along,
    in_float64,
    narrow,
    one_axis,
    replaced,
    same_as_first,
)
from nbops.ops.creation import filled
from nbops.ops.shapes.layout import CONCATENATE, ravel
from nbops.ops.shapes.slicing import SLICE, WHOLE, span
from nbops.runtime.devices import Array, Device


def accumulating(x: Any, dtype: Any) -> Any:
    """An operand in the dtype of its sum: as asked, or with small integers widened."""
    x = operand(x)
    if dtype is not None:
        return narrow(x, as_dtype(dtype))
    if is_float(x.dtype):
        return x
    return narrow(x, np.dtype(np.uint64) if x.dtype.kind == "u" else INT64)


def _along(x: Any, axis: int, *bounds: int | None) -> Any:
    return call(SLICE, x, index=replaced((WHOLE,) * len(x.shape), axis, span(*bounds)))


def _reversed(x: Any, axis: int) -> Any:
    return _along(x, axis, None, None, -1)


def _shifted(x: Any, axis: int, fill: int, *, later: bool) -> Any:
    """Moved one place along an axis, with ``fill`` coming in."""
    edge = filled(x, replaced(x.shape, axis, 1), fill)
    if later:
        return _along(call(CONCATENATE, edge, x, axis=axis), axis, None, -1)
    return _along(call(CONCATENATE, x, edge, axis=axis), axis, 1, None)


def _cumsum_vjp(g: Any, y: Any, x: Any, *, axis: int) -> Any:
    return _reversed(call(CUMSUM, _reversed(g, axis), axis=axis), axis)


CUMSUM = define(
    "cumsum",
    same_as_first,
    in_float64(lambda device, x, *, axis: x.cumsum(axis, x.dtype)),
    vjp=[_cumsum_vjp],
    reads="",
)


def _recurrence(device: Device, a: Array, b: Array, *, axis: int) -> Array:
    a, h = (device.xp.moveaxis(part, axis, 0).copy() for part in (a, b))
    reach = 1
    while reach < len(h):
        h[reach:] += a[reach:] * h[:-reach]
        a[reach:] = a[reach:] * a[:-reach]
        reach *= 2
    return device.xp.moveaxis(h, 0, axis)


def _from_the_end(a: Any, g: Any, axis: int) -> Any:
    """``t[i] = g[i] + a[i + 1] * t[i + 1]``, the adjoint of the recurrence."""
    factors = _reversed(_shifted(a, axis, 0, later=False), axis)
    return _reversed(call(RECURRENCE, factors, _reversed(g, axis), axis=axis), axis)


def _recurrence_vjp(g: Any, h: Any, a: Any, b: Any, *, wanted: Any, axis: int) -> Any:
    carried = _from_the_end(a, g, axis)
    return carried * _shifted(h, axis, 0, later=True) if wanted[0] else None, carried


#: ``h[i] = a[i] * h[i - 1] + b[i]``. Its derivatives are recurrences too, and nothing divides,
#: so a product's gradients stay right at zeros to any order.
RECURRENCE = define(
    "recurrence", same_as_first, in_float64(_recurrence), vjp=_recurrence_vjp, reads="x0 y0"
)


def _cumprod_vjp(g: Any, y: Any, x: Any, *, axis: int) -> Any:
    factors = narrow(x, FLOAT64)  # or the product after a 0 may overflow, and give 0 * inf
    after = _from_the_end(factors, narrow(g, FLOAT64), axis)
    return narrow(after * _before(factors, axis), x.dtype)


def _before(x: Any, axis: int) -> Any:
    """For each element, the product of those before it."""
    return _shifted(call(CUMPROD, x, axis=axis), axis, 1, later=True)


CUMPROD = define(
    "cumprod",
    same_as_first,
    in_float64(lambda device, x, *, axis: x.cumprod(axis, x.dtype)),
    vjp=[_cumprod_vjp],
    reads="x0",
)


def products_of_others(x: Any, axes: Axes) -> Any:
    """For each element, the product of the others along ``axes``, in float64."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    order, last = (*kept, *axes), len(kept)
    moved = narrow(x, FLOAT64).transpose(order)
    rows = moved.reshape((*moved.shape[:last], count_along(x.shape, axes)))
    others = _before(rows, last) * _reversed(_before(_reversed(rows, last), last), last)
    return others.reshape(moved.shape).transpose(tuple(map(order.index, range(len(order)))))


def _scan(op: Op, x: Any, axis: int | None, dtype: Any) -> Tensor:
    x = accumulating(x, dtype)
    x = ravel(x) if axis is None or not x.ndim else x
    return apply_unary(op, x, {"axis": one_axis(axis or 0, x.ndim)})


def cumsum(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The cumulative sum along an axis, or of the flattened array."""
    return _scan(CUMSUM, x, axis, dtype)


def cumprod(x: Any, axis: int | None = None, dtype: Any = None) -> Tensor:
    """The cumulative product along an axis, or of the flattened array."""
    return _scan(CUMPROD, x, axis, dtype)
