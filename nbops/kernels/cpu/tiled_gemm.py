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
    a, b = matrices.readable(a), matrices.readable(b)
    arrays = [matrices.dense(x) for x in (scale_a, scale_b, bias) if x is not None]
    given = scale_a is not None, scale_b is not None, bias is not None
    shape, dtype = (*problem.batch, problem.m, problem.n), problem.out_dtype
    fused, summed = _fused_activation(problem), accumulator(a.dtype)
    is_finished = fused is not None or problem.activation is None
    dtype = dtype if is_finished else wide(dtype)
    result = out
    if result is None or not _can_write(result, dtype, summed):
        result = host_memory.empty(shape, dtype)
    if problem.k > EXACT_INT8_DEPTH and config.depth > EXACT_INT8_DEPTH and a.dtype == INT8:
        config = dataclasses.replace(config, depth=EXACT_INT8_DEPTH)
    if problem.k > config.depth and dtype != summed:
        arrays.append(host_memory.empty(shape, summed))
    layouts = (a.shape, a.strides), (b.shape, b.strides), (shape, result.strides)
    launch = _kept_launch if math.prod(problem.batch) <= _LARGEST_KEPT_BATCH else _launch
    launch(config, a.dtype, dtype, layouts, given, fused, threads.count()).run(
        a, b, result, *arrays
    )
    if not is_finished:
        quietly(activate)(result, problem.activation)
        result = quietly(result.astype)(problem.out_dtype, copy=False)
    if out is None or out is result:
        return result
    out[...] = result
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
