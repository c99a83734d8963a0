"""The operations on ``cpu``: each asks for a config, and runs NumPy or the native kernels."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbops.dtypes import vector_dtype
from nbops.kernels.cpu import blas_conv, blas_gemm, tiled_gemm
from nbops.kernels.cpu import config as configs
from nbops.kernels.cpu.activations import finish
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.native_conv import DirectConv, NativeConv
from nbops.kernels.cpu.operands import (
    ChannelMoments,
    ConvOperand,
    FusedRelu,
    norm_gradients,
    quietly,
)
from nbops.kernels.problems import CEILINGS, ConvProblem, ElementwiseProblem, GemmProblem
from nbops.kernels.records import Affine, ConvBatchNorm, FusedGradients, SavedBatchNorm
from nbops.runtime.cpu import threads
from nbops.runtime.devices import Array

Choose = Callable[[Any], CpuConfig]  # for a problem

_SERIAL_BLAS_FLOPS = 1 << 17  # BLAS starts no threads for so little


def gemm(
    problem: GemmProblem,
    choose: Choose,
    a: Array,
    b: Array,
    bias: Array | None,
    scale_a: Array | None,
    scale_b: Array | None,
    operands: tuple[Array, ...] | None,
    out: Array | None,
) -> Array:
    if problem.epilogue is not None:
        wide = vector_dtype(problem.dtype)
        plain = dataclasses.replace(problem, epilogue=None, out_dtype=wide)
        sums = gemm(plain, choose, a, b, bias, scale_a, scale_b, None, None)
        if out is None:
            out = sums if wide == problem.out_dtype else np.empty(sums.shape, problem.out_dtype)
        return quietly(finish)(sums, problem.epilogue, operands or (), out)
    shares_b = problem.batch and b.ndim == 2 and scale_a is None
    if shares_b and out is None and a.flags.c_contiguous:  # one tall product is quicker
        a = a.reshape(-1, problem.k)
        tall = dataclasses.replace(problem, batch=(), m=len(a))
        result = gemm(tall, choose, a, b, bias, None, scale_b, None, None)
        return result.reshape(*problem.batch, problem.m, problem.n)
    config, flops = choose(problem), configs.flops(problem)
    if config.algorithm == "tiled":
        return tiled_gemm.gemm(config, problem, a, b, bias, scale_a, scale_b, out)
    if flops < _SERIAL_BLAS_FLOPS:
        return blas_gemm.gemm(problem, a, b, bias, scale_a, scale_b, out)
    with _blas_threads(flops, math.prod(problem.batch)):
        return blas_gemm.gemm(problem, a, b, bias, scale_a, scale_b, out)


def conv2d(problem: ConvProblem, choose: Choose, x: Array, weight: Array) -> Array:
    with _engine(problem, choose) as engine:
        return engine.forward(problem.geometry, x, weight)


def conv2d_dgrad(
    problem: ConvProblem, choose: Choose, grad_output: ConvOperand, weight: Array
) -> Array:
    with _engine(problem, choose) as engine:
        return engine.dgrad(problem.geometry, grad_output, weight).astype(problem.dtype, copy=False)


def conv2d_wgrad(problem: ConvProblem, choose: Choose, x: Array, grad_output: ConvOperand) -> Array:
    with _engine(problem, choose) as engine:
        return _as_weight(engine.wgrad(problem.geometry, x, grad_output), problem.dtype)


def fused_backward(
    problem: ConvProblem,
    choose: Choose,
    grad_output: ConvOperand,
    weight: Array,
    bn: SavedBatchNorm,
    residual: Array | None,
    bn2: SavedBatchNorm | None,
    grad_add: Array | None,
    conv_input: Array | None,
    mask: None = None,  # only GPUs store one
) -> FusedGradients:
    def through(norm: SavedBatchNorm, centred: np.ndarray, last: bool) -> tuple[Array, ...]:
        scale = norm.gamma * norm.inv_std
        dx, dgamma, dbeta = norm_gradients(masked, *norm[:3], scale, (sums[0], centred))
        return dx if problem.defer else engine.evaluate(dx, masked if last else None), dgamma, dbeta

    geometry, dtype, (rows, columns) = problem.geometry, problem.dtype, problem.grad_add_stride
    if grad_add is not None and (rows, columns) != (1, 1):
        values, grad_add = grad_add, np.zeros(geometry.input_shape, dtype)
        grad_add[:, ::rows, ::columns] = values
    with _engine(problem, choose) as engine:
        second = (residual, None) if bn2 is None else (bn2.input, _affine(bn2))
        activation = FusedRelu(
            bn.input, _affine(bn), second[0], second[1], CEILINGS[problem.activation]
        )
        x = activation if conv_input is None else conv_input
        dw = _as_weight(engine.wgrad(geometry, x, grad_output), dtype)
        masked, sums = engine.masked_dgrad(geometry, grad_output, weight, activation, grad_add)
        masked = masked.astype(dtype, copy=False)
        of_bn2 = (None, None, None) if bn2 is None else through(bn2, sums[2], last=False)
        dx, dgamma, dbeta = through(bn, sums[1], last=residual is None)
    return FusedGradients(dw, dx, dgamma, dbeta, None if residual is None else masked, *of_bn2)


def conv_bn(
    problem: ConvProblem, choose: Choose, x: Array, weight: Array, x2: Array, **vectors: Array
) -> ConvBatchNorm:
    operand = x if vectors["scale"] is None else _relu_of(problem, x, x2, vectors, "")
    with _engine(problem, choose) as engine:
        output, moments = engine.forward_with_moments(problem.geometry, operand, weight)
        return ConvBatchNorm(output, *_statistics(problem, moments, vectors))


@quietly
def scale_bias_add_relu(
    problem: ElementwiseProblem, choose: Choose, x1: Array, x2: Array | None, **vectors: Array
) -> Array:
    activation = _relu_of(problem, x1, x2, vectors, "1")
    if x1.size < configs.SMALL_ELEMENTS or not configs.is_native(x1.dtype):
        return blas_conv.evaluate(activation, None)
    return NativeConv.evaluate(activation, None)


def _relu_of(
    problem: ConvProblem | ElementwiseProblem,
    x1: Array,
    x2: Array | None,
    vectors: dict[str, Array],
    suffix: str,
) -> FusedRelu:
    first, second = Affine.among(vectors, suffix), Affine.among(vectors, "2")
    return FusedRelu(x1, first, x2, second, CEILINGS[problem.activation])


def _blas_threads(flops: int, calls: int = 1) -> contextlib.AbstractContextManager[None]:
    if flops < _SERIAL_BLAS_FLOPS:
        return contextlib.nullcontext()
    return threads.blas_limit(brief=calls * flops < configs.SMALL_FLOPS)


@contextlib.contextmanager
def _engine(problem: ConvProblem, choose: Choose) -> Iterator[Any]:
    """``blas_conv`` or a ``NativeConv``, which have the same functions."""
    config = choose(problem)
    with np.errstate(all="ignore"):
        if config.algorithm == "blas":
            with _blas_threads(problem.geometry.flops):
                yield blas_conv
        else:
            yield (DirectConv if config.algorithm == "direct" else NativeConv)(config)


def _as_weight(channels_last: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return channels_last.astype(dtype, copy=False).transpose(0, 3, 1, 2)


def _affine(norm: SavedBatchNorm) -> Affine:
    return Affine(norm.mean, norm.gamma * norm.inv_std, norm.beta)


def _statistics(
    problem: ConvProblem, moments: ChannelMoments, given: dict[str, Array]
) -> list[Array]:
    """The fields of ``ConvBatchNorm`` after its output."""
    gamma, momentum = given["gamma"], problem.momentum
    var = moments.squared_deviations / moments.size
    unbiased = moments.squared_deviations / (moments.size - 1)
    inv_std = (1 / np.sqrt(var + problem.eps)).astype(gamma.dtype)
    running_mean = (1 - momentum) * given["running_mean"] + momentum * moments.mean
    running_var = (1 - momentum) * given["running_var"] + momentum * unbiased
    vectors = moments.mean, var, inv_std, gamma * inv_std, running_mean, running_var
    return [vector.astype(gamma.dtype) for vector in vectors]
