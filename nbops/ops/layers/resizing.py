"""Resizing NHWC images, one axis after the other."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT64
from nbops.ir import dims
from nbops.ir.dims import Dim
from nbops.ops.common import float_operand, narrow, widen
from nbops.ops.creation import arange
from nbops.ops.shapes.gathering import gather


def _nearest(x: Tensor, axis: int, size: Dim, factor: float | None) -> Tensor:
    at, length = arange(size, device=x._device), x.shape[axis]
    source = at * length // size if factor is None else (at / factor).astype(at.dtype)
    return gather(x, np.minimum(source, length - 1), axis)


def _linear(x: Tensor, axis: int, size: Dim, factor: float | None, align_corners: bool) -> Tensor:
    at, length = arange(size, device=x._device).astype(FLOAT64), x.shape[axis]
    if align_corners:
        source = at * (length - 1) / dims.larger(size - 1, 1)
    else:
        source = np.maximum((at + 0.5) * (length / size if factor is None else 1 / factor) - 0.5, 0)
    below = source.astype(np.int64)
    share = narrow(source - below, x.dtype).reshape(size, *[1] * (x.ndim - axis - 1))
    lower, upper = (gather(x, np.minimum(below + step, length - 1), axis) for step in (0, 1))
    return lower * (1 - share) + upper * share


def _pair(given: Any, name: str) -> tuple[Any, ...]:
    pair = tuple(given) if isinstance(given, tuple | list) else (given, given)
    if len(pair) != 2:
        raise ValueError(f"interpolate: {name} must be one number or two, got {given}")
    return pair


def _scaled(length: Dim, factor: float) -> Dim:
    if not 0 < factor < math.inf:
        raise ValueError(f"interpolate: scale_factor must be above 0, got {factor}")
    if dims.is_concrete([length]):
        return math.floor(length * factor)
    above, below = float(factor).as_integer_ratio()
    if below > 1024:  # the rounding of the product would decide the size
        raise ValueError(f"interpolate: scale_factor={factor} needs a known size; give size")
    return length * above // below


def interpolate(
    x: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
) -> Tensor:
    """Resize ``x [N, H, W, C]`` to a size or by a factor, in mode nearest or bilinear."""
    if mode not in ("nearest", "bilinear"):
        raise ValueError(f"interpolate: mode must be 'nearest' or 'bilinear', got {mode!r}")
    if mode == "nearest" and align_corners is not None:
        raise ValueError("interpolate: align_corners is for mode='bilinear'")
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: give either size or scale_factor")
    x = as_tensor(x if mode == "nearest" else float_operand(x))
    if x.ndim != 4:
        raise ValueError(f"interpolate: x must be [N, H, W, C], got {x.shape}")
    factors = _pair(scale_factor, "scale_factor")
    sizes = map(_scaled, x.shape[1:3], factors) if size is None else _pair(size, "size")
    y = x if mode == "nearest" else widen(x)
    for axis, new, factor in zip((1, 2), map(dims.as_dim, sizes), factors, strict=True):
        for length in (x.shape[axis], new):
            dims.require(length, "is at least", 1, "interpolate: an image cannot be empty")
        if mode == "nearest":
            y = _nearest(y, axis, new, factor)
        else:
            y = _linear(y, axis, new, factor, bool(align_corners))
    return narrow(y, x.dtype)
