"""Residual blocks that train on the fused kernels, and swapping them into a PyTorch model.

Files from ``torch.save`` name ``FusedStage``, ``_new_block`` and ``_nbops_*``, so those stay.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from nbops.interop.torch import library
from nbops.interop.torch.recognition import BlockLayout, Pair, has_hooks, is_plain_pair, layout_of


def fuse_residual_blocks(model: nn.Module) -> nn.Module:
    """Make each residual block in ``model`` train on the fused kernels, and return the model.

    It is changed in place, and keeps its modules, parameters and buffers. The blocks' filters
    become channels-last in memory. Raises if there is no block.
    """
    modules = list(model.modules())
    for module in modules:
        if not isinstance(module, FusedBlock) and (layout := layout_of(module)):
            _swap(module, layout)
    if not any(isinstance(module, FusedBlock) for module in modules):
        raise ValueError(
            f"{type(model).__name__} has no residual block to fuse: one is a ReLU of a shortcut "
            "plus a chain of Conv2d (no bias, no groups), BatchNorm2d and ReLU"
        )
    for module in modules:
        if type(module) is nn.Sequential and _are_blocks(module):
            module.__class__ = FusedStage
    return model


class FusedBlock(nn.Module):
    """Mixed into a block's own class, whose ``forward`` runs whenever the kernels' would differ."""

    def forward(self, x: Tensor) -> Tensor:
        if not _can_fuse(self):
            return super().forward(x)
        return _leave(_continue(self, _enter(x)))

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The mixed class has no name that ``torch.save`` could find it by."""
        return _new_block, (type(self).__bases__[1],), self.__getstate__()


class FusedStage(nn.Sequential):
    """Blocks in a row. The end of each is fused into the first convolution of the next."""

    def forward(self, x: Tensor) -> Tensor:
        if not _are_blocks(self) or not all(_can_fuse(b) and not has_hooks(b) for b in self):
            return super().forward(x)
        branches = _enter(x)
        for block in self:
            branches = _continue(block, branches)
        return _leave(branches)


@functools.cache
def _fused_class(original: type) -> type:
    return type(f"Fused{original.__name__}", (FusedBlock, original), {})


def _new_block(original: type) -> Any:
    return object.__new__(_fused_class(original))


def _swap(block: nn.Module, layout: BlockLayout) -> None:
    block.__class__ = _fused_class(block.__class__)
    block._nbops_layout, block._nbops_parts = layout, _parts(block)
    for conv, _ in layout.pairs():
        weight = block.get_submodule(conv).weight
        weight.data = weight.data.contiguous(memory_format=torch.channels_last)


def _are_blocks(modules: nn.Sequential) -> bool:
    return len(modules) > 0 and all(isinstance(module, FusedBlock) for module in modules)


def _parts(block: nn.Module) -> list[type]:
    return [type(part) for part in block.modules() if part is not block]


def _can_fuse(block: nn.Module) -> bool:
    """Asked on every call, as a layer may have been replaced, frozen or hooked."""
    return (
        _parts(block) == block._nbops_parts
        and all(
            is_plain_pair(block, pair) and block.get_submodule(pair[1]).training
            for pair in block._nbops_layout.pairs()
        )
        and not any(has_hooks(part) for part in block.modules() if part is not block)
    )


def _continue(block: nn.Module, branches: list[Tensor]) -> list[Tensor]:
    """From the branches that make the block's input to those that make its result."""
    main, shortcut = block._nbops_layout
    norm, activation = _conv_bn(block, main[0], branches)
    x = branches[0] if len(branches) == 1 else activation
    for pair in main[1:]:
        norm, _ = _conv_bn(block, pair, norm)
    return norm + (_conv_bn(block, shortcut, [x])[0] if shortcut else [x])


def _conv_bn(block: nn.Module, pair: Pair, branches: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    conv, norm = map(block.get_submodule, pair)
    y, statistics, activation = library.conv_bn(
        branches,
        conv.weight.to(branches[0].dtype),
        norm.weight.detach(),
        norm.running_mean,
        norm.running_var,
        library.pack_geometry(conv),
        norm.eps,
        norm.momentum,
    )
    with torch.no_grad():
        norm.running_mean.copy_(statistics[library.STATISTICS.index("running_mean")])
        norm.running_var.copy_(statistics[library.STATISTICS.index("running_var")])
        norm.num_batches_tracked.add_(1)
    return [y, statistics, norm.weight, norm.bias], activation


def _enter(x: Tensor) -> list[Tensor]:
    """NCHW as NHWC, which copies nothing if it is channels-last."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64:
        x = x.to(torch.get_autocast_dtype(x.device.type))
    return [x.permute(0, 2, 3, 1).contiguous()]


def _leave(branches: list[Tensor]) -> Tensor:
    return library.add_relu(branches).permute(0, 3, 1, 2)
