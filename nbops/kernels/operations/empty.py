"""Calls in which some size is zero, for the operations whose result is then more than zeros.

``zeros`` allocates on the call's device, and ``compute`` runs the kernel on stand-ins.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from nbops.dtypes import accumulator
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.operations.schema import Arrays
from nbops.kernels.problems import ConvProblem, GemmProblem
from nbops.kernels.records import ConvBatchNorm, FusedGradients, PendingGradient

Zeros = Callable[..., Any]
Compute = Callable[[Any, Arrays], Any]


def gemm(problem: GemmProblem, arrays: Arrays, zeros: Zeros, compute: Compute) -> Any:
    """An empty sum is 0, and the epilogue still applies to it."""
    shape = (*problem.batch, problem.m, problem.n)
    if 0 in shape:
        return zeros(shape, problem.out_dtype)
    a, b = zeros((*shape[:-1], 1), problem.dtype), zeros((1, problem.n), problem.dtype)
    return compute(replace(problem, k=1), arrays | {"a": a, "b": b})


def fused_backward(
    problem: ConvProblem, arrays: Arrays, zeros: Zeros, compute: Compute
) -> FusedGradients:
    g, dtype = problem.geometry, problem.dtype
    dw = zeros(g.weight_shape, dtype)
    if 0 not in g.input_shape:  # grad_add still flows, so stand in filters that add nothing
        g = replace(g, k=g.groups)
        one = {"grad_output": zeros(g.output_shape, dtype), "weight": zeros(g.weight_shape, dtype)}
        return compute(replace(problem, geometry=g), arrays | one)._replace(weight=dw)
    nothing = zeros(g.input_shape, dtype)
    coefficients, (dgamma, dbeta, *of_bn2) = zeros((2, 4, g.c), accumulator(dtype))
    dx = PendingGradient(nothing, nothing, coefficients) if problem.defer else nothing
    residual = None if arrays["residual"] is None else nothing
    second = (dx, *of_bn2) if arrays["bn2"] else ()
    return FusedGradients(dw, dx, dgamma, dbeta, residual, *second)


def conv_bn(problem: ConvProblem, arrays: Arrays, zeros: Zeros, compute: Compute) -> ConvBatchNorm:
    g, dtype = problem.geometry, problem.dtype
    if 0 in g.output_shape:  # which leaves the running statistics as they were, as in PyTorch
        mean, var, inv_std, scale = zeros((4, g.k), accumulator(dtype))
        running = arrays["running_mean"].copy(), arrays["running_var"].copy()
        return ConvBatchNorm(zeros(g.output_shape, dtype), mean, var, inv_std, scale, *running)
    g = ConvGeometry(g.n, g.p, g.q, 1, g.k, 1, 1)  # every output is as from one channel of zeros
    one = {"x": zeros(g.input_shape, dtype), "weight": zeros(g.weight_shape, dtype)}
    no_prologue = dict.fromkeys(("mean", "scale", "bias"))
    return compute(replace(problem, geometry=g), arrays | one | no_prologue)
