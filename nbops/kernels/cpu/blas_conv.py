"""Convolutions through NumPy's BLAS, by im2col on a bounded block of pixels at a time."""

from collections.abc import Iterator

import numpy as np

from nbops.dtypes import FLOAT64, accumulator
from nbops.kernels.cpu.blocking import blocks
from nbops.kernels.cpu.operands import (
    ChannelMoments,
    ConvOperand,
    FusedRelu,
    MaskedGradient,
    leading_array,
)
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import Affine, PendingGradient

Index = tuple[slice, ...]


def forward(geometry: ConvGeometry, x: ConvOperand, weight: np.ndarray) -> np.ndarray:
    filters = _as_matrices(geometry, weight).mT
    y = np.empty(geometry.output_shape, weight.dtype)
    for block in _output_blocks(geometry):
        y[block] = (_unfold(geometry, x, block) @ filters).swapaxes(0, 1).reshape(y[block].shape)
    return y


def forward_with_moments(
    geometry: ConvGeometry, x: ConvOperand, weight: np.ndarray
) -> tuple[np.ndarray, ChannelMoments]:
    y = forward(geometry, x, weight)
    parts = [_moments(y[block]) for block in _pixel_blocks(y)]
    return y, ChannelMoments.merged(*map(np.array, zip(*parts, strict=True)))


def dgrad(geometry: ConvGeometry, grad_output: ConvOperand, weight: np.ndarray) -> np.ndarray:
    """Compute the input's gradient, in the accumulator's dtype."""
    filters = _as_matrices(geometry, weight)
    dx = np.zeros(geometry.input_shape, filters.dtype)
    for block in _output_blocks(geometry):
        dy = _load(grad_output, block)
        products = _by_group(geometry, dy.reshape(-1, 1, geometry.k)) @ filters
        windows = np.moveaxis(products.reshape(geometry.groups, -1, geometry.group_c), 0, 1)
        windows = windows.reshape(*dy.shape[:3], geometry.r, geometry.s, geometry.c)
        for r, s, outputs, inputs in _taps(geometry, block):
            dx[(block[0], *inputs)] += windows[:, outputs[0], outputs[1], r, s]
    return dx


def masked_dgrad(
    geometry: ConvGeometry,
    grad_output: ConvOperand,
    weight: np.ndarray,
    activation: FusedRelu,
    grad_add: np.ndarray | None,
) -> MaskedGradient:
    gradient = dgrad(geometry, grad_output, weight)
    sums = np.zeros((3, geometry.c), FLOAT64)
    norms = activation[:2], activation[2:4]
    for block in _pixel_blocks(gradient):
        part = gradient[block]
        if grad_add is not None:
            part += _load(grad_add, block)
        z, ceiling = _before_relu(activation, block), activation.ceiling
        np.copyto(part, 0, where=(z <= 0) | (z >= ceiling) if ceiling else z <= 0)
        sums[0] += part.sum((0, 1, 2), FLOAT64)
        for total, (x, affine) in zip(sums[1:], norms, strict=True):
            if x is not None and affine is not None:
                total += (part * (_load(x, block) - affine.mean)).sum((0, 1, 2), FLOAT64)
    return MaskedGradient(gradient, sums)


def wgrad(geometry: ConvGeometry, x: ConvOperand, grad_output: ConvOperand) -> np.ndarray:
    """Compute the weight's gradient channels-last, in the accumulator's dtype."""
    dtype = accumulator(leading_array(x).dtype)
    dw = np.zeros((geometry.k, geometry.r, geometry.s, geometry.group_c), dtype)
    for block in _output_blocks(geometry):
        dy = _by_group(geometry, _load(grad_output, block).reshape(-1, 1, geometry.k))
        dw += (dy.mT @ _unfold(geometry, x, block)).reshape(dw.shape)
    return dw


def evaluate(operand: FusedRelu | PendingGradient, out: np.ndarray | None) -> np.ndarray:
    """Compute a fused operand into ``out``, which may be one of its own arrays."""
    like = leading_array(operand)
    out = np.empty(like.shape, like.dtype) if out is None else out
    for block in _pixel_blocks(out):
        out[block] = _load(operand, block)
    return out


def _pixel_blocks(array: np.ndarray) -> Iterator[Index]:
    return blocks(array.shape[:-1], 4 * array.shape[-1])  # a few temporaries to each element


def _output_blocks(geometry: ConvGeometry) -> Iterator[Index]:
    window = geometry.r * geometry.s * geometry.c
    skipped = geometry.stride[0] * geometry.stride[1] * geometry.c
    return blocks(geometry.output_shape[:3], max(window, skipped, geometry.k))


def _as_matrices(geometry: ConvGeometry, weight: np.ndarray) -> np.ndarray:
    """A matrix for each group, with a row for each filter."""
    channels_last = np.ascontiguousarray(weight.transpose(0, 2, 3, 1), accumulator(weight.dtype))
    return channels_last.reshape(geometry.groups, geometry.group_k, -1)


def _by_group(geometry: ConvGeometry, windows: np.ndarray) -> np.ndarray:
    """From ``[pixels, taps, channels]`` to a matrix for each group, with a row for each pixel."""
    split = windows.reshape(*windows.shape[:2], geometry.groups, -1)
    return np.moveaxis(split, 2, 0).reshape(geometry.groups, len(windows), -1)


def _load(operand: ConvOperand, block: Index) -> np.ndarray:
    """A block of pixels in the accumulator's dtype. It may be a view, so leave it unchanged."""
    dtype = leading_array(operand).dtype
    if isinstance(operand, np.ndarray):
        values = operand[block]
    elif isinstance(operand, FusedRelu):
        z = _before_relu(operand, block)
        values = z.clip(0, operand.ceiling or None).astype(dtype, copy=False)
    else:
        scale, average, mean, slope = operand.coefficients
        drift = (_load(operand.input, block) - mean) * slope
        values = scale * ((_load(operand.masked, block) - average) - drift)
    return values.astype(accumulator(dtype), copy=False)


def _before_relu(activation: FusedRelu, block: Index) -> np.ndarray:
    z = _normalise(_load(activation.x1, block), activation.affine1)
    if activation.x2 is not None:
        z += _normalise(_load(activation.x2, block), activation.affine2)
    return z


def _normalise(x: np.ndarray, affine: Affine | None) -> np.ndarray:
    return x if affine is None else (x - affine.mean) * affine.scale + affine.bias


def _moments(y: np.ndarray) -> ChannelMoments:
    rows = y.reshape(-1, y.shape[-1]).astype(FLOAT64)
    first = rows[0].copy()
    rows -= first  # makes the mean of a constant channel exact
    offset = rows.mean(0)
    rows -= offset
    return ChannelMoments(len(rows), first + offset, np.einsum("ij,ij->j", rows, rows))


def _unfold(geometry: ConvGeometry, x: ConvOperand, block: Index) -> np.ndarray:
    """For each group, a row for each output pixel of the block, holding its window."""
    if geometry.is_pointwise:
        return _by_group(geometry, _load(x, block).reshape(-1, 1, geometry.c))
    pixels = [part.stop - part.start for part in block]
    dtype = accumulator(leading_array(x).dtype)
    windows = np.zeros((*pixels, geometry.r, geometry.s, geometry.c), dtype)
    for r, s, outputs, inputs in _taps(geometry, block):
        windows[:, outputs[0], outputs[1], r, s] = _load(x, (block[0], *inputs))
    return _by_group(geometry, windows.reshape(-1, geometry.r * geometry.s, geometry.c))


def _taps(geometry: ConvGeometry, block: Index) -> Iterator[tuple[int, int, Index, Index]]:
    """For each tap, the block's outputs for which it lies in the image, and their inputs."""
    columns = list(_axis_taps(geometry, 1, geometry.w, geometry.s, block[2]))
    for r, output_rows, input_rows in _axis_taps(geometry, 0, geometry.h, geometry.r, block[1]):
        for s, output_columns, input_columns in columns:
            yield r, s, (output_rows, output_columns), (input_rows, input_columns)


def _axis_taps(
    geometry: ConvGeometry, axis: int, size: int, taps: int, outputs: slice
) -> Iterator[tuple[int, slice, slice]]:
    stride = geometry.stride[axis]
    for tap in range(taps):
        shift = tap * geometry.dilation[axis] - geometry.padding[axis][0]
        first = max(outputs.start, -(shift // stride))
        last = min(outputs.stop - 1, (size - 1 - shift) // stride)
        if first <= last:
            inputs = slice(first * stride + shift, last * stride + shift + 1, stride)
            yield tap, slice(first - outputs.start, last + 1 - outputs.start), inputs
