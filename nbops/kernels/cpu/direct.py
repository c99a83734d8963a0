"""A convolution and its gradients as implicit GEMMs: the jobs for the tiled kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbops.kernels.cpu import sources
from nbops.kernels.cpu.jobs import Axis, Job, Output, Product, Source
from nbops.kernels.cpu.operands import Operand
from nbops.kernels.geometry import ConvGeometry


def forward(geometry: ConvGeometry, x: Operand, filters: np.ndarray, y: Output) -> list[Product]:
    """``filters`` is a dense ``[K, R, S, C]`` array."""
    depth = filters[0].size
    b = sources.matrix(filters, (depth, geometry.k), (1, depth))
    pixels = geometry.n * geometry.p * geometry.q
    return [Product(Job(_windows(geometry, x), b, y), pixels, geometry.k, depth)]


def wgrad(geometry: ConvGeometry, x: Operand, grad_output: Operand, dw: np.ndarray) -> Job:
    """Into a dense ``[K, R, S, C]`` array."""
    a = sources.pixels(grad_output)._replace(transposed=True)
    return Job(a, _windows(geometry, x), sources.matrix_output(dw, dw[0].size))


def wgrad_sizes(geometry: ConvGeometry) -> tuple[int, int, int]:
    return geometry.k, geometry.r * geometry.s * geometry.c, geometry.n * geometry.p * geometry.q


def dgrad(
    geometry: ConvGeometry, grad_output: Operand, filters: np.ndarray, dx: Output
) -> list[Product]:
    """A product for each class of input pixels that the same taps reach, so none adds zeros."""
    products = []
    columns = list(_phases(geometry, 1, geometry.w, geometry.s))
    for y in _phases(geometry, 0, geometry.h, geometry.r):
        for x in columns:
            output = dx._replace(
                start=y.first * dx.line_pitch + x.first * dx.pixel_pitch,
                height=y.axis.pixels,
                width=x.axis.pixels,
                line_pitch=dx.line_pitch * geometry.stride[0],
                pixel_pitch=dx.pixel_pitch * geometry.stride[1],
            )
            taps = filters[:, y.taps, x.taps].transpose(1, 2, 0, 3)
            depth = math.prod(taps.shape[:3])
            if depth:
                a, b = sources.windows(grad_output, y.axis, x.axis), sources.stacked_rows(taps)
            else:  # no window covers these pixels, so nothing is read
                a = b = sources.pixels(filters)
            pixels = geometry.n * y.axis.pixels * x.axis.pixels
            products.append(Product(Job(a, b, output), pixels, geometry.c, depth))
    return products


class _Phase(NamedTuple):
    """Along one axis, the input pixels from ``first`` on, a stride apart."""

    first: int
    taps: slice  # of the filter, last first, so that the output pixels they read ascend
    axis: Axis  # those output pixels


def _phases(geometry: ConvGeometry, axis: int, size: int, taps: int) -> Iterator[_Phase]:
    stride, dilation = geometry.stride[axis], geometry.dilation[axis]
    common = math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        pixels = len(range(first, size, stride))
        padded = first + geometry.padding[axis][0]
        reaching = [tap for tap in range(taps) if (padded - tap * dilation) % stride == 0]
        if not reaching:
            yield _Phase(first, slice(0), Axis(pixels))
            continue
        start = (padded - reaching[-1] * dilation) // stride
        outputs = Axis(pixels, 1, start, len(reaching), dilation // common)
        yield _Phase(first, slice(reaching[-1], None, -stride // common), outputs)


def _windows(geometry: ConvGeometry, x: Operand) -> Source:
    if geometry.is_pointwise:
        return sources.pixels(x)
    (top, _), (left, _) = geometry.padding
    rows = Axis(geometry.p, geometry.stride[0], -top, geometry.r, geometry.dilation[0])
    columns = Axis(geometry.q, geometry.stride[1], -left, geometry.s, geometry.dilation[1])
    return sources.windows(x, rows, columns)
