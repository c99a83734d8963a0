"""Convolution, and its data and weight gradients (dgrad and wgrad).

Their attributes, such as ``stride``, are listed in ``_geometry`` alone. The rules, the passes and
the fused ops hand them on to the kernels as keywords.
"""

from typing import Any

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import Spec, dims
from nbops.ir.dims import Shape
from nbops.ops.common import Function, spec
from nbops.ops.layers import windows
from nbops.ops.shapes.padding import pad
from nbops.runtime.devices import Array, Device


def _kernel(name: str) -> Function:
    def forward(device: Device, *arrays: Array, **attrs: Any) -> Array:
        from nbops import kernels  # late, as it takes about as long to load as NumPy

        return getattr(kernels, name)(*arrays, **attrs, device=device.name)

    return forward


def _conv_spec(x: Any, weight: Any, groups: int = 1, **geometry: Any) -> Spec:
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
    promote_from=0,
    floating=True,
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


def _geometry(x_shape: Shape, weight_shape: Shape, *settings: Any) -> dict[str, Any]:
    parsed = windows.parse(x_shape, weight_shape, *settings)
    return {name: getattr(parsed, name) for name in ("stride", "padding", "dilation", "groups")}


def conv2d(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    """2D convolution of ``x [N, H, W, C]`` with ``w [K, C / groups, R, S]``, to ``[N, P, Q, K]``.

    ``padding`` is a number, one for each axis, one for each side, ``"same"`` or ``"valid"``.
    """
    x, w = operand(x), operand(w)
    return apply(CONV2D, (x, w), _geometry(x.shape, w.shape, stride, padding, dilation, groups))


def conv1d(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Tensor:
    """1D convolution of ``x [N, L, C]`` with ``w [K, C / groups, S]``, giving ``[N, Q, K]``.

    ``padding`` is a number, ``(before, after)``, ``"same"`` or ``"valid"``.
    """
    x, w = operand(x), operand(w)
    if x.ndim != 3 or w.ndim != 3:
        raise ValueError(
            f"conv1d: x must be [N, L, C] and w [K, C / groups, S], got {x.shape} and {w.shape}"
        )
    stride, padding, dilation = (
        each[0] if isinstance(each, tuple | list) and len(each) == 1 else each  # as in PyTorch
        for each in (stride, padding, dilation)
    )
    padding = padding if isinstance(padding, str) else (0, padding)
    image, filters = x.reshape(x.shape[0], 1, *x.shape[1:]), w.reshape(*w.shape[:2], 1, w.shape[2])
    y = conv2d(image, filters, (1, stride), padding, (1, dilation), groups)
    return y.reshape(y.shape[0], *y.shape[2:])


def conv_transpose2d(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Tensor:
    """The transpose of ``conv2d``, of ``x [N, H, W, C]`` with ``w [C, K / groups, R, S]``.

    A side of the result is ``(size - 1) * stride - 2 * padding + dilation * (taps - 1) + 1``, and
    then ``output_padding`` more, which must be less than the stride or the dilation.
    """
    from nbops.kernels.geometry import as_pair, explicit_padding, whole_number

    x, w = operand(x), operand(w)
    layouts = f"x must be [N, H, W, C] and w [C, K / groups, R, S], got {x.shape} and {w.shape}"
    if x.ndim != 4 or w.ndim != 4:
        raise ValueError(f"conv_transpose2d: {layouts}")
    dims.require(x.shape[3], "equals", w.shape[0], f"conv_transpose2d: {layouts}")
    stride, dilation = as_pair(stride, "stride", 1), as_pair(dilation, "dilation", 1)
    padding, extra = explicit_padding(padding), as_pair(output_padding, "output_padding", 0)
    sides = []
    for axis in (0, 1):
        if extra[axis] >= max(stride[axis], dilation[axis]):
            raise ValueError(
                f"conv_transpose2d: output_padding must be less than the stride {stride} or the "
                f"dilation {dilation}, got {extra}"
            )
        covered = (x.shape[1 + axis] - 1) * stride[axis] + dilation[axis] * (w.shape[2 + axis] - 1)
        sides.append(covered + 1 - sum(padding[axis]) + extra[axis])
        reason = f"conv_transpose2d: the padding {padding} leaves nothing of the result"
        dims.require(sides[-1], "is at least", 1, reason)
    # That much more of the result holds further windows, which add nothing.
    unused = [(0, more // step) for more, step in zip(extra, stride, strict=True)]
    if any(after for _, after in unused):
        x = pad(x, [(0, 0), *unused, (0, 0)])
    shape = x.shape[0], *sides, w.shape[1] * whole_number(groups, "groups", 1)
    geometry = _geometry(shape, w.shape, stride, padding, dilation, groups)
    return apply(CONV2D_DGRAD, (x, w), {"input_shape": shape, **geometry})
