"""Elementwise functions. In the rules, ``g`` is the cotangent and ``y`` the result."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import as_tensor, call
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import is_float
from nbops.ir import Op
from nbops.ops.common import Function, binary, elementwise, float_operand, narrow, unary, widen
from nbops.ops.creation import zeros_like
from nbops.ops.elementwise import elementary, logic
from nbops.ops.elementwise.logic import where
from nbops.ops.reductions.softmax import logaddexp

_SERIES_BELOW = 0.5  # here the derivatives of sin(t) / t cancel, and ten terms are exact


def _over_radius(x: Any, radius: Any) -> Any:
    """0 at the origin, as the gradient of a norm is."""
    return x / np.where(radius == 0, math.inf, radius)


def _along_circle(g: Any, across: Any, along: Any) -> Any:
    g, across, along = widen(g), widen(across), widen(along)
    radius = call(HYPOT, across, along)
    return g * _over_radius(_over_radius(along, radius), radius)


HYPOT: Op = elementwise(
    "hypot",
    "hypot",
    floating=True,
    vjp=[lambda g, y, a, b: g * _over_radius(a, y), lambda g, y, a, b: g * _over_radius(b, y)],
    reads=("x0 y0", "x1 y0"),
)
ARCTAN2 = elementwise(
    "arctan2",
    "arctan2",
    floating=True,
    vjp=[lambda g, y, a, b: _along_circle(g, a, b), lambda g, y, a, b: -_along_circle(g, b, a)],
    reads="x0 x1",
)


def _inverse(name: str, inverse_slope: Function) -> Function:
    op = elementary.function(name, lambda g, y, x: widen(g) / inverse_slope(widen(x)), "x0")
    return unary(op, f"``numpy.{name}``.")


def _in_float32(formula: Function) -> Function:
    def function(x: Any) -> Tensor:
        x = float_operand(x)
        return narrow(formula(widen(x)), x.dtype)

    return function


def _sinc(x: Tensor) -> Tensor:
    t = x * math.pi
    is_small = abs(t) < _SERIES_BELOW
    square, large = where(is_small, t, 0) ** 2, where(is_small, 1, t)
    series: Any = 1
    for k in range(9, 0, -1):
        series = 1 - series * square / (2 * k * (2 * k + 1))
    return where(is_small, series, elementary.sin(large) / large)


rint = unary(elementary.function("rint", elementary.flat, ""), "The nearest whole number.")


def ceil(x: Tensor) -> Tensor:
    return -elementary.floor(-x) if is_float(x.dtype) else +x


def trunc(x: Tensor) -> Tensor:
    return where(x < 0, ceil(x), elementary.floor(x))


def around(a: Tensor, decimals: int = 0) -> Tensor:
    """As NumPy does it: scale, round to even, and scale back."""
    if decimals >= 0 and not is_float(a.dtype):
        return +a
    x, scale = widen(float_operand(a)), 10.0 ** abs(decimals)
    return narrow(rint(x * scale) / scale if decimals >= 0 else rint(x / scale) * scale, a.dtype)


def nan_to_num(x: Tensor, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    if not is_float(x.dtype):
        return +x
    largest = np.nextafter(x.dtype.type(math.inf), x.dtype.type(0))
    y = where(x == math.inf, largest if posinf is None else posinf, where(x != x, nan, x))
    return narrow(where(x == -math.inf, -largest if neginf is None else neginf, y), x.dtype)


def select(condlist: Any, choicelist: Any, default: Any = 0) -> Tensor:
    if not len(condlist) == len(choicelist) > 0:
        raise ValueError("select needs one choice for each condition, and at least one")
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = where(condition, choice, default)
    return default


def _ignoring_nan(wins: Function) -> Function:
    return lambda a, b: where(wins(a, b) | logic.not_equal(b, b), a, b)


def _logical(operation: Function) -> Function:
    return lambda a, b: operation(logic.as_bool(a), logic.as_bool(b))


def _logaddexp2(a: Any, b: Any) -> Tensor:
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


arctan2 = binary(ARCTAN2, "``numpy.arctan2``.")
_radians = _in_float32(lambda x: x * (math.pi / 180))
_degrees = _in_float32(lambda x: x * (180 / math.pi))
_cbrt = elementary.function("cbrt", lambda g, y, x: widen(g) / (3 * widen(y) ** 2), "y0")

FUNCTIONS: dict[str, Function] = {
    "arcsin": _inverse("arcsin", lambda x: np.sqrt((1 - x) * (1 + x))),
    "arccos": _inverse("arccos", lambda x: -np.sqrt((1 - x) * (1 + x))),
    "arctan": _inverse("arctan", lambda x: 1 + x * x),
    "arcsinh": _inverse("arcsinh", lambda x: call(HYPOT, x, x.dtype.type(1))),
    "arccosh": _inverse("arccosh", lambda x: np.sqrt(x - 1) * np.sqrt(x + 1)),
    "arctanh": _inverse("arctanh", lambda x: (1 - x) * (1 + x)),
    "arctan2": arctan2,
    "hypot": binary(HYPOT, "``numpy.hypot``."),
    "cbrt": unary(_cbrt, "The cube root."),
    "tan": _in_float32(lambda x: elementary.sin(x) / elementary.cos(x)),
    "sinh": elementary.sinh,
    "cosh": elementary.cosh,
    "sinc": _in_float32(_sinc),
    "exp2": lambda x: 2.0**x,
    "log2": elementary.log2,
    "log10": elementary.log10,
    "logaddexp": logaddexp,
    "logaddexp2": _logaddexp2,
    "reciprocal": lambda x: x**-1,
    "deg2rad": _radians,
    "radians": _radians,
    "rad2deg": _degrees,
    "degrees": _degrees,
    "rint": rint,
    "ceil": ceil,
    "trunc": trunc,
    "round": around,
    "around": around,
    "fmax": _ignoring_nan(logic.greater_equal),
    "fmin": _ignoring_nan(logic.less_equal),
    "nan_to_num": nan_to_num,
    "select": select,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_not": lambda x: logic.invert(logic.as_bool(x)),
    "logical_and": _logical(logic.bitwise_and),
    "logical_or": _logical(logic.bitwise_or),
    "logical_xor": _logical(logic.bitwise_xor),
    # Code that allows for complex numbers, on real ones.
    "real": lambda val: as_tensor(val),
    "real_if_close": lambda a, tol=100: as_tensor(a),
    "imag": lambda val: zeros_like(val),
    "conjugate": lambda x: +x,
    "angle": lambda z: arctan2(0, z),
}
