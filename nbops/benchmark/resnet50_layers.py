"""The convolutions of torchvision's ResNet-50, and the fused backward that each one takes."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search.requests import ConvRequest

Mode = Literal["plain", "shortcut", "dual"]

_STAGES = ((64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2))  # width, blocks, stride
_EXPANSION = 4
_JOINED_BY = {"plain": (), "shortcut": ("residual", "conv_input"), "dual": ("bn2", "conv_input")}
_LOADED_BY: dict[Mode | None, tuple[str, ...]] = {
    "plain": ("prologue",),
    "shortcut": ("prologue", "x2"),
    "dual": ("norm2", "prologue", "x2"),
}


@dataclass(frozen=True)
class Layer:
    """A convolution of ResNet-50. Layers that do the same work are equal, whatever their names.

    ``mode`` says how batch norms and a ReLU made its input. It is None for the stem, for the two
    convolutions fed by the max pool, and for a downsampling convolution, whose data gradient
    becomes the ``grad_add`` of its block's first convolution.
    """

    name: str = field(compare=False)
    geometry: ConvGeometry
    mode: Mode | None = None
    grad_add: bool = False

    @property
    def shape_label(self) -> str:
        g = self.geometry
        stride = f"/{g.stride[0]}" if g.stride != (1, 1) else ""
        return f"{g.n}x{g.h}x{g.w}x{g.c} {g.r}x{g.s}{stride} to {g.k}"

    @property
    def mode_label(self) -> str:
        return f"{self.mode}+add" if self.grad_add else self.mode or "not fused"

    def resized(self, **sizes: int) -> "Layer":
        """The same layer with some of ``n``, ``h``, ``w``, ``c`` and ``k`` replaced."""
        geometry = dataclasses.replace(self.geometry, **sizes)  # type: ignore[arg-type]
        return dataclasses.replace(self, geometry=geometry)

    def forward_request(self, dtype: str) -> ConvRequest:
        """The kernel call for its forward, if a block's result is written by a launch before."""
        return ConvRequest("conv_bn", self.geometry, dtype, ("prologue",) * (self.mode == "plain"))

    def backward_requests(self, dtype: str) -> list[ConvRequest]:
        """The calls for its backward, if the gradient of its output is written."""
        if self.mode is None:
            return self._plain_backward(dtype)
        options = _JOINED_BY[self.mode] + ("grad_add",) * self.grad_add
        return [ConvRequest("fused_backward", self.geometry, dtype, tuple(sorted(options)))]

    def gpu_step_requests(self, dtype: str) -> list[ConvRequest]:
        """The calls that ``passes.fuse_resunit`` makes for it on a GPU, forward and backward."""
        g, pending = self.geometry, ("pending",) * (self.geometry.r == 1)
        forward = ConvRequest("conv_bn", g, dtype, _LOADED_BY.get(self.mode, ()))
        # The first shortcut's data gradient ends the backward of the stem's pool and ReLU.
        ends_the_pool = self.name == "layer1.0.downsample.0"
        if self.mode is None and not ends_the_pool:
            return [forward, *self._plain_backward(dtype, *pending)]
        options = ("bn2",) * (self.mode == "dual") + ("conv_input",)
        options += ("grad_add",) * (self.grad_add or ends_the_pool) + pending
        return [forward, ConvRequest("fused_backward", g, dtype, options)]

    def _plain_backward(self, dtype: str, *options: str) -> list[ConvRequest]:
        g = self.geometry
        wgrad = ConvRequest("conv2d_wgrad", g, dtype, options)
        if g.r != 1:  # the stem: the images need no gradient
            return [wgrad]
        without_zeros = dataclasses.replace(g, h=g.p, w=g.q, stride=(1, 1))
        return [wgrad, ConvRequest("conv2d_dgrad", without_zeros, dtype, options)]


def layers(batch: int) -> list[Layer]:
    """List all 53 convolutions, in forward order, for 224x224 images."""
    return list(_layers(batch))


def distinct_layers(batch: int) -> Counter[Layer]:
    """The first layer of each geometry and mode, with how many of the 53 are like it."""
    return Counter(_layers(batch))


def _layers(batch: int) -> Iterator[Layer]:
    def conv(size: int, c: int, k: int, taps: int, stride: int = 1) -> ConvGeometry:
        return ConvGeometry.parse((batch, size, size, c), (k, c, taps, taps), stride, taps // 2)

    yield Layer("conv1", conv(224, 3, 64, 7, 2))
    size, channels = 56, 64
    joined: Mode | None = None  # how the block before ended
    for stage, (width, blocks, first_stride) in enumerate(_STAGES, 1):
        for block in range(blocks):
            name, wide = f"layer{stage}.{block}", width * _EXPANSION
            stride = first_stride if block == 0 else 1
            yield Layer(f"{name}.conv1", conv(size, channels, width, 1), joined, bool(joined))
            yield Layer(f"{name}.conv2", conv(size, width, width, 3, stride), "plain")
            yield Layer(f"{name}.conv3", conv(size // stride, width, wide, 1), "plain")
            if block == 0:
                yield Layer(f"{name}.downsample.0", conv(size, channels, wide, 1, stride))
            size, channels = size // stride, wide
            joined = "dual" if block == 0 else "shortcut"
