"""The fused kernels as PyTorch custom ops, on NHWC tensors whose memory they use in place.

A batch norm's backward runs in the kernel of the convolution after it. So the differentiable op
spans batch norm, ReLU and convolution, and takes its norms' statistics as a cache with no gradient.

A norm is four tensors in a row: its input, its statistics, gamma and beta. ``branches`` is a plain
input, or what a ReLU sums: one norm, a norm and a residual, or two norms.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbops import kernels
from nbops.ops.layers.convolution import CONV2D

#: The rows of a norm's statistics.
STATISTICS = ("mean", "inv_std", "scale", "running_mean", "running_var")
_NORM = 4  # tensors
_GEOMETRY = ("stride", "padding", "dilation")


def _split(branches: Sequence[Tensor]) -> tuple[list[Sequence[Tensor]], Tensor | None]:
    """The norms, and the tensor that is added as it is."""
    if len(branches) not in (1, _NORM, _NORM + 1, 2 * _NORM):
        raise ValueError(f"branches must hold 1, 4, 5 or 8 tensors, got {len(branches)}")
    norms = [branches[at : at + _NORM] for at in range(0, len(branches) - 1, _NORM)]
    return norms, branches[-1] if len(branches) % _NORM else None


def _affine(norm: Sequence[Tensor], suffix: str = "") -> dict[str, Tensor]:
    _, statistics, _, beta = norm
    return {f"mean{suffix}": statistics[0], f"scale{suffix}": statistics[2], f"bias{suffix}": beta}


def pack_geometry(conv: torch.nn.Conv2d) -> list[int]:
    """The ops' ``geometry`` argument: two numbers, for rows and columns, for each setting."""
    return [number for name in _GEOMETRY for number in getattr(conv, name)]


def _geometry(geometry: Sequence[int]) -> dict[str, Any]:
    """``geometry`` as the kernels' keywords."""
    return dict(zip(_GEOMETRY, zip(geometry[::2], geometry[1::2], strict=True), strict=True))


def _dense_like(tensor: Tensor, like: Tensor) -> Tensor:
    """As the fake kernels promise it. This copies only what a GPU kernel padded."""
    return tensor.to(like.dtype).contiguous()


def _dense(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def _filters(weight: Tensor) -> Tensor:
    """``[K, C, R, S]`` as ``[K, R, S, C]``, which is how weight gradients are stored."""
    return weight.permute(0, 2, 3, 1)


@torch.library.custom_op("nbops::fused_scale_bias_add_relu", mutates_args=())
def add_relu(branches: list[Tensor]) -> Tensor:
    """The ReLU of the sum of the branches."""
    norms, residual = _split(branches)
    operands = {"x2": residual}
    for suffix, norm in zip("12", norms, strict=False):
        operands |= {f"x{suffix}": norm[0], **_affine(norm, suffix)}
    with torch.no_grad():
        return kernels.fused_scale_bias_add_relu(**operands).contiguous()


@add_relu.register_fake
def _(branches: list[Tensor]) -> Tensor:
    return _dense(branches[0])


def _save_add_relu(ctx: Any, inputs: Any, output: Tensor) -> None:
    norms, residual = _split(inputs[0])
    ctx.has_residual = residual is not None
    ctx.save_for_backward(output, *[tensor for norm in norms for tensor in norm])


@torch.autograd.function.once_differentiable
def _add_relu_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """With no convolution to fuse into, this is PyTorch's own ReLU and batch norm."""
    output, *saved = ctx.saved_tensors
    masked = torch.ops.aten.threshold_backward(grad, output, 0)
    gradients: list[Tensor | None] = []
    for x, statistics, gamma, beta in _split(saved)[0]:
        images = masked.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2)
        dx, dgamma, dbeta = torch.ops.aten.native_batch_norm_backward(
            *images, gamma.to(statistics.dtype), None, None, *statistics[:2], True, 0.0, [True] * 3
        )
        gradients += [dx.permute(0, 2, 3, 1), None, dgamma.to(gamma.dtype), dbeta.to(beta.dtype)]
    return (*gradients, masked) if ctx.has_residual else tuple(gradients)


add_relu.register_autograd(
    lambda ctx, grad: list(_add_relu_gradients(ctx, grad)), setup_context=_save_add_relu
)


@torch.library.custom_op("nbops::fused_scale_bias_relu_conv_bn", mutates_args=())
def conv_bn(
    branches: list[Tensor],
    weight: Tensor,
    gamma: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    geometry: list[int],
    eps: float,
    momentum: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The convolution of the branches, its statistics, and the ReLU of a sum, or else nothing."""
    x = branches[0]
    prologue: dict[str, Any] = {}
    activation = x.new_empty(0)
    if len(branches) == _NORM:
        prologue = _affine(branches)
    elif len(branches) > 1:
        x = activation = add_relu(branches)
    options = {**prologue, **_geometry(geometry), "eps": eps, "momentum": momentum}
    unread_beta = gamma
    with torch.no_grad():
        found = kernels.fused_scale_bias_relu_conv_bn(
            x, weight, gamma, unread_beta, running_mean, running_var, **options
        )
    statistics = torch.stack([getattr(found, row) for row in STATISTICS])
    return found.output.contiguous(), statistics, activation


@conv_bn.register_fake
def _(branches: list[Tensor], weight: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    x, settings = branches[0], _geometry(others[3])
    settings["padding"] = tuple((side, side) for side in settings["padding"])
    wide = torch.promote_types(x.dtype, torch.float32)
    return (
        x.new_empty(CONV2D.infer(x, weight, **settings).shape),
        x.new_empty(len(STATISTICS), weight.shape[0], dtype=wide),
        _dense(x) if len(branches) > _NORM else x.new_empty(0),
    )


def _differentiable(branches: Sequence[Tensor]) -> list[Tensor]:
    """All but the statistics."""
    return [tensor for at, tensor in enumerate(branches) if at % _NORM != 1]


@torch.library.custom_op("nbops::fused_dconv_drelu_dbn", mutates_args=())
def backward(
    grad_output: Tensor,
    grad_add: Tensor | None,
    branches: list[Tensor],
    weight: Tensor,
    conv_input: Tensor | None,
    geometry: list[int],
) -> list[Tensor]:
    """The gradient of the weight as ``[K, R, S, C]``, then those of the branches' tensors."""
    norms, residual = _split(branches)
    saved = [kernels.SavedBatchNorm(x, rows[0], rows[1], *affine) for x, rows, *affine in norms]
    with torch.no_grad():
        found = kernels.fused_dconv_drelu_dbn(
            grad_output,
            weight,
            saved[0],
            bn2=saved[1] if saved[1:] else None,
            residual=residual,
            grad_add=grad_add,
            conv_input=conv_input,
            **_geometry(geometry),
        )
    gradients = [gradient for gradient in found[1:] if gradient is not None]
    pairs = zip(gradients, _differentiable(branches), strict=True)
    return [_filters(found.weight).contiguous(), *(_dense_like(*pair) for pair in pairs)]


@backward.register_fake
def _(grad_output: Tensor, grad_add: Any, branches: Any, weight: Tensor, *others: Any) -> Any:
    return [_dense(like) for like in (_filters(weight), *_differentiable(branches))]


@torch.library.custom_op("nbops::conv2d_backward", mutates_args=())
def conv_backward(
    grad_output: Tensor, x: Tensor, weight: Tensor, geometry: list[int], needs_dx: bool
) -> list[Tensor]:
    """The gradient of the weight as ``[K, R, S, C]``, then that of ``x`` if it is needed."""
    settings = _geometry(geometry)
    with torch.no_grad():
        found = [_filters(kernels.conv2d_wgrad(x, grad_output, weight.shape, **settings))]
        if needs_dx:
            found.append(kernels.conv2d_dgrad(grad_output, weight, x.shape, **settings))
    return [gradient.contiguous() for gradient in found]


@conv_backward.register_fake
def _(grad_output: Tensor, x: Tensor, weight: Tensor, geometry: Any, needs_dx: bool) -> Any:
    return [_dense(_filters(weight)), _dense(x)][: 1 + needs_dx]


def _save_conv_bn(ctx: Any, inputs: Any, output: Any) -> None:
    branches, weight, *_, ctx.geometry, _, _ = inputs
    _, statistics, activation = output
    ctx.needs_dx = branches[0].requires_grad
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(weight, activation, *branches)


def _conv_bn_gradients(ctx: Any, grad_output: Tensor, _: Any, grad_add: Tensor) -> Any:
    weight, activation, *branches = ctx.saved_tensors
    if len(branches) == 1:
        dw, *dx = conv_backward(grad_output, branches[0], weight, ctx.geometry, ctx.needs_dx)
        gradients = dx or [None]
    else:
        added, saved = (grad_add, activation) if len(branches) > _NORM else (None, None)
        dw, *gradients = backward(grad_output, added, branches, weight, saved, ctx.geometry)
        for statistics in range(1, len(branches), _NORM):
            gradients.insert(statistics, None)
    return gradients, dw.permute(0, 3, 1, 2), None, None, None, None, None, None


conv_bn.register_autograd(_conv_bn_gradients, setup_context=_save_conv_bn)
