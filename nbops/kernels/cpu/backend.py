"""The ``cpu`` backend."""

from typing import Any

import numpy as np

from nbops.kernels.backend import GemmProblem
from nbops.kernels.cpu import blas_conv, blas_gemm
from nbops.kernels.cpu.operands import Activation, Moments, Operand
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import (
    Affine,
    BatchNormSettings,
    ConvBatchNorm,
    FusedGradients,
    PendingGradient,
    SavedBatchNorm,
)
from nbops.runtime.devices import Array
from nbops.runtime.profiling import record_launch

# Overflow and NaN travel in the results, as they do on a GPU, without NumPy's warnings.
_quietly = np.errstate(all="ignore")


class CpuBackend:
    @_quietly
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
        record_launch("gemm", "cpu")
        if out is None:
            out = np.empty((*problem.batch, problem.m, problem.n), problem.out_dtype)
        blas_gemm.gemm(problem, a, b, bias, scale_a, scale_b, out)
        return out

    @_quietly
    def conv2d(self, geometry: ConvGeometry, x: Array, weight: Array, search: bool) -> Array:
        record_launch("conv2d", "cpu")
        return blas_conv.forward(geometry, x, weight)

    @_quietly
    def conv2d_dgrad(
        self, geometry: ConvGeometry, grad_output: Operand, weight: Array, search: bool
    ) -> Array:
        record_launch("conv2d_dgrad", "cpu")
        return blas_conv.dgrad(geometry, grad_output, weight).astype(weight.dtype, copy=False)

    @_quietly
    def conv2d_wgrad(
        self, geometry: ConvGeometry, x: Array, grad_output: Operand, search: bool
    ) -> Array:
        record_launch("conv2d_wgrad", "cpu")
        return _as_weight(blas_conv.wgrad(geometry, x, grad_output), x.dtype)

    @_quietly
    def fused_backward(
        self,
        geometry: ConvGeometry,
        grad_output: Array | PendingGradient,
        weight: Array,
        bn: SavedBatchNorm,
        residual: Array | None,
        bn2: SavedBatchNorm | None,
        grad_add: Array | None,
        conv_input: Array | None,
        defer: bool,
        search: bool,
    ) -> FusedGradients:
        record_launch("fused_dconv_drelu_dbn", "cpu")
        engine = blas_conv
        second = (residual, None) if bn2 is None else (bn2.input, _affine(bn2))
        activation = Activation(bn.input, _affine(bn), *second)
        dw = engine.wgrad(geometry, activation if conv_input is None else conv_input, grad_output)
        masked, sums = engine.masked_dgrad(geometry, grad_output, weight, activation, grad_add)
        masked = masked.astype(weight.dtype, copy=False)

        def through(norm: SavedBatchNorm, centred: np.ndarray, last: bool) -> tuple[Array, ...]:
            dgamma, dbeta, coefficients = _norm_gradients(norm, sums[0], centred)
            dx = PendingGradient(masked, norm.input, coefficients)
            if not defer:
                dx = engine.evaluate(dx, masked if last else np.empty_like(masked))
            return dx, dgamma, dbeta

        of_bn2 = (None, None, None) if bn2 is None else through(bn2, sums[2], last=False)
        dx, dgamma, dbeta = through(bn, sums[1], last=residual is None)
        of_residual = None if residual is None else masked
        return FusedGradients(_as_weight(dw, weight.dtype), dx, dgamma, dbeta, of_residual, *of_bn2)

    @_quietly
    def conv_bn(
        self,
        geometry: ConvGeometry,
        x: Array,
        weight: Array,
        prologue: Affine | None,
        norm: BatchNormSettings,
        search: bool,
    ) -> ConvBatchNorm:
        record_launch("fused_scale_bias_relu_conv_bn", "cpu")
        operand = x if prologue is None else Activation(x, prologue)
        output, moments = blas_conv.forward_with_moments(geometry, operand, weight)
        return ConvBatchNorm(output, *_statistics(moments, norm))

    @_quietly
    def scale_bias_add_relu(
        self, x1: Array, affine1: Affine, x2: Array | None, affine2: Affine | None
    ) -> Array:
        record_launch("fused_scale_bias_add_relu", "cpu")
        activation = Activation(x1, affine1, x2, affine2)
        return blas_conv.evaluate(activation, np.empty(x1.shape, x1.dtype))


def _as_weight(channels_last: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return channels_last.astype(dtype, copy=False).transpose(0, 3, 1, 2)


def _affine(norm: SavedBatchNorm) -> Affine:
    return Affine(norm.mean, norm.gamma * norm.inv_std, norm.beta)


def _norm_gradients(
    norm: SavedBatchNorm, total: np.ndarray, centred: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """dgamma, dbeta and the coefficients of dx, from the sums of g and of g * (x - mean)."""
    dtype = norm.mean.dtype
    count = norm.input.size // len(total)
    dgamma = centred * norm.inv_std
    rows = [norm.gamma * norm.inv_std, total / count, norm.mean, dgamma * norm.inv_std / count]
    return dgamma.astype(dtype), total.astype(dtype), np.array(rows, dtype)


def _statistics(moments: Moments, norm: BatchNormSettings) -> list[np.ndarray]:
    """The fields of ``ConvBatchNorm`` after its output."""
    dtype = norm.gamma.dtype
    var = moments.squared_deviations / moments.size
    unbiased = moments.squared_deviations / (moments.size - 1)
    inv_std = (1 / np.sqrt(var + norm.eps)).astype(dtype)
    running_mean = (1 - norm.momentum) * norm.running_mean + norm.momentum * moments.mean
    running_var = (1 - norm.momentum) * norm.running_var + norm.momentum * unbiased
    vectors = moments.mean, var, inv_std, norm.gamma * inv_std, running_mean, running_var
    return [vector.astype(dtype) for vector in vectors]
