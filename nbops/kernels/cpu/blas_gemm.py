"""GEMM through NumPy's BLAS, a block of the result at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT32, INT8, INT32, accumulator
from nbops.kernels.cpu.activations import activate
from nbops.kernels.cpu.blocking import blocks
from nbops.kernels.cpu.config import EXACT_INT8_DEPTH
from nbops.kernels.cpu.operands import quietly
from nbops.kernels.problems import GemmProblem


def plan(problem: GemmProblem) -> Callable[[Mapping[str, Any]], np.ndarray]:
    is_blas_type = problem.dtype == problem.out_dtype == accumulator(problem.dtype)
    return functools.partial(_whole if is_blas_type else _in_blocks, problem)


@quietly
def _whole(problem: GemmProblem, arrays: Mapping[str, Any]) -> np.ndarray:
    result = np.matmul(arrays["a"], arrays["b"], arrays["out"], order="C")
    _finish(result, problem.activation, arrays["bias"], arrays["scale_a"], arrays["scale_b"])
    return result


@quietly
def _in_blocks(problem: GemmProblem, arrays: Mapping[str, Any]) -> np.ndarray:
    out, bias, scale_a, scale_b = (arrays[x] for x in ("out", "bias", "scale_a", "scale_b"))
    if out is None:
        out = np.empty((*problem.batch, problem.m, problem.n), problem.out_dtype)
    a = np.broadcast_to(arrays["a"], (*problem.batch, problem.m, problem.k))
    b = np.broadcast_to(arrays["b"], (*problem.batch, problem.k, problem.n))
    depth = min(problem.k, EXACT_INT8_DEPTH)
    for (columns,) in blocks((problem.n,), EXACT_INT8_DEPTH):
        width = columns.stop - columns.start
        b_per_row = depth * width // problem.m if problem.batch else 0
        for *batch, rows in blocks(out.shape[:-1], max(depth, width, b_per_row)):
            block = _product(a[(*batch, rows)], b[(*batch, slice(None), columns)], depth)
            if block.dtype == INT32 and problem.out_dtype != INT32:
                block = block.astype(np.promote_types(problem.out_dtype, FLOAT32))
            vectors = _cut(bias, columns), _cut(scale_a, rows), _cut(scale_b, columns)
            _finish(block, problem.activation, *vectors)
            out[(*batch, rows, columns)] = block
    return out


def _cut(vector: np.ndarray | None, part: slice) -> np.ndarray | None:
    return None if vector is None else vector[part]


def _product(a: np.ndarray, b: np.ndarray, depth: int) -> np.ndarray:
    wide = accumulator(a.dtype)
    blas = FLOAT32 if a.dtype == INT8 else wide
    total = np.zeros((*a.shape[:-1], b.shape[-1]), wide)
    for start in range(0, a.shape[-1], depth):
        part = slice(start, start + depth)
        product = a[..., part].astype(blas, copy=False) @ b[..., part, :].astype(blas, copy=False)
        total += product.astype(wide, copy=False)
    return total


def _finish(
    result: np.ndarray,
    activation: str | Callable[[Any], Any] | None,
    bias: np.ndarray | None,
    scale_a: np.ndarray | None,
    scale_b: np.ndarray | None,
) -> None:
    if scale_a is not None:
        result *= scale_a[:, None]
    if scale_b is not None:
        result *= scale_b
    if bias is not None:
        result += bias
    activate(result, activation)
