"""The ``cpu`` backend: it picks NumPy or the native kernels, and puts the fused ops together.

Every method that multiplies also takes a ``config``, for a search to time.
"""

import contextlib
import dataclasses
import importlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbops.kernels.backend import GemmProblem
from nbops.kernels.cpu import blas_conv, blas_gemm, tiled_gemm
from nbops.kernels.cpu import config as configs
from nbops.kernels.cpu.config import ConvProblem, CpuConfig, Problem
from nbops.kernels.cpu.native_conv import NativeConv
from nbops.kernels.cpu.operands import ChannelMoments, ConvOperand, FusedRelu, quietly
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
from nbops.kernels.search import policy
from nbops.runtime.cpu import threads
from nbops.runtime.devices import Array
from nbops.runtime.profiling import record_launch

_SERIAL_BLAS_FLOPS = 1 << 17  # BLAS starts no threads for so little


class CpuBackend:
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
        shares_b = problem.batch and b.ndim == 2 and scale_a is None
        if shares_b and out is None and a.flags.c_contiguous:  # one tall product is quicker
            a = a.reshape(-1, problem.k)
            tall = dataclasses.replace(problem, batch=(), m=len(a))
            result = self.gemm(tall, a, b, bias, None, scale_b, None, config)
            return result.reshape(*problem.batch, problem.m, problem.n)
        if config is None and (epoch := policy.epoch()):
            config = _search().for_gemm(problem, a, b, epoch)
        config = _choose(problem, config)
        record_launch("gemm", "cpu")
        if config.algorithm == "tiled":
            return tiled_gemm.gemm(config, problem, a, b, bias, scale_a, scale_b, out)
        with _blas_threads(configs.flops(problem), math.prod(problem.batch)):
            return blas_gemm.gemm(problem, a, b, bias, scale_a, scale_b, out)

    def conv2d(
        self,
        geometry: ConvGeometry,
        x: Array,
        weight: Array,
        search: bool,
        config: CpuConfig | None = None,
    ) -> Array:
        with _engine("conv2d", geometry, weight.dtype, config, search) as engine:
            return engine.forward(geometry, x, weight)

    def conv2d_dgrad(
        self,
        geometry: ConvGeometry,
        grad_output: ConvOperand,
        weight: Array,
        search: bool,
        config: CpuConfig | None = None,
    ) -> Array:
        with _engine("conv2d_dgrad", geometry, weight.dtype, config, search) as engine:
            return engine.dgrad(geometry, grad_output, weight).astype(weight.dtype, copy=False)

    def conv2d_wgrad(
        self,
        geometry: ConvGeometry,
        x: Array,
        grad_output: ConvOperand,
        search: bool,
        config: CpuConfig | None = None,
    ) -> Array:
        with _engine("conv2d_wgrad", geometry, x.dtype, config, search) as engine:
            return _as_weight(engine.wgrad(geometry, x, grad_output), x.dtype)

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
        config: CpuConfig | None = None,
    ) -> FusedGradients:
        def through(norm: SavedBatchNorm, centred: np.ndarray, last: bool) -> tuple[Array, ...]:
            dgamma, dbeta, coefficients = _norm_gradients(norm, sums[0], centred)
            dx = PendingGradient(masked, norm.input, coefficients)
            return dx if defer else engine.evaluate(dx, masked if last else None), dgamma, dbeta

        dtype = weight.dtype
        if isinstance(grad_add, Subsampled):
            values, rows, columns = grad_add
            grad_add = np.zeros(geometry.input_shape, dtype)
            grad_add[:, ::rows, ::columns] = values
        with _engine("fused_dconv_drelu_dbn", geometry, dtype, config, search) as engine:
            second = (residual, None) if bn2 is None else (bn2.input, _affine(bn2))
            activation = FusedRelu(bn.input, _affine(bn), *second)
            x = activation if conv_input is None else conv_input
            dw = _as_weight(engine.wgrad(geometry, x, grad_output), dtype)
            masked, sums = engine.masked_dgrad(geometry, grad_output, weight, activation, grad_add)
            masked = masked.astype(dtype, copy=False)
            of_bn2 = (None, None, None) if bn2 is None else through(bn2, sums[2], last=False)
            dx, dgamma, dbeta = through(bn, sums[1], last=residual is None)
        return FusedGradients(dw, dx, dgamma, dbeta, None if residual is None else masked, *of_bn2)

    def conv_bn(
        self,
        geometry: ConvGeometry,
        x: Array,
        weight: Array,
        prologue: Affine | None,
        norm: BatchNormSettings,
        search: bool,
        config: CpuConfig | None = None,
    ) -> ConvBatchNorm:
        operand = x if prologue is None else FusedRelu(x, prologue)
        with _engine("fused_scale_bias_relu_conv_bn", geometry, x.dtype, config, search) as engine:
            output, moments = engine.forward_with_moments(geometry, operand, weight)
            return ConvBatchNorm(output, *_statistics(moments, norm))

    @quietly
    def scale_bias_add_relu(
        self, x1: Array, affine1: Affine, x2: Array | None, affine2: Affine | None
    ) -> Array:
        record_launch("fused_scale_bias_add_relu", "cpu")
        activation = FusedRelu(x1, affine1, x2, affine2)
        if x1.size < configs.SMALL_ELEMENTS or x1.dtype not in configs.NATIVE_DTYPES:
            return blas_conv.evaluate(activation, None)
        return NativeConv.evaluate(activation, None)


def _search() -> Any:
    """Loaded on first use, as most processes never turn the search on."""
    return importlib.import_module("nbops.kernels.search.cpu_choice")


def _choose(problem: Problem, config: object) -> CpuConfig:
    return configs.default(problem) if config is None else configs.checked(config, problem)


def _blas_threads(flops: int, calls: int = 1) -> contextlib.AbstractContextManager[None]:
    if flops < _SERIAL_BLAS_FLOPS:
        return contextlib.nullcontext()
    return threads.blas_limit(brief=calls * flops < configs.SMALL_FLOPS)


@contextlib.contextmanager
def _engine(
    name: str, geometry: ConvGeometry, dtype: np.dtype, config: CpuConfig | None, search: bool
) -> Iterator[Any]:
    """``blas_conv`` or a ``NativeConv``, which have the same functions."""
    problem = ConvProblem(geometry, dtype)
    if config is None and (epoch := policy.epoch(search)):
        config = _search().for_conv(name, problem, search, epoch)
    config = _choose(problem, config)
    record_launch(name, "cpu")
    with np.errstate(all="ignore"):
        if config.algorithm == "blas":
            with _blas_threads(geometry.flops):
                yield blas_conv
        else:
            yield NativeConv(config)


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


def _statistics(moments: ChannelMoments, norm: BatchNormSettings) -> list[np.ndarray]:
    """The fields of ``ConvBatchNorm`` after its output."""
    dtype = norm.gamma.dtype
    var = moments.squared_deviations / moments.size
    unbiased = moments.squared_deviations / (moments.size - 1)
    inv_std = (1 / np.sqrt(var + norm.eps)).astype(dtype)
    running_mean = (1 - norm.momentum) * norm.running_mean + norm.momentum * moments.mean
    running_var = (1 - norm.momentum) * norm.running_var + norm.momentum * unbiased
    vectors = moments.mean, var, inv_std, norm.gamma * inv_std, running_mean, running_var
    return [vector.astype(dtype) for vector in vectors]
