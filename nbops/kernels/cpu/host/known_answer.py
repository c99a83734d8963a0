"""Choosing a native kernel. One with a dot product must first get a known answer."""

import functools
import itertools
import warnings

import numpy as np

from nbops.dtypes import accumulator
from nbops.errors import NbopsWarning
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.descriptors import InputMatrix, Matmul
from nbops.kernels.cpu.host import matrices, planning
from nbops.kernels.cpu.host.launch import CpuLaunch, NativeKernel
from nbops.llvm import dot_products

_M, _N, _K = 13, 83, 77  # ragged for every tile and lane
_BLOCKS = CpuConfig(depth=32)
_ORDERS = np.ascontiguousarray, np.asfortranarray


@functools.cache
def kernel_for(algorithm: str, dtype: np.dtype, result: np.dtype) -> NativeKernel:
    plain = NativeKernel(algorithm, dtype, result)
    dot = dot_products.best_for(dtype.name) if algorithm == "tiled" else None
    if dot is None or _is_right(plain._replace(dot=dot)):
        return plain._replace(dot=dot)
    message = f"{dot.instruction} gave a wrong product, so {dtype} is multiplied in float32"
    warnings.warn(message, NbopsWarning, stacklevel=2)
    return plain


def _is_right(kernel: NativeKernel) -> bool:
    """On whole numbers, whose products every type sums exactly."""
    rng = np.random.default_rng(0)
    a, b = rng.integers(-128, 128, (_M, _K)), rng.integers(-128, 128, (_K, _N))
    plan = planning.plan(_BLOCKS, kernel.wide, _M, _N, _K, 1)
    for left, right in itertools.product(_ORDERS, repeat=2):
        sums = np.zeros((_M, _N), accumulator(kernel.dtype))
        operands = _matrix(left(a, kernel.dtype)), _matrix(right(b, kernel.dtype))
        matmul = Matmul(*operands, matrices.matrix_output(sums, _N))
        CpuLaunch(kernel, [(matmul, plan, None)], 1).run()
        if not np.array_equal(sums, a @ b):
            return False
    return True


def _matrix(array: np.ndarray) -> InputMatrix:
    return matrices.matrix(array, array.shape, [step // array.itemsize for step in array.strides])
