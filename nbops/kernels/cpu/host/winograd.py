"""Describing a 3x3 convolution of stride 1 and its gradients, for Winograd's F(4x4, 3x3).

A 4x4 tile of outputs costs 36 multiplications for each pair of channels, in place of 144. With
``evaluate(n)`` evaluating a polynomial of n coefficients at six points, in one dimension

    y = evaluate(4).T @ ((evaluate(3) @ w) * (inverse(evaluate(6)).T @ x))

and the weight gradient is the same with the parts of y and w exchanged.

The transforms mix all of a tile, so one NaN, infinity or overflow spoils all of its results. The
kernel says when that has happened.
"""

import functools

import numpy as np

from nbops.dtypes import accumulator
from nbops.kernels.cpu.descriptors import (
    PLANES,
    InputMatrix,
    Matmul,
    OutputMatrix,
    SizedMatmul,
    Transforms,
    WindowAxis,
)
from nbops.kernels.cpu.host import matrices
from nbops.kernels.cpu.operands import ConvOperand, leading_array
from nbops.kernels.geometry import ConvGeometry
from nbops.runtime.cpu import host_memory, threads

_TILE, _TAPS = 4, 3
# With infinity as the sixth. These lose fewer digits than the customary 1 and 2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)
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
    a = _patches(grad_output, geometry.p, geometry.q, 0, 0, _TILE)._replace(transposed=True)
    b = _patches(x, geometry.p, geometry.q, top, left, PLANES)
    of_inputs, of_filters, of_outputs = _matrices(accumulator(dw.dtype))
    spoilt = np.zeros(1, of_inputs.dtype)
    transforms = Transforms(of_outputs, of_inputs, of_filters.T.copy(), _TAPS, spoilt)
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
    of_inputs, of_filters, of_outputs = _matrices(accumulator(filters.dtype))
    if flip:
        of_filters = np.roll(of_filters[:, ::-1], _TAPS, axis=1)
    spoilt = np.zeros(1, of_inputs.dtype)
    transforms = Transforms(of_inputs, of_filters, of_outputs.T.copy(), _TILE, spoilt)
    tiles = len(leading_array(x)) * _tiles(y.height) * _tiles(y.width)
    return [SizedMatmul(Matmul(a, b, y, transforms), tiles, channels, depth)]


def _tiles(size: int) -> int:
    return -(-size // _TILE)


def _patches(
    operand: ConvOperand, height: int, width: int, top: int, left: int, size: int
) -> InputMatrix:
    """A ``size`` x ``size`` patch for each tile of a ``height`` x ``width`` output."""
    y, x = (
        WindowAxis(_tiles(height), _TILE, -top, size, 1),
        WindowAxis(_tiles(width), _TILE, -left, size, 1),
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


@functools.cache
def _matrices(dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """The transforms of six inputs, three taps and four outputs, padded with zeros."""

    def evaluate(coefficients: int) -> np.ndarray:
        matrix = np.zeros((PLANES, PLANES))
        matrix[:-1, :coefficients] = np.vander(_POINTS, coefficients, increasing=True)
        matrix[-1, coefficients - 1] = 1
        return matrix

    # The rows of the inverse, as Lagrange polynomials. Their divisors go to the filters, which
    # leaves these entries exact.
    roots = [np.delete(_POINTS, i) for i in range(len(_POINTS))]
    divisors = [np.prod(point - others) for point, others in zip(_POINTS, roots, strict=True)]
    of_inputs = np.zeros((PLANES, PLANES))
    for row, zeros in zip(of_inputs, [*roots, np.array(_POINTS)], strict=True):
        row[: len(zeros) + 1] = np.poly(zeros)[::-1]
    of_filters = evaluate(_TAPS) / np.array([*divisors, 1])[:, None]
    return tuple(matrix.astype(dtype) for matrix in (of_inputs, of_filters, evaluate(_TILE)))
