"""GEMM on the native kernel, with the scales, bias and activation in its epilogue."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from nbops.dtypes import FLOAT32
from nbops.kernels.cpu.activations import activate
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.descriptors import EpilogueKind, LaunchArgument, Matmul, Values
from nbops.kernels.cpu.host import matrices, planning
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
    result = out
    if result is None or not result.flags.aligned or result.strides[-1] != result.itemsize:
        result = host_memory.empty((*problem.batch, problem.m, problem.n), problem.dtype)
    a, b, workers = matrices.readable(a), matrices.readable(b), threads.count()
    vectors = [matrices.dense(x) for x in (scale_a, scale_b, bias) if x is not None]
    layouts = (a.shape, a.strides), (b.shape, b.strides), (result.shape, result.strides)
    given = scale_a is not None, scale_b is not None, bias is not None
    fused = _fused_activation(problem)
    launch = _kept_launch if math.prod(problem.batch) <= _LARGEST_KEPT_BATCH else _launch
    launch(config, a.dtype, layouts, given, fused, workers).run(a, b, result, *vectors)
    if fused is None and problem.activation is not None:
        quietly(activate)(result, problem.activation)
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _launch(
    config: CpuConfig,
    dtype: np.dtype,
    layouts: tuple[ShapeAndStrides, ShapeAndStrides, ShapeAndStrides],
    given: tuple[bool, bool, bool],
    activation: EpilogueKind | None,
    workers: int,
) -> CpuLaunch:
    """Plan a launch on A, B, the result, and any given row scales, column scales and bias."""
    positions = itertools.count(len(layouts))
    scale_a, scale_b, bias = (LaunchArgument(next(positions)) if each else None for each in given)
    values = Values(first=scale_a, second=scale_b, vectors=bias)
    epilogue = activation or (EpilogueKind.LINEAR if any(given) else EpilogueKind.NONE)
    (*_, k), _, (*batch, m, n) = (shape for shape, _ in layouts)
    plan = planning.plan(config, dtype, m, n, k, workers)

    def matrix(
        position: int, index: tuple[int, ...]
    ) -> tuple[LaunchArgument, Sequence[int], list[int]]:
        shape, strides = layouts[position]
        axes = zip(index[::-1], shape[-3::-1], strides[-3::-1], strict=False)
        skipped = sum(i * stride for i, size, stride in axes if size > 1)  # the rest broadcast
        distances = [stride // dtype.itemsize for stride in strides[-2:]]
        return LaunchArgument(position, skipped), shape[-2:], distances

    def matmul(index: tuple[int, ...]) -> Matmul:
        result, _, (pitch, _) = matrix(2, index)
        output = matrices.matrix_output(result, pitch)._replace(epilogue=epilogue, values=values)
        return Matmul(
            matrices.matrix(*matrix(0, index)), matrices.matrix(*matrix(1, index)), output
        )

    work = [(matmul(index), plan, None) for index in np.ndindex(*batch)]
    return CpuLaunch("tiled", dtype, work, workers)


# A product empties the caches, after which Python is slow to write the launch again.
_kept_launch = functools.lru_cache(maxsize=256)(_launch)


def _fused_activation(problem: GemmProblem) -> EpilogueKind | None:
    if problem.activation == "relu":
        return EpilogueKind.RELU
    return EpilogueKind.GELU if problem.activation == "gelu" and problem.dtype == FLOAT32 else None
