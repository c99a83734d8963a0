"""Describing a 3x3 convolution of stride 1 and its gradients, for Winograd's F(4x4, 3x3).

A 4x4 tile of outputs costs 36 multiplications for each pair of channels, in place of 144.

The transforms mix the pixels of a tile, so one NaN, infinity or overflow spoils results whose
windows do not hold it. The kernel says when that has happened.
"""

import numpy as np

from nbops.dtypes import accumulator
from nbops.kernels.cpu.descriptors import (
    PLANES,
    WINOGRAD_TILE,
    InputMatrix,
    Matmul,
    OutputMatrix,
    SizedMatmul,
    Transform,
    Transforms,
    WindowAxis,
)
from nbops.kernels.cpu.host import matrices
from nbops.kernels.cpu.operands import ConvOperand, leading_array
from nbops.kernels.geometry import ConvGeometry
from nbops.runtime.cpu import host_memory, threads

_TAPS = 3
_FILTERS_PER_COPY = 32


def forward(
    geometry: ConvGeometry, x: ConvOperand, filters: np.ndarray, y: OutputMatrix
) -> list[SizedMatmul]:
    """Describe the forward pass. ``filters`` is a dense ``[K, R, S, C]`` array."""
    (top, _), (left, _) = geometry.padding
    return _correlate(x, top, left, _transposed(filters), y)


def dgrad(
    geometry: ConvGeometry, grad_output: ConvOperand, filters: np.ndarray, dx: OutputMatrix
) -> list[SizedMatmul]:
    (top, _), (left, _) = geometry.padding
    reach = _TAPS - 1
    return _correlate(grad_output, reach - top, reach - left, filters, dx, flip=True)


def wgrad(
    geometry: ConvGeometry, x: ConvOperand, grad_output: ConvOperand, dw: np.ndarray
) -> Matmul:
    """Describe the weight's gradient, written to a dense ``[K, R, S, C]`` array."""
    (top, _), (left, _) = geometry.padding
    a = _patches(grad_output, geometry.p, geometry.q, 0, 0, WINOGRAD_TILE)._replace(transposed=True)
    b = _patches(x, geometry.p, geometry.q, top, left, PLANES)
    kinds = Transform.OF_OUTPUTS, Transform.OF_INPUTS, Transform.TO_TAPS
    transforms = Transforms(*kinds, _TAPS, np.zeros(1, accumulator(dw.dtype)))
    return Matmul(a, b, matrices.image_output(dw), transforms)


def wgrad_sizes(geometry: ConvGeometry) -> tuple[int, int, int]:
    return geometry.k, geometry.c, geometry.n * _tiles(geometry.p) * _tiles(geometry.q)


def _correlate(
    x: ConvOperand, top: int, left: int, filters: np.ndarray, y: OutputMatrix, flip: bool = False
) -> list[SizedMatmul]:
    """``filters`` is ``[input channels, R, S, output channels]``."""
    depth, _, _, channels = filters.shape
    a = _patches(x, y.height, y.width, top, left, PLANES)
    b = _patches(filters, 1, 1, 0, 0, _TAPS)
    of_filters = Transform.OF_FLIPPED_TAPS if flip else Transform.OF_TAPS
    kinds = Transform.OF_INPUTS, of_filters, Transform.TO_OUTPUTS
    transforms = Transforms(*kinds, WINOGRAD_TILE, np.zeros(1, accumulator(filters.dtype)))
    tiles = len(leading_array(x)) * _tiles(y.height) * _tiles(y.width)
    return [SizedMatmul(Matmul(a, b, y, transforms), tiles, channels, depth)]


def _tiles(size: int) -> int:
    return -(-size // WINOGRAD_TILE)


def _patches(
    operand: ConvOperand, height: int, width: int, top: int, left: int, size: int
) -> InputMatrix:
    """A ``size`` x ``size`` patch for each tile of a ``height`` x ``width`` output."""
    y, x = (
        WindowAxis(_tiles(height), WINOGRAD_TILE, -top, size, 1),
        WindowAxis(_tiles(width), WINOGRAD_TILE, -left, size, 1),
    )
    return matrices.windows(operand, y, x, join_taps=False)


def _transposed(filters: np.ndarray) -> np.ndarray:
    """Transpose filters to ``[C, R, S, K]``, in strips that stay in the cache."""
    result = host_memory.empty((filters.shape[3], _TAPS, _TAPS, len(filters)), filters.dtype)

    def copy(first: int) -> None:
        strip = slice(first, first + _FILTERS_PER_COPY)
        result[..., strip] = filters[strip].transpose(3, 1, 2, 0)

    threads.run(copy, range(0, len(filters), _FILTERS_PER_COPY))
    return result
