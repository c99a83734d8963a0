"""Composite reductions: mean, variance and norm."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import call
from nbops.autodiff.tensor import Tensor
from nbops.ir import dims
from nbops.ops.common import Axes, Axis, count_along, float_operand, narrow, some_axes, widen
from nbops.ops.creation import cast, constant, filled
from nbops.ops.elementwise import elementary
from nbops.ops.elementwise.logic import where
from nbops.ops.reductions.primitives import reduce, reduced_spec, supremum, total, with_axes
from nbops.ops.shapes.layout import BROADCAST_TO


def average(x: Any, axis: Axes, keepdims: bool = True) -> Any:
    """The mean in primitives, for rules and decompositions."""
    return total(x, axis, keepdims) / count_along(x.shape, axis)


def accurate_mean(x: Any, axis: Axes, keepdims: bool = True) -> Any:
    """The mean in two passes, as a norm would magnify the rounding error of one."""
    rough = average(x, axis, keepdims)
    error = average(x - with_axes(rough, x.shape, axis, keepdims), axis, keepdims)
    return rough + constant(error)


def _mean_vjp(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool) -> Any:
    share = narrow(widen(g) / count_along(x.shape, axis), x.dtype)
    return call(BROADCAST_TO, with_axes(share, x.shape, axis, keepdims), shape=x.shape)


MEAN = define(
    "mean",
    reduced_spec,
    decomposition=lambda x, *, axis, keepdims: narrow(average(widen(x), axis, keepdims), x.dtype),
    bare=True,
    vjp=[_mean_vjp],
    reads="",
)


def mean(x: Any, axis: Axis = None, dtype: Any = None, *, keepdims: bool = False) -> Tensor:
    """The mean, added up in float32 or wider."""
    return reduce(MEAN, float_operand(x if dtype is None else cast(x, dtype)), axis, keepdims)


def _rescaling(x: Any, *, axis: Axes, keepdims: bool, low: float, high: float, by: float) -> Any:
    size = supremum(abs(constant(x)), axis, keepdims)
    return np.where(size > high, 1 / by, np.where(size < low, filled(size, (), by), 1))


#: What to multiply by before a sum, if the largest magnitude is outside a range, and otherwise 1.
#: It is a power of two, which changes no digit.
RESCALING = define(
    "rescaling", reduced_spec, decomposition=_rescaling, bare=True, differentiable=False
)


def _scale_for_squares(x: Any, axis: Axes, keepdims: bool) -> Any:
    """With this factor a sum of squares neither overflows nor vanishes."""
    top = np.finfo(x.dtype).maxexp
    high, by = 2.0 ** (top // 3 - 4), 2.0 ** (top * 2 // 3 - 1)
    return call(RESCALING, x, axis=axis, keepdims=keepdims, low=1 / high, high=high, by=by)


def _scaled_var(x: Any, scale: Any, axis: Axes, keepdims: bool, ddof: int) -> Any:
    x = x * with_axes(scale, x.shape, axis, keepdims)
    centred = x - accurate_mean(x, axis)
    freedom = dims.larger(count_along(x.shape, axis) - ddof, 0)
    return total(centred * centred, axis, keepdims) / freedom


def _var(x: Any, *, axis: Axes, keepdims: bool, ddof: int) -> Any:
    wide = widen(x)
    # A sum may overflow where its mean does not. A stronger scale would overflow the gradient.
    count = count_along(x.shape, axis)
    by = 2.0 ** (count.bit_length() if type(count) is int else 20)
    scale = call(RESCALING, wide, axis=axis, keepdims=keepdims, low=0.0, high=2.0**40, by=by)
    return narrow(_scaled_var(wide, scale, axis, keepdims, ddof) / (scale * scale), x.dtype)


def _std(x: Any, *, axis: Axes, keepdims: bool, ddof: int) -> Any:
    wide = widen(x)
    scale = _scale_for_squares(wide, axis, keepdims)
    variance = _scaled_var(wide, scale, axis, keepdims, ddof)
    is_flat = variance == 0  # the root's slope there is infinite, and would give 0 * inf
    root = np.where(is_flat, 0, np.sqrt(np.where(is_flat, 1, variance)))
    return narrow(root / scale, x.dtype)


VAR = define("var", reduced_spec, decomposition=_var, bare=True)
STD = define("std", reduced_spec, decomposition=_std, bare=True)


def var(x: Any, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance: the squared deviations' sum over ``n - ddof``."""
    return reduce(VAR, float_operand(x), axis, keepdims, ddof=ddof)


def std(x: Any, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation. Its gradient is 0 where the values are all equal."""
    return reduce(STD, float_operand(x), axis, keepdims, ddof=ddof)


def _norm(x: Any, *, axis: Axes, keepdims: bool, order: float) -> Any:
    wide = widen(x)
    if order <= 1:
        return narrow(total(abs(wide) ** order, axis, keepdims) ** (1 / order), x.dtype)
    if order == 2:
        scale = _scale_for_squares(wide, axis, keepdims)
        scaled = wide * with_axes(scale, x.shape, axis, keepdims)
        return narrow(np.sqrt(total(scaled * scaled, axis, keepdims)) / scale, x.dtype)
    size = supremum(abs(constant(wide)), axis, keepdims)
    unit = np.where((size > 0) & (size < math.inf), size, 1)
    powers = (abs(wide) / with_axes(unit, x.shape, axis, keepdims)) ** order
    return narrow(total(powers, axis, keepdims) ** (1 / order) * unit, x.dtype)


def _norm_vjp(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool, order: float) -> Any:
    g, y = (with_axes(widen(part), x.shape, axis, keepdims) for part in (g, y))
    x = widen(x)
    if order == 1:
        return g * np.sign(x)
    size = np.where(y == 0, 1, y)
    if order == 2:
        return np.where(y == 0, 0, g) * (x / size)
    if order < 1:  # their ratio may vanish, though its negative power fits
        x_size, size = np.where(x == 0, 1, abs(x)), np.where(x == 0, 1, size)
        return g * np.sign(x) * x_size ** (order - 1) * size ** (1 - order)
    return g * np.sign(x) * np.where(x == 0, 1, abs(x / size)) ** (order - 1)


NORM = define("norm", reduced_spec, decomposition=_norm, bare=True, vjp=[_norm_vjp], reads="x0 y0")


def norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The vector norm of order ``ord``, or with none given the Frobenius norm over several axes.

    Its gradient at 0 is 0.
    """
    x = float_operand(x)
    if ord is None or ord == "fro":
        ord = 2
    elif isinstance(ord, str) or not ord > 0 or len(some_axes(axis, x.ndim)) != min(x.ndim, 1):
        raise ValueError(
            f"norm: ord={ord!r} is not supported over axis={axis} of {x.shape}; it must be above "
            "0, along one axis. numpy.linalg.norm has the others"
        )
    return vector_norm(x, float(ord), some_axes(axis, x.ndim), keepdims)


def vector_norm(x: Any, order: float, axes: Axes, keepdims: bool) -> Tensor:
    if order == math.inf:
        largest = supremum(elementary.abs(x), axes, bool(keepdims))
        return where(largest < 0, 0, largest)  # of no elements
    return reduce(NORM, x, axes, keepdims, order=order)
