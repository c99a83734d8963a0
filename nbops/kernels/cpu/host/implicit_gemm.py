"""Describing a convolution and its gradients as implicit GEMMs, for the tiled kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nbops.kernels.cpu.descriptors import InputMatrix, Matmul, OutputMatrix, SizedMatmul, WindowAxis
from nbops.kernels.cpu.host import matrices
from nbops.kernels.cpu.operands import ConvOperand
from nbops.kernels.geometry import ConvGeometry


def forward(
    geometry: ConvGeometry, x: ConvOperand, filters: np.ndarray, y: OutputMatrix
) -> list[SizedMatmul]:
    """Describe the forward pass. ``filters`` is a dense ``[K, R, S, C]`` array."""
    depth = filters[0].size
    b = matrices.matrix(filters, (depth, geometry.k), (1, depth))
    pixels = geometry.n * geometry.p * geometry.q
    return [SizedMatmul(Matmul(_windows(geometry, x), b, y), pixels, geometry.k, depth)]


def wgrad(
    geometry: ConvGeometry, x: ConvOperand, grad_output: ConvOperand, dw: np.ndarray
) -> Matmul:
    """Describe the weight's gradient, written to a dense ``[K, R, S, C]`` array."""
    a = matrices.pixels(grad_output)._replace(transposed=True)
    return Matmul(a, _windows(geometry, x), matrices.matrix_output(dw, dw[0].size))


def wgrad_sizes(geometry: ConvGeometry) -> tuple[int, int, int]:
    return geometry.k, geometry.r * geometry.s * geometry.c, geometry.n * geometry.p * geometry.q


def dgrad(
    geometry: ConvGeometry, grad_output: ConvOperand, filters: np.ndarray, dx: OutputMatrix
) -> list[SizedMatmul]:
    """Describe the input's gradient: a matmul for each stride phase, so none multiplies zeros."""
    products = []
    for y, x, output in stride_phases(geometry, dx):
        taps = filters[:, y.taps, x.taps].transpose(1, 2, 0, 3)
        depth = math.prod(taps.shape[:3])
        if depth:
            a, b = matrices.windows(grad_output, y.axis, x.axis), matrices.stacked_rows(taps)
        else:  # no window covers these pixels, so nothing is read
            a = b = matrices.pixels(filters)
        pixels = geometry.n * y.axis.pixels * x.axis.pixels
        products.append(SizedMatmul(Matmul(a, b, output), pixels, geometry.c, depth))
    return products


class _Phase(NamedTuple):
    """Along one axis, the input pixels from ``first`` on, a stride apart."""

    first: int
    taps: slice  # of the filter, last first, so that the output pixels they read ascend
    axis: WindowAxis  # those output pixels


def stride_phases(
    geometry: ConvGeometry, dx: OutputMatrix
) -> Iterator[tuple[_Phase, _Phase, OutputMatrix]]:
    """Each phase of the rows and of the columns, and the part of ``dx`` that the two make."""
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
            yield y, x, output


def _phases(geometry: ConvGeometry, axis: int, size: int, taps: int) -> Iterator[_Phase]:
    stride, dilation = geometry.stride[axis], geometry.dilation[axis]
    common = math.gcd(stride, dilation)
    for first in range(min(stride, size)):
        pixels = len(range(first, size, stride))
        padded = first + geometry.padding[axis][0]
        reaching = [tap for tap in range(taps) if (padded - tap * dilation) % stride == 0]
        if not reaching:
            yield _Phase(first, slice(0), WindowAxis(pixels))
            continue
        start = (padded - reaching[-1] * dilation) // stride
        outputs = WindowAxis(pixels, 1, start, len(reaching), dilation // common)
        yield _Phase(first, slice(reaching[-1], None, -stride // common), outputs)


def _windows(geometry: ConvGeometry, x: ConvOperand) -> InputMatrix:
    if geometry.is_pointwise:
        return matrices.pixels(x)
    return matrices.windows(x, *window_axes(geometry))


def window_axes(geometry: ConvGeometry) -> tuple[WindowAxis, WindowAxis]:
    (top, _), (left, _) = geometry.padding
    rows = WindowAxis(geometry.p, geometry.stride[0], -top, geometry.r, geometry.dilation[0])
    columns = WindowAxis(geometry.q, geometry.stride[1], -left, geometry.s, geometry.dilation[1])
    return rows, columns
