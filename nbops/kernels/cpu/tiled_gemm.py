"""GEMM on the native kernel, with the scales, bias and activation in its epilogue."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT32, FLOAT64, INT8, accumulator, wide
from nbops.kernels.cpu.activations import activate
from nbops.kernels.cpu.config import EXACT_INT8_DEPTH, CpuConfig
from nbops.kernels.cpu.descriptors import EpilogueKind, LaunchArgument, Linear, Matmul
from nbops.kernels.cpu.host import matrices, planning
from nbops.kernels.cpu.host.known_answer import kernel_for
from nbops.kernels.cpu.host.launch import CpuLaunch
from nbops.kernels.cpu.operands import quietly
from nbops.kernels.problems import GemmProblem
from nbops.runtime.cpu import host_memory, threads

ShapeAndStrides = tuple[tuple[int, ...], tuple[int, ...]]

_VECTORS = "scale_a", "scale_b", "bias"  # as in ``Linear``
_LARGEST_KEPT_BATCH = 32  # a launch takes some kilobytes for each matrix


def plan(
    config: CpuConfig, problem: GemmProblem, arrays: Mapping[str, Any]
) -> Callable[[Mapping[str, Any]], np.ndarray]:
    a, b, out = matrices.readable(arrays["a"]), matrices.readable(arrays["b"]), arrays["out"]
    vectors = [name for name in _VECTORS if arrays[name] is not None]
    shape, fused = (*problem.batch, problem.m, problem.n), _fused_activation(problem)
    is_finished, summed = fused is not None or problem.activation is None, accumulator(a.dtype)
    dtype = problem.out_dtype if is_finished else wide(problem.out_dtype)
    writes_out = out is not None and _can_write(out, dtype, summed)
    if problem.k > EXACT_INT8_DEPTH and config.depth > EXACT_INT8_DEPTH and a.dtype == INT8:
        config = dataclasses.replace(config, depth=EXACT_INT8_DEPTH)
    sums_apart = problem.k > config.depth and dtype != summed
    result = out if writes_out else np.empty(shape, dtype)
    layouts = tuple((x.shape, x.strides) for x in (a, b, result))
    launch: Callable[[int], CpuLaunch]
    launch = functools.partial(_launch, config, a.dtype, dtype, layouts, vectors, fused)
    if math.prod(problem.batch) <= _LARGEST_KEPT_BATCH:
        launch = functools.lru_cache(1)(launch)

    def run(arrays: Mapping[str, Any]) -> np.ndarray:
        a, b, out = matrices.readable(arrays["a"]), matrices.readable(arrays["b"]), arrays["out"]
        result = out if writes_out else host_memory.empty(shape, dtype)
        others = [matrices.dense(arrays[name]) for name in vectors]
        if sums_apart:
            others.append(host_memory.empty(shape, summed))
        launch(threads.count()).run(a, b, result, *others)
        if not is_finished:
            quietly(activate)(result, problem.activation)
            result = quietly(result.astype)(problem.out_dtype, copy=False)
        if out is None or out is result:
            return result
        out[...] = result
        return out

    return run


def _can_write(out: np.ndarray, dtype: np.dtype, summed: np.dtype) -> bool:
    """Any array of sums lies as the result does, and is dense."""
    lies_well = out.strides[-1] == out.itemsize if dtype == summed else out.flags.c_contiguous
    return lies_well and out.dtype == dtype and out.flags.aligned


def _launch(
    config: CpuConfig,
    dtype: np.dtype,
    out_dtype: np.dtype,
    layouts: tuple[ShapeAndStrides, ...],
    vectors: list[str],
    activation: EpilogueKind | None,
    workers: int,
) -> CpuLaunch:
    """Plan a launch on A, B and the result, then any row scales, column scales, bias and sums."""
    positions, summed = itertools.count(len(layouts)), accumulator(dtype)
    linear = Linear(*(LaunchArgument(next(positions)) if x in vectors else None for x in _VECTORS))
    converts, of_sums = out_dtype != summed, next(positions)
    epilogue = activation or (EpilogueKind.LINEAR if vectors or converts else EpilogueKind.NONE)
    (*_, k), _, (*batch, m, n) = (shape for shape, _ in layouts)
    # With no epilogue, any kernel for these operands will do, so take the usual one.
    kernel = kernel_for("tiled", dtype, out_dtype if epilogue else _usual_result(dtype))
    tasks = planning.plan(config, kernel.wide, m, n, k, workers)

    def matrix(
        position: int, index: tuple[int, ...]
    ) -> tuple[LaunchArgument, Sequence[int], list[int]]:
        shape, strides = layouts[position]
        axes = zip(index[::-1], shape[-3::-1], strides[-3::-1], strict=False)
        skipped = sum(i * stride for i, size, stride in axes if size > 1)  # the rest broadcast
        itemsize = (dtype, dtype, out_dtype)[position].itemsize
        distances = [stride // itemsize for stride in strides[-2:]]
        return LaunchArgument(position, skipped), shape[-2:], distances

    def matmul(index: tuple[int, ...]) -> Matmul:
        result, _, (pitch, _) = matrix(2, index)
        output = matrices.matrix_output(result, pitch)._replace(epilogue=epilogue, linear=linear)
        if converts:
            sums = LaunchArgument(of_sums, result.skipped_bytes // out_dtype.itemsize * 4)
            output = output._replace(sums=sums if k > config.depth else None)
        return Matmul(
            matrices.matrix(*matrix(0, index)), matrices.matrix(*matrix(1, index)), output
        )

    work = [(matmul(index), tasks, None) for index in np.ndindex(*batch)]
    return CpuLaunch(kernel, work, workers)


def _usual_result(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype == INT8 else dtype


def _fused_activation(problem: GemmProblem) -> EpilogueKind | None:
    if problem.activation == "relu":
        return EpilogueKind.RELU
    return EpilogueKind.GELU if problem.activation == "gelu" and problem.dtype != FLOAT64 else None
