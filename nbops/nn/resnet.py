"""ResNets with the structure and the names of torchvision's and timm's."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops import ops
from nbops.autodiff.tensor import Tensor
from nbops.nn.layers import BatchNorm, Conv2d, Linear, Rng, Sequential
from nbops.nn.module import Module
from nbops.ops.common import widen

_EXPANSION = 4  # of a bottleneck's channels


def _conv(inputs: int, outputs: int, size: int, stride: int, rng: Rng) -> Conv2d:
    return Conv2d(inputs, outputs, size, stride, size // 2, bias=False, rng=rng)


def _downsample(inputs: int, outputs: int, stride: int, rng: Rng) -> Sequential | None:
    if inputs == outputs and stride == 1:
        return None
    return Sequential(_conv(inputs, outputs, 1, stride, rng), BatchNorm(outputs))


class BasicBlock(Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rng: Rng) -> None:
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride, rng), BatchNorm(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3, 1, rng), BatchNorm(outputs)
        self.downsample = _downsample(inputs, outputs, stride, rng)

    def forward(self, x: Tensor) -> Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return ops.relu(y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(Module):
    def __init__(self, inputs: int, outputs: int, stride: int, rng: Rng) -> None:
        width = outputs // _EXPANSION
        self.conv1, self.bn1 = _conv(inputs, width, 1, 1, rng), BatchNorm(width)
        self.conv2, self.bn2 = _conv(width, width, 3, stride, rng), BatchNorm(width)
        self.conv3, self.bn3 = _conv(width, outputs, 1, 1, rng), BatchNorm(outputs)
        self.downsample = _downsample(inputs, outputs, stride, rng)

    def forward(self, x: Tensor) -> Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = ops.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return ops.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet(Module):
    """A ResNet classifier, from NHWC images to logits, which are float32 or wider.

    ``depths`` is the number of blocks in each stage. Each stage after the first halves the image
    and doubles ``width``. ``small_images`` makes the stem a 3x3 convolution with no pooling.
    """

    def __init__(
        self,
        depths: Sequence[int],
        num_classes: int = 1000,
        *,
        bottleneck: bool = False,
        width: int = 64,
        in_channels: int = 3,
        small_images: bool = False,
        rng: Rng = None,
    ) -> None:
        if not depths or min(depths) < 1:
            raise ValueError(f"depths must give each stage at least 1 block, got {depths}")
        rng = np.random.default_rng(rng)
        size, stride = (3, 1) if small_images else (7, 2)
        self.conv1, self.bn1 = _conv(in_channels, width, size, stride, rng), BatchNorm(width)
        self.small_images, self.stage_count = small_images, len(depths)

        block, expansion = (Bottleneck, _EXPANSION) if bottleneck else (BasicBlock, 1)
        inputs = width
        for stage, depth in enumerate(depths):
            outputs = width * expansion * 2**stage
            first = block(inputs, outputs, 2 if stage else 1, rng)
            rest = [block(outputs, outputs, 1, rng) for _ in range(depth - 1)]
            setattr(self, f"layer{stage + 1}", Sequential(first, *rest))
            inputs = outputs
        self.fc = Linear(inputs, num_classes, rng=rng)

    def forward(self, images: Any) -> Tensor:
        x = ops.relu(self.bn1(self.conv1(images)))
        if not self.small_images:
            x = ops.max_pool2d(x, 3, 2, 1)
        for stage in range(self.stage_count):
            x = getattr(self, f"layer{stage + 1}")(x)
        return widen(self.fc(ops.mean(x, (1, 2))))


def resnet18(num_classes: int = 1000, *, rng: Rng = None) -> ResNet:
    return ResNet((2, 2, 2, 2), num_classes, rng=rng)


def resnet34(num_classes: int = 1000, *, rng: Rng = None) -> ResNet:
    return ResNet((3, 4, 6, 3), num_classes, rng=rng)


def resnet50(num_classes: int = 1000, *, rng: Rng = None) -> ResNet:
    """ResNet-50 v1.5, which has the stride on each bottleneck's 3x3 convolution."""
    return ResNet((3, 4, 6, 3), num_classes, bottleneck=True, rng=rng)
