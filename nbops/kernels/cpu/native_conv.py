"""Convolutions and their fused epilogues on the native kernels, with ``blas_conv``'s interface."""

import contextlib
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import numpy as np

from nbops.dtypes import FLOAT64, accumulator
from nbops.kernels.cpu import blas_conv
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.descriptors import (
    SUMMING_EPILOGUES,
    EpilogueKind,
    Matmul,
    OutputMatrix,
    SizedMatmul,
    Values,
)
from nbops.kernels.cpu.host import direct, implicit_gemm, matrices, planning, winograd
from nbops.kernels.cpu.host.known_answer import kernel_for
from nbops.kernels.cpu.host.launch import CpuLaunch, Work
from nbops.kernels.cpu.operands import (
    ChannelMoments,
    ConvOperand,
    FusedRelu,
    MaskedGradient,
    leading_array,
)
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.records import PendingGradient
from nbops.runtime.cpu import host_memory, threads

_ALGORITHMS = {"tiled": implicit_gemm, "winograd": winograd, "direct": direct}
_Method = TypeVar("_Method", bound=Callable[..., Any])


class _Spoilt(Exception):
    """Winograd has spread a value that is not finite beyond the windows that hold it."""


def _redone_if_spoilt(method: _Method) -> _Method:
    """Fall back on ``blas_conv``, which needs no compile for so rare a case."""

    @functools.wraps(method)
    def run(self: "NativeConv", *operands: Any) -> Any:
        with contextlib.suppress(_Spoilt):
            return method(self, *operands)
        with threads.blas_limit(brief=False):
            return getattr(blas_conv, method.__name__)(*operands)

    return cast(_Method, run)


class NativeConv:
    def __init__(self, config: CpuConfig) -> None:
        self._config, self._workers = config, threads.count()
        self._algorithm: ModuleType = _ALGORITHMS[config.algorithm]

    @_redone_if_spoilt
    def forward(self, geometry: ConvGeometry, x: ConvOperand, weight: np.ndarray) -> np.ndarray:
        y = host_memory.empty(geometry.output_shape, weight.dtype)
        self._run(
            self._algorithm.forward(geometry, x, _filters(weight), matrices.image_output(y)), y
        )
        return y

    @_redone_if_spoilt
    def forward_with_moments(
        self, geometry: ConvGeometry, x: ConvOperand, weight: np.ndarray
    ) -> tuple[np.ndarray, ChannelMoments]:
        y = host_memory.empty(geometry.output_shape, weight.dtype)
        values = Values(pitch=planning.vector_pitch(geometry.k))
        output = matrices.image_output(y)._replace(epilogue=EpilogueKind.MOMENTS, values=values)
        sums = self._run(self._algorithm.forward(geometry, x, _filters(weight), output), y)
        counts, origins, means, deviations = sums.astype(FLOAT64).transpose(1, 0, 2)
        return y, ChannelMoments.merged(counts[:, 0], origins + means, deviations)

    @_redone_if_spoilt
    def dgrad(
        self, geometry: ConvGeometry, grad_output: ConvOperand, weight: np.ndarray
    ) -> np.ndarray:
        dx = host_memory.empty(geometry.input_shape, weight.dtype)
        dy = _dense(grad_output)
        self._run(
            self._algorithm.dgrad(geometry, dy, _filters(weight), matrices.image_output(dx)), dx
        )
        return dx

    @_redone_if_spoilt
    def masked_dgrad(
        self,
        geometry: ConvGeometry,
        grad_output: ConvOperand,
        weight: np.ndarray,
        activation: FusedRelu,
        grad_add: np.ndarray | None,
    ) -> MaskedGradient:
        dx = host_memory.empty(geometry.input_shape, weight.dtype)
        dy = _dense(grad_output)
        output = matrices.image_output(dx)._replace(
            epilogue=EpilogueKind.MASK,
            values=matrices.values(activation),
            addend=None if grad_add is None else matrices.dense(grad_add),
        )
        sums = self._run(self._algorithm.dgrad(geometry, dy, _filters(weight), output), dx)
        return MaskedGradient(dx, sums[:, :3].sum(0, FLOAT64))

    @_redone_if_spoilt
    def wgrad(self, geometry: ConvGeometry, x: ConvOperand, grad_output: ConvOperand) -> np.ndarray:
        dtype = leading_array(x).dtype
        shape = geometry.k, geometry.r, geometry.s, geometry.c
        m, n, k = self._algorithm.wgrad_sizes(geometry)
        wide = accumulator(dtype)
        plan = planning.plan(self._config, wide, m, n, k, self._workers, math.prod(shape))
        parts = host_memory.empty((plan.splits, *shape), dtype if plan.splits == 1 else wide)
        matmul = self._algorithm.wgrad(geometry, x, grad_output, parts[0])
        output = self._rounding(matmul.output, k)
        self._launch(dtype, [(matmul._replace(output=output), plan, None)])
        return parts[0] if plan.splits == 1 else parts.sum(0)

    @staticmethod
    def evaluate(operand: FusedRelu | PendingGradient, out: np.ndarray | None) -> np.ndarray:
        like = leading_array(operand)
        out = host_memory.empty(like.shape, like.dtype) if out is None else out
        rows = out.reshape(-1, out.shape[-1])
        source = matrices.pixels(operand)
        matmul = Matmul(source, source, matrices.matrix_output(rows, rows.shape[1]))
        plan = planning.plan_rows(*rows.shape)
        kernel = kernel_for("evaluate", out.dtype, out.dtype)
        CpuLaunch(kernel, [(matmul, plan, None)], threads.count()).run()
        return out

    def _run(self, products: list[SizedMatmul], output: np.ndarray) -> np.ndarray:
        """Run the matmuls, and return the epilogue's sums: ``[blocks of rows, 4, channels]``."""
        channels, wide = output.shape[-1], accumulator(output.dtype)
        sums = self._rounding(products[0].matmul.output, max(each.k for each in products))
        work = []
        for product in products:
            to = product.matmul.output._replace(sums=sums.sums, epilogue=sums.epilogue)
            plan = self._plan(product, wide)
            blocks = plan.row_blocks if to.epilogue in SUMMING_EPILOGUES else 0
            totals = np.zeros((blocks, 4, planning.vector_pitch(channels)), wide)
            work.append((product.matmul._replace(output=to), plan, totals))
        self._launch(output.dtype, work)
        return np.concatenate([totals[..., :channels] for _, _, totals in work])

    def _rounding(self, output: OutputMatrix, depth: int) -> OutputMatrix:
        """A narrow result is summed elsewhere, and rounded once by an epilogue."""
        result, config = output.result, self._config
        if result.itemsize > 2:
            return output
        takes_passes = config.algorithm == "tiled" and depth > config.depth
        sums = host_memory.empty(result.shape, accumulator(result.dtype)) if takes_passes else None
        return output._replace(sums=sums, epilogue=output.epilogue or EpilogueKind.LINEAR)

    def _plan(self, product: SizedMatmul, dtype: np.dtype) -> planning.TaskPlan:
        return planning.plan(self._config, dtype, product.m, product.n, product.k, self._workers)

    def _launch(self, dtype: np.dtype, work: Work) -> None:
        CpuLaunch(kernel_for(self._config.algorithm, dtype, dtype), work, self._workers).run()
        if any(matmul.transforms.spoilt for matmul, _, _ in work):
            raise _Spoilt


class DirectConv(NativeConv):
    """For groups. Its tasks are blocks of an image, and its weight gradient comes packed."""

    def wgrad(self, geometry: ConvGeometry, x: ConvOperand, grad_output: ConvOperand) -> np.ndarray:
        product, dtype = direct.wgrad(geometry, x, grad_output), leading_array(x).dtype
        plan = self._plan(product, accumulator(dtype))
        shape = direct.packed_shape(product.matmul.groups, product.n, product.k)
        parts = np.zeros((plan.splits, *shape), accumulator(dtype))
        matmul = product.matmul._replace(output=matrices.matrix_output(parts, 0))
        self._launch(dtype, [(matmul, plan, None)])
        return direct.unpacked(parts.sum(0), geometry)

    def _plan(self, product: SizedMatmul, dtype: np.dtype) -> planning.TaskPlan:
        return direct.plan(self._config, dtype, product, self._workers)


def _dense(gradient: ConvOperand) -> ConvOperand:
    """Make a gradient contiguous here, and not once for each matmul that reads it."""
    if isinstance(gradient, PendingGradient):
        return PendingGradient(*map(matrices.dense, gradient))
    return matrices.dense(leading_array(gradient))


def _filters(weight: np.ndarray) -> np.ndarray:
    return matrices.dense(weight.transpose(0, 2, 3, 1))
