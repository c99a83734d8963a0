"""``numpy.linalg``: its arguments and results, around the primitives of ``factorisations``."""

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbops.autodiff.dispatch import apply
from nbops.autodiff.tensor import Tensor
from nbops.ir import Op, dims
from nbops.ops.common import Axis, Function, float_operand, narrow, some_axes, widen
from nbops.ops.contractions import of_one_type
from nbops.ops.numpy_functions import factorisations, sums
from nbops.ops.numpy_functions.arranging import moveaxis
from nbops.ops.numpy_functions.factorisations import identity_like, symmetric, thin_svd
from nbops.ops.products import matmul
from nbops.ops.reductions import statistics
from nbops.ops.reductions.primitives import reduced_shape
from nbops.ops.shapes.diagonals import diagonal
from nbops.ops.shapes.layout import broadcast_to


class EighResult(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class SVDResult(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class SlogdetResult(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


def _matrices(a: Tensor, name: str, square: bool = True) -> Tensor:
    reason = f"{name} needs {'square ' * square}matrices in the last two axes, got shape {a.shape}"
    if a.ndim < 2 or (square and not dims.may_equal(a.shape[-1:], a.shape[-2:-1])):
        raise np.linalg.LinAlgError(reason)
    if square and a.shape[-1] != a.shape[-2]:
        dims.require(a.shape[-1], "equals", a.shape[-2], reason)
    return a


def _factorise(op: Op, a: Tensor, **attrs: Any) -> Any:
    """The libraries have no 16-bit floats."""
    a = float_operand(a)
    results = apply(op, (widen(a),), attrs)
    return [narrow(y, a.dtype) for y in results] if op.multiple else narrow(results, a.dtype)


def _solve(a: Any, b: Any) -> Tensor:
    a, b = map(float_operand, of_one_type([a, b], "solve"))
    columns = b[:, None] if b.ndim == 1 else b
    reason = f"solve: the matrices {a.shape} do not fit the right-hand sides {b.shape}"
    dims.require(
        _matrices(a, "solve").shape[-1], "equals", columns.shape[-2] if b.ndim else -1, reason
    )
    x = narrow(factorisations.solve(widen(a), widen(columns)), a.dtype)
    return x[..., 0].copy() if b.ndim == 1 else x


def _inv(a: Tensor) -> Tensor:
    a = float_operand(_matrices(a, "inv"))
    return narrow(factorisations.inverse(widen(a)), a.dtype)


def _pinv(a: Tensor, rcond: float | None = None) -> Tensor:
    cutoff = 1e-15 if rcond is None else float(rcond)
    return _factorise(factorisations.PINV, _matrices(a, "pinv", square=False), rcond=cutoff)


def _cholesky(a: Tensor, /, *, upper: bool = False) -> Tensor:
    if upper:
        return _cholesky(_matrices(a, "cholesky").mT).mT.copy()
    return _factorise(factorisations.CHOLESKY, symmetric(_matrices(a, "cholesky")))


def _eigh(a: Tensor, UPLO: str = "L") -> EighResult:
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"UPLO must be 'L' or 'U', got {UPLO!r}")
    a, triangle = _matrices(a, "eigh"), UPLO.upper()  # the vectors' signs depend on it
    whole = symmetric(a.mT if triangle == "U" else a)
    return EighResult(*_factorise(factorisations.EIGH, whole, triangle=triangle))


def _svd(a: Tensor, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    a, full = _matrices(a, "svd", square=False), bool(full_matrices and compute_uv)
    found = SVDResult(*_factorise(factorisations.SVD, a, full_matrices=full))
    return found if compute_uv else found.S


def _matrix_power(a: Tensor, n: int) -> Tensor:
    n, a = operator.index(n), _matrices(a, "matrix_power")
    power, factors = _inv(a) if n < 0 else a, []
    for place, bit in enumerate(f"{abs(n):b}"[::-1]):
        power = narrow(power @ power, power.dtype) if place else power
        factors += [power] * int(bit)
    if not factors:
        return broadcast_to(identity_like(a), a.shape).copy()
    return functools.reduce(lambda x, y: narrow(x @ y, x.dtype), factors)


def vector_norm(x: Tensor, /, *, axis: Axis = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    x, axes = float_operand(x), some_axes(axis, x.ndim)
    if isinstance(ord, str):
        raise ValueError(f"ord={ord!r} is a norm of matrices, not of vectors")
    if ord == 0:
        return narrow((x != 0).sum(axes, keepdims=keepdims), x.dtype)
    if ord == -math.inf:
        return abs(x).min(axes, keepdims=keepdims)
    return statistics.vector_norm(x, float(ord), axes, keepdims)


def _extreme(x: Tensor, order: float) -> Tensor:
    return vector_norm(x, axis=-1, ord=math.copysign(math.inf, order))


def matrix_norm(x: Tensor, /, *, keepdims: bool = False, ord: Any = "fro") -> Tensor:
    x = float_operand(_matrices(x, "matrix_norm", square=False))
    if ord in ("fro", "f", None):
        y = statistics.norm(x, axis=(-2, -1))
    elif ord in (1, -1, math.inf, -math.inf):
        y = _extreme(abs(widen(x)).sum(-2 if abs(ord) == 1 else -1), ord)
    elif ord in (2, -2, "nuc"):
        s = thin_svd(widen(x))[1]
        y = s.sum(-1) if ord == "nuc" else _extreme(s, ord)
    else:
        raise ValueError(f"ord={ord!r} is no matrix norm: use 'fro', 'nuc', ±1, ±2 or ±inf")
    return narrow(y[..., None, None].copy() if keepdims else y, x.dtype)


def _norm(x: Tensor, ord: Any = None, axis: Axis = None, keepdims: bool = False) -> Tensor:
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if ord is None or ord == "fro":
        return statistics.norm(x, ord, axis, keepdims)
    if len(axes) <= 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ValueError(f"norm: ord={ord!r} needs one axis or two, got axis={axis} of {x.shape}")
    y = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return y.reshape(reduced_shape(x.shape, axes, keepdims)).copy()


FUNCTIONS: dict[str, Function] = {
    "solve": _solve,
    "inv": _inv,
    "pinv": _pinv,
    "det": lambda a: _factorise(factorisations.DET, _matrices(a, "det")),
    "slogdet": lambda a: SlogdetResult(
        *_factorise(factorisations.SLOGDET, _matrices(a, "slogdet"))
    ),
    "cholesky": _cholesky,
    "eigh": _eigh,
    "eigvalsh": lambda a, UPLO="L": _eigh(a, UPLO).eigenvalues,
    "svd": _svd,
    "svdvals": lambda x: _svd(x, compute_uv=False),
    "matrix_power": _matrix_power,
    "norm": _norm,
    "vector_norm": vector_norm,
    "matrix_norm": matrix_norm,
    "matmul": matmul,
    "tensordot": sums.tensordot,
    "vecdot": sums.vecdot,
    "outer": sums.outer,
    "cross": lambda a, b, *, axis=-1: sums.cross(a, b, axis=axis),
    "matrix_transpose": lambda x: x.mT,
    "diagonal": lambda x, *, offset=0: diagonal(x, offset, -2, -1),
    "trace": lambda x, *, offset=0, dtype=None: sums.trace(x, offset, -2, -1, dtype),
}
