"""The operations on ``cpu``: each asks for a config, and runs NumPy or the native kernels.

An operation is planned once, from a call's arrays. The plan serves any arrays laid out alike.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping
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
Named = Mapping[str, Any]  # arrays among other arguments; an optional one may be absent
Plan = Callable[[Named], Any]  # it keeps no array

_SERIAL_BLAS_FLOPS = 1 << 17  # BLAS starts no threads for so little


def gemm(problem: GemmProblem, choose: Choose, arrays: Named) -> Plan:
    if problem.epilogue is not None:
        return _with_users_epilogue(problem, problem.epilogue, choose, arrays)
    shares_b = problem.batch and arrays["b"].ndim == 2 and arrays["scale_a"] is None
    if shares_b and arrays["out"] is None and arrays["a"].flags.c_contiguous:
        return _as_one_tall_product(problem, choose, arrays)
    config, flops = choose(problem), configs.flops(problem)
    if config.algorithm == "tiled":
        return tiled_gemm.plan(config, problem, arrays)
    multiply = blas_gemm.plan(problem)
    is_brief = math.prod(problem.batch) * flops < configs.SMALL_FLOPS

    def on_allowed_threads(arrays: Named) -> Array:
        with threads.blas_limit(is_brief):
            return multiply(arrays)

    return multiply if flops < _SERIAL_BLAS_FLOPS else on_allowed_threads


def _with_users_epilogue(
    problem: GemmProblem, epilogue: Callable[..., Any], choose: Choose, arrays: Named
) -> Plan:
    wide = vector_dtype(problem.dtype)
    plain = dataclasses.replace(problem, epilogue=None, out_dtype=wide)
    multiply = gemm(plain, choose, {**arrays, "out": None})

    def run(arrays: Named) -> Array:
        sums, out = multiply({**arrays, "out": None}), arrays["out"]
        if out is None:
            out = sums if wide == problem.out_dtype else np.empty(sums.shape, problem.out_dtype)
        return quietly(finish)(sums, epilogue, arrays["operands"] or (), out)

    return run


def _as_one_tall_product(problem: GemmProblem, choose: Choose, arrays: Named) -> Plan:
    def stacked(arrays: Named) -> Named:
        return {**arrays, "a": arrays["a"].reshape(-1, problem.k)}

    tall = dataclasses.replace(problem, batch=(), m=math.prod(problem.batch) * problem.m)
    multiply = gemm(tall, choose, stacked(arrays))
    return lambda arrays: multiply(stacked(arrays)).reshape(*problem.batch, problem.m, problem.n)


def _configured(function: Callable[..., Any]) -> Callable[[Any, Choose, Named], Plan]:
    """For an operation whose whole plan is its config."""

    @functools.wraps(function)
    def plan(problem: ConvProblem, choose: Choose, arrays: Named) -> Plan:
        config, names = choose(problem), tuple(arrays)
        return lambda given: function(problem, config, **{name: given.get(name) for name in names})

    return plan


@_configured
def conv2d(problem: ConvProblem, config: CpuConfig, x: Array, weight: Array) -> Array:
    with _engine(problem, config) as engine:
        return engine.forward(problem.geometry, x, weight)


@_configured
def conv2d_dgrad(
    problem: ConvProblem, config: CpuConfig, grad_output: ConvOperand, weight: Array
) -> Array:
    with _engine(problem, config) as engine:
        return engine.dgrad(problem.geometry, grad_output, weight).astype(problem.dtype, copy=False)


@_configured
def conv2d_wgrad(
    problem: ConvProblem, config: CpuConfig, x: Array, grad_output: ConvOperand
) -> Array:
    with _engine(problem, config) as engine:
        return _as_weight(engine.wgrad(problem.geometry, x, grad_output), problem.dtype)


@_configured
def fused_backward(
    problem: ConvProblem,
    config: CpuConfig,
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
    with _engine(problem, config) as engine:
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


@_configured
def conv_bn(
    problem: ConvProblem, config: CpuConfig, x: Array, weight: Array, x2: Array, **vectors: Array
) -> ConvBatchNorm:
    operand = x if vectors["scale"] is None else _relu_of(problem, x, x2, vectors, "")
    with _engine(problem, config) as engine:
        output, moments = engine.forward_with_moments(problem.geometry, operand, weight)
        return ConvBatchNorm(output, *_statistics(problem, moments, vectors))


def scale_bias_add_relu(problem: ElementwiseProblem, choose: Choose, arrays: Named) -> Plan:
    is_native = arrays["x1"].size >= configs.SMALL_ELEMENTS and configs.is_native(problem.dtype)
    evaluate = quietly(NativeConv.evaluate if is_native else blas_conv.evaluate)
    return lambda given: evaluate(_relu_of(problem, given["x1"], given.get("x2"), given, "1"), None)


def _relu_of(
    problem: ConvProblem | ElementwiseProblem,
    x1: Array,
    x2: Array | None,
    vectors: Named,
    suffix: str,
) -> FusedRelu:
    first, second = Affine.among(vectors, suffix), Affine.among(vectors, "2")
    return FusedRelu(x1, first, x2, second, CEILINGS[problem.activation])


def _blas_threads(flops: int) -> contextlib.AbstractContextManager[None]:
    if flops < _SERIAL_BLAS_FLOPS:
        return contextlib.nullcontext()
    return threads.blas_limit(brief=flops < configs.SMALL_FLOPS)


@contextlib.contextmanager
def _engine(problem: ConvProblem, config: CpuConfig) -> Iterator[Any]:
    """``blas_conv`` or a ``NativeConv``, which have the same functions."""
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
