"""Layer norm, RMS norm and group norm, and the gradient terms that batch norm shares.

``layer_norm`` has the mean and the biased variance as further results, so that its rule can read
them and still be differentiated.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import wide
from nbops.ir import Spec, dims
from nbops.ir.dims import Shape
from nbops.ops.common import (
    Axes,
    as_shape,
    count_along,
    float_operand,
    narrow,
    same_as_first,
    spec,
    widen,
)
from nbops.ops.elementwise.elementary import RSQRT
from nbops.ops.reductions.primitives import reduced_shape
from nbops.ops.reductions.statistics import accurate_mean, average


def moments(x: Any, axis: Axes, keepdims: bool) -> tuple[Any, Any, Any]:
    """``x`` less its mean, that mean, and the biased variance."""
    mean = accurate_mean(x, axis, keepdims)
    centred = x - mean
    return centred, mean, average(centred * centred, axis, keepdims)


def through_moments(dx: Any, g_mean: Any, g_var: Any, centred: Any, axis: Axes) -> Any:
    """``dx`` with what reaches ``x`` through its mean and variance, where those are used."""
    count = count_along(centred.shape, axis)
    if dx is None:
        dx = np.zeros_like(centred)
    if g_mean is not None:
        dx = dx + g_mean / count
    if g_var is not None:
        dx = dx + centred * (2 * g_var / count)
    return dx


def parameter(given: Any, shape: Shape, name: str) -> Any:
    given = float_operand(given)
    dims.unify_shapes(given.shape, shape, f"{name} should have the shape {shape}")
    return given


def epsilon(eps: float) -> float:
    if not float(eps) >= 0:
        raise ValueError(f"eps must be 0 or more, got {eps}")
    return float(eps)


def _layer_norm_specs(x: Any, weight: Any, bias: Any, *, axis: Axes, eps: float) -> list[Spec]:
    statistic = spec(reduced_shape(x.shape, axis, keepdims=True), wide(x.dtype))
    return [same_as_first(x), statistic, statistic]


def _layer_norm(x: Any, weight: Any, bias: Any, *, axis: Axes, eps: float) -> Any:
    centred, mean, var = moments(widen(x), axis, keepdims=True)
    y = centred * call(RSQRT, var + eps) * narrow(weight, var.dtype) + narrow(bias, var.dtype)
    return narrow(y, x.dtype), mean, var


def _layer_norm_vjp(
    g: Any, y: Any, x: Any, weight: Any, bias: Any, *, wanted: Any, axis: Axes, eps: float
) -> Any:
    (g, g_mean, g_var), (_, mean, var) = g, y
    centred = widen(x) - mean
    if g is None:
        return through_moments(None, g_mean, g_var, centred, axis), None, None
    g, inv_std = widen(g), call(RSQRT, var + eps)
    normalised = centred * inv_std
    dx = None
    if wanted[0]:
        scaled = g * narrow(weight, g.dtype)
        along = normalised * average(scaled * normalised, axis)
        dx = (scaled - average(scaled, axis) - along) * inv_std
        dx = through_moments(dx, g_mean, g_var, centred, axis)
    return dx, g * normalised if wanted[1] else None, g


LAYER_NORM = define(
    "layer_norm",
    _layer_norm_specs,
    decomposition=_layer_norm,
    bare=True,
    multiple=True,
    vjp=_layer_norm_vjp,
    reads="x0 x1 y1 y2",
)


def _is_shape(given: Any) -> bool:
    sizes = given if isinstance(given, tuple | list) else [given]
    return given is None or all(isinstance(size, int | np.integer | dims.Sym) for size in sizes)


def _trailing_axes(x: Any, normalized_shape: Any, *parameters: Any) -> Axes:
    """The axes to normalise: as many as the shape given, or a parameter, has; else the last."""
    present = [operand(given) for given in parameters if given is not None]
    if normalized_shape is None:
        normalized_shape = present[0].shape if present else x.shape[-1:]
    shape = as_shape(normalized_shape)
    if not 0 < len(shape) <= x.ndim:
        raise ValueError(f"cannot normalise shape {x.shape} over trailing axes of shape {shape}")
    dims.unify_shapes(x.shape[-len(shape) :], shape, "x should end in the normalised shape")
    return tuple(range(x.ndim - len(shape), x.ndim))


def _affine(x: Any, shape: Shape, weight: Any, bias: Any) -> list[Any]:
    return [
        np.asarray(neutral, wide(x.dtype)) if given is None else parameter(given, shape, name)
        for name, given, neutral in (("weight", weight, 1), ("bias", bias, 0))
    ]


def layer_norm(
    x: Any,
    normalized_shape: int | Sequence[int] | Any = None,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor:
    """Layer norm over the trailing axes, by default the last.

    The shape may be left out, as in ``layer_norm(x, weight, bias)``.
    """
    if not _is_shape(normalized_shape):
        if weight is not None:
            bias, eps = weight, eps if bias is None else bias
        normalized_shape, weight = None, normalized_shape
    x = float_operand(x)
    axis = _trailing_axes(x, normalized_shape, weight, bias)
    operands = x, *_affine(x, x.shape[axis[0] :], weight, bias)
    return apply(LAYER_NORM, operands, {"axis": axis, "eps": epsilon(eps)})[0]


def _rms_norm(x: Any, weight: Any, *, axis: Axes, eps: float) -> Any:
    wide_x = widen(x)
    y = wide_x * call(RSQRT, average(wide_x * wide_x, axis) + eps)
    return narrow(y * narrow(weight, y.dtype), x.dtype)


RMS_NORM = define("rms_norm", same_as_first, decomposition=_rms_norm, bare=True)


def rms_norm(
    x: Any,
    normalized_shape: int | Sequence[int] | Any = None,
    weight: Any = None,
    eps: float | None = None,
) -> Tensor:
    """RMS norm: divide by the root mean square over the trailing axes, by default the last.

    The shape may be left out, as in ``rms_norm(x, weight)``. ``eps`` defaults to the machine
    epsilon of the dtype that the sum is taken in.
    """
    if not _is_shape(normalized_shape):
        normalized_shape, weight, eps = None, normalized_shape, eps if weight is None else weight
    x = float_operand(x)
    axis = _trailing_axes(x, normalized_shape, weight)
    weight, _ = _affine(x, x.shape[axis[0] :], weight, None)
    eps = epsilon(np.finfo(wide(x.dtype)).eps if eps is None else eps)
    return apply(RMS_NORM, (x, weight), {"axis": axis, "eps": eps})


def _group_norm(x: Tensor, weight: Tensor, bias: Tensor, *, groups: int, eps: float) -> Tensor:
    batch, *spatial, channels = x.shape
    grouped = widen(x).reshape(batch, math.prod(spatial), groups, channels // groups)
    operands = grouped, *_affine(grouped, (), None, None)
    y = apply(LAYER_NORM, operands, {"axis": (1, 3), "eps": eps})[0].reshape(x.shape)
    return narrow(y * narrow(weight, y.dtype) + narrow(bias, y.dtype), x.dtype)


GROUP_NORM = define("group_norm", same_as_first, decomposition=_group_norm)


def group_norm(
    x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Group norm of each sample of ``x [N, ..., C]``, over groups of channels, which come last."""
    x = float_operand(x)
    reason = f"group_norm: the channels, last in {x.shape}, must divide into {num_groups} groups"
    if x.ndim < 2 or dims.as_dim(num_groups) < 1:
        raise ValueError(reason)
    dims.require(x.shape[-1] % num_groups, "equals", 0, reason)
    operands = x, *_affine(x, x.shape[-1:], weight, bias)
    return apply(GROUP_NORM, operands, {"groups": int(num_groups), "eps": epsilon(eps)})
