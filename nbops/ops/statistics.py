"""Composite reductions: mean, variance and norm."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import call
from nbops.autodiff.rules import define
from nbops.autodiff.tensor import Tensor
from nbops.ir import dims
from nbops.ops import functions, reductions
from nbops.ops.common import Axes, Axis, count_along, float_operand, narrow, some_axes, widen
from nbops.ops.creation import cast, constant
from nbops.ops.layout import BROADCAST_TO
from nbops.ops.reductions import reduce, reduced_spec, total, with_axes


def average(x: Any, axis: Axes, keepdims: bool = True) -> Any:
    """The mean in primitives, for rules and decompositions."""
    return total(x, axis, keepdims) / count_along(x.shape, axis)


def accurate_mean(x: Any, axis: Axes, keepdims: bool = True) -> Any:
    """A mean to subtract. A second pass takes out the rounding error of the first, which a
    normalisation would blow up to order 1 where the data is large and constant.
    """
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


def _var(x: Any, *, axis: Axes, keepdims: bool, ddof: int) -> Any:
    wide = widen(x)
    centred = wide - accurate_mean(wide, axis)
    freedom = dims.larger(count_along(x.shape, axis) - ddof, 0)
    return narrow(total(centred * centred, axis, keepdims) / freedom, x.dtype)


VAR = define("var", reduced_spec, decomposition=_var, bare=True)


def var(x: Any, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The variance: the squared deviations' sum over ``n - ddof``."""
    return reduce(VAR, float_operand(x), axis, keepdims, ddof=ddof)


def std(x: Any, axis: Axis = None, *, ddof: int = 0, keepdims: bool = False) -> Tensor:
    """The standard deviation."""
    x = float_operand(x)
    return narrow(functions.sqrt(var(widen(x), axis, ddof=ddof, keepdims=keepdims)), x.dtype)


def _norm(x: Any, *, axis: Axes, keepdims: bool, order: float) -> Any:
    wide = widen(x)
    if order == 2:
        return narrow(np.sqrt(total(wide * wide, axis, keepdims)), x.dtype)
    return narrow(total(abs(wide) ** order, axis, keepdims) ** (1 / order), x.dtype)


def _norm_vjp(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool, order: float) -> Any:
    g, y = (with_axes(widen(part), x.shape, axis, keepdims) for part in (g, y))
    x = widen(x)
    ratio = x / np.where(y == 0, 1, y)
    if order == 2:
        return np.where(y == 0, 0, g) * ratio
    return g * np.sign(x) * np.where(x == 0, 1, abs(ratio)) ** (order - 1)


NORM = define("norm", reduced_spec, decomposition=_norm, bare=True, vjp=[_norm_vjp], reads="x0 y0")


def norm(x: Any, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """The vector norm of order ``ord``, or with none given the Frobenius norm over several axes.

    Its gradient at 0 is 0.
    """
    x = float_operand(x)
    if ord is None or ord == "fro":
        ord = 2
    elif isinstance(ord, str) or not ord > 0 or len(some_axes(axis, x.ndim)) != 1:
        raise ValueError(
            f"norm: ord={ord!r} is not supported over axis={axis} of {x.shape}; it must be above "
            "0, along one axis"
        )
    if ord == math.inf:
        return reductions.max(functions.abs(x), axis, keepdims=keepdims)
    return reduce(NORM, x, axis, keepdims, order=float(ord))
