"""The layers. Each computes in the dtype of its input, whatever that of its parameters.

So float16 or bfloat16 images give mixed precision, with float32 master weights and gradients.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops import ops
from nbops.autodiff.dispatch import apply, operand
from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import update_state
from nbops.dtypes import FLOAT32, is_float
from nbops.kernels.geometry import as_pair
from nbops.nn.checkpoints import stored
from nbops.nn.containers import Sequential as Sequential  # where older pickles look for it
from nbops.nn.module import Module
from nbops.ops.common import as_shape, narrow
from nbops.ops.layers.batch_norm import RUNNING_STATISTICS
from nbops.ops.layers.normalization import epsilon
from nbops.runtime.devices import CPU

#: A seed, a generator, or None for fresh randomness: whatever ``default_rng`` takes.
Rng = int | np.random.Generator | None


def _tensor(array: np.ndarray, requires_grad: bool = True) -> Tensor:
    made = Tensor(stored(array, FLOAT32, CPU), CPU)
    made.requires_grad = requires_grad
    return made


def _size(value: int, name: str) -> int:
    if operator.index(value) < 1:
        raise ValueError(f"{name} must be at least 1, got {value}")
    return operator.index(value)


def _input(x: Any, layer: Module) -> Any:
    x = operand(x)
    if not is_float(x.dtype):
        raise TypeError(f"{type(layer).__name__} takes floating-point input, got {x.dtype}")
    return x


def _refusal(layer: str, state: str) -> str:
    return (
        f"a traced {layer} cannot update its {state}; run the model with nn.staged or "
        "nn.functional_call, or call eval()"
    )


class Conv2d(Module):
    """A convolution of NHWC images. The weight starts as He's normal, by fan-out."""

    groups = 1  # for a layer that was pickled without it

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | tuple[int, int],
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
        *,
        bias: bool = True,
        rng: Rng = None,
    ) -> None:
        k, c = _size(out_channels, "out_channels"), _size(in_channels, "in_channels")
        r, s = as_pair(kernel_size, "kernel_size", 1)
        self.groups = _size(groups, "groups")
        if c % groups or k % groups:
            raise ValueError(
                f"groups must divide in_channels, {c}, and out_channels, {k}, got {groups}"
            )
        weight = np.random.default_rng(rng).standard_normal((k, r, s, c // groups), np.float32)
        weight *= math.sqrt(2 / (k * r * s))
        self.weight = _tensor(weight.transpose(0, 3, 1, 2))
        self.bias = _tensor(np.zeros(k)) if bias else None
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def forward(self, x: Any) -> Tensor:
        x = _input(x, self)
        settings = self.stride, self.padding, self.dilation, self.groups
        y = ops.conv2d(x, narrow(self.weight, x.dtype), *settings)
        return y if self.bias is None else y + narrow(self.bias, x.dtype)


class Linear(Module):
    """A dense layer. Its weight and bias start uniform within ``1 / sqrt(in_features)``."""

    def __init__(
        self, in_features: int, out_features: int, *, bias: bool = True, rng: Rng = None
    ) -> None:
        shape = _size(out_features, "out_features"), _size(in_features, "in_features")
        random, bound = np.random.default_rng(rng), 1 / math.sqrt(in_features)
        self.weight = _tensor(random.uniform(-bound, bound, shape))
        self.bias = _tensor(random.uniform(-bound, bound, shape[0])) if bias else None

    def forward(self, x: Any) -> Tensor:
        x = _input(x, self)
        bias = None if self.bias is None else narrow(self.bias, x.dtype)
        return ops.linear(x, narrow(self.weight, x.dtype), bias)


class BatchNorm(Module):
    """Batch norm on the last axis: by the batch in training, else by the running statistics."""

    buffer_names = ("running_mean", "running_var")

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        channels = _size(num_features, "num_features")
        if not 0 <= momentum <= 1:
            raise ValueError(f"momentum must be between 0 and 1, got {momentum}")
        self.weight, self.bias = _tensor(np.ones(channels)), _tensor(np.zeros(channels))
        self.running_mean = _tensor(np.zeros(channels), requires_grad=False)
        self.running_var = _tensor(np.ones(channels), requires_grad=False)
        self.eps, self.momentum = epsilon(eps), float(momentum)

    def forward(self, x: Any) -> Tensor:
        x, running = _input(x, self), (self.running_mean, self.running_var)
        if not self.training:
            return ops.batch_norm(x, self.weight, self.bias, *running, eps=self.eps)
        y, *batch = ops.batch_norm(x, self.weight, self.bias, eps=self.eps, return_stats=True)
        attrs = {"count": math.prod(x.shape[:-1]), "momentum": self.momentum}
        updated = apply(RUNNING_STATISTICS, (*batch, *running), attrs)
        for buffer, value in zip(running, updated, strict=True):
            update_state(buffer, value, _refusal("BatchNorm", "running statistics"))
        return y


class _Normalisation(Module):
    def __init__(self, shape: tuple[int, ...], eps: float, affine: bool, bias: bool) -> None:
        self.weight = _tensor(np.ones(shape)) if affine else None
        self.bias = _tensor(np.zeros(shape)) if affine and bias else None
        self.eps = epsilon(eps)


class LayerNorm(_Normalisation):
    """Layer norm over the trailing axes, of ``normalized_shape``."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
    ) -> None:
        shape = tuple(_size(size, "normalized_shape") for size in as_shape(normalized_shape))
        super().__init__(shape, eps, elementwise_affine, bias)
        self.normalized_shape = shape

    def forward(self, x: Any) -> Tensor:
        x = _input(x, self)
        return ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class GroupNorm(_Normalisation):
    """Group norm of ``[N, ..., C]``."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True
    ) -> None:
        if _size(num_channels, "num_channels") % _size(num_groups, "num_groups"):
            raise ValueError(f"num_groups must divide {num_channels} channels, got {num_groups}")
        super().__init__((num_channels,), eps, affine, bias=True)
        self.num_groups = num_groups

    def forward(self, x: Any) -> Tensor:
        return ops.group_norm(_input(x, self), self.num_groups, self.weight, self.bias, self.eps)


class Embedding(Module):
    """A table of vectors, which start standard normal. Row ``padding_idx`` starts and stays 0."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        rng: Rng = None,
    ) -> None:
        shape = _size(num_embeddings, "num_embeddings"), _size(embedding_dim, "embedding_dim")
        weight = np.random.default_rng(rng).standard_normal(shape, np.float32)
        if padding_idx is not None:
            if not -num_embeddings <= operator.index(padding_idx) < num_embeddings:
                raise ValueError(f"padding_idx must be one of {shape[0]} rows, got {padding_idx}")
            weight[padding_idx := padding_idx % num_embeddings] = 0
        self.weight, self.padding_idx = _tensor(weight), padding_idx

    def forward(self, indices: Any) -> Tensor:
        y = ops.embedding(indices, self.weight)
        if self.padding_idx is None:
            return y
        return ops.where(operand(indices)[..., None] == self.padding_idx, y.detach(), y)


class Dropout(Module):
    """Dropout in training. Its seed is a buffer, which moves on at each call."""

    buffer_names = _unsaved_names = ("seed",)

    def __init__(self, p: float = 0.5, *, rng: Rng = None) -> None:
        if not 0 <= p <= 1:
            raise ValueError(f"p must be between 0 and 1, got {p}")
        self.p = float(p)
        self.seed = Tensor(np.asarray(np.random.default_rng(rng).integers(2**62)), CPU)

    def forward(self, x: Any) -> Tensor:
        is_active = self.training and self.p > 0
        y = ops.dropout(_input(x, self), self.p, is_active, seed=self.seed)
        if is_active:
            update_state(self.seed, self.seed + 1, _refusal("Dropout", "seed"))
        return y


class GELU(Module):
    def __init__(self, approximate: str = "none") -> None:
        self.approximate = approximate

    def forward(self, x: Any) -> Tensor:
        return ops.gelu(x, self.approximate)


class ReLU(Module):
    def forward(self, x: Any) -> Tensor:
        return ops.relu(x)


class ReLU6(Module):
    def forward(self, x: Any) -> Tensor:
        return ops.relu6(x)


class _Pooling(Module):
    def __init__(self, kernel_size: Any, stride: Any = None, padding: Any = 0) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding


class MaxPool2d(_Pooling):
    def forward(self, x: Any) -> Tensor:
        return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding)


class AvgPool2d(_Pooling):
    def forward(self, x: Any) -> Tensor:
        return ops.avg_pool2d(x, self.kernel_size, self.stride, self.padding)


class GlobalAvgPool2d(Module):
    """Global average pooling, from ``[N, H, W, C]`` to ``[N, C]``."""

    def forward(self, x: Any) -> Tensor:
        return ops.mean(x, (1, 2))
