"""Max and average pooling of NHWC images, one strided pass for each tap of the window.

``max_pool2d`` has a second result, the tap that won, and its rule reads nothing else.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, call
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import wide
from nbops.ir import Op, Spec
from nbops.ir.dims import Shape
from nbops.ops.common import float_operand, in_float32, masked, narrow, spec, widen
from nbops.ops.layers import windows
from nbops.ops.layers.native import native_kernels
from nbops.runtime.devices import Array, Device


class PoolWindow(NamedTuple):
    """A pooling window: its height and width, its stride and the image's padding."""

    size: windows.Pair
    stride: windows.Pair
    padding: windows.Padding

    @property
    def tap_count(self) -> int:
        return math.prod(self.size)

    @property
    def tap_dtype(self) -> np.dtype:
        return np.min_scalar_type(self.tap_count)

    def pooled(self, shape: Shape) -> Shape:
        image = windows.output_size(shape[1:3], self.size, self.stride, self.padding, (1, 1))
        return shape[0], *image, shape[3]

    def taps(self, shape: Shape) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
        """For each tap in turn, the outputs that it feeds and the inputs that they read."""
        axes = zip(shape[1:3], self.pooled(shape)[1:3], *self, strict=True)
        for rows, columns in itertools.product(*[list(_axis_taps(*axis)) for axis in axes]):
            yield (slice(None), rows[0], columns[0]), (slice(None), rows[1], columns[1])


def _axis_taps(
    size: int, outputs: int, taps: int, stride: int, padding: windows.Pair
) -> Iterator[tuple[slice, slice]]:
    for offset in range(-padding[0], taps - padding[0]):
        first = max(0, -(offset // stride))
        end = max(first, min(outputs, (size - 1 - offset) // stride + 1))
        yield slice(first, end), slice(first * stride + offset, end * stride + offset, stride)


def _pooled_spec(x: Any, *others: Any, window: PoolWindow) -> Spec:
    return spec(window.pooled(x.shape), x.dtype)


def _unpooled_spec(g: Any, *others: Any, window: PoolWindow, shape: Shape) -> Spec:
    return spec(shape, g.dtype)


def _max_pool(device: Device, x: Array, *, window: PoolWindow) -> list[Array]:
    if window.tap_dtype == np.uint8 and (native := native_kernels(device, x)):
        return native.max_pool(x, window.pooled(x.shape), *window)
    xp, taps = device.xp, list(window.taps(x.shape))
    y = xp.full(window.pooled(x.shape), -math.inf, x.dtype)
    for outputs, inputs in taps:
        xp.maximum(y[outputs], x[inputs], out=y[outputs])
    # Earlier taps score higher, so the first of several maxima wins. A NaN is a maximum.
    score = xp.zeros(y.shape, window.tap_dtype)
    for tap, (outputs, inputs) in enumerate(taps):
        wins = x[inputs] == y[outputs]
        wins |= xp.isnan(x[inputs])
        xp.maximum(score[outputs], wins * score.dtype.type(len(taps) - tap), out=score[outputs])
    return [y, score.dtype.type(len(taps)) - score]


def _max_unpool(device: Device, g: Array, won: Array, *, window: PoolWindow, shape: Shape) -> Array:
    like_dx = device.xp.broadcast_to(g[:1, :1, :1], shape) if g.size else g
    if window.tap_dtype == np.uint8 and (native := native_kernels(device, g, like_dx)):
        return native.max_unpool(g, won, shape, *window)
    dx = device.xp.zeros(shape, wide(g.dtype))
    for tap, (outputs, inputs) in enumerate(window.taps(shape)):
        dx[inputs] += widen(masked(g[outputs], won[outputs] == tap))
    return narrow(dx, g.dtype)


def _max_pick(device: Device, x: Array, won: Array, *, window: PoolWindow) -> Array:
    y = device.xp.zeros(won.shape, x.dtype)
    for tap, (outputs, inputs) in enumerate(window.taps(x.shape)):
        y[outputs] += masked(x[inputs], won[outputs] == tap)
    return y


MAX_POOL2D = define(
    "max_pool2d",
    lambda x, *, window: (
        _pooled_spec(x, window=window),
        spec(window.pooled(x.shape), window.tap_dtype),
    ),
    _max_pool,
    multiple=True,
    vjp=[lambda g, y, x, *, window: call(MAX_UNPOOL2D, g[0], y[1], window=window, shape=x.shape)],
    reads="y1",
)
MAX_UNPOOL2D: Op = define(
    "max_unpool2d",
    _unpooled_spec,
    _max_unpool,
    vjp=[lambda g, dx, dy, won, *, window, shape: call(MAX_PICK2D, g, won, window=window)],
    reads="x1",
)
MAX_PICK2D: Op = define(
    "max_pick2d",
    _pooled_spec,
    _max_pick,
    vjp=[lambda g, y, x, won, *, window: call(MAX_UNPOOL2D, g, won, window=window, shape=x.shape)],
    reads="x1",
)


def _avg_pool(device: Device, x: Array, *, window: PoolWindow) -> Array:
    y = device.xp.zeros(window.pooled(x.shape), x.dtype)
    for outputs, inputs in window.taps(x.shape):
        y[outputs] += x[inputs]
    y /= window.tap_count
    return y


def _avg_unpool(device: Device, g: Array, *, window: PoolWindow, shape: Shape) -> Array:
    dx, share = device.xp.zeros(shape, g.dtype), g / window.tap_count
    for outputs, inputs in window.taps(shape):
        dx[inputs] += share[outputs]
    return dx


AVG_POOL2D = define(
    "avg_pool2d",
    _pooled_spec,
    in_float32(_avg_pool),
    vjp=[lambda g, y, x, *, window: call(AVG_UNPOOL2D, g, window=window, shape=x.shape)],
    reads="",
)
AVG_UNPOOL2D: Op = define(
    "avg_unpool2d",
    _unpooled_spec,
    in_float32(_avg_unpool),
    vjp=[lambda g, dx, dy, *, window, shape: call(AVG_POOL2D, g, window=window)],
    reads="",
)


def _window(name: str, shape: Shape, kernel_size: Any, stride: Any, padding: Any) -> PoolWindow:
    size = tuple(kernel_size) if isinstance(kernel_size, tuple | list) else (kernel_size,) * 2
    if len(shape) != 4 or len(size) != 2:
        raise ValueError(f"{name}: needs x [N, H, W, C] and 1 or 2 sizes, got {shape} and {size}")
    try:
        stride = size if stride is None else stride
        parsed = windows.parse(shape, (1, shape[3], *size), stride, padding, 1)
    except ValueError as error:
        raise ValueError(f"{name} with a {size} window: {error}") from None
    window = PoolWindow((parsed.r, parsed.s), parsed.stride, parsed.padding)
    if any(max(both) >= taps for both, taps in zip(window.padding, window.size, strict=True)):
        raise ValueError(f"{name}: the padding {padding} must be smaller than the window {size}")
    return window


def max_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """Max pooling of ``x [N, H, W, C]``. The first of a tie gets the gradient."""
    x = float_operand(x)
    window = _window("max_pool2d", x.shape, kernel_size, stride, padding)
    return apply(MAX_POOL2D, (x,), {"window": window})[0]


def avg_pool2d(x: Any, kernel_size: Any, stride: Any = None, padding: Any = 0) -> Tensor:
    """Average pooling of ``x [N, H, W, C]``. Padding counts as zeros."""
    x = float_operand(x)
    window = _window("avg_pool2d", x.shape, kernel_size, stride, padding)
    return apply(AVG_POOL2D, (x,), {"window": window})
