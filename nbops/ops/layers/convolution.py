"""Convolution, and its data and weight gradients (dgrad and wgrad).

Their attributes, such as ``stride``, are listed in ``conv2d`` alone. The rules, the passes and the
fused ops hand them on to the kernels as keywords.
"""

from typing import Any

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import Spec
from nbops.ir.dims import Shape
from nbops.ops.common import Function, spec
from nbops.ops.layers import windows
from nbops.runtime.devices import Array, Device


def _kernel(name: str) -> Function:
    def forward(device: Device, *arrays: Array, **attrs: Any) -> Array:
        from nbops import kernels  # late, as it takes about as long to load as NumPy

        return getattr(kernels, name)(*arrays, **attrs, device=device.name)

    return forward


def _conv_spec(x: Any, weight: Any, **geometry: Any) -> Spec:
    image = windows.output_size(x.shape[1:3], weight.shape[2:], **geometry)
    return spec((x.shape[0], *image, weight.shape[0]), x.dtype)


def _dgrad(dy: Any, weight: Any, input_shape: Shape, geometry: Any) -> Any:
    return call(CONV2D_DGRAD, dy, weight, input_shape=input_shape, **geometry)


def _wgrad(x: Any, dy: Any, weight_shape: Shape, geometry: Any) -> Any:
    return call(CONV2D_WGRAD, x, dy, weight_shape=weight_shape, **geometry)


CONV2D = define(
    "conv2d",
    _conv_spec,
    _kernel("conv2d"),
    promote_from=0,
    floating=True,
    vjp=[
        lambda g, y, x, weight, **geometry: _dgrad(g, weight, x.shape, geometry),
        lambda g, y, x, weight, **geometry: _wgrad(x, g, weight.shape, geometry),
    ],
    reads=("x1", "x0"),
)
CONV2D_DGRAD = define(
    "conv2d_dgrad",
    lambda dy, weight, *, input_shape, **geometry: spec(input_shape, dy.dtype),
    _kernel("conv2d_dgrad"),
    vjp=[
        lambda g, dx, dy, weight, *, input_shape, **geometry: call(CONV2D, g, weight, **geometry),
        lambda g, dx, dy, weight, *, input_shape, **geometry: _wgrad(g, dy, weight.shape, geometry),
    ],
    reads=("x1", "x0"),
)
CONV2D_WGRAD = define(
    "conv2d_wgrad",
    lambda x, dy, *, weight_shape, **geometry: spec(weight_shape, x.dtype),
    _kernel("conv2d_wgrad"),
    vjp=[
        lambda g, dw, x, dy, *, weight_shape, **geometry: _dgrad(dy, g, x.shape, geometry),
        lambda g, dw, x, dy, *, weight_shape, **geometry: call(CONV2D, x, g, **geometry),
    ],
    reads=("x1", "x0"),
)


def conv2d(x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Tensor:
    """2D convolution of ``x [N, H, W, C]`` with ``w [K, C, R, S]``, giving ``[N, P, Q, K]``.

    ``padding`` is a number, one for each axis, one for each side, ``"same"`` or ``"valid"``.
    """
    x, w = operand(x), operand(w)
    parsed = windows.parse(x.shape, w.shape, stride, padding, dilation)
    geometry = {"stride": parsed.stride, "padding": parsed.padding, "dilation": parsed.dilation}
    return apply(CONV2D, (x, w), geometry)
