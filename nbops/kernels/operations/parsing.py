"""From a call's arguments to its problem: the checks that shapes alone cannot express.

Each function takes the arrays that were given, by names such as ``bn.mean``, the call's dtype, and
the other arguments by keyword.
"""

import inspect
import math
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT32, FLOATS, INT8, INT32, TABLE, name_of
from nbops.kernels.geometry import ConvGeometry, as_pair
from nbops.kernels.operations.schema import Arrays
from nbops.kernels.problems import CEILINGS, ConvProblem, ElementwiseProblem, GemmProblem

ACTIVATIONS = ("relu", "gelu")
_LONGEST_INT8_SUM = (2**31 - 1) // 128**2


def gemm(
    arrays: Arrays, dtype: np.dtype, activation: Any, epilogue: Any, out_dtype: Any, tf32: Any
) -> GemmProblem:
    a, b = arrays["a"].shape, arrays["b"].shape
    if len(a) < 2:
        raise ValueError(f"a must have the shape [..., M, K], got {a}")
    if len(b) < 2 or b[-2] != a[-1]:
        raise ValueError(f"b must have the shape [..., {a[-1]}, N] to suit a {a}, got {b}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a} and b {b} must broadcast") from None
    if dtype == INT8 and a[-1] > _LONGEST_INT8_SUM:
        raise ValueError(
            f"a must have at most {_LONGEST_INT8_SUM} columns in int8, or the int32 sums could "
            f"overflow, got {a[-1]}"
        )
    named = isinstance(activation, str) and activation in ACTIVATIONS
    if not (activation is None or named or callable(activation)):
        raise ValueError(
            f"activation must be 'relu', 'gelu' or a function of one number, got {activation!r}"
        )
    _check_epilogue(epilogue, sum(name.startswith("operands[") for name in arrays))
    if not isinstance(tf32, bool | np.bool_):
        raise TypeError(f"tf32 must be True, False or None, got {tf32!r}")

    is_exact = (
        dtype == INT8 and activation is epilogue is None and arrays.keys() <= {"a", "b", "out"}
    )
    allowed = (*FLOATS, "int32") if is_exact else FLOATS
    if out_dtype is not None:
        out_dtype = one_dtype_of(allowed, "out_dtype", out_dtype)
    elif "out" in arrays:
        out_dtype = one_dtype_of(allowed, "out", arrays["out"].dtype)
    else:
        out_dtype = INT32 if is_exact else FLOAT32 if dtype.itemsize == 1 else dtype
    tf32 = bool(tf32) and dtype == FLOAT32
    return GemmProblem(batch, a[-2], b[-1], a[-1], dtype, out_dtype, activation, tf32, epilogue)


def _check_epilogue(epilogue: Any, operands: int) -> None:
    if epilogue is None and not operands:
        return
    if not callable(epilogue):
        raise TypeError(f"epilogue must be a function, which reads any operands, got {epilogue!r}")
    signature = inspect.signature(getattr(epilogue, "py_func", epilogue))
    try:
        signature.bind(*range(3 + operands))
    except TypeError:
        raise TypeError(
            f"epilogue must take an element, its row, its column and {operands} more for the "
            f"operands, got {signature}"
        ) from None


def convolution(
    image: str,
    weight: str,
    arrays: Arrays,
    dtype: np.dtype,
    activation: Any = "relu",
    **settings: Any,
) -> ConvProblem:
    """``image`` and ``weight`` name arrays, or arguments that hold a shape."""
    names = image, weight
    x, filters = (arrays[name].shape if name in arrays else settings.pop(name) for name in names)
    geometry = ConvGeometry.parse(x, filters, **settings, names=names)
    return ConvProblem(geometry, dtype, _fused_activation(activation))


def fused_backward(
    arrays: Arrays, dtype: np.dtype, grad_add_stride: Any, defer: Any, **settings: Any
) -> ConvProblem:
    if "residual" in arrays and "bn2.input" in arrays:
        raise ValueError("pass residual (shortcut mode) or bn2 (dual mode), not both")
    problem = convolution("bn.input", "weight", arrays, dtype, **settings)
    steps = as_pair(grad_add_stride, "grad_add_stride", 1)
    return replace(problem, grad_add_stride=steps, defer=bool(defer))


def conv_bn(
    arrays: Arrays, dtype: np.dtype, eps: Any, momentum: Any, keeps: Any = (), **settings: Any
) -> ConvProblem:
    problem = convolution("x", "weight", arrays, dtype, **settings)
    if math.prod(problem.geometry.output_shape[:3]) == 1:
        raise ValueError(
            "x must give more than one value per channel for batch statistics, "
            f"got an output of the shape {problem.geometry.output_shape}"
        )
    for name, value, most in (("eps", eps, math.inf), ("momentum", momentum, 1)):
        if not isinstance(value, Real):
            raise TypeError(f"{name} must be a number, got {value!r}")
        if not 0 <= float(value) <= most:
            raise ValueError(f"{name} must be between 0 and {most}, got {value}")
    return replace(problem, eps=float(eps), momentum=float(momentum), keeps=keeps)


def elementwise(
    name: str, arrays: Arrays, dtype: np.dtype, activation: Any = "relu", **settings: Any
) -> ElementwiseProblem:
    if not arrays[name].shape:
        raise ValueError(f"{name} must have its channels on a last axis, got the shape ()")
    return ElementwiseProblem(arrays[name].shape, dtype, _fused_activation(activation), **settings)


def _fused_activation(name: Any) -> str:
    if not (isinstance(name, str) and name in CEILINGS):
        raise ValueError(f"activation must be {one_of(tuple(map(repr, CEILINGS)))}, got {name!r}")
    return name


def pooling(
    image: str, arrays: Arrays, dtype: np.dtype, size: Any, keeps: Any = (), **settings: Any
) -> ConvProblem:
    """A pool has the geometry of a convolution that keeps its channels."""
    shape = arrays[image].shape if image in arrays else settings.pop(image)
    geometry = ConvGeometry.parse(shape, (shape[3], shape[3], *size), **settings)
    return ConvProblem(geometry, dtype, keeps=keeps)


def one_dtype_of(allowed: tuple[str, ...], name: str, given: Any) -> np.dtype:
    if name_of(given) not in allowed:
        raise TypeError(f"{name} must be {one_of(allowed)}, got {name_of(given)}")
    return TABLE[name_of(given)].dtype


def one_of(names: tuple[str, ...]) -> str:
    return f"{', '.join(names[:-1])} or {names[-1]}" if names[1:] else names[0]
