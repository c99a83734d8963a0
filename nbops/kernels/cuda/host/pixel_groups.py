"""Convolving an image of very few channels, such as a network's first layer does.

A chunk holds all the pixels of one step along a row, instead of one pixel and mostly zeros. So
ResNet's 7x7 stem of stride 2 multiplies over 7 x 4 chunks, not 7 x 7.
"""

from dataclasses import replace

import numpy as np

from nbops.kernels.cuda.device.divisor import Divisor, ceil_div
from nbops.kernels.cuda.device.elementwise import RepackPixels
from nbops.kernels.cuda.device.epilogues import lanes_of
from nbops.kernels.cuda.device.layouts import GroupedPatches
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.views import View, padded
from nbops.kernels.geometry import ConvGeometry


class PixelGroups:
    def __init__(self, plan: Plan, conv: ConvGeometry, dtype: np.dtype) -> None:
        self.plan, self.given, self.dtype = plan, conv, dtype
        self.pixels, taps = conv.stride[1], ceil_div(conv.s, conv.stride[1])
        #: The same convolution over groups. Its image holds the padding, so nothing is checked.
        self.conv = replace(
            conv,
            h=conv.h + sum(conv.padding[0]),
            w=conv.q + taps - 1,
            c=lanes_of(dtype),
            s=taps,
            stride=(conv.stride[0], 1),
            padding=((0, 0), (0, 0)),
        )

    @property
    def pay(self) -> bool:
        conv = self.given
        fits = 1 < self.pixels <= conv.s and self.pixels * conv.c <= self.conv.c
        is_small = self.conv.h * self.conv.w <= conv.h * conv.w  # which much padding would undo
        # Only cp.async can leave out the end of a chunk.
        return fits and is_small and conv.dilation[1] == 1 and self.plan.spec.capability >= 80

    @property
    def patches(self) -> GroupedPatches:
        in_last_group = self.given.s - (self.conv.s - 1) * self.pixels
        last_bytes = in_last_group * self.given.c * self.dtype.itemsize
        return GroupedPatches.of_input(self.conv, last_bytes)

    def image(self, x: View) -> View:
        packed = self.plan.allocate(f"packed {x.name}", self.conv.input_shape, self.dtype)
        (top, _), (left, _) = self.given.padding
        self._repack(x, packed, top, left, packing=True)
        return packed

    def filter(self, weight: View) -> View:
        """Both are channels-last."""
        shape = padded(self.conv.k, self.dtype), self.conv.r, self.conv.s, self.conv.c
        packed = self.plan.allocate(f"packed {weight.name}", shape, self.dtype)
        self._repack(weight, packed, 0, 0, packing=True)
        return packed

    def plain_filter(self, packed: View) -> View:
        conv = self.given
        loose = self.plan.allocate(packed.name, (conv.k, conv.r, conv.s, conv.c), self.dtype)
        self._repack(loose, packed, 0, 0, packing=False)
        return loose

    def _repack(self, loose: View, packed: View, top: int, left: int, packing: bool) -> None:
        images, height, width, lanes = packed.shape
        sizes = Divisor.of(height), Divisor.of(width), self.pixels, self.given.c
        kernel = RepackPixels(
            images * height * width,
            lanes,
            loose,
            packed,
            packing,
            *sizes,
            top,
            left,
            loose.shape[:3],
            loose.strides,
        )
        self.plan.launch("repack", kernel)
