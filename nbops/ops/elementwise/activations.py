"""Activations. Each has a rule of its own, which stays finite where the pieces' rules would not."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, apply_unary, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import Op
from nbops.ops.common import Function, broadcast_result, masked, narrow, same_as_first, unary, widen
from nbops.ops.creation import identity
from nbops.ops.elementwise.elementary import ERF, SIGMOID
from nbops.runtime.devices import Array, Device

_CUBIC = 0.044715
_TANH_SCALE = math.sqrt(2 / math.pi)
_SATURATED = 40.0  # beyond it gelu's slope is 0 or 1 to the last bit of float64


def _activation(name: str, formula: Function, slope: Function) -> Op:
    """``formula(x, **attrs)`` and ``slope(g, x, **attrs)`` both see float32 or wider."""
    return define(
        name,
        same_as_first,
        decomposition=lambda x, **attrs: narrow(formula(widen(x), **attrs), x.dtype),
        bare=True,
        promote_from=0,
        floating=True,
        vjp=[lambda g, y, x, **attrs: slope(widen(g), widen(x), **attrs)],
        reads="x0",
    )


def _relu_grad(device: Device, g: Array, y: Array, x: Any, *, wanted: Any) -> Any:
    return (masked(g, ~device.math.less_equal(y, y.dtype.type(0))),)


RELU = define(
    "relu",
    same_as_first,
    lambda device, x: device.math.maximum(x, x.dtype.type(0)),
    decomposition=lambda x: np.maximum(x, 0),
    vjp=[lambda g, y, x: np.where(y <= 0, 0, g)],
    grad_kernel=_relu_grad,
    reads="y0",
)
relu = unary(RELU, "``max(x, 0)``. NaN stays NaN, and the gradient at 0 is 0.")


def _relu6_grad(device: Device, g: Array, y: Array, x: Any, *, wanted: Any) -> Any:
    least, most = y.dtype.type(0), y.dtype.type(6)
    return (masked(g, ~(device.math.less_equal(y, least) | device.math.less_equal(most, y))),)


RELU6 = define(
    "relu6",
    same_as_first,
    decomposition=lambda x: narrow(np.minimum(np.maximum(x, 0), 6), x.dtype),
    bare=True,
    vjp=[lambda g, y, x: np.where((y <= 0) | (y >= 6), 0, g)],
    grad_kernel=_relu6_grad,
    reads="y0",
)
relu6 = unary(RELU6, "``min(max(x, 0), 6)``. NaN stays NaN, and the gradient at 0 and 6 is 0.")


def _normal_cdf(x: Any, approximate: str) -> Any:
    if approximate == "tanh":
        return 0.5 + 0.5 * np.tanh(_TANH_SCALE * (x + _CUBIC * x * x * x))
    return 0.5 + 0.5 * call(ERF, x * math.sqrt(0.5))


def _gelu_slope(g: Any, x: Any, *, approximate: str) -> Any:
    x = np.minimum(np.maximum(x, -_SATURATED), _SATURATED)  # or a huge x gives 0 * inf
    cdf = _normal_cdf(x, approximate)
    if approximate == "tanh":
        density = cdf * (1 - cdf) * (2 * _TANH_SCALE + 6 * _TANH_SCALE * _CUBIC * x * x)
    else:
        density = np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return g * (cdf + x * density)


GELU = _activation("gelu", lambda x, *, approximate: x * _normal_cdf(x, approximate), _gelu_slope)


def gelu(x: Any, approximate: str | bool = "none") -> Tensor:
    """GELU: ``x`` times the normal distribution function, exact or in its ``"tanh"`` form."""
    if isinstance(approximate, bool):  # Paddle's spelling
        approximate = "tanh" if approximate else "none"
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: approximate must be 'none' or 'tanh', got {approximate!r}")
    return apply_unary(GELU, x, {"approximate": approximate})


def _silu_slope(g: Any, x: Any) -> Any:
    gate = call(SIGMOID, x)
    return g * (gate * (1 + x * (1 - gate)))


silu = unary(
    _activation("silu", lambda x: x * call(SIGMOID, x), _silu_slope), "``x * sigmoid(x)``."
)

LEAKY_RELU = _activation(
    "leaky_relu",
    lambda x, *, slope: np.where(x > 0, x, x * slope),
    lambda g, x, *, slope: np.where(x > 0, g, g * slope),
)


def leaky_relu(x: Any, negative_slope: float = 0.01) -> Tensor:
    """Leaky ReLU: ``x`` where it is positive, else ``negative_slope * x``."""
    return apply_unary(LEAKY_RELU, x, {"slope": float(negative_slope)})


def _not_above(x: Any, limit: float) -> Any:
    """Keeps the branch that is not taken from overflowing into a gradient of 0 * inf."""
    return np.where(x > limit, 0, x)


ELU = _activation(
    "elu",
    lambda x, *, alpha: np.where(x > 0, x, alpha * np.expm1(_not_above(x, 0))),
    lambda g, x, *, alpha: np.where(x > 0, g, g * alpha * np.exp(_not_above(x, 0))),
)


def elu(x: Any, alpha: float = 1.0) -> Tensor:
    """ELU: ``x`` where it is positive, else ``alpha * (exp(x) - 1)``."""
    return apply_unary(ELU, x, {"alpha": float(alpha)})


def _softplus(x: Any, *, beta: float, threshold: float) -> Any:
    scaled = x * beta
    smooth = (np.maximum(scaled, 0) + np.log1p(np.exp(-abs(scaled)))) / beta
    return np.where(scaled > threshold, x, smooth)


SOFTPLUS = _activation(
    "softplus",
    _softplus,
    lambda g, x, *, beta, threshold: np.where(x * beta > threshold, g, g * call(SIGMOID, x * beta)),
)


def softplus(x: Any, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """``log(1 + exp(beta * x)) / beta``, and ``x`` itself where ``beta * x > threshold``."""
    return apply_unary(SOFTPLUS, x, {"beta": float(beta), "threshold": float(threshold)})


hardswish = unary(
    _activation(
        "hardswish",
        lambda x: x * (np.minimum(np.maximum(x + 3, 0), 6) / 6),
        lambda g, x: np.where(x <= -3, 0, np.where(x < 3, g * (x / 3 + 0.5), g)),
    ),
    "``x * clip(x + 3, 0, 6) / 6``.",
)


def _clip_vjp(g: Any, y: Any, x: Any, low: Any, high: Any, *, wanted: Any) -> Any:
    return (
        np.where((x >= low) & (x <= high), g, 0) if wanted[0] else None,
        np.where((x < low) & (low <= high), g, 0) if wanted[1] else None,
        np.where((x > high) | (low > high), g, 0) if wanted[2] else None,
    )


CLIP = define(
    "clip",
    broadcast_result,
    decomposition=lambda x, low, high: np.minimum(np.maximum(x, low), high),
    bare=True,
    promote_from=0,
    vjp=_clip_vjp,
    reads="x0 x1 x2",
)


def clip(x: Any, min: Any = None, max: Any = None) -> Tensor:
    """Clamp ``x`` between two bounds. At a bound, ``x`` gets the whole gradient."""
    if min is None and max is None:
        return identity(x)
    if min is None or max is None:
        lowest, highest = _range_of(x)
        min, max = lowest if min is None else min, highest if max is None else max
    return apply(CLIP, (x, min, max))


def _range_of(x: Any) -> tuple[Any, Any]:
    dtype = operand(x).dtype
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return -math.inf, math.inf
