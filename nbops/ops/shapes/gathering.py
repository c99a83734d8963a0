"""Gather, scatter-add and embedding: reading and adding at integer indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import FLOAT64, INT64, is_float, wide
from nbops.ir import Spec, dims
from nbops.ir.dims import Shape
from nbops.ops.common import SHORT_SUM, integer_operand, narrow, one_axis, replaced, spec
from nbops.ops.creation import filled
from nbops.ops.shapes.layout import ravel
from nbops.runtime.devices import CPU, Array, Device


def _checked(device: Device, shape: Shape, indices: Sequence[Array], axis: int) -> Sequence[Array]:
    """CuPy wraps an index that is out of bounds, where NumPy raises."""
    if device is not CPU:
        for position, index in enumerate(indices, axis):
            size = shape[position]
            for extreme in (int(index.min()), int(index.max())) if index.size else ():
                if not -size <= extreme < size:
                    raise IndexError(
                        f"index {extreme} is out of bounds for axis {position} with size {size}"
                    )
    return indices


def _from_axis(device: Device, shape: Shape, indices: Sequence[Array], axis: int) -> tuple:
    return (slice(None),) * axis + tuple(_checked(device, shape, indices, axis))


def _along_axis(device: Device, shape: Shape, indices: Array, axis: int) -> tuple:
    grid = [
        device.xp.arange(size).reshape(replaced((1,) * len(shape), position, size))
        for position, size in enumerate(shape)
    ]
    return replaced(tuple(grid), axis, *_checked(device, shape, [indices], axis))


def _piles_up(x: Array, index: tuple, updates: Array) -> bool:
    """Whether to add in float64: NumPy adds one update after another, and many may land on one
    element. Widening a large table for a few of its rows would cost more than the adding.
    """
    count = math.prod(np.broadcast_shapes(*[getattr(part, "shape", ()) for part in index]))
    return count > SHORT_SUM and 8 * max(count, updates.size) >= x.size


def _add_at(device: Device, x: Array, index: tuple, updates: Array) -> Array:
    is_long = device is CPU and is_float(x.dtype) and _piles_up(x, index, updates)
    result = x.astype(FLOAT64 if is_long else wide(x.dtype), order="C")
    updates = narrow(updates, result.dtype)
    if device is CPU:
        np.add.at(result, index, updates)
    else:
        targets = device.xp.arange(x.size).reshape(x.shape)[index]
        values = device.xp.broadcast_to(updates, targets.shape)
        _add_in_order(device.xp, result.reshape(-1), targets.ravel(), values.ravel())
    return narrow(result, x.dtype)


def _add_in_order(xp: Any, flat: Array, targets: Array, values: Array) -> None:
    """Sort by target and sum each run by doubling: atomics would round differently every time."""
    if not targets.size:
        return
    order = xp.argsort(targets, kind="stable")
    targets, sums = targets[order], values[order]
    reach = 1
    while (same_run := targets[reach:] == targets[:-reach]).any():
        sums[reach:] += xp.where(same_run, sums[:-reach], xp.zeros((), sums.dtype))
        reach *= 2
    ends_run = xp.concatenate([targets[1:] != targets[:-1], xp.ones(1, bool)])
    flat[targets[ends_run]] += sums[ends_run]


def _gather_spec(x: Any, *indices: Any, axis: int) -> Spec:
    picked = dims.broadcast_shapes(*[index.shape for index in indices])
    return spec((*x.shape[:axis], *picked, *x.shape[axis + len(indices) :]), x.dtype)


def _gather_vjp(g: Any, y: Any, x: Any, *indices: Any, axis: int) -> Any:
    return call(INDEX_ADD, filled(g, x.shape, 0), g, *indices, axis=axis)


def _index_add_spec(x: Any, updates: Any, *indices: Any, axis: int) -> Spec:
    dims.require_broadcastable(updates.shape, _gather_spec(x, *indices, axis=axis).shape)
    return spec(x.shape, x.dtype)


def _index_add_vjp(g: Any, y: Any, x: Any, updates: Any, *indices: Any, **attrs: Any) -> Any:
    picked = call(GATHER, g, *indices, axis=attrs["axis"]) if attrs["wanted"][1] else None
    return g, picked, *[None] * len(indices)


#: ``x[:, ..., i, j, ...]``: the index arrays broadcast, and address the axes from ``axis`` on.
GATHER = define(
    "gather",
    _gather_spec,
    lambda device, x, *indices, axis: x[_from_axis(device, x.shape, indices, axis)],
    vjp=[_gather_vjp],
    reads="x1:",
)
INDEX_ADD = define(
    "index_add",
    _index_add_spec,
    lambda device, x, updates, *indices, axis: _add_at(
        device, x, _from_axis(device, x.shape, indices, axis), updates
    ),
    vjp=_index_add_vjp,
    reads=("", "x2:"),
)


def gather(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """The slices of ``x`` at ``indices`` along an axis, as ``numpy.take`` gives them."""
    x, indices = operand(x), integer_operand(indices, "indices")
    return apply(GATHER, (x, indices), {"axis": one_axis(axis, x.ndim)})


def index_add(x: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """``x`` with ``updates`` added to the slices that ``gather`` would read."""
    x, indices = operand(x), integer_operand(indices, "indices")
    operands = x, narrow(operand(updates), x.dtype), indices
    return apply(INDEX_ADD, operands, {"axis": one_axis(axis, x.ndim)})


def _take_spec(x: Any, indices: Any, *, axis: int) -> Spec:
    return spec(dims.broadcast_shapes(replaced(x.shape, axis, 1), indices.shape), x.dtype)


def _scatter_spec(x: Any, indices: Any, updates: Any, *, axis: int) -> Spec:
    dims.require_broadcastable(updates.shape, _take_spec(x, indices, axis=axis).shape)
    return spec(x.shape, x.dtype)


def _scatter_vjp(g: Any, y: Any, x: Any, indices: Any, updates: Any, **attrs: Any) -> Any:
    wanted = attrs["wanted"][2]
    return g, None, call(TAKE_ALONG_AXIS, g, indices, axis=attrs["axis"]) if wanted else None


def _take_vjp(g: Any, y: Any, x: Any, indices: Any, *, axis: int) -> Any:
    return call(SCATTER_ADD, filled(g, x.shape, 0), indices, g, axis=axis)


TAKE_ALONG_AXIS = define(
    "take_along_axis",
    _take_spec,
    lambda device, x, indices, *, axis: x[_along_axis(device, x.shape, indices, axis)],
    vjp=[_take_vjp],
    reads="x1",
)
SCATTER_ADD = define(
    "scatter_add",
    _scatter_spec,
    lambda device, x, indices, updates, *, axis: _add_at(
        device, x, _along_axis(device, x.shape, indices, axis), updates
    ),
    vjp=_scatter_vjp,
    reads=("", "", "x1"),
)


def _of_same_rank(x: Any, indices: Any, name: str, alternative: str) -> Any:
    indices = integer_operand(indices, "indices")
    if indices.ndim != x.ndim:
        raise ValueError(
            f"{name}: indices {indices.shape} should have as many dimensions as x {x.shape}; "
            f"for whole slices, use {alternative}"
        )
    return indices


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Tensor:
    """One element of ``x`` for each index, looked up along an axis."""
    x = ravel(x) if axis is None else operand(x)
    indices = _of_same_rank(x, indices, "take_along_axis", "gather")
    return apply(TAKE_ALONG_AXIS, (x, indices), {"axis": one_axis(axis or 0, x.ndim)})


def scatter_add(x: Any, indices: Any, updates: Any, axis: int = 0) -> Tensor:
    """``x`` with ``updates`` added to the elements that ``take_along_axis`` would read."""
    x = operand(x)
    indices = _of_same_rank(x, indices, "scatter_add", "index_add")
    operands = x, indices, narrow(operand(updates), x.dtype)
    return apply(SCATTER_ADD, operands, {"axis": one_axis(axis, x.ndim)})


def refusing_negatives(indices: Any, size: dims.Dim) -> Any:
    """Move negative indices out of bounds, as labels do not count from the end."""
    indices = narrow(indices, INT64)
    return np.where(indices < 0, indices - size, indices)


def _embedding_spec(indices: Any, weight: Any) -> Spec:
    return spec((*indices.shape, *weight.shape[1:]), weight.dtype)


EMBEDDING = define(
    "embedding",
    _embedding_spec,
    decomposition=lambda indices, weight: gather(
        weight, refusing_negatives(indices, weight.shape[0])
    ),
)


def embedding(indices: Any, weight: Any) -> Tensor:
    """The rows of ``weight`` at ``indices``, which must not be negative."""
    indices, weight = integer_operand(indices, "embedding's first argument"), operand(weight)
    if weight.ndim != 2:
        raise ValueError(f"embedding: weight should have 2 dimensions, got {weight.shape}")
    return apply(EMBEDDING, (indices, weight))
