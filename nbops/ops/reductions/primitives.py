"""Sum, product, max, min and argmax. Their attributes are a sorted ``axis`` and ``keepdims``."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, apply_unary, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT32, FLOAT64, INT64
from nbops.ir import Kind, Op, Spec, dims
from nbops.ir.dims import Shape
from nbops.ops.common import (
    SHORT_SUM,
    Axes,
    Axis,
    count_along,
    in_float32,
    narrow,
    some_axes,
    spec,
    widen,
)
from nbops.ops.elementwise.logic import as_bool
from nbops.ops.reductions.scans import accumulating, products_of_others
from nbops.ops.shapes.layout import BROADCAST_TO
from nbops.runtime.devices import Array, Device


def reduced_shape(shape: Shape, axis: Axes, keepdims: bool) -> Shape:
    if keepdims:
        return tuple([1 if position in axis else size for position, size in enumerate(shape)])
    return tuple([size for position, size in enumerate(shape) if position not in axis])


def reduced_spec(x: Any, *, axis: Axes, keepdims: bool, **others: Any) -> Spec:
    return spec(reduced_shape(x.shape, axis, keepdims), x.dtype)


def with_axes(reduced: Any, shape: Shape, axis: Axes, keepdims: bool) -> Any:
    """A reduction's result, or its cotangent, ready to broadcast against the operand."""
    if keepdims or not axis or axis[-1] < len(axis):  # leading axes broadcast as they are
        return reduced
    return reduced.reshape(reduced_shape(shape, axis, keepdims=True))


def reduce(op: Op, x: Any, axis: Axis, keepdims: bool, **attrs: Any) -> Tensor:
    attrs = {"axis": some_axes(axis, x.ndim), "keepdims": bool(keepdims), **attrs}
    return apply_unary(op, x, attrs) if op.rule else apply(op, (x,), attrs)


def _sum(device: Device, x: Array, *, axis: Axes, keepdims: bool) -> Array:
    # NumPy adds in pairs only along the axis that is contiguous; elsewhere errors would pile up.
    if x.size > SHORT_SUM and x.dtype == FLOAT32 and device.xp is np and axis:
        pairwise = x.flags.c_contiguous and axis[0] == x.ndim - len(axis)
        if not pairwise and count_along(x.shape, axis) > SHORT_SUM:
            return x.sum(axis, FLOAT64, keepdims=keepdims).astype(FLOAT32)
    return device.math.add.reduce(x, axis, x.dtype, keepdims=keepdims)


def _sum_vjp(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool) -> Any:
    return call(BROADCAST_TO, with_axes(g, x.shape, axis, keepdims), shape=x.shape)


SUM = define("sum", reduced_spec, in_float32(_sum), kind=Kind.REDUCTION, vjp=[_sum_vjp], reads="")


def sum(x: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The sum, added up in float32 or wider."""
    return reduce(SUM, accumulating(x, dtype), axis, keepdims)


def total(x: Any, axis: Axes, keepdims: bool = True) -> Any:
    """``sum`` for rules and decompositions."""
    return call(SUM, x, axis=axis, keepdims=keepdims)


def _stretched_axes(full: Shape, shape: Shape) -> Axes:
    """The axes along which ``shape`` is known to have been broadcast."""
    new = len(full) - len(shape)
    stretched = [axis for axis, size in enumerate(shape, new) if size == 1 and full[axis] != 1]
    return (*range(new), *stretched)


def _sum_to(device: Device, x: Array, *, shape: Shape) -> Array:
    axis = _stretched_axes(x.shape, shape)
    return _sum(device, x, axis=axis, keepdims=True).reshape(shape) if axis else x


#: Undoes a broadcast whose axes are known only at run time, as a symbolic size may be 1.
SUM_TO = define(
    "sum_to",
    lambda x, *, shape: spec(shape, x.dtype),
    in_float32(_sum_to),
    vjp=[lambda g, y, x, *, shape: call(BROADCAST_TO, g, shape=x.shape)],
    reads="",
)


def unbroadcast(g: Any, shape: Shape) -> Any:
    """Sum a gradient over the axes along which an operand of ``shape`` was broadcast."""
    axis = _stretched_axes(g.shape, shape)
    new = len(g.shape) - len(shape)
    if axis:
        g = total(g, axis, keepdims=len(axis) > new)
        if len(axis) > new > 0:
            g = g.reshape(g.shape[new:])
    return g if g.shape == shape else call(SUM_TO, g, shape=shape)


def _prod_vjp(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool) -> Any:
    return narrow(with_axes(g, x.shape, axis, keepdims) * products_of_others(x, axis), x.dtype)


PROD = define(
    "prod",
    reduced_spec,
    in_float32(lambda device, x, **attrs: device.math.multiply.reduce(x, dtype=x.dtype, **attrs)),
    kind=Kind.REDUCTION,
    vjp=[_prod_vjp],
    reads="x0",
)


def prod(x: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The product. Its gradients of every order are right at zeros too."""
    return reduce(PROD, accumulating(x, dtype), axis, keepdims)


def _extreme_spec(x: Any, *, axis: Axes, keepdims: bool, may_be_empty: bool = False) -> Spec:
    for position in () if may_be_empty else axis:
        reason = f"axis {position} of {x.shape} is empty, so it has no extreme"
        dims.require(x.shape[position], "is at least", 1, reason)
    return reduced_spec(x, axis=axis, keepdims=keepdims)


def _extreme_vjp(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool, **others: Any) -> Any:
    g, y = (with_axes(part, x.shape, axis, keepdims) for part in (widen(g), y))
    is_extreme = x == y
    return np.where(is_extreme, g / total(is_extreme.astype(g.dtype), axis), 0)


def _extreme(name: str, ufunc: str, of_nothing: float) -> Op:
    def forward(device: Device, x: Array, *, may_be_empty: bool = False, **attrs: Any) -> Array:
        if may_be_empty and not x.size:
            return device.xp.full(reduced_shape(x.shape, **attrs), of_nothing, x.dtype)
        return getattr(device.math, ufunc).reduce(x, **attrs)

    return define(
        name,
        _extreme_spec,
        in_float32(forward),
        kind=Kind.REDUCTION,
        vjp=[_extreme_vjp],
        reads="x0 y0",
        hidden=("may_be_empty",),
    )


MAX, MIN = _extreme("max", "maximum", -math.inf), _extreme("min", "minimum", math.inf)


def supremum(x: Any, axis: Axes, keepdims: bool = True) -> Any:
    """``max`` for decompositions, which is -inf along an empty axis."""
    return call(MAX, x, axis=axis, keepdims=keepdims, may_be_empty=True)


def max(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The largest element. Ties share the gradient equally."""
    return reduce(MAX, operand(x), axis, keepdims)


def min(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """The smallest element. Ties share the gradient equally."""
    return reduce(MIN, operand(x), axis, keepdims)


def any(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Whether some element is true."""
    return sum(as_bool(x), axis, keepdims=keepdims) > 0


def all(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """Whether every element is true."""
    return sum(~as_bool(x), axis, keepdims=keepdims) == 0


def _position_of_extreme(name: str) -> Op:
    def infer(x: Any, **attrs: Any) -> Spec:
        return spec(_extreme_spec(x, **attrs).shape, INT64)

    def forward(device: Device, x: Array, *, axis: Axes, keepdims: bool) -> Array:
        along = axis[0] if len(axis) == 1 else None
        return narrow(getattr(device.math, name)(widen(x), along, keepdims=keepdims), INT64)

    return define(name, infer, forward, differentiable=False)


ARGMAX, ARGMIN = _position_of_extreme("argmax"), _position_of_extreme("argmin")


def argmax(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first largest element, along an axis or in the flattened array."""
    return reduce(ARGMAX, operand(x), None if axis is None else [axis], keepdims)


def argmin(x: Any, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
    """The index of the first smallest element, along an axis or in the flattened array."""
    return reduce(ARGMIN, operand(x), None if axis is None else [axis], keepdims)
