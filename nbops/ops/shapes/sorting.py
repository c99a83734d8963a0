"""Sorting. Only the order is a primitive: the values are gathered, which gives their gradient."""

from typing import Any, NamedTuple

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import INT64
from nbops.ir import dims
from nbops.ops.common import narrow, one_axis, spec, widen
from nbops.ops.shapes import slicing
from nbops.ops.shapes.gathering import take_along_axis
from nbops.ops.shapes.layout import ravel
from nbops.runtime.devices import Array, Device


def _argsort(device: Device, x: Array, *, axis: int, kind: Any) -> Array:
    if device.xp is np:
        return narrow(np.argsort(widen(x) if x.dtype.kind == "V" else x, axis, kind), INT64)
    if not x.size:
        return device.xp.zeros(x.shape, INT64)
    return narrow(device.xp.argsort(widen(x), axis), INT64)  # CuPy's is always stable


ARGSORT = define("argsort", lambda x, **attrs: spec(x.shape, INT64), _argsort, differentiable=False)


def order_of(x: Any, axis: int | None, kind: str) -> Tensor:
    """``numpy.argsort``, whose kind decides the order of ties."""
    x = ravel(x) if axis is None or not operand(x).ndim else operand(x)
    return apply(ARGSORT, (x,), {"axis": one_axis(axis or 0, x.ndim), "kind": kind})


def argsort(x: Any, axis: int | None = -1) -> Tensor:
    """The indices that sort ``x`` along an axis. Ties keep their order, and NaN comes last."""
    return order_of(x, axis, "stable")


def sort(x: Any, axis: int | None = -1) -> Tensor:
    """``x`` in ascending order along an axis. Ties keep their order, and NaN comes last."""
    return take_along_axis(x, argsort(x, axis), axis)


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def topk(x: Any, k: int, axis: int = -1, largest: bool = True) -> TopK:
    """The ``k`` largest or smallest elements along an axis, the most extreme first, and where.

    Of ties the earlier comes first. NaN counts as the largest.
    """
    x = operand(x)
    size = x.shape[one_axis(axis, x.ndim)]
    reason = f"topk: k={k} must be between 0 and the length of axis {axis} of {x.shape}"
    dims.require(dims.as_dim(k), "is at least", 0, reason)
    dims.require(size, "is at least", k, reason)
    if largest:  # negating would misplace NaN and unsigned numbers
        order = size - 1 - slicing.flip(argsort(slicing.flip(x, axis), axis), axis)
    else:
        order = argsort(x, axis)
    indices = slicing.slice(order, 0, k, axis=axis).copy()
    return TopK(take_along_axis(x, indices, axis), indices)
