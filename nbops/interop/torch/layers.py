"""PyTorch's layers on our ops: what a rewritten graph and a swapped block call.

They take and give NCHW tensors. Results are channels-last in memory. A ``Norm`` is a batch norm
that has its statistics, and is yet to be applied by whatever reads it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nbops.interop.torch import library

Norm = list[Tensor]  # as the ops take it
Terms = Sequence[Norm | Tensor]  # a plain input, or what a ReLU sums, with a norm first


def convolve(
    terms: Terms,
    weight: Tensor,
    bias: Tensor | None,
    geometry: list[int],
    dtype: torch.dtype,
    groups: int = 1,
    activation: str = "relu",
    with_moments: bool = True,
    keep: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The convolution in ``dtype``, its moments, and the ReLU's result if it is to ``keep``."""
    branches = _branches(terms, dtype)
    filters = _with_like_gradient(weight).to(dtype).contiguous(memory_format=torch.channels_last)
    y, moments, kept = library.conv2d(
        branches, filters, geometry, groups, activation, with_moments, keep
    )
    y = y if bias is None else y + bias.to(dtype)
    return _channels_first(y), moments, _channels_first(kept) if keep else None


def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    momentum: float,
    eps: float,
    moments: Tensor | None = None,
    offset: Tensor | None = None,
) -> Norm:
    """Take the statistics of ``x + offset``, and update the running ones. ``moments`` are x's."""
    x = _channels_last(x).contiguous()
    moments = library.moments(x.detach()) if moments is None else moments
    gamma = torch.ones_like(moments[0]) if gamma is None else gamma
    beta = torch.zeros_like(moments[0]) if beta is None else beta
    mean, var = unbiased(moments, x)
    if offset is not None:  # the norm takes it out again, so its gradient is zero
        # Inductor would fold 0 * offset away, and then fail inside a checkpoint.
        mean, beta = mean + offset.detach(), beta + (offset - offset)
    for running, batch in ((running_mean, mean), (running_var, var)):
        if running is not None:
            # PyTorch's batch norm saves these, and changes them unseen by autograd.
            running = running if torch.compiler.is_compiling() else running.data
            running.lerp_(batch.to(running.dtype), momentum)
    return [x, statistics(moments, gamma, eps), gamma, beta]


def activate(terms: Terms, activation: str = "relu") -> Tensor:
    return _channels_first(library.add_relu(_branches(terms, terms[0][0].dtype), activation))


def normalise(norm: Norm) -> Tensor:
    return _channels_first(library.normalise(norm))


def statistics(moments: Tensor, gamma: Tensor, eps: float) -> Tensor:
    inv_std = (moments[1] + eps).rsqrt()
    return torch.stack([moments[0], inv_std, gamma.detach().to(inv_std.dtype) * inv_std])


def unbiased(moments: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    count = x.shape[0] * x.shape[1] * x.shape[2]
    return moments[0], moments[1] * (count / (count - 1))


def _branches(terms: Terms, dtype: torch.dtype) -> list[Tensor]:
    branches: list[Any] = []
    for term in terms:
        is_norm = isinstance(term, list)
        branches += term if is_norm else [_channels_last(term).to(dtype).contiguous()]
    return branches


def _with_like_gradient(x: Tensor) -> Tensor:
    """A contiguous tensor's gradient comes back contiguous, as PyTorch's would."""
    if x.is_contiguous(memory_format=torch.channels_last) or torch.compiler.is_compiling():
        return x
    return x.view(-1).view(x.shape) if x.is_contiguous() else x  # whose backward is a reshape


def _channels_last(x: Any) -> Tensor:
    return _with_like_gradient(x).permute(0, 2, 3, 1)


def _channels_first(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)
