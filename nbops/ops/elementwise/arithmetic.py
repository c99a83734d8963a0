"""Arithmetic on two operands. In the rules, ``g`` is the cotangent and ``y`` the result."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import apply, apply_arithmetic, apply_binary, apply_unary, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import is_float
from nbops.ops.common import binary, elementwise, in_float32, unary, widen
from nbops.ops.creation import constant, filled
from nbops.runtime.devices import Array, Device

ADD = elementwise("add", "add", vjp=[lambda g, y, a, b: g, lambda g, y, a, b: g], reads="")
SUBTRACT = elementwise(
    "subtract", "subtract", vjp=[lambda g, y, a, b: g, lambda g, y, a, b: -g], reads=""
)
MULTIPLY = elementwise(
    "multiply",
    "multiply",
    vjp=[lambda g, y, a, b: g * b, lambda g, y, a, b: g * a],
    reads=("x1", "x0"),
)
DIVIDE = elementwise(
    "divide",
    "divide",
    floating=True,
    vjp=[lambda g, y, a, b: g / b, lambda g, y, a, b: -g * (y / b)],
    reads=("x1", "y0 x1"),
)
NEGATIVE = elementwise("negative", "negative", vjp=[lambda g, y, x: -g], reads="")
FLOOR_DIVIDE = elementwise("floor_divide", "floor_divide", differentiable=False)
REMAINDER = elementwise(
    "remainder",
    "remainder",
    vjp=[lambda g, y, a, b: g, lambda g, y, a, b: -g * (a // b)],
    reads=("", "x0 x1"),
)


def _share(g: Any, loses: Any, ties: Any) -> Any:
    return np.where(loses, 0, np.where(ties, g * 0.5, g))


MAXIMUM = elementwise(
    "maximum",
    "maximum",
    vjp=[lambda g, y, a, b: _share(g, a < b, a == b), lambda g, y, a, b: _share(g, b < a, a == b)],
    reads="x0 x1",
)
MINIMUM = elementwise(
    "minimum",
    "minimum",
    vjp=[lambda g, y, a, b: _share(g, a > b, a == b), lambda g, y, a, b: _share(g, b > a, a == b)],
    reads="x0 x1",
)


def _pow_vjp(g: Any, y: Any, x: Any, *, exponent: float) -> Any:
    if exponent == 0:  # the power rule would give 0 * (1 / 0) at x = 0
        return filled(g, g.shape, 0)
    if exponent == 1:
        return g
    g, x = widen(g), widen(x)  # the power alone may overflow 16 bits
    return g * (exponent * (x if exponent == 2 else x ** (exponent - 1)))


def _power_of(device: Device, x: Array, *, exponent: float) -> Array:
    multiply = device.math.multiply
    if type(exponent) is int and 2 <= exponent <= 4:  # libm's pow is many times slower
        squared = multiply(x, x)
        return squared if exponent == 2 else multiply(squared, x if exponent == 3 else squared)
    if exponent == 0.5:  # as NumPy's operator has it, which differs at -inf and -0.0
        return device.math.sqrt(x)
    return x**exponent if device.xp is np else device.math.power(x, exponent)


POW = elementwise(
    "pow",
    in_float32(_power_of),
    vjp=[_pow_vjp],
    reads="x0",
)


def _base_vjp(g: Any, y: Any, a: Any, b: Any) -> Any:
    g, a, b = widen(g), widen(a), widen(b)
    is_flat = (b == 0) & ~(abs(1 / constant(a)) < math.inf)  # the power rule would give 0 * inf
    return g * b * a ** np.where(is_flat, 0, b - 1)


def _exponent_vjp(g: Any, y: Any, a: Any, b: Any) -> Any:
    return g * y * np.log(np.where((a == 0) & (b >= 0), 1, a))


ELEMENTWISE_POW = elementwise(
    "elementwise_pow", "power", vjp=[_base_vjp, _exponent_vjp], reads=("x0 x1", "y0 x0 x1")
)

add = binary(ADD, "``a + b``.")
subtract = binary(SUBTRACT, "``a - b``.")
multiply = binary(MULTIPLY, "``a * b``.")
divide = binary(DIVIDE, "``a / b``.")
remainder = binary(REMAINDER, "``a % b``, with the sign of ``b``.")
maximum = binary(MAXIMUM, "The larger of each pair; NaN wins, and a tie shares the gradient.")
minimum = binary(MINIMUM, "The smaller of each pair; NaN wins, and a tie shares the gradient.")
negative = unary(NEGATIVE, "``-x``.")


def floor_divide(a: Any, b: Any) -> Tensor:
    """``a // b``, which has no gradient."""
    return apply_arithmetic(FLOOR_DIVIDE, a, b)


def pow(x: Any, exponent: Any) -> Tensor:
    """``x ** exponent``. Programs call it ``elementwise_pow`` unless the exponent is a number."""
    if type(exponent) is int or type(exponent) is float:
        base = operand(x)
        if is_float(base.dtype):
            return apply_unary(POW, base, {"exponent": exponent})
        return apply(ELEMENTWISE_POW, (x, exponent))
    return apply_binary(ELEMENTWISE_POW, x, exponent)


def square(x: Any) -> Tensor:
    """``x ** 2``."""
    return pow(x, 2)
