"""Matrix products. Except for small ones on the cpu, they run ``kernels.gemm``."""

import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, apply_binary, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT32, FLOAT64, is_float
from nbops.ir import Op, Spec, dims
from nbops.ops.common import spec
from nbops.ops.elementwise.arithmetic import multiply
from nbops.ops.shapes.layout import expand_dims, squeeze
from nbops.runtime.devices import CPU, Array, Device

_SMALL = 1 << 12  # elements in each operand, below which a kernel call's checks would dominate


def _matmul_spec(a: Any, b: Any) -> Spec:
    reason = f"shapes {a.shape} and {b.shape} cannot be multiplied"
    dims.require(a.shape[-1], "equals", b.shape[-2], reason)
    batch = dims.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    dtype = np.dtype(np.int32) if a.dtype == np.int8 else a.dtype
    return spec((*batch, a.shape[-2], b.shape[-1]), dtype)


def _gemm(device: Device, a: Array, b: Array) -> Array:
    from nbops import kernels  # late, as it takes about as long to load as NumPy

    return kernels.gemm(a, b, device=device.name)


def _matmul_on_cpu(a: Array, b: Array) -> Array:
    dtype = a.dtype
    if (dtype is FLOAT64 or dtype is FLOAT32) and a.size <= _SMALL and b.size <= _SMALL:
        return a @ b
    return _gemm(CPU, a, b) if is_float(dtype) or dtype == np.int8 else a @ b


def _right_vjp(g: Any, y: Any, a: Any, b: Any) -> Any:
    if len(b.shape) == 2 and len(a.shape) > 2:  # one long product, not a sum of many
        rows = math.prod(a.shape[:-1])
        a, g = a.reshape((rows, a.shape[-1])), g.reshape((rows, g.shape[-1]))
    return call(MATMUL, a.mT, g)


#: Both operands have at least two dimensions.
MATMUL: Op = define(
    "matmul",
    _matmul_spec,
    _gemm,
    on_cpu=_matmul_on_cpu,
    promote_from=0,
    vjp=[lambda g, y, a, b: call(MATMUL, g, b.mT), _right_vjp],
    reads=("x1", "x0"),
)


def matmul(a: Any, b: Any) -> Tensor:
    """``a @ b``, with NumPy's batches and vectors. int8 operands give int32."""
    a, b = operand(a), operand(b)
    a_ndim, b_ndim = a.ndim, b.ndim
    if a_ndim > 1 and b_ndim > 1:
        return apply_binary(MATMUL, a, b)
    if not (a_ndim and b_ndim):
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} cannot be multiplied")
    left = a.reshape((1, *a.shape)) if a_ndim == 1 else a
    right = b.reshape((*b.shape, 1)) if b_ndim == 1 else b
    return squeeze(apply_binary(MATMUL, left, right), [-2] * (a_ndim == 1) + [-1] * (b_ndim == 1))


def dot(a: Any, b: Any) -> Tensor:
    """NumPy's ``dot``: a sum over the last axis of ``a`` and the last but one of ``b``."""
    if not (operand(a).ndim and operand(b).ndim):
        return multiply(a, b)
    a, b = operand(a), operand(b)
    if b.ndim <= 2:
        return matmul(a, b)
    rows = expand_dims(a, list(range(a.ndim - 1, a.ndim + b.ndim - 2)))
    return squeeze(matmul(rows, b), -2)


def _linear_spec(x: Any, weight: Any, *bias: Any) -> Spec:
    return spec((*x.shape[:-1], weight.shape[0]), x.dtype)


def _linear(x: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
    y = matmul(x, weight.T)
    return y + bias[0] if bias else y


LINEAR = define("linear", _linear_spec, decomposition=_linear, promote_from=0, floating=True)


def linear(x: Any, weight: Any, bias: Any = None) -> Tensor:
    """``x @ weight.T + bias``, for ``weight [out, in]``."""
    x, weight = operand(x), operand(weight)
    reason = f"linear: weight {weight.shape} should be [out, in], for x {x.shape} of [..., in]"
    if not x.ndim or weight.ndim != 2:
        raise ValueError(reason)
    dims.require(x.shape[-1], "equals", weight.shape[1], reason)
    if bias is None:
        return apply(LINEAR, (x, weight))
    bias = operand(bias)
    dims.unify_shapes(bias.shape, weight.shape[:1], "linear: bias should have one value an output")
    return apply(LINEAR, (x, weight, bias))
