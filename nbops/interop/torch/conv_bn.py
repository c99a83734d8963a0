"""``torch.ops.nbops.fused_scale_bias_relu_conv_bn``: a convolution, and a norm's statistics."""

import torch
from torch import Tensor

from nbops.interop.torch import layers, library

_NAME = "nbops::fused_scale_bias_relu_conv_bn"

torch.library.define(
    _NAME,
    "(Tensor[] branches, Tensor weight, Tensor gamma, Tensor running_mean, Tensor running_var, "
    "SymInt[] geometry, float eps, float momentum) -> (Tensor, Tensor, Tensor)",
)


@torch.library.impl(_NAME, "CompositeImplicitAutograd")
def _(
    branches: list[Tensor],
    weight: Tensor,
    gamma: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    geometry: list[int],
    eps: float,
    momentum: float,
) -> tuple[Tensor, Tensor, Tensor]:
    is_sum = len(branches) > library.NORM
    y, moments, kept = library.conv2d(branches, weight, geometry, 1, "relu", True, is_sum)
    running = torch.stack([running_mean, running_var]).detach().to(moments.dtype)
    if y.numel():  # an empty batch leaves them as they were
        running = running.lerp(torch.stack(layers.unbiased(moments, y)), momentum)
    return y, torch.cat([layers.statistics(moments, gamma, eps), running]), kept
