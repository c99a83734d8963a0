"""Softmax and its logarithms. A row of nothing but -inf has probability 0 and gradient 0."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, apply_unary, call
from nbops.autodiff.tensor import Tensor
from nbops.ops.common import (
    Axes,
    Axis,
    binary,
    broadcast_result,
    float_operand,
    narrow,
    same_as_first,
    some_axes,
    widen,
)
from nbops.ops.creation import constant
from nbops.ops.elementwise.elementary import SIGMOID
from nbops.ops.reductions.primitives import reduce, reduced_spec, supremum, total, with_axes


def _shift(x: Any, axis: Axes, keepdims: bool = True) -> Any:
    """The maximum, or 0 where that is infinite and subtracting it would give NaN."""
    largest = supremum(constant(x), axis, keepdims)
    return np.where(abs(largest) == math.inf, 0, largest)


def _normaliser(weights: Any, axis: Axes) -> Any:
    summed = total(weights, axis)
    return np.where(summed == 0, 1, summed)


def _softmax(x: Any, *, axis: Axes) -> Any:
    wide = widen(x)
    weights = np.exp(wide - _shift(wide, axis))
    return narrow(weights / _normaliser(weights, axis), x.dtype)


def _softmax_vjp(g: Any, y: Any, x: Any, *, axis: Axes) -> Any:
    g, y = widen(g), widen(y)
    return y * (g - total(g * y, axis))


SOFTMAX = define(
    "softmax", same_as_first, decomposition=_softmax, bare=True, vjp=[_softmax_vjp], reads="y0"
)


def softmax(x: Any, axis: Axis = -1) -> Tensor:
    """``exp(x)``, scaled to sum to 1 along an axis."""
    x = float_operand(x)
    return apply_unary(SOFTMAX, x, {"axis": some_axes(axis, x.ndim)})


def _log_softmax(x: Any, *, axis: Axes) -> Any:
    wide = widen(x)
    shifted = wide - _shift(wide, axis)
    return narrow(shifted - np.log(_normaliser(np.exp(shifted), axis)), x.dtype)


LOG_SOFTMAX = define("log_softmax", same_as_first, decomposition=_log_softmax, bare=True)


def log_softmax(x: Any, axis: Axis = -1) -> Tensor:
    """The logarithm of ``softmax``, without its underflow."""
    x = float_operand(x)
    return apply(LOG_SOFTMAX, (x,), {"axis": some_axes(axis, x.ndim)})


def _logsumexp(x: Any, *, axis: Axes, keepdims: bool) -> Any:
    wide = widen(x)
    shift = _shift(wide, axis, keepdims)
    weights = np.exp(wide - with_axes(shift, x.shape, axis, keepdims))
    return narrow(np.log(total(weights, axis, keepdims)) + shift, x.dtype)


def _logsumexp_vjp(g: Any, y: Any, x: Any, *, axis: Axes, keepdims: bool) -> Any:
    g, y = (with_axes(widen(part), x.shape, axis, keepdims) for part in (g, y))
    x = widen(x)
    # In a row that holds +inf, those elements share the gradient.
    x = np.where(x == math.inf, 0, np.where(y == math.inf, -math.inf, x))
    return g * call(SOFTMAX, x, axis=axis)


LOGSUMEXP = define(
    "logsumexp",
    reduced_spec,
    decomposition=_logsumexp,
    bare=True,
    vjp=[_logsumexp_vjp],
    reads="x0 y0",
)


def logsumexp(x: Any, axis: Axis = None, *, keepdims: bool = False) -> Tensor:
    """``log(sum(exp(x)))``, without overflow."""
    return reduce(LOGSUMEXP, float_operand(x), axis, keepdims)


def _gap(a: Any, b: Any) -> Any:
    """``a - b``, and 0 between equal infinities."""
    return np.where((a == b) & (abs(a) == math.inf), 0, widen(a) - widen(b))


def _logaddexp(a: Any, b: Any) -> Any:
    return narrow(widen(np.maximum(a, b)) + np.log1p(np.exp(-abs(_gap(a, b)))), a.dtype)


def _logaddexp_vjp(g: Any, y: Any, a: Any, b: Any) -> Any:
    return np.where(y == -math.inf, 0, widen(g) * call(SIGMOID, _gap(a, b)))


LOGADDEXP = define(
    "logaddexp",
    broadcast_result,
    decomposition=_logaddexp,
    bare=True,
    promote_from=0,
    floating=True,
    vjp=[_logaddexp_vjp, lambda g, y, a, b: _logaddexp_vjp(g, y, b, a)],
    reads="x0 x1 y0",
)
logaddexp = binary(LOGADDEXP, "``log(exp(a) + exp(b))``, accurate where one term is tiny.")
