"""The fused kernels as PyTorch custom ops, on NHWC tensors whose memory they use in place.

A batch norm's backward runs in the kernel of the convolution after it. So the differentiable op
spans batch norm, ReLU and convolution, and takes its norms' statistics as a cache with no gradient.

A norm is four tensors in a row: its input, its statistics, gamma and beta. The rows of the
statistics start with the mean, the inverse standard deviation and the scale. ``branches`` is a
plain input, or what a ReLU sums: one norm, a norm and a residual, or two norms.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from nbops import kernels
from nbops.kernels.problems import CEILINGS
from nbops.ops.layers import batch_norm
from nbops.runtime.arrays import as_array, as_kind_of, stream_of
from nbops.runtime.cpu import openmp
from nbops.runtime.devices import device_of

NORM = 4  # tensors
_GEOMETRY = ("stride", "padding", "dilation")


def _split(branches: Sequence[Tensor]) -> tuple[list[Sequence[Tensor]], Tensor | None]:
    """The norms, and the tensor that is added as it is."""
    if len(branches) not in (1, NORM, NORM + 1, 2 * NORM):
        raise ValueError(f"branches must hold 1, 4, 5 or 8 tensors, got {len(branches)}")
    norms = [branches[at : at + NORM] for at in range(0, len(branches) - 1, NORM)]
    return norms, branches[-1] if len(branches) % NORM else None


def _affine(norm: Sequence[Tensor], suffix: str = "") -> dict[str, Tensor]:
    _, statistics, _, beta = norm
    return {f"mean{suffix}": statistics[0], f"scale{suffix}": statistics[2], f"bias{suffix}": beta}


def _geometry(geometry: Sequence[int], groups: int) -> dict[str, Any]:
    """``geometry`` has two numbers, for rows and columns, for each of the kernels' keywords."""
    pairs = zip(geometry[::2], geometry[1::2], strict=True)
    return dict(zip(_GEOMETRY, pairs, strict=True), groups=groups)


def _dense_like(tensor: Tensor, like: Tensor) -> Tensor:
    """As the fake kernels promise it. This copies only what a GPU kernel padded."""
    return tensor.to(like.dtype).contiguous()


def _dense(like: Tensor) -> Tensor:
    return like.new_empty(like.shape)


def _empty_moments(like: Tensor, channels: int) -> Tensor:
    return like.new_empty(2, channels, dtype=torch.promote_types(like.dtype, torch.float32))


def _filters(weight: Tensor) -> Tensor:
    """``[K, C, R, S]`` as ``[K, R, S, C]``, which is how weight gradients are stored."""
    return weight.permute(0, 2, 3, 1)


@contextlib.contextmanager
def _as_a_kernel() -> Iterator[None]:
    with torch.no_grad(), openmp.lending(torch._C.__file__, torch.get_num_threads()):
        yield


def _on_arrays(function: Callable[..., Any], *tensors: Tensor) -> Any:
    """Call ``function(device, *arrays)``, on PyTorch's stream."""
    with _as_a_kernel(), stream_of(tensors[0]):
        arrays = [as_array(tensor, "a tensor") for tensor in tensors]
        return as_kind_of(tensors[0], function(device_of(arrays[0]), *arrays))


@torch.library.custom_op("nbops::moments", mutates_args=())
def moments(x: Tensor) -> Tensor:
    """Two rows: each channel's mean, and its biased variance."""
    return _on_arrays(lambda device, x: device.xp.stack(batch_norm.statistics(device, x)), x)


@moments.register_fake
def _(x: Tensor) -> Tensor:
    return _empty_moments(x, x.shape[-1])


@torch.library.custom_op("nbops::normalise", mutates_args=())
def normalise(norm: list[Tensor]) -> Tensor:
    """A batch norm with no ReLU."""
    mean, scale, beta = _affine(norm).values()
    return _on_arrays(batch_norm.normalise, norm[0], mean, scale, beta.to(mean.dtype)).contiguous()


@torch.library.custom_op("nbops::fused_scale_bias_add_relu", mutates_args=())
def add_relu(branches: list[Tensor], activation: str = "relu") -> Tensor:
    """The ReLU of the sum of the branches."""
    norms, residual = _split(branches)
    operands = {"x2": residual}
    for suffix, norm in zip("12", norms, strict=False):
        operands |= {f"x{suffix}": norm[0], **_affine(norm, suffix)}
    with _as_a_kernel():
        return kernels.fused_scale_bias_add_relu(**operands, activation=activation).contiguous()


@normalise.register_fake
@add_relu.register_fake
def _(branches: list[Tensor], *others: Any) -> Tensor:
    return _dense(branches[0])


def _save_norms(ctx: Any, inputs: Any, output: Tensor) -> None:
    norms, residual = _split(inputs[0])
    ctx.has_residual, ctx.activation = residual is not None, inputs[1] if inputs[1:] else None
    saved = (tensor for norm in norms for tensor in norm)
    ctx.save_for_backward(output if ctx.activation else None, *saved)


@torch.autograd.function.once_differentiable
def _norm_gradients(
    ctx: Any, grad: Tensor, output: Any, *saved: Tensor
) -> tuple[Tensor | None, ...]:
    """With no convolution to fuse into, this is PyTorch's own ReLU and batch norm."""
    grad = grad.contiguous()
    if ctx.activation == "relu":
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    elif ctx.activation:
        grad = torch.ops.aten.hardtanh_backward(grad, output, 0, CEILINGS[ctx.activation])
    gradients: list[Tensor | None] = []
    for x, statistics, gamma, beta in _split(saved)[0]:
        images = grad.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2)
        dx, dgamma, dbeta = torch.ops.aten.native_batch_norm_backward(
            *images, gamma.to(statistics.dtype), None, None, *statistics[:2], True, 0.0, [True] * 3
        )
        gradients += [dx.permute(0, 2, 3, 1), None, dgamma.to(gamma.dtype), dbeta.to(beta.dtype)]
    return (*gradients, grad) if ctx.has_residual else tuple(gradients)


def _of_branches(ctx: Any, grad: Tensor) -> Any:
    settings = [None] * (len(ctx.needs_input_grad) - 1)  # PyTorch leaves out one at its default
    return list(_norm_gradients(ctx, grad, *ctx.saved_tensors)), *settings


normalise.register_autograd(_of_branches, setup_context=_save_norms)
add_relu.register_autograd(_of_branches, setup_context=_save_norms)


@torch.library.custom_op("nbops::conv2d", mutates_args=())
def conv2d(
    branches: list[Tensor],
    weight: Tensor,
    geometry: list[int],
    groups: int,
    activation: str,
    with_moments: bool,
    keep: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The convolution of the branches, its ``moments``, and the ReLU's result if it is to ``keep``.

    Those that are not asked for are empty.
    """
    x, options = branches[0], _geometry(geometry, groups)
    kept = x.new_empty(0)
    if len(branches) == NORM and with_moments and not keep:
        options |= {**_affine(branches), "activation": activation}
    elif len(branches) > 1:
        x = add_relu(branches, activation)
        kept = x if keep else kept
    with _as_a_kernel():
        if not with_moments:
            return kernels.conv2d(x, weight, **options).contiguous(), _empty_moments(x, 0), kept
        unread = [_empty_moments(x, len(weight))[0].fill_(1)] * 4
        found = kernels.fused_scale_bias_relu_conv_bn(x, weight, *unread, **options)
    return found.output.contiguous(), torch.stack([found.mean, found.var]), kept


@conv2d.register_fake
def _(branches: list[Tensor], weight: Tensor, geometry: list[int], *others: Any) -> Any:
    x, (groups, _, with_moments, keep) = branches[0], others
    images = x.permute(0, 3, 1, 2)
    y = torch.conv2d(images, weight, None, **_geometry(geometry, groups)).permute(0, 2, 3, 1)
    kept = _dense(x) if keep else x.new_empty(0)
    return _dense(y), _empty_moments(x, weight.shape[0] if with_moments else 0), kept


def _differentiable(branches: Sequence[Tensor]) -> list[Tensor]:
    """All but the statistics."""
    return [tensor for at, tensor in enumerate(branches) if at % NORM != 1]


@torch.library.custom_op("nbops::fused_dconv_drelu_dbn", mutates_args=())
def backward(
    grad_output: Tensor,
    grad_add: Tensor | None,
    branches: list[Tensor],
    weight: Tensor,
    conv_input: Tensor | None,
    geometry: list[int],
    groups: int = 1,
    activation: str = "relu",
) -> list[Tensor]:
    """The gradient of the weight as ``[K, R, S, C]``, then those of the branches' tensors."""
    norms, residual = _split(branches)
    saved = [kernels.SavedBatchNorm(x, rows[0], rows[1], *affine) for x, rows, *affine in norms]
    with _as_a_kernel():
        found = kernels.fused_dconv_drelu_dbn(
            grad_output,
            weight,
            saved[0],
            bn2=saved[1] if saved[1:] else None,
            residual=residual,
            grad_add=grad_add,
            conv_input=conv_input,
            activation=activation,
            **_geometry(geometry, groups),
        )
    gradients = [gradient for gradient in found[1:] if gradient is not None]
    pairs = zip(gradients, _differentiable(branches), strict=True)
    return [_filters(found.weight).contiguous(), *(_dense_like(*pair) for pair in pairs)]


@backward.register_fake
def _(grad_output: Tensor, grad_add: Any, branches: Any, weight: Tensor, *others: Any) -> Any:
    return [_dense(like) for like in (_filters(weight), *_differentiable(branches))]


@torch.library.custom_op("nbops::conv2d_backward", mutates_args=())
def conv_backward(
    grad_output: Tensor,
    x: Tensor,
    weight: Tensor,
    geometry: list[int],
    needs_dx: bool,
    groups: int = 1,
) -> list[Tensor]:
    """The gradient of the weight as ``[K, R, S, C]``, then that of ``x`` if it is needed."""
    settings = _geometry(geometry, groups)
    with _as_a_kernel():
        found = [_filters(kernels.conv2d_wgrad(x, grad_output, weight.shape, **settings))]
        if needs_dx:
            found.append(kernels.conv2d_dgrad(grad_output, weight, x.shape, **settings))
    return [gradient.contiguous() for gradient in found]


@conv_backward.register_fake
def _(grad_output: Any, x: Tensor, weight: Tensor, geometry: Any, needs_dx: bool, *_: Any) -> Any:
    return [_dense(_filters(weight)), _dense(x)][: 1 + needs_dx]


def _save_conv2d(ctx: Any, inputs: Any, output: Any) -> None:
    branches, weight, ctx.geometry, ctx.groups, ctx.activation, _, ctx.keep = inputs
    ctx.needs_dx, ctx.has_residual = branches[0].requires_grad, len(branches) == NORM + 1
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(weight, output[2], *branches)


def _conv2d_gradients(ctx: Any, grad_output: Any, _: Any, grad_add: Any) -> Any:
    weight, kept, *branches = ctx.saved_tensors
    settings, added = (
        [None] * 5,
        grad_add.contiguous() if ctx.keep and grad_add is not None else None,
    )
    if grad_output is None:  # a gradient of zeros would let weight decay reach an unused layer
        nothing = [None] * len(branches)
        found = nothing if added is None else _norm_gradients(ctx, added, kept, *branches)
        return list(found), None, *settings
    dy, geometry, groups = grad_output.contiguous(), ctx.geometry, ctx.groups
    if len(branches) == 1:
        dw, *dx = conv_backward(dy, branches[0], weight, geometry, ctx.needs_dx, groups)
        gradients = dx or [None]
    else:
        saved = kept if ctx.keep else None
        dw, *gradients = backward(
            dy, added, branches, weight, saved, geometry, groups, ctx.activation
        )
        for statistics in range(1, len(branches), NORM):
            gradients.insert(statistics, None)
    return gradients, dw.permute(0, 3, 1, 2), *settings


conv2d.register_autograd(_conv2d_gradients, setup_context=_save_conv2d)
