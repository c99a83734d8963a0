"""Residual blocks that train on the fused kernels, and swapping them into a PyTorch model.

Files from ``torch.save`` name ``FusedStage`` and ``_new_block``, so those stay.
"""

import functools
import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nbops.errors import NbopsWarning
from nbops.interop.torch import layers
from nbops.interop.torch.recognition import (
    BlockLayout,
    Pair,
    is_intercepted,
    is_plain_pair,
    layout_of,
)
from nbops.interop.torch.settings import settings_of

_ADVICE = 'torch.compile(model, backend="nbops") fuses layers wherever they are'
_NAMES_SHOWN = 3


def fuse_residual_blocks(model: nn.Module) -> nn.Module:
    """Make each residual block in ``model`` train on the fused kernels, and return the model.

    It is changed in place, and keeps its modules, parameters and buffers. Warns of what looks like
    a block but is left as written, and raises if there is no block.
    """
    modules = list(model.modules())
    for module in modules:
        if not isinstance(module, FusedBlock) and (seen := _recognised(module, type(module))):
            module.__class__, module._nbops_seen = _fused_class(module.__class__), seen
    for module in modules:
        if type(module) is nn.Sequential and _are_blocks(module):
            module.__class__ = FusedStage
    left = {name: module for name, module in model.named_modules() if _looks_like_a_block(module)}
    might_vary = any(settings_of(module, type(module)) is None for module in left.values())
    if not might_vary and not any(isinstance(module, FusedBlock) for module in modules):
        raise ValueError(
            f"{type(model).__name__} has no residual block to fuse: one is a ReLU of a shortcut "
            f"plus a chain of Conv2d (no bias, no groups), BatchNorm2d and ReLU. {_ADVICE}"
        )
    if left:
        names = [name or type(model).__name__ for name in left]
        more = f" and {len(names) - _NAMES_SHOWN} more" * (len(names) > _NAMES_SHOWN)
        message = f"{', '.join(names[:_NAMES_SHOWN])}{more} will run as written, unfused. {_ADVICE}"
        warnings.warn(message, NbopsWarning, stacklevel=2)
    return model


def unfuse_residual_blocks(model: nn.Module) -> nn.Module:
    """Undo ``fuse_residual_blocks``, in place, and return the model."""
    for module in model.modules():
        if isinstance(module, FusedBlock):
            module.__class__ = _written_class(module)
            del module._nbops_seen
        elif type(module) is FusedStage:
            module.__class__ = nn.Sequential
    return model


class _Seen(NamedTuple):
    """A block's layout, and all that it was traced with."""

    layout: BlockLayout
    settings: tuple[str, ...]
    state: list[Any]


class FusedBlock(nn.Module):
    """Mixed into a block's own class, whose ``forward`` runs whenever the kernels' would differ."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1 or not _is_batch(args[0]) or not _can_fuse(self):
            return super().forward(*args, **kwargs)
        return _run([self], args[0])

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """The mixed class has no name that ``torch.save`` could find it by."""
        return _new_block, (_written_class(self),), _without_ours(self.__getstate__())

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The class's code may have changed since it was saved."""
        super().__setstate__(_without_ours(state))
        self._nbops_seen = _recognised(self, _written_class(self))


class FusedStage(nn.Sequential):
    """Blocks in a row. The end of each is fused into the first convolution of the next."""

    def forward(self, input: Any) -> Any:
        is_plain = _are_blocks(self) and all(_can_fuse(b) and not is_intercepted(b) for b in self)
        return _run(self, input) if is_plain and _is_batch(input) else super().forward(input)


@functools.cache
def _fused_class(written: type) -> type:
    return type(f"Fused{written.__name__}", (FusedBlock, written), {})


def _written_class(block: nn.Module) -> type:
    return type(block).__bases__[1]


def _new_block(written: type) -> Any:
    return object.__new__(_fused_class(written))


def _without_ours(state: Any) -> dict[str, Any]:
    return {name: value for name, value in state.items() if not name.startswith("_nbops_")}


def _recognised(module: nn.Module, written: Any) -> _Seen | None:
    """Only code that ``settings_of`` accepts is traced, so this has no side effects."""
    if written is nn.Sequential or not module._modules:
        return None
    if (settings := settings_of(module, written)) is None:
        return None
    layout = layout_of(module, written)
    return layout and _Seen(layout, settings, _state(module, written, settings))


def _state(block: nn.Module, written: Any, settings: tuple[str, ...]) -> list[Any]:
    parts = [part for part in block.modules() if part is not block]
    return [
        written.forward,
        *(getattr(block, name, None) for name in settings),
        *(each for part in parts for each in (type(part), type(part).forward)),
        *(part.__dict__.get(name) for part in parts for name in settings),
    ]


def _looks_like_a_block(module: nn.Module) -> bool:
    """It has no swapped block inside, and batch norms of its own."""

    def norms(holder: nn.Module) -> int:
        inner = (norms(x) for x in holder.children() if type(x) is nn.Sequential)
        return sum(inner) + sum(isinstance(x, nn.BatchNorm2d) for x in holder.children())

    if isinstance(module, nn.Sequential) or norms(module) < 2:
        return False
    return not any(isinstance(part, FusedBlock) for part in module.modules())


def _are_blocks(modules: nn.Sequential) -> bool:
    return len(modules) > 0 and all(isinstance(module, FusedBlock) for module in modules)


def _is_batch(x: Any) -> bool:
    return isinstance(x, Tensor) and x.ndim == 4 and x.numel() > 0


def _can_fuse(block: nn.Module) -> bool:
    """Asked on every call, as a setting may have changed, or a layer been replaced or hooked."""
    seen = block._nbops_seen
    return (
        seen is not None
        and _state(block, _written_class(block), seen.settings) == seen.state
        and all(
            is_plain_pair(block, pair) and block.get_submodule(pair[1]).training
            for pair in seen.layout.pairs()
        )
        and not any(is_intercepted(part) for part in block.modules() if part is not block)
    )


def _run(blocks: Iterable[nn.Module], x: Tensor) -> Tensor:
    is_cast = torch.is_autocast_enabled(x.device.type) and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype
    is_channels_last = _is_channels_last(x)
    terms: layers.Terms = (x,)
    for block in blocks:
        main, shortcut, main_is_first = block._nbops_seen.layout
        norm, activation = _conv_bn(block, main[0], terms, dtype)
        x = x if activation is None else activation
        for pair in main[1:]:
            norm, _ = _conv_bn(block, pair, (norm,), dtype)
        terms = norm, _conv_bn(block, shortcut, (x,), dtype)[0] if shortcut else x
        for conv, _ in main if main_is_first else [shortcut] if shortcut else []:
            is_channels_last |= _is_channels_last(block.get_submodule(conv).weight)
    y = layers.activate(terms)
    return y if is_channels_last else y.contiguous()


def _is_channels_last(x: Tensor) -> bool:
    """As PyTorch's convolutions judge it, for their results. On a GPU, float64 never is."""
    _, channels, rows, columns = x.stride()
    is_innermost = channels == 1 and (columns > 1 or (x.shape[1] == 1 and x.shape[3] > 1))
    return is_innermost and rows >= columns and not (x.is_cuda and x.dtype == torch.float64)


def _conv_bn(
    block: nn.Module, pair: Pair, terms: layers.Terms, dtype: torch.dtype
) -> tuple[layers.Norm, Tensor | None]:
    conv, norm = map(block.get_submodule, pair)
    geometry = [*conv.stride, *conv.padding, *conv.dilation]
    y, moments, kept = layers.convolve(
        terms, conv.weight, None, geometry, dtype, keep=len(terms) > 1
    )
    norm.num_batches_tracked.add_(1)
    vectors = norm.running_mean, norm.running_var, norm.weight, norm.bias
    return layers.batch_norm(y, *vectors, norm.momentum, norm.eps, moments), kept
