"""GEMM on the native kernel, with the scales, bias and activation in its epilogue."""

import numpy as np

from nbops.kernels.backend import GemmProblem
from nbops.kernels.cpu import launch, sources
from nbops.kernels.cpu.activations import activate
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.jobs import Epilogue, Job, Values
from nbops.runtime.dtypes import FLOAT32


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
    batch, dtype = problem.batch, problem.dtype
    result = out
    if result is None or not result.flags.aligned or result.strides[-1] != result.itemsize:
        result = launch.empty((*batch, problem.m, problem.n), dtype)
    epilogue, values = _epilogue(problem, bias, scale_a, scale_b)
    plan = launch.plan(config, dtype, problem.m, problem.n, problem.k)

    def job(left: np.ndarray, right: np.ndarray, product: np.ndarray) -> Job:
        output = sources.matrix_output(product)._replace(epilogue=epilogue, values=values)
        return Job(sources.matrix(left), sources.matrix(right), output)

    if batch:
        a, b = (np.broadcast_to(x, (*batch, *x.shape[-2:])) for x in (a, b))
        jobs = [job(a[index], b[index], result[index]) for index in np.ndindex(batch)]
    else:
        jobs = [job(a, b, result)]
    launch.run("tiled", dtype, [(each, plan, None) for each in jobs])
    if epilogue < Epilogue.RELU:
        activate(result, problem.activation)
    if out is None or out is result:
        return result
    out[...] = result
    return out


def _epilogue(
    problem: GemmProblem,
    bias: np.ndarray | None,
    scale_a: np.ndarray | None,
    scale_b: np.ndarray | None,
) -> tuple[Epilogue, Values]:
    if problem.activation == "relu":
        epilogue = Epilogue.RELU
    elif problem.activation == "gelu" and problem.dtype == FLOAT32:
        epilogue = Epilogue.GELU
    elif bias is None and scale_a is None and scale_b is None:
        return Epilogue.NONE, Values()
    else:
        epilogue = Epilogue.LINEAR
    vectors = np.zeros((2, launch.vector_pitch(problem.n)), problem.dtype)
    vectors[0, : problem.n] = 1 if scale_b is None else scale_b
    vectors[1, : problem.n] = 0 if bias is None else bias
    row_scales = None if scale_a is None else sources.dense(scale_a)
    return epilogue, Values(first=row_scales, vectors=vectors, pitch=vectors.shape[1])
