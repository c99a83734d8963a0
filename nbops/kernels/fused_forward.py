"""The two fused kernels of a ResNet's forward pass."""

import math
from numbers import Real
from typing import Any

import numpy as np

from nbops.dtypes import accumulator
from nbops.kernels.call import Call, present
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import Affine, BatchNormSettings, ConvBatchNorm

_NORM_VECTORS = ("gamma", "beta", "running_mean", "running_var")


def fused_scale_bias_relu_conv_bn(
    x: Any,
    weight: Any,
    gamma: Any,
    beta: Any,
    running_mean: Any,
    running_var: Any,
    *,
    scale: Any = None,
    bias: Any = None,
    mean: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    eps: float = 1e-5,
    momentum: float = 0.1,
    exhaustive_search: bool = False,
    device: str | None = None,
) -> ConvBatchNorm:
    """Convolve ``relu((x - mean) * scale + bias)``, or ``x``, and take the result's statistics.

    The output is not normalised: the next kernel does that with ``.mean``, ``.scale`` and
    ``beta``. The running statistics are returned, not updated in place.
    """
    vectors = zip(_NORM_VECTORS, (gamma, beta, running_mean, running_var), strict=True)
    prologue = present(scale=scale, bias=bias, mean=mean)
    call = Call(device, {"x": x, "weight": weight, **dict(vectors), **prologue})
    dtype = call.dtype("x")
    geometry = ConvGeometry.parse(call["x"].shape, call["weight"].shape, stride, padding, dilation)
    call.check_like("x", "weight", geometry.weight_shape)
    call.check_vectors(geometry.k, *_NORM_VECTORS)
    _check_affine(call, geometry.c)
    call.check_size("the result", geometry.output_shape)
    _check_statistics(geometry, eps, momentum)

    with call.running() as backend:
        gamma, beta, *running = (call.send(name, accumulator(dtype)) for name in _NORM_VECTORS)
        norm = BatchNormSettings(gamma, beta, running[0], running[1], float(eps), float(momentum))
        if 0 in geometry.output_shape:
            return call.receive(_no_statistics(call, geometry, norm))
        if geometry.is_empty:  # every output is an empty sum, as from one channel of zeros
            geometry = ConvGeometry(geometry.n, geometry.p, geometry.q, 1, geometry.k, 1, 1)
            x = call.zeros(geometry.input_shape, dtype)
            weight, affine = call.zeros(geometry.weight_shape, dtype), None
        else:
            x, weight = call.send("x"), call.send("weight")
            affine = _send_affine(call, dtype) if prologue else None
        return call.receive(backend.conv_bn(geometry, x, weight, affine, norm, exhaustive_search))


def fused_scale_bias_add_relu(
    x1: Any,
    scale1: Any,
    bias1: Any,
    x2: Any = None,
    scale2: Any = None,
    bias2: Any = None,
    *,
    mean1: Any = None,
    mean2: Any = None,
    device: str | None = None,
) -> Any:
    """``relu((x1 - mean1) * scale1 + bias1 + x2)``, with channels last.

    Given ``scale2`` and ``bias2``, ``x2`` is first normalised in the same way.
    """
    optional = present(x2=x2, scale2=scale2, bias2=bias2, mean1=mean1, mean2=mean2)
    call = Call(device, {"x1": x1, "scale1": scale1, "bias1": bias1, **optional})
    dtype, shape = call.dtype("x1"), call["x1"].shape
    if not shape:
        raise ValueError("x1 must have its channels on a last axis, got the shape ()")
    call.check_like("x1", "x2")
    _check_affine(call, shape[-1], "1")
    _check_affine(call, shape[-1], "2")
    if scale2 is not None and x2 is None:
        raise ValueError("x2 must be given with scale2 and bias2")

    with call.running() as backend:
        if 0 in shape:
            return call.receive(call.zeros(shape, dtype))
        first = _send_affine(call, dtype, "1")
        second = None if scale2 is None else _send_affine(call, dtype, "2")
        result = backend.scale_bias_add_relu(call.send("x1"), first, call.send("x2"), second)
        return call.receive(result)


def _check_affine(call: Call, channels: int, suffix: str = "") -> None:
    names = [field + suffix for field in Affine._fields]
    given = [name for name in names if name in call]
    missing = [name for name in names[1:] if name not in call]
    if given and missing:
        raise ValueError(f"{' and '.join(missing)} must be given with {' and '.join(given)}")
    call.check_vectors(channels, *names)


def _send_affine(call: Call, dtype: np.dtype, suffix: str = "") -> Affine:
    mean, scale, bias = (call.send(field + suffix, accumulator(dtype)) for field in Affine._fields)
    return Affine(call.zeros(scale.shape, scale.dtype) if mean is None else mean, scale, bias)


def _check_statistics(geometry: ConvGeometry, eps: Any, momentum: Any) -> None:
    if math.prod(geometry.output_shape[:3]) == 1:
        raise ValueError(
            "x must give more than one value per channel for batch statistics, "
            f"got an output of the shape {geometry.output_shape}"
        )
    for name, value, most in (("eps", eps, math.inf), ("momentum", momentum, 1)):
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not 0 <= float(value) <= most:
            raise ValueError(f"{name} must be between 0 and {most}, got {value}")


def _no_statistics(call: Call, geometry: ConvGeometry, norm: BatchNormSettings) -> ConvBatchNorm:
    """An empty batch leaves the running statistics as they were, as in PyTorch."""
    output = call.zeros(geometry.output_shape, call["x"].dtype)
    mean, var, inv_std, scale = call.zeros((4, geometry.k), norm.gamma.dtype)
    running = norm.running_mean.copy(), norm.running_var.copy()
    return ConvBatchNorm(output, mean, var, inv_std, scale, *running)
