"""The primitives of ``numpy.linalg``, on stacks of float32 or float64 matrices.

The forward is the array library's. ``cholesky`` and ``eigh`` take symmetric matrices.
"""

import functools
import math
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, as_tensor
from nbops.autodiff.rules import run_decomposition, untraced
from nbops.autodiff.tensor import Tensor
from nbops.autodiff.traits import GradientError
from nbops.ir import Op, Spec, dims
from nbops.ops.common import Function, narrow, same_as_first, spec
from nbops.ops.elementwise.logic import where
from nbops.ops.reductions.scans import products_of_others
from nbops.ops.shapes.diagonals import above_diagonal, diagonal
from nbops.runtime.devices import Array, Device


def _on_tensors(rule: Function) -> Function:
    """Rules are handed bare arrays on the cpu, but these make masks, which needs a device."""

    def convert(part: Any) -> Any:
        if isinstance(part, tuple):
            return tuple(map(convert, part))
        return as_tensor(part) if isinstance(part, np.ndarray | np.generic) else part

    return lambda *operands, **attrs: rule(*convert(operands), **attrs)


def _primitive(name: str, infer: Function, rule: Function, reads: str, **options: Any) -> Op:
    def in_library(device: Device, a: Array, **attrs: Any) -> Any:
        return getattr(device.math.linalg, name)(a, *attrs.values())

    forward = options.pop("forward", in_library)
    return define(name, infer, forward, vjp=_on_tensors(rule), reads=reads, **options)


def _diagonals(a: Tensor) -> Tensor:
    return above_diagonal(a.shape[-2], a.shape[-1], a._device)


def identity_like(a: Tensor) -> Tensor:
    return (_diagonals(a) == 0).astype(a.dtype)


def symmetric(a: Tensor) -> Tensor:
    """The matrices that the lower triangles stand for."""
    return where(_diagonals(a) <= 0, a, a.mT)


def _skew(x: Tensor) -> Tensor:
    return x - x.mT


def _rows(v: Tensor) -> Tensor:
    """Multiplying by this scales a matrix's columns."""
    return v[..., None, :]


def _everywhere(x: Tensor) -> Tensor:
    return x[..., None, None]


def _off_diagonal(x: Tensor, divisor: Tensor) -> Tensor:
    """``x / divisor``, and 0 on the diagonal. A tie gives NaN: no finite value is always right."""
    is_on = _diagonals(x) == 0
    return where(is_on, 0, x / where(is_on, 1, divisor))


# Solving


def _solve_spec(a: Any, b: Any) -> Spec:
    return spec(dims.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], a.dtype)


def _solve(device: Device, a: Array, b: Array) -> Array:
    xp, shape = device.xp, _solve_spec(a, b).shape
    a_size, b = math.prod(a.shape[:-2]), xp.broadcast_to(b, shape)
    if not b.size:
        return xp.empty(shape, a.dtype)
    if a_size > 1:
        return device.math.linalg.solve(xp.broadcast_to(a, shape[:-2] + a.shape[-2:]), b)
    columns = xp.moveaxis(b, -2, 0)  # so that one matrix is factorised once
    x = device.math.linalg.solve(a.reshape(a.shape[-2:]), columns.reshape(shape[-2], -1))
    return xp.ascontiguousarray(xp.moveaxis(x.reshape(columns.shape), 0, -2))


def _solve_vjp(g: Tensor, x: Tensor, a: Tensor, b: Any, *, wanted: Any) -> Any:
    db = solve(a.mT, g)
    return -(db @ x.mT) if wanted[0] else None, db


SOLVE = _primitive("solve", _solve_spec, _solve_vjp, "x0 y0", forward=_solve)


def solve(a: Tensor, b: Tensor) -> Tensor:
    return apply(SOLVE, (a, b))


def inverse(a: Tensor) -> Tensor:
    return solve(a, identity_like(a))


def _rounding_error(dtype: np.dtype) -> float:
    """Relative to the largest, a singular value below this is taken to be 0."""
    return math.sqrt(np.finfo(dtype).eps)


def _check_cutoff(device: Device, g: Array, a: Array, *, rcond: float) -> Array:
    s = device.math.linalg.svd(a, False, False)
    if ((s > _rounding_error(a.dtype) * s[..., :1]) & (s <= rcond * s[..., :1])).any():
        raise GradientError(
            f"pinv with rcond={rcond} cut off singular values that are not 0, so its gradient "
            "would be wrong; compute it from numpy.linalg.svd"
        )
    return device.xp.broadcast_to(g, _checked_spec(g, a).shape)


def _checked_spec(g: Any, a: Any, **attrs: Any) -> Spec:
    return _solve_spec(a, g)


CHECK_CUTOFF = _primitive(
    "check_cutoff", _checked_spec, lambda g, y, *x, **attrs: (g, None), "", forward=_check_cutoff
)


def _pinv_vjp(g: Tensor, p: Tensor, a: Tensor, *, wanted: Any, rcond: float) -> Any:
    """Golub and Pereyra's, for a rank that does not change."""
    if rcond > _rounding_error(a.dtype):
        g = apply(CHECK_CUTOFF, (g, a), {"rcond": rcond})
    left, right = g.mT @ p @ p.mT, p.mT @ p @ g.mT
    return (left - a @ (p @ left) + right - (right @ p) @ a - p.mT @ g @ p.mT,)


PINV = _primitive(
    "pinv",
    lambda a, *, rcond: spec((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype),
    _pinv_vjp,
    "x0 y0",
)


# Factorising


def _cholesky_vjp(g: Tensor, lower: Tensor, a: Any, *, wanted: Any) -> Any:
    middle = symmetric(lower.mT @ where(_diagonals(g) <= 0, g, 0)) / 2
    return (solve(lower.mT, solve(lower.mT, middle).mT),)


CHOLESKY = _primitive("cholesky", same_as_first, _cholesky_vjp, "y0")


def _eigh_vjp(g: Any, y: Any, a: Any, **attrs: Any) -> Any:
    (gw, gv), (w, v) = g, y
    terms = [] if gw is None else [v * _rows(gw)]
    if gv is not None:
        terms.append(v @ _off_diagonal(_skew(v.mT @ gv) / 2, _skew(_rows(w))))
    return (functools.reduce(np.add, terms) @ v.mT,)


EIGH = _primitive(
    "eigh",
    lambda a, *, triangle: (spec(a.shape[:-1], a.dtype), Spec.of(a)),
    _eigh_vjp,
    "y0 y1",
    multiple=True,
)


def _svd_specs(a: Any, *, full_matrices: bool) -> list[Spec]:
    *batch, m, n = a.shape
    k = dims.smaller(m, n)
    shapes = [(m, m), (k,), (n, n)] if full_matrices else [(m, k), (k,), (k, n)]
    return [spec((*batch, *shape), a.dtype) for shape in shapes]


def _through_left_vectors(g: Tensor, u: Tensor, s: Tensor) -> Tensor:
    """The gradient times the right vectors. Columns beyond ``s`` do not turn among themselves."""
    k = s.shape[-1]
    (g, g_rest), (u, rest) = ((x[..., :k], x[..., k:]) for x in (g, u))
    along = u.mT @ g
    turn = _off_diagonal(_skew(along) * _rows(s), _skew(_rows(s)) * (_rows(s) + _rows(s).mT))
    if u.shape[-2] == k:
        return u @ turn
    return u @ turn + (g - u @ along - rest @ (g_rest.mT @ u)) / _rows(s)


def _svd_vjp(g: Any, y: Any, a: Any, **attrs: Any) -> Any:
    (gu, gs, gvh), (u, s, vh) = g, y
    left, right = u[..., : s.shape[-1]], vh[..., : s.shape[-1], :]
    terms = [] if gs is None else [(left * _rows(gs)) @ right]
    if gu is not None:
        terms.append(_through_left_vectors(gu, u, s) @ right)
    if gvh is not None:
        terms.append(left @ _through_left_vectors(gvh.mT, vh.mT, s).mT)
    return (functools.reduce(np.add, terms),)


SVD = _primitive("svd", _svd_specs, _svd_vjp, "y0:", multiple=True)


def thin_svd(a: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return apply(SVD, (a,), {"full_matrices": False})


# Determinants


def _one_for_each(a: Any) -> Spec:
    return spec(a.shape[:-2], a.dtype)


def _slogdet_vjp(g: Any, y: Any, a: Tensor, *, wanted: Any) -> Any:
    """A singular matrix has no finite gradient, and leaves the others of its stack alone."""
    if g[1] is None:
        return (None,)
    sign = _everywhere(y[0].detach())
    return (_everywhere(g[1]) / abs(sign) * inverse(where(sign == 0, identity_like(a), a)).mT,)


SLOGDET = _primitive(
    "slogdet", lambda a: [_one_for_each(a)] * 2, _slogdet_vjp, "x0 y0", multiple=True
)
DET = _primitive(
    "det",
    _one_for_each,
    lambda g, y, a, *, wanted: (_everywhere(g) * apply(COFACTORS, (a,)),),
    "x0",
)


def _rotations(a: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The SVD, and the sign that its rotations give the determinant."""
    u, s, vh = thin_svd(a)
    return u, s, vh, _everywhere(np.sign(apply(DET, (u @ vh,))))


def _others(s: Tensor) -> Tensor:
    return narrow(products_of_others(s, (s.ndim - 1,)), s.dtype)


def _cofactors(a: Tensor) -> Tensor:
    determinant, identity = _everywhere(apply(DET, (a,))), identity_like(a)
    is_singular = abs(determinant) < np.finfo(a.dtype).smallest_normal
    regular = determinant * inverse(where(is_singular, identity, a)).mT
    if not is_singular.any():
        return regular
    u, s, vh, sign = _rotations(where(is_singular, a, identity))
    return where(is_singular, sign * (u * _rows(_others(s))) @ vh, regular)


def _det_hessian(a: Tensor, direction: Tensor) -> Tensor:
    """In the singular vectors' basis the matrix is diagonal, and nothing need be divided."""
    u, s, vh, sign = _rotations(a)
    is_on, e = _diagonals(a) == 0, u.mT @ direction @ vh.mT
    pairs = where(is_on, 0, _others(where(is_on, 1, _rows(s))))  # the products of all but two
    on_diagonal = (pairs * _rows(diagonal(e, 0, -2, -1))).sum(-1, keepdims=True)
    return sign * (u @ where(is_on, on_diagonal, -pairs * e.mT) @ vh)


def _det_hessian_vjp(g: Tensor, y: Any, a: Tensor, e: Tensor, *, wanted: Any) -> Any:
    """The third derivative, which alone needs an inverse."""
    da = None
    if wanted[0]:
        b = inverse(a)
        p, q = b @ e, b @ g
        tp, tq, tpq = (_everywhere(diagonal(x, 0, -2, -1).sum(-1)) for x in (p, q, p @ q))
        terms = (tp * tq - tpq) * identity_like(a) - tq * p - tp * q + p @ q + q @ p
        da = _everywhere(apply(DET, (a,))) * (terms @ b).mT
    return da, apply(DET_HESSIAN, (a, g)) if wanted[1] else None


def _eagerly(function: Function) -> Function:
    return untraced(functools.partial(run_decomposition, function, False))


#: The gradient of the determinant, at singular matrices too.
COFACTORS: Op = _primitive(
    "cofactors",
    same_as_first,
    lambda g, y, a, *, wanted: (apply(DET_HESSIAN, (a, g)),),
    "x0",
    forward=_eagerly(_cofactors),
)
#: The derivative of the cofactors in a direction.
DET_HESSIAN: Op = _primitive(
    "det_hessian", _solve_spec, _det_hessian_vjp, "x0 x1", forward=_eagerly(_det_hessian)
)
