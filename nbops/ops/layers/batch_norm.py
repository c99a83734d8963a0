"""Batch normalisation over the last axis.

In training the op takes ``(x, gamma, beta)`` and gives ``(y, mean, biased variance)``. In inference
it takes ``(x, gamma, beta, mean, variance)`` and gives ``(y,)``. Large arrays take the
device's own kernels; the array code holds one temporary of the size of ``x`` at a time.
"""

import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, call
from nbops.dtypes import FLOAT64, wide
from nbops.ir import Spec, dims
from nbops.ops.common import Axes, count_along, float_operand, narrow, same_as_first, spec, widen
from nbops.ops.creation import filled, identity
from nbops.ops.elementwise.elementary import RSQRT
from nbops.ops.layers.native import native_kernels
from nbops.ops.layers.normalization import epsilon, moments, parameter, through_moments
from nbops.ops.reductions.primitives import total
from nbops.runtime.devices import Array, Device

_BLOCK = 128  # rows summed in the data's own precision, before the sums go on in float64


def _batch_axes(x: Any) -> Axes:
    return tuple(range(len(x.shape) - 1))


def _specs(x: Any, gamma: Any, beta: Any, *given: Any, eps: float) -> list[Spec]:
    statistic = spec(x.shape[-1:], wide(x.dtype))
    return [same_as_first(x)] if given else [same_as_first(x), statistic, statistic]


def _decomposition(x: Any, *vectors: Any, eps: float) -> Any:
    gamma, beta, *given = (narrow(vector, wide(x.dtype)) for vector in vectors)
    if given:
        centred, var = widen(x) - given[0], given[1]
    else:
        centred, mean, var = moments(widen(x), _batch_axes(x), keepdims=False)
    y = narrow(centred * (gamma * call(RSQRT, var + eps)) + beta, x.dtype)
    return (y,) if given else (y, mean, var)


def _vjp(g: Any, y: Any, x: Any, gamma: Any, beta: Any, *given: Any, **attrs: Any) -> Any:
    axis, dtype = _batch_axes(x), wide(x.dtype)
    mean, var = (narrow(vector, dtype) for vector in given or y[1:])
    centred = widen(x) - mean
    if g[0] is None:
        return through_moments(None, g[1], g[2], centred, axis), None, None
    dy, inv_std = widen(g[0]), call(RSQRT, var + attrs["eps"])
    scale = narrow(gamma, dtype) * inv_std
    dbeta = total(dy, axis, keepdims=False)
    dgamma = total(dy * centred, axis, keepdims=False) * inv_std
    if given:
        return dy * scale, dgamma, dbeta, -dbeta * scale, -0.5 * dgamma * scale * inv_std
    dx = None
    if attrs["wanted"][0]:
        count = count_along(x.shape, axis)
        dx = (dy - dbeta / count - centred * (dgamma * inv_std / count)) * scale
        dx = through_moments(dx, g[1], g[2], centred, axis)
    return dx, dgamma, dbeta


def _rows(x: Array) -> Array:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _column_sums(device: Device, *factors: Array) -> Array:
    """The float64 sum over rows of one matrix, or of the product of two, with no temporary."""
    rows, channels = factors[0].shape
    if device.xp is not np:  # CuPy's einsum would call cuBLAS
        product = factors[0] if len(factors) == 1 else factors[0] * factors[1]
        return product.sum(0, FLOAT64)
    blocks, dtype = rows // _BLOCK, wide(factors[0].dtype)
    body = [factor[: blocks * _BLOCK].reshape(blocks, _BLOCK, channels) for factor in factors]
    tail = [factor[blocks * _BLOCK :][None] for factor in factors]
    subscripts = ",".join(["brc"] * len(factors)) + "->bc"
    return sum(np.einsum(subscripts, *part, dtype=dtype).sum(0, FLOAT64) for part in (body, tail))


def _centred(x: Array, mean: Array) -> Array:
    """A new array of the dtype of ``mean``."""
    if x.dtype == mean.dtype:
        return _rows(x) - mean
    centred = _rows(x).astype(mean.dtype)
    centred -= mean
    return centred


def statistics(device: Device, x: Array) -> tuple[Array, Array]:
    """The mean and the biased variance of each channel."""
    dtype, rows = wide(x.dtype), _rows(x)
    if native := native_kernels(device, x):
        return native.statistics(rows)
    mean = _mean(device, rows, dtype)
    centred = _centred(x, mean)
    return mean, (_column_sums(device, centred, centred) / len(rows)).astype(dtype)


def normalise(device: Device, x: Array, mean: Array, scale: Array, bias: Array) -> Array:
    """``(x - mean) * scale + bias``, with vectors of the type that it is calculated in."""
    if native := native_kernels(device, x):
        return native.normalise(_rows(x), mean, scale, bias).reshape(x.shape)
    y = _centred(x, mean)
    y *= scale
    y += bias
    return narrow(y, x.dtype).reshape(x.shape)


def _forward(device: Device, x: Array, *vectors: Array, eps: float) -> list[Array]:
    gamma, beta, *given = (narrow(vector, wide(x.dtype)) for vector in vectors)
    mean, var = given or statistics(device, x)
    y = normalise(device, x, mean, gamma / device.xp.sqrt(var + eps), beta)
    return [y] if given else [y, mean, var]


def _mean(device: Device, rows: Array, dtype: np.dtype) -> Array:
    if dtype != FLOAT64:
        return (rows.sum(0, FLOAT64) / len(rows)).astype(dtype)
    rough = _column_sums(device, rows) / len(rows)  # with no wider type, correct it afterwards
    return rough + _column_sums(device, rows - rough) / len(rows)


def _backward(
    device: Device, g: Any, y: Any, x: Array, gamma: Array, beta: Any, *given: Array, **attrs: Any
) -> Any:
    dtype, count = wide(x.dtype), math.prod(x.shape[:-1])
    mean, var = (narrow(vector, dtype) for vector in given or y[1:])
    dy = device.xp.zeros(_rows(x).shape, x.dtype) if g[0] is None else _rows(g[0])
    gamma, inv_std = narrow(gamma, dtype), 1 / device.xp.sqrt(var + attrs["eps"])
    is_usual = not given and attrs["wanted"][0] and all(other is None for other in g[1:])
    if is_usual and (native := native_kernels(device, x, dy)):
        dx, dgamma, dbeta = native.batch_norm_backward(dy, _rows(x), mean, inv_std, gamma)
        return dx.reshape(x.shape), dgamma, dbeta
    dy, scale = widen(dy), gamma * inv_std
    dx = _centred(x, mean)
    dbeta = _column_sums(device, dy).astype(dtype)
    dgamma = (_column_sums(device, dy, dx) * inv_std).astype(dtype)
    if given:
        dx = device.xp.multiply(dy, scale, out=dx).reshape(x.shape)
        return dx, dgamma, dbeta, -dbeta * scale, -0.5 * dgamma * scale * inv_std
    if not attrs["wanted"][0]:
        return None, dgamma, dbeta
    through_var = None if g[2] is None else dx * (2 * g[2] / count)
    dx *= -dgamma * inv_std / count
    dx += dy
    dx -= dbeta / count
    dx *= scale
    if g[1] is not None:
        dx += g[1] / count
    if through_var is not None:
        dx += through_var
    return dx.reshape(x.shape), dgamma, dbeta


BATCH_NORM = define(
    "batch_norm",
    _specs,
    _forward,
    decomposition=_decomposition,
    multiple=True,
    vjp=_vjp,
    grad_kernel=_backward,
    reads="x0 x1 x3 x4 y1 y2",
)


def _scale(gamma: Any, var: Any, *, eps: float, dtype: np.dtype) -> Any:
    return narrow(gamma, dtype) * call(RSQRT, narrow(var, dtype) + eps)


#: What a batch norm with a given variance multiplies by.
SCALE = define(
    "batch_norm_scale",
    lambda gamma, var, *, eps, dtype: spec(var.shape, dtype),
    decomposition=_scale,
)


def _running_statistics(
    mean: Any, var: Any, old_mean: Any, old_var: Any, *, count: Any, momentum: float
) -> Any:
    new_mean = old_mean * (1 - momentum) + mean * momentum
    new_var = old_var * (1 - momentum) + var * (momentum * count / (count - 1))
    return narrow(new_mean, old_mean.dtype), narrow(new_var, old_var.dtype)


#: Running statistics, moved towards the mean and the unbiased variance of ``count`` values.
RUNNING_STATISTICS = define(
    "running_statistics",
    lambda mean, var, old_mean, old_var, **attrs: (Spec.of(old_mean), Spec.of(old_var)),
    decomposition=_running_statistics,
    bare=True,
    multiple=True,
    differentiable=False,
)


def batch_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    mean: Any = None,
    var: Any = None,
    eps: float = 1e-5,
    return_stats: bool = False,
) -> Any:
    """Batch norm over channels on the last axis, by the batch's statistics or by those given.

    With ``return_stats`` the result is ``(y, mean, var)``: the statistics that were used, so the
    batch's variance is the biased one. Nothing is updated in place.
    """
    x = float_operand(x)
    if x.ndim < 2:
        raise ValueError(f"batch_norm: x should have the shape [N, ..., C], got {x.shape}")
    if (mean is None) != (var is None):
        raise ValueError("batch_norm: give both mean and var for inference, or neither")
    if mean is None and 0 in x.shape[:-1] and not return_stats:  # any statistics serve no rows
        mean, var = filled(x, x.shape[-1:], 0), filled(x, x.shape[-1:], 1)
    vectors = {
        "gamma": filled(x, x.shape[-1:], 1) if gamma is None else gamma,
        "beta": filled(x, x.shape[-1:], 0) if beta is None else beta,
    }
    if mean is None:
        reason = f"batch_norm: training needs more than 1 value for each channel, got {x.shape}"
        dims.require(math.prod(x.shape[:-1]), "is at least", 2, reason)
    else:
        vectors |= {"mean": mean, "var": var}
    operands = [parameter(v, x.shape[-1:], f"batch_norm: {name}") for name, v in vectors.items()]
    results = apply(BATCH_NORM, (x, *operands), {"eps": epsilon(eps)})
    if not return_stats:
        return results[0]
    return results if mean is None else (results[0], *map(identity, operands[2:]))
