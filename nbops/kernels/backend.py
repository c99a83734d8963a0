"""What a device's kernels offer to the public functions, which validate first.

A backend may assume that shapes and dtypes agree, that every array is on its device, that no
dimension is zero, and that per-channel vectors have the accumulator's dtype (float32 for int8).
It may assume nothing about strides or alignment, and writes to no argument but ``out``.
Weight gradients have the shape ``[K, C, R, S]`` and channels-last storage.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Protocol, cast

import numpy as np

from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import (
    Affine,
    BatchNormSettings,
    ConvBatchNorm,
    FusedGradients,
    PendingGradient,
    SavedBatchNorm,
    Subsampled,
)
from nbops.runtime.devices import CPU, Array, Device


@dataclass(frozen=True)
class GemmProblem:
    """``activation(a @ b * scale_a[:, None] * scale_b + bias)``, rounded once to ``out_dtype``."""

    batch: tuple[int, ...]  # after broadcasting
    m: int
    n: int
    k: int
    dtype: np.dtype
    out_dtype: np.dtype
    activation: str | Callable[[Any], Any] | None = None  # "relu", "gelu" or a scalar function
    tf32: bool = False

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Kept, as backends look up their plan by the problem on every call."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))


class Backend(Protocol):
    def gemm(
        self,
        problem: GemmProblem,
        a: Array,
        b: Array,
        bias: Array | None,
        scale_a: Array | None,
        scale_b: Array | None,
        out: Array | None,
        config: Any | None,
    ) -> Array:
        """``a`` and ``b`` broadcast to the batch. ``out`` overlaps no input, nor itself."""

    def conv2d(self, geometry: ConvGeometry, x: Array, weight: Array, search: bool) -> Array: ...

    def conv2d_dgrad(
        self,
        geometry: ConvGeometry,
        grad_output: Array | PendingGradient,
        weight: Array,
        search: bool,
    ) -> Array: ...

    def conv2d_wgrad(
        self, geometry: ConvGeometry, x: Array, grad_output: Array | PendingGradient, search: bool
    ) -> Array: ...

    def fused_backward(
        self,
        geometry: ConvGeometry,
        grad_output: Array | PendingGradient,
        weight: Array,
        bn: SavedBatchNorm,
        residual: Array | None,
        bn2: SavedBatchNorm | None,
        grad_add: Array | Subsampled | None,
        conv_input: Array | None,
        defer: bool,
        search: bool,
    ) -> FusedGradients:
        """With ``defer``, ``.input`` and ``.input2`` come back as ``PendingGradient``."""

    def conv_bn(
        self,
        geometry: ConvGeometry,
        x: Array,
        weight: Array,
        prologue: Affine | None,
        norm: BatchNormSettings,
        search: bool,
    ) -> ConvBatchNorm:
        """Convolve ``relu(prologue(x))``, or ``x``; the statistics are of the rounded output."""

    def scale_bias_add_relu(
        self, x1: Array, affine1: Affine, x2: Array | None, affine2: Affine | None
    ) -> Array:
        """``relu(affine1(x1) + affine2(x2))``, less whatever is None. Channels come last."""


@functools.cache
def backend_for(device: Device) -> Backend:
    if device is CPU:
        from nbops.kernels.cpu.backend import CpuBackend

        return CpuBackend()
    from nbops.kernels.cuda.backend import GpuBackend

    return GpuBackend(cast(Any, device))
