"""Float64 references in plain NumPy, which stay cheap at full size.

A linear result is checked through a few random combinations of its channels, to which every
element contributes. The fused backward's channels are independent, so a sample of them is checked.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import FusedGradients, SavedBatchNorm

_PROBES = 8
_ELEMENTS_AT_A_TIME = 1 << 20


def wide(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float64, copy=False)


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    if actual.shape != expected.shape:
        raise ValueError(f"the result must have the shape {expected.shape}, got {actual.shape}")
    return float(np.linalg.norm(wide(actual) - expected) / np.linalg.norm(expected))


def probes(rng: np.random.Generator, channels: int) -> np.ndarray:
    return rng.choice([-1.0, 1.0], (channels, _PROBES))


def project(array: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """``array @ matrix``, widening only a few rows at a time."""
    rows = array.reshape(-1, array.shape[-1])
    pieces = np.array_split(rows, 1 + rows.size // _ELEMENTS_AT_A_TIME)
    return np.concatenate([wide(piece) @ matrix for piece in pieces]).reshape(*array.shape[:-1], -1)


def conv(geometry: ConvGeometry, x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """conv2d. Like ``dgrad`` and ``wgrad``, it takes its channel counts from the arrays."""
    y = np.zeros((*geometry.output_shape[:3], len(weight)))
    for image, result in zip(x, y, strict=True):
        padded = _padded(geometry, wide(image[None]))
        for r, s, window in _windows(geometry):
            result += padded[window][0] @ wide(weight[:, :, r, s]).T
    return y


def dgrad(geometry: ConvGeometry, dy: np.ndarray, weight: np.ndarray) -> np.ndarray:
    taps = project(dy, wide(weight).transpose(0, 2, 3, 1).reshape(len(weight), -1))
    taps = taps.reshape(*dy.shape[:3], geometry.r, geometry.s, -1)
    dx = np.zeros((*_padded_size(geometry), weight.shape[1]))
    for r, s, window in _windows(geometry):
        dx[window] += taps[..., r, s, :]
    (top, _), (left, _) = geometry.padding
    return dx[:, top : top + geometry.h, left : left + geometry.w]


def wgrad(geometry: ConvGeometry, x: np.ndarray, dy: np.ndarray) -> np.ndarray:
    channels, filters = x.shape[-1], dy.shape[-1]
    dw = np.zeros((filters, geometry.r * geometry.s * channels))
    for image, gradient in zip(x, dy, strict=True):
        padded = _padded(geometry, wide(image[None]))
        patches = np.concatenate([padded[window] for *_, window in _windows(geometry)], axis=-1)
        dw += wide(gradient).reshape(-1, filters).T @ patches.reshape(-1, dw.shape[1])
    return dw.reshape(filters, geometry.r, geometry.s, channels).transpose(0, 3, 1, 2)


def before_relu(norms: Sequence[SavedBatchNorm], residual: Any) -> Any:
    """The ReLU's input: the batch norms plus the residual, on NumPy or CuPy arrays."""
    z = sum((bn.input - bn.mean) * (bn.inv_std * bn.gamma) + bn.beta for bn in norms)
    return z if residual is None else z + residual


def fused_backward(
    geometry: ConvGeometry,
    dy: np.ndarray,
    weight: np.ndarray,
    norms: Sequence[SavedBatchNorm],
    residual: np.ndarray | None,
    grad_add: np.ndarray | None,
) -> FusedGradients:
    norms = [SavedBatchNorm(*map(wide, bn)) for bn in norms]
    z = before_relu(norms, None if residual is None else wide(residual))
    masked = (dgrad(geometry, dy, weight) + (0 if grad_add is None else wide(grad_add))) * (z > 0)
    pixels = geometry.n * geometry.h * geometry.w
    by_norm = []
    for bn in norms:
        normalised = (bn.input - bn.mean) * bn.inv_std
        dgamma, dbeta = (masked * normalised).sum((0, 1, 2)), masked.sum((0, 1, 2))
        dx = bn.gamma * bn.inv_std * (masked - (dbeta + normalised * dgamma) / pixels)
        by_norm.append((dx, dgamma, dbeta))
    dw = wgrad(geometry, np.maximum(z, 0), dy)
    return gather(dw, None if residual is None else masked, by_norm)


def gather(dw: Any, grad_residual: Any, by_norm: Sequence[Sequence[Any]]) -> FusedGradients:
    """Build ``FusedGradients``. ``by_norm`` holds dx, dgamma and dbeta for each batch norm."""
    first, *second = by_norm
    fields = [dw, *first, grad_residual, *(second[0] if second else ())]
    return FusedGradients(*fields)


def _padded(geometry: ConvGeometry, x: np.ndarray) -> np.ndarray:
    return np.pad(x, ((0, 0), *geometry.padding, (0, 0)))


def _padded_size(geometry: ConvGeometry) -> tuple[int, int, int]:
    rows, columns = map(sum, geometry.padding)
    return geometry.n, geometry.h + rows, geometry.w + columns


def _windows(geometry: ConvGeometry) -> Iterator[tuple[int, int, tuple[slice, ...]]]:
    """For each filter tap, the pixels of the padded input that it meets."""

    def along(axis: int, tap: int, outputs: int) -> slice:
        start, step = tap * geometry.dilation[axis], geometry.stride[axis]
        return slice(start, start + outputs * step, step)

    for r, s in np.ndindex(geometry.r, geometry.s):
        yield r, s, (slice(None), along(0, r, geometry.p), along(1, s, geometry.q))
