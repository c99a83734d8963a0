"""Strided slices, their gradient, flipping, and padding with a constant.

An ``index`` attribute has one entry for each axis: a position, which drops the axis, or
``(start, stop, step)`` with Python's meaning.
"""

import builtins
from typing import Any

from nbops.autodiff import ownership
from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, apply_unary, call, operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import Kind, Op, Spec, dims
from nbops.ir.dims import Dim, Shape
from nbops.ir.execution import unscalar
from nbops.ops.common import Axis, one_axis, replaced, same_as_first, some_axes, spec, view
from nbops.ops.creation import filled
from nbops.runtime.devices import Array, Device

Index = tuple[Any, ...]
Widths = tuple[tuple[int, int], ...]
WHOLE = (None, None, 1)


def span(start: Dim = None, stop: Dim = None, step: int | None = None) -> tuple[Dim, Dim, int]:
    """A slice as an entry of an ``index`` attribute."""
    step = 1 if step is None else int(dims.as_dim(step))
    if step == 0:
        raise ValueError("a slice's step cannot be 0")
    start, stop = (None if bound is None else dims.as_dim(bound) for bound in (start, stop))
    return start, stop, step


def _python_index(index: Index) -> tuple[Any, ...]:
    return tuple([builtins.slice(*entry) if type(entry) is tuple else entry for entry in index])


def _from_the_end(bound: Dim) -> bool:
    """Python counts a negative bound from the end, so a symbolic one must keep its sign."""
    if type(bound) is int:
        return bound < 0
    negative = bool(bound.expression.is_nonpositive)
    reason = f"the slice bound {bound} must not change sign"
    dims.require(-bound - 1 if negative else bound, "is at least", 0, reason)
    return negative


def _length(size: Dim, start: Dim, stop: Dim, step: int) -> Dim:
    if dims.is_concrete((size, start, stop)):
        return len(range(size)[start:stop:step])
    if step < 0:  # as long as the forward slice of the reversed axis
        start, stop = (None if bound is None else -1 - bound for bound in (start, stop))
    if start is None:
        start = 0
    elif _from_the_end(start):
        start = dims.larger(size + start, 0)
    if stop is None:
        stop = size
    else:
        stop = size + stop if _from_the_end(stop) else dims.smaller(stop, size)
    return (dims.larger(stop - start, 0) + abs(step) - 1) // abs(step)


def sliced_shape(shape: Shape, index: Index) -> Shape:
    sizes = []
    for axis, (size, entry) in enumerate(zip(shape, index, strict=True)):
        if type(entry) is tuple:
            sizes.append(size if entry == WHOLE else _length(size, *entry))
            continue
        reason = f"index {entry} is out of bounds for axis {axis} with size {size}"
        needed = -entry if _from_the_end(entry) else entry + 1
        if dims.is_concrete((size, needed)) and size < needed:
            raise IndexError(reason)
        dims.require(size, "is at least", needed, reason)
    return tuple(sizes)


def _unslice(device: Device, x: Array, *, index: Index, shape: Shape) -> Array:
    result = device.xp.zeros(shape, x.dtype)
    result[_python_index(index)] = x
    return result


SLICE = define(
    "slice",
    lambda x, *, index: spec(sliced_shape(x.shape, index), x.dtype),
    lambda device, x, *, index: x[_python_index(index)],
    kind=Kind.LAYOUT,
    vjp=[lambda g, y, x, *, index: call(UNSLICE, g, index=index, shape=x.shape)],
    reads="",
)
#: Zeros of ``shape``, with the operand at ``index``.
UNSLICE: Op = define(
    "unslice",
    lambda x, *, index, shape: spec(shape, x.dtype),
    _unslice,
    kind=Kind.LAYOUT,
    vjp=[lambda g, y, x, *, index, shape: call(SLICE, g, index=index)],
    reads="",
)


def _set_slice(device: Device, x: Array, value: Array, *, index: Index) -> Array:
    result = ownership.copy(unscalar(x))
    result[_python_index(index)] = value
    return result


#: The first operand, with the second broadcast to ``index``.
SET_SLICE: Op = define(
    "set_slice",
    same_as_first,
    _set_slice,
    kind=Kind.LAYOUT,
    vjp=[
        lambda g, y, x, value, *, index: call(SET_SLICE, g, filled(g, (), 0), index=index),
        lambda g, y, x, value, *, index: call(SLICE, g, index=index),
    ],
    reads="",
)


def with_slice(x: Tensor, index: Index, value: Tensor) -> Tensor:
    """``x`` with ``value``, of its dtype, at ``index``."""
    return apply(SET_SLICE, (x, value), {"index": index})


def slice(x: Any, start: Dim = None, stop: Dim = None, step: int = 1, *, axis: int = 0) -> Tensor:
    """``x[start:stop:step]`` along one axis."""
    x = operand(x)
    index = replaced((WHOLE,) * x.ndim, one_axis(axis, x.ndim), span(start, stop, step))
    return view(SLICE, x, {"index": index})


def flip(x: Any, axis: Axis = None) -> Tensor:
    """Reverse the order of the elements along the given axes."""
    x = operand(x)
    axes = some_axes(axis, x.ndim)
    index = tuple(span(step=-1) if position in axes else WHOLE for position in range(x.ndim))
    return (view if x.ndim else apply_unary)(SLICE, x, {"index": index})


def _interior(widths: Widths) -> Index:
    return tuple(span(before or None, -after or None) for before, after in widths)


def _pad_spec(x: Any, *, widths: Widths, value: float) -> Spec:
    return spec(
        tuple(size + sum(both) for size, both in zip(x.shape, widths, strict=True)), x.dtype
    )


def _pad(device: Device, x: Array, *, widths: Widths, value: float) -> Array:
    result = device.math.full(_pad_spec(x, widths=widths, value=value).shape, value, x.dtype)
    result[_python_index(_interior(widths))] = x
    return result


PAD = define(
    "pad",
    _pad_spec,
    _pad,
    kind=Kind.LAYOUT,
    vjp=[lambda g, y, x, *, widths, value: call(SLICE, g, index=_interior(widths))],
    reads="",
)
