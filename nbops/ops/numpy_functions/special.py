"""SciPy's special functions. In the rules, ``g`` is the cotangent and ``y`` the result."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import call
from nbops.autodiff.tensor import Tensor
from nbops.ir import Op
from nbops.ops.common import Function, binary, elementwise, in_float64, unary, widen
from nbops.ops.elementwise import elementary, logic
from nbops.ops.reductions.softmax import logaddexp
from nbops.runtime.devices import Array, Device

_ERF_SLOPE = 2 / math.sqrt(math.pi)  # at 0
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def _special(name: str, reads: str, *slopes: Function, forward: Function | None = None) -> Op:
    """Each slope takes what ``reads`` names, in float32 or wider: the inputs, then the result."""

    def in_library(device: Device, *arrays: Array) -> Array:
        return getattr(device.special, name)(*arrays)

    def partial(slope: Function) -> Function:
        def rule(g: Any, y: Any, *inputs: Any, **attrs: Any) -> Any:
            read = [y if each[0] == "y" else inputs[int(each[1])] for each in reads.split()]
            return widen(g) * slope(*map(widen, read), **attrs)

        return rule

    rules = list(map(partial, slopes))
    return elementwise(
        name, in_float64(forward or in_library), floating=True, vjp=rules, reads=reads
    )


def _polygamma(device: Device, x: Array, *, order: int) -> Array:
    return device.special.zeta(order + 1.0, x) * ((-1.0) ** (order + 1) * math.factorial(order))


def _log_ndtr_slope(x: Any, y: Any) -> Any:
    """The density over the distribution function. In the left tail both vanish."""
    is_left = x < 0
    left = 2 * _NORMAL_PEAK / call(ERFCX, np.where(is_left, x, 0) * -math.sqrt(0.5))
    return np.where(is_left, left, _NORMAL_PEAK * np.exp(np.where(is_left, 0, -0.5 * x * x - y)))


def _betaln_slope(a: Any, b: Any) -> Any:
    return call(DIGAMMA, a) - call(DIGAMMA, a + b)


POLYGAMMA: Op = _special(
    "polygamma", "x0", lambda x, *, order: call(POLYGAMMA, x, order=order + 1), forward=_polygamma
)
DIGAMMA = _special("digamma", "x0", lambda x: call(POLYGAMMA, x, order=1))
ERFCX = _special("erfcx", "x0 y0", lambda x, y: 2 * x * y - _ERF_SLOPE)
_OF_ONE = [
    ERFCX,
    _special("gammaln", "x0", lambda x: call(DIGAMMA, x)),
    _special("gamma", "x0 y0", lambda x, y: y * call(DIGAMMA, x)),
    _special("gammasgn", "", lambda: 0),
    _special("logit", "x0", lambda x: 1 / (x * (1 - x))),
    _special("erfc", "x0", lambda x: -_ERF_SLOPE * np.exp(-x * x)),
    _special("erfinv", "y0", lambda y: np.exp(y * y) / _ERF_SLOPE),
    _special("erfcinv", "y0", lambda y: np.exp(y * y) / -_ERF_SLOPE),
    _special("ndtr", "x0", lambda x: _NORMAL_PEAK * np.exp(-0.5 * x * x)),
    _special("ndtri", "y0", lambda y: np.exp(0.5 * y * y) / _NORMAL_PEAK),
    _special("log_ndtr", "x0 y0", _log_ndtr_slope),
]
_OF_TWO = [
    _special("betaln", "x0 x1", _betaln_slope, lambda a, b: _betaln_slope(b, a)),
    _special(
        "beta",
        "x0 x1 y0",
        lambda a, b, y: y * _betaln_slope(a, b),
        lambda a, b, y: y * _betaln_slope(b, a),
    ),
]


def _times_logarithm(logarithm: Function, root: int) -> Function:
    """0 where the factor is, unless the argument is NaN. ``root`` is the logarithm's."""

    def product(x: Any, y: Any) -> Tensor:
        y = logic.where(True, y, x)  # in their common dtype
        is_void = logic.equal(x, 0) & ((y <= root - 1) | (y == math.inf))
        return logarithm(logic.where(is_void, root, y)) * x

    return product


FUNCTIONS: dict[str, Function] = {
    **{op.name: unary(op, f"``scipy.special.{op.name}``.") for op in _OF_ONE},
    **{op.name: binary(op, f"``scipy.special.{op.name}``.") for op in _OF_TWO},
    "psi": unary(DIGAMMA, "``scipy.special.digamma``, of which this is the own name."),
    "erf": elementary.erf,
    "expit": elementary.sigmoid,
    "log_expit": lambda x: -logaddexp(0, -x),
    "expm1": elementary.expm1,
    "log1p": elementary.log1p,
    "exp2": lambda x: 2.0**x,
    "xlogy": _times_logarithm(elementary.log, 1),
    "xlog1py": _times_logarithm(elementary.log1p, 0),
}
