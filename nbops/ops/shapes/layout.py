"""Reshape, transpose, broadcast, concatenate and split: ops that only move elements."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops.autodiff import ownership, views
from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, apply_unary, as_tensor, call, operand
from nbops.autodiff.state import MODE
from nbops.autodiff.tensor import Tensor
from nbops.autodiff.views import Sharing
from nbops.ir import Kind, Op, Spec, Value, dims
from nbops.ir.dims import Dim, Shape
from nbops.ops.common import Axes, Axis, as_shape, one_axis, replaced, some_axes, spec, view
from nbops.ops.creation import filled
from nbops.ops.shapes.slicing import SLICE, WHOLE, span
from nbops.runtime.devices import Array, Device

_CHEAPER_TO_FILL = 1024  # elements; NumPy takes microseconds to set up a broadcast view


def _reshape_spec(x: Any, *, shape: Shape) -> Spec:
    reason = f"shape {x.shape} cannot become {shape}"
    dims.require(math.prod(x.shape), "equals", math.prod(shape), reason)
    return spec(shape, x.dtype)


RESHAPE = define(
    "reshape",
    _reshape_spec,
    lambda device, x, *, shape: x.reshape(shape),
    kind=Kind.LAYOUT,
    vjp=[lambda g, y, x, *, shape: g.reshape(x.shape)],
    reads="",
)


def reshape(x: Any, shape: Any) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    x, shape = operand(x), as_shape(shape)
    free = [axis for axis, size in enumerate(shape) if type(size) is int and size < 0]
    if free:
        rest = math.prod(replaced(shape, free[0]))
        if len(free) > 1 or shape[free[0]] != -1 or rest == 0:
            raise ValueError(f"reshape: shape {x.shape} cannot become {shape}")
        shape = replaced(shape, free[0], math.prod(x.shape) // rest)
    attrs = {"shape": shape}
    y = apply_unary(RESHAPE, x, attrs)
    if type(y._data) is Value:
        sharing = Sharing.UNKNOWN if _merges_axes(x.shape, shape) else Sharing.WRITABLE
        return views.link(y, x, RESHAPE, attrs, sharing)
    if type(x) is Tensor and ownership.is_view_of(y._data, x._data):
        views.link(y, x, RESHAPE, attrs)
    return y


def _merges_axes(old: Shape, new: Shape) -> bool:
    """Splitting axes never copies. Merging them does if the strides do not line up."""
    boundaries = list(itertools.accumulate(new, operator.mul, initial=1))
    return any(at not in boundaries for at in itertools.accumulate(old, operator.mul))


def ravel(x: Any) -> Tensor:
    """Flatten ``x`` to one dimension."""
    x = operand(x)
    if type(x) is not Tensor:
        return reshape(x, -1)
    # Unlike reshape, NumPy's ravel copies whatever is not contiguous.
    if MODE.get().tracer is None:
        return reshape(x if x._data.flags.c_contiguous else x.copy(), -1)
    y = reshape(x, -1)
    if x._origin is not None:
        y._origin.sharing = Sharing.UNKNOWN
    return y


def expand_dims(x: Any, axis: int | Sequence[int]) -> Tensor:
    """Insert new axes of size 1."""
    x = operand(x)
    ndim = x.ndim + (len(axis) if isinstance(axis, Sequence) else 1)
    new, sizes = some_axes(axis, ndim), iter(x.shape)
    return reshape(x, [1 if position in new else next(sizes) for position in range(ndim)])


def squeeze(x: Any, axis: Axis = None) -> Tensor:
    """Remove the given axes of size 1, or all of them."""
    x = operand(x)
    if axis is None:
        axis = [position for position, size in enumerate(x.shape) if size == 1]
        for size in x.shape:
            if not dims.is_concrete([size]):
                dims.require(size, "differs from", 1, "squeeze with no axis would drop it")
    axes = some_axes(axis, x.ndim)
    for position in axes:
        dims.require(x.shape[position], "equals", 1, f"squeeze: axis {position} of {x.shape}")
    return reshape(x, [size for position, size in enumerate(x.shape) if position not in axes])


@functools.cache
def _inverse(axes: Axes) -> Axes:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


TRANSPOSE = define(
    "transpose",
    lambda x, *, axes: spec(tuple(x.shape[axis] for axis in axes), x.dtype),
    lambda device, x, *, axes: x.transpose(axes),
    kind=Kind.LAYOUT,
    vjp=[lambda g, y, x, *, axes: g.transpose(_inverse(axes))],
    reads="",
)


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """Permute the axes into the given order, or reverse them."""
    x = operand(x)
    ndim = x.ndim
    if axes is None:
        return view(TRANSPOSE, x, {"axes": tuple(range(ndim - 1, -1, -1))})
    order = tuple([one_axis(axis, ndim) for axis in as_shape(axes)])
    if sorted(order) != list(range(ndim)):
        raise ValueError(f"transpose: {axes} is not an order of {ndim} axes")
    return view(TRANSPOSE, x, {"axes": order})


def swapaxes(x: Any, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = operand(x)
    order = list(range(x.ndim))
    first, second = one_axis(axis1, x.ndim), one_axis(axis2, x.ndim)
    order[first], order[second] = second, first
    return transpose(x, order)


def _broadcast_spec(x: Any, *, shape: Shape) -> Spec:
    dims.require_broadcastable(x.shape, shape)
    return spec(shape, x.dtype)


def _broadcast_on_cpu(x: Array, *, shape: Shape) -> Array:
    if x.ndim > len(shape) or math.prod(shape) > _CHEAPER_TO_FILL:
        return np.broadcast_to(x, shape)
    result = np.empty(shape, x.dtype)
    result[...] = x
    return result


BROADCAST_TO = define(
    "broadcast_to",
    _broadcast_spec,
    lambda device, x, *, shape: device.xp.broadcast_to(x, shape),
    on_cpu=_broadcast_on_cpu,
    kind=Kind.LAYOUT,
    vjp=[lambda g, y, x, *, shape: g],
    reads="",
)


def broadcast_to(x: Any, shape: Any) -> Tensor:
    """Broadcast ``x`` along new axes and axes of size 1."""
    attrs = {"shape": as_shape(shape)}
    y = apply_unary(BROADCAST_TO, x, attrs)
    return views.link(y, x, BROADCAST_TO, attrs, Sharing.READ_ONLY)


def _concatenate_spec(*parts: Any, axis: int) -> Spec:
    others = replaced(parts[0].shape, axis, 0)
    for part in parts[1:]:
        reason = f"shapes {parts[0].shape} and {part.shape} should differ only along axis {axis}"
        if len(part.shape) != len(others):
            raise ValueError(reason)
        others = dims.unify_shapes(others, replaced(part.shape, axis, 0), reason)
    return spec(replaced(others, axis, sum(part.shape[axis] for part in parts)), parts[0].dtype)


CONCATENATE = define(
    "concatenate",
    _concatenate_spec,
    lambda device, *parts, axis: device.xp.concatenate(parts, axis),
    kind=Kind.LAYOUT,
    promote_from=0,
    vjp=lambda g, y, *parts, wanted, axis: call(
        SPLIT, g, axis=axis, sizes=tuple(part.shape[axis] for part in parts)
    ),
    reads="",
)


def _operands(arrays: Sequence[Any], name: str) -> list[Any]:
    parts = [operand(array) for array in arrays]
    if not parts:
        raise ValueError(f"{name} needs at least one array")
    return parts


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Tensor:
    """Join arrays along an existing axis."""
    parts = _operands(arrays, "concatenate")
    if axis is None:
        parts, axis = [ravel(part) for part in parts], 0
    return apply(CONCATENATE, parts, {"axis": one_axis(axis, parts[0].ndim)})


def _split_spec(x: Any, *, axis: int, sizes: Shape) -> list[Spec]:
    reason = f"sizes {sizes} do not divide axis {axis} of {x.shape}"
    dims.require(sum(sizes), "equals", x.shape[axis], reason)
    return [spec(replaced(x.shape, axis, size), x.dtype) for size in sizes]


def _split(device: Device, x: Array, *, axis: int, sizes: Shape) -> list[Array]:
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [x[(slice(None),) * axis + (slice(start, stop),)] for start, stop in bounds]


def _split_vjp(g: Any, y: Any, x: Any, *, wanted: Any, axis: int, sizes: Shape) -> Any:
    some = next(part for part in g if part is not None)
    parts = [
        filled(some, replaced(x.shape, axis, size), 0) if part is None else part
        for part, size in zip(g, sizes, strict=True)
    ]
    return (call(CONCATENATE, *parts, axis=axis),)


SPLIT: Op = define(
    "split", _split_spec, _split, kind=Kind.LAYOUT, multiple=True, vjp=_split_vjp, reads=""
)


def split(x: Any, indices_or_sections: int | Sequence[Dim], axis: int = 0) -> list[Tensor]:
    """Split ``x`` into that many equal parts, or at those indices."""
    x = operand(x)
    axis = one_axis(axis, x.ndim)
    length = x.shape[axis]
    if isinstance(indices_or_sections, int | np.integer):
        sections = int(indices_or_sections)
        reason = f"split: axis {axis} of {x.shape} does not divide into {sections} equal parts"
        dims.require(sections, "is at least", 1, reason)
        dims.require(length % sections, "equals", 0, reason)
        sizes = (length // sections,) * sections
    else:
        cuts = [_position(cut, length) for cut in as_shape(indices_or_sections)]
        sizes = tuple(stop - start for start, stop in itertools.pairwise([0, *cuts, length]))
        for size in sizes:
            dims.require(size, "is at least", 0, f"split: the indices {cuts} must not decrease")
    parts = list(apply(SPLIT, (x,), {"axis": axis, "sizes": sizes}))
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    partition = object()
    for part, (start, stop) in zip(parts, bounds, strict=True):
        index = replaced((WHOLE,) * x.ndim, axis, span(start, stop))
        views.link(part, x, SLICE, {"index": index}, partition=partition)
    return parts


def _position(index: Dim, length: Dim) -> Dim:
    if type(index) is int and index < 0:
        return dims.larger(length + index, 0)
    return dims.smaller(index, length)


def unstack(x: Any, *, axis: int = 0) -> list[Tensor]:
    """The slices of ``x`` along an axis."""
    x = as_tensor(x)
    if not x.ndim:
        raise TypeError("an array of no dimensions has no slices")
    count = operator.index(x.shape[one_axis(axis, x.ndim)])
    parts = [squeeze(part, axis) for part in split(x, count, axis)] if count else []
    return parts if x.ndim > 1 else [part.copy() for part in parts]  # NumPy's scalars are no views


def _stack_spec(*parts: Any, axis: int) -> Spec:
    shape = parts[0].shape
    for part in parts[1:]:
        shape = dims.unify_shapes(shape, part.shape, "the arrays should have one shape")
    return spec((*shape[:axis], len(parts), *shape[axis:]), parts[0].dtype)


def _stack_decomposition(*parts: Tensor, axis: int) -> Tensor:
    _stack_spec(*parts, axis=axis)
    return concatenate([expand_dims(part, axis) for part in parts], axis)


STACK = define(
    "stack",
    _stack_spec,
    lambda device, *parts, axis: device.xp.stack(parts, axis),
    promote_from=0,
    decomposition=_stack_decomposition,
)


def stack(arrays: Sequence[Any], axis: int = 0) -> Tensor:
    """Join arrays along a new axis."""
    arrays = list(arrays)
    ndim = _operands(arrays[:1], "stack")[0].ndim
    return apply(STACK, arrays, {"axis": one_axis(axis, ndim + 1)})
