"""The layers. Each computes in the dtype of its input, whatever that of its parameters.

So float16 or bfloat16 images give mixed precision, with float32 master weights and gradients.
"""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbops import ops
from nbops.autodiff.dispatch import apply, operand
from nbops.autodiff.state import MODE
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT32, is_float
from nbops.ir import TraceError
from nbops.kernels.geometry import as_pair
from nbops.nn.checkpoints import stored
from nbops.nn.module import Module
from nbops.ops.common import narrow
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
        if MODE.get().tracer is not None and not self._is_stand_in:
            raise TraceError.at_user_line(
                "a traced BatchNorm cannot update its running statistics; run the model with "
                "nn.staged or nn.functional_call, or call eval()"
            )
        y, *batch = ops.batch_norm(x, self.weight, self.bias, eps=self.eps, return_stats=True)
        attrs = {"count": math.prod(x.shape[:-1]), "momentum": self.momentum}
        updated = apply(RUNNING_STATISTICS, (*batch, *running), attrs)
        for buffer, value in zip(running, updated, strict=True):
            buffer._become(value)
        return y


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


class Sequential(Module):
    """Modules applied in turn, named 0, 1 and so on."""

    def __init__(self, *modules: Module) -> None:
        for index, module in enumerate(modules):
            if not isinstance(module, Module):
                raise TypeError(f"Sequential takes modules, got {type(module).__name__}")
            setattr(self, str(index), module)

    def __iter__(self) -> Iterator[Module]:
        return (module for name, module in vars(self).items() if name.isdecimal())

    def __getitem__(self, index: int) -> Module:
        return list(self)[index]

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
