"""Residual blocks that train on the fused kernels, and swapping them into a model."""

from collections import OrderedDict

import torch
from torch import Tensor, nn

from nbops.interop.torch import library
from nbops.interop.torch.recognition import (
    Layout,
    Pair,
    has_hooks,
    is_plain_conv,
    is_plain_norm,
    layout_of,
)


def fuse_residual_blocks(model: nn.Module) -> nn.Module:
    """Swap each residual block inside ``model`` for one that trains on the fused kernels.

    The model is changed in place and returned. It keeps its parameters, its buffers and their
    names, and the blocks' filters become channels-last in memory. Raises if there is no block.
    """
    fused = _swapped(model)
    if not any(isinstance(module, FusedBlock) for module in fused.modules()):
        raise ValueError(
            f"{type(model).__name__} has no residual block to fuse: one is a ReLU of a shortcut "
            "plus a chain of Conv2d (no bias, no groups), BatchNorm2d and ReLU, with no hooks"
        )
    return fused


def _swapped(module: nn.Module) -> nn.Module:
    if isinstance(module, FusedBlock):
        return module
    if not has_hooks(module) and (layout := layout_of(module)):
        return FusedBlock(module, layout)
    for name, child in list(module.named_children()):
        setattr(module, name, _swapped(child))
    if type(module) is nn.Sequential and set(map(type, module)) == {FusedBlock}:
        module.__class__ = FusedStage
    return module


class FusedBlock(nn.Module):
    """Holds a block's own layers. When they cannot be fused, as in inference, it calls them."""

    def __init__(self, block: nn.Module, layout: Layout) -> None:
        super().__init__()
        self._modules = OrderedDict(block._modules)
        self._parameters, self._buffers = block._parameters, block._buffers
        self._non_persistent_buffers_set = block._non_persistent_buffers_set
        self.training = block.training
        self.main, self.projection = layout
        for conv, _ in self._pairs():
            weight = self.get_submodule(conv).weight
            weight.data = weight.data.contiguous(memory_format=torch.channels_last)

    def _pairs(self) -> tuple[Pair, ...]:
        return (*self.main, self.projection) if self.projection else self.main

    def can_fuse(self) -> bool:
        """Asked on every call: a norm may have been frozen, hooked or made a SyncBatchNorm."""
        for names in self._pairs():
            conv, norm = map(self.get_submodule, names)
            if not (is_plain_conv(conv) and is_plain_norm(norm) and norm.training):
                return False
        return not any(has_hooks(layer) for layer in self.modules() if layer is not self)

    def forward(self, x: Tensor) -> Tensor:
        if self.can_fuse():
            return _leave(self.continue_from(_enter(x)))
        y = self._apply_pair(self.main[0], x)
        for pair in self.main[1:]:
            y = self._apply_pair(pair, torch.relu(y))
        return torch.relu(y + (self._apply_pair(self.projection, x) if self.projection else x))

    def _apply_pair(self, pair: Pair, x: Tensor) -> Tensor:
        return self.get_submodule(pair[1])(self.get_submodule(pair[0])(x))

    def continue_from(self, branches: list[Tensor]) -> list[Tensor]:
        """From the branches that make the block's input to those that make its result."""
        norm, activation = self._conv_bn(self.main[0], branches)
        x = branches[0] if len(branches) == 1 else activation
        for pair in self.main[1:]:
            norm, _ = self._conv_bn(pair, norm)
        return norm + (self._conv_bn(self.projection, [x])[0] if self.projection else [x])

    def _conv_bn(self, pair: Pair, branches: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        conv, norm = map(self.get_submodule, pair)
        running = norm.running_mean, norm.running_var
        y, statistics, activation = library.conv_bn(
            branches,
            conv.weight.to(branches[0].dtype),
            norm.weight.detach(),
            *running,
            [*conv.stride, *conv.padding, *conv.dilation],
            norm.eps,
            norm.momentum,
        )
        with torch.no_grad():
            norm.running_mean.copy_(statistics[library.STATISTICS.index("running_mean")])
            norm.running_var.copy_(statistics[library.STATISTICS.index("running_var")])
            norm.num_batches_tracked.add_(1)
        return [y, statistics, norm.weight, norm.bias], activation


class FusedStage(nn.Sequential):
    """Blocks in a row. The end of each is fused into the first convolution of the next."""

    def forward(self, x: Tensor) -> Tensor:
        if not all(isinstance(b, FusedBlock) and b.can_fuse() and not has_hooks(b) for b in self):
            return super().forward(x)
        branches = _enter(x)
        for block in self:
            branches = block.continue_from(branches)
        return _leave(branches)


def _enter(x: Tensor) -> list[Tensor]:
    """NCHW as NHWC, which copies nothing if it is channels-last."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return [x.permute(0, 2, 3, 1).contiguous()]


def _leave(branches: list[Tensor]) -> Tensor:
    return library.add_relu(branches).permute(0, 3, 1, 2)
