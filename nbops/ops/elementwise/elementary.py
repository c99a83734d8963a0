"""The elementary functions. In the rules, ``g`` is the cotangent and ``y`` the result."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import call
from nbops.ir import Op
from nbops.ops.common import Function, elementwise, in_float32, in_float64, unary, widen
from nbops.ops.creation import filled
from nbops.runtime.devices import Array, Device


def function(name: str, partial: Function, reads: str, forward: Function | None = None) -> Op:
    implementation = name if forward is None else in_float32(forward)
    return elementwise(name, implementation, floating=True, vjp=[partial], reads=reads)


def _logarithm(base: int) -> Op:
    """``log(x) / log(base)`` misses the powers of the base, and so does NumPy's float32 log10."""
    name = f"log{base}"
    forward = in_float64(lambda device, x: getattr(device.math, name)(x))
    return function(name, lambda g, y, x: widen(g) / math.log(base) / widen(x), "x0", forward)


def _sigmoid(device: Device, x: Array) -> Array:
    with np.errstate(over="ignore"):  # an infinite denominator gives the right answer, 0
        return device.math.divide(1, 1 + device.xp.exp(-x))


def flat(g: Any, y: Any, x: Any) -> Any:
    return filled(g, g.shape, 0)


def _floor(device: Device, x: Array) -> Array:
    return x if x.dtype.kind in "biu" else device.math.floor(x)


EXP = function("exp", lambda g, y, x: g * y, "y0")
EXPM1 = function("expm1", lambda g, y, x: g * np.exp(x), "x0")
LOG = function("log", lambda g, y, x: g / x, "x0")
LOG1P = function("log1p", lambda g, y, x: g / (1 + x), "x0")
LOG2, LOG10 = _logarithm(2), _logarithm(10)
SQRT = function("sqrt", lambda g, y, x: g / (y + y), "y0")
RSQRT = function(
    "rsqrt", lambda g, y, x: g * -0.5 * y * y * y, "y0", lambda device, x: 1 / device.math.sqrt(x)
)
SIN = function("sin", lambda g, y, x: g * np.cos(x), "x0")
COS = function("cos", lambda g, y, x: -g * np.sin(x), "x0")
SINH = function("sinh", lambda g, y, x: g * np.cosh(x), "x0")
COSH = function("cosh", lambda g, y, x: g * np.sinh(x), "x0")
TANH = function("tanh", lambda g, y, x: g * (1.0 - y * y), "y0")
SIGMOID = function("sigmoid", lambda g, y, x: g * (y * (1.0 - y)), "y0", _sigmoid)
ERF = function(
    "erf",
    lambda g, y, x: g * (np.exp(-x * x) * (2 / math.sqrt(math.pi))),
    "x0",
    lambda device, x: device.special.erf(x),
)
SIGN = elementwise("sign", "sign", vjp=[flat], reads="")
FLOOR = elementwise("floor", in_float32(_floor), vjp=[flat], reads="")
ABS = elementwise("abs", "absolute", vjp=[lambda g, y, x: g * call(SIGN, x)], reads="x0")

exp = unary(EXP, "The exponential.")
expm1 = unary(EXPM1, "``exp(x) - 1``, accurate near 0.")
log = unary(LOG, "The natural logarithm.")
log1p = unary(LOG1P, "``log(1 + x)``, accurate near 0.")
log2 = unary(LOG2, "The logarithm to base 2.")
log10 = unary(LOG10, "The logarithm to base 10.")
sqrt = unary(SQRT, "The square root.")
rsqrt = unary(RSQRT, "``1 / sqrt(x)``.")
sin = unary(SIN, "The sine.")
cos = unary(COS, "The cosine.")
sinh = unary(SINH, "The hyperbolic sine.")
cosh = unary(COSH, "The hyperbolic cosine.")
tanh = unary(TANH, "The hyperbolic tangent.")
sigmoid = unary(SIGMOID, "``1 / (1 + exp(-x))``.")
erf = unary(ERF, "The error function.")
sign = unary(SIGN, "-1, 0 or 1.")
floor = unary(FLOOR, "The largest whole number that is not above ``x``.")
abs = unary(ABS, "The absolute value, whose gradient at 0 is 0.")
