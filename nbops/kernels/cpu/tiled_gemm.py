"""GEMM on the native kernel, with the scales, bias and activation in its epilogue."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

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

_LARGEST_KEPT_BATCH = 32  # a launch takes some kilobytes for each matrix


def gemm(
    config: CpuConfig,
    problem: GemmProblem,
    a: np.ndarray,
    b: np.ndarray,
    bias: np.ndarray | None,
    scale_a: np.ndarray | None,
    scale_b: np.ndarray | None,
    out: np.ndarray | None,
) -> np.ndarray:
    fused, shape = _fused_activation(problem), (*problem.batch, problem.m, problem.n)
    is_finished = fused is not None or problem.activation is None
    dtype = problem.out_dtype if is_finished else wide(problem.out_dtype)
    result, summed = out, accumulator(a.dtype)
    if result is None or not _can_write(result, dtype, summed):
        result = host_memory.empty(shape, dtype)
    a, b, workers = matrices.readable(a), matrices.readable(b), threads.count()
    arrays = [matrices.dense(x) for x in (scale_a, scale_b, bias) if x is not None]
    if a.dtype == INT8 and config.depth > EXACT_INT8_DEPTH:
        config = dataclasses.replace(config, depth=EXACT_INT8_DEPTH)
    if dtype != summed and problem.k > config.depth:
        arrays.append(host_memory.empty(shape, summed))
    layouts = (a.shape, a.strides), (b.shape, b.strides), (result.shape, result.strides)
    given = scale_a is not None, scale_b is not None, bias is not None
    launch = _kept_launch if math.prod(problem.batch) <= _LARGEST_KEPT_BATCH else _launch
    launch(config, a.dtype, dtype, layouts, given, fused, workers).run(a, b, result, *arrays)
    if not is_finished:
        quietly(activate)(result, problem.activation)
    if out is None:
        return result if dtype == problem.out_dtype else quietly(result.astype)(problem.out_dtype)
    if out is not result:
        quietly(np.copyto)(out, result, "unsafe")
    return out


def _can_write(out: np.ndarray, dtype: np.dtype, summed: np.dtype) -> bool:
    """Any array of sums lies as the result does, and is dense."""
    lies_well = out.strides[-1] == out.itemsize if dtype == summed else out.flags.c_contiguous
    return lies_well and out.dtype == dtype and out.flags.aligned


def _launch(
    config: CpuConfig,
    dtype: np.dtype,
    out_dtype: np.dtype,
    layouts: tuple[ShapeAndStrides, ShapeAndStrides, ShapeAndStrides],
    given: tuple[bool, bool, bool],
    activation: EpilogueKind | None,
    workers: int,
) -> CpuLaunch:
    """Plan a launch on A, B and the result, then any row scales, column scales, bias and sums."""
    positions, summed = itertools.count(len(layouts)), accumulator(dtype)
    linear = Linear(*(LaunchArgument(next(positions)) if each else None for each in given))
    converts, of_sums = out_dtype != summed, next(positions)
    epilogue = activation or (EpilogueKind.LINEAR if any(given) or converts else EpilogueKind.NONE)
    (*_, k), _, (*batch, m, n) = (shape for shape, _ in layouts)
    # With no epilogue, any kernel for these operands will do, so take the usual one.
    kernel = kernel_for("tiled", dtype, out_dtype if epilogue else _usual_result(dtype))
    plan = planning.plan(config, kernel.wide, m, n, k, workers)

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

    work = [(matmul(index), plan, None) for index in np.ndindex(*batch)]
    return CpuLaunch(kernel, work, workers)


# A product empties the caches, after which Python is slow to write the launch again.
_kept_launch = functools.lru_cache(maxsize=256)(_launch)


def _usual_result(dtype: np.dtype) -> np.dtype:
    return FLOAT32 if dtype == INT8 else dtype


def _fused_activation(problem: GemmProblem) -> EpilogueKind | None:
    if problem.activation == "relu":
        return EpilogueKind.RELU
    return EpilogueKind.GELU if problem.activation == "gelu" and problem.dtype != FLOAT64 else None
