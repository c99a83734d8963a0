"""NumPy's indexing, in terms of slice, reshape, transpose and gather."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from nbops.autodiff import views
from nbops.autodiff.dispatch import apply, apply_unary
from nbops.autodiff.state import MODE
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import BOOL
from nbops.ir import dims
from nbops.ops.common import index_operand, view
from nbops.ops.shapes.gathering import GATHER
from nbops.ops.shapes.layout import expand_dims, transpose, unstack
from nbops.ops.shapes.slicing import SLICE, WHOLE, span
from nbops.runtime.devices import device_of


def entry_of(given: Any) -> Any:
    """None, an ellipsis, a position, a span, or an array of integers or bools."""
    if given is None or given is Ellipsis or type(given) is int:
        return given
    if type(given) is slice:
        return span(given.start, given.stop, given.step)
    if isinstance(given, np.integer | dims.Sym):
        return dims.as_dim(given)
    array = index_operand(given)
    if array.dtype.kind not in "biu":
        raise IndexError(f"an index must be integers, slices or a mask, got {array.dtype}")
    return int(array) if _is_position(array) and MODE.get().tracer is None else array


def _is_position(entry: Any) -> bool:
    """Whether it is a Tensor that would be an integer scalar in NumPy, and so takes a view."""
    return type(entry) is Tensor and not entry.ndim and entry.dtype != BOOL


def is_array(entry: Any) -> bool:
    return hasattr(entry, "dtype")


def width(entry: Any) -> int:
    """How many axes an entry addresses."""
    if entry is None or entry is Ellipsis:
        return 0
    return entry.ndim if is_array(entry) and entry.dtype == BOOL else 1


def one_for_each_axis(entries: list[Any], shape: dims.Shape) -> list[Any]:
    """With the ellipsis filled in, and masks turned into positions."""
    spare = len(shape) - sum(map(width, entries))
    ellipses = sum(entry is Ellipsis for entry in entries)
    if spare < 0:
        raise IndexError(f"too many indices for shape {shape}")
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")
    expanded: list[Any] = []
    axis = 0
    for entry in entries if ellipses else [*entries, Ellipsis]:
        if entry is Ellipsis:
            expanded += [WHOLE] * spare
            axis += spare
        elif is_array(entry) and entry.dtype == BOOL:
            expanded += _positions(entry, shape[axis : axis + entry.ndim])
        else:
            expanded.append(entry)
        axis += width(entry)
    return expanded


def _positions(mask: Any, shape: dims.Shape) -> Any:
    if type(mask) is Tensor:
        mask = mask._concrete("indexing by a mask, whose result's size depends on the data,")
    if not dims.may_equal(mask.shape, shape):
        raise IndexError(f"a mask of shape {mask.shape} cannot index axes of shape {shape}")
    dims.unify_shapes(shape, mask.shape, "a mask should have the shape of the axes it indexes")
    with device_of(mask).activate():
        return mask.nonzero()


def _with_axes_for_scalar_masks(x: Tensor, entries: list[Any]) -> tuple[Tensor, list[Any]]:
    """A mask of no dimensions indexes a new axis of size 1."""
    spare, axis = x.ndim - sum(map(width, entries)), 0
    for place, entry in enumerate(entries):
        if is_array(entry) and not width(entry) and spare >= 0:
            x, entries[place] = expand_dims(x, axis), entry.reshape(1)
        axis += spare if entry is Ellipsis else width(entries[place])
    return x, entries


def getitem(x: Tensor, index: Any) -> Tensor:
    entries = [entry_of(given) for given in (index if type(index) is tuple else (index,))]
    has_arrays = any(map(is_array, entries))
    if has_arrays:
        x, entries = _with_axes_for_scalar_masks(x, entries)

    def is_gathered(entry: Any) -> bool:  # beside an array, NumPy takes a position for one too
        return has_arrays and entry is not None and entry is not ... and type(entry) is not tuple

    places = [place for place, entry in enumerate(entries) if is_gathered(entry)]
    # One element is a scalar in NumPy, and no view.
    is_element = len(entries) == x.ndim and all(
        type(entry) in (int, dims.Sym) or _is_position(entry) for entry in entries
    )
    entries = one_for_each_axis(entries, x.shape)
    spans = tuple(
        [WHOLE if is_gathered(entry) else entry for entry in entries if entry is not None]
    )
    if not has_arrays or any(entry != WHOLE for entry in spans):
        x = (apply_unary if is_element else view)(SLICE, x, {"index": spans})

    kept = [entry for entry in entries if has_arrays or entry is None or type(entry) is tuple]
    new_axes = [axis for axis, entry in enumerate(kept) if entry is None]
    if new_axes:
        x = expand_dims(x, new_axes)
    if not has_arrays:
        return x

    axes = [axis for axis, entry in enumerate(kept) if is_gathered(entry)]
    indices = [kept[axis] for axis in axes]
    if places[-1] - places[0] >= len(places):  # index arrays that stand apart come first
        x = transpose(x, axes + [axis for axis in range(x.ndim) if axis not in axes])
        axes = [0]
    attrs = {"axis": axes[0]}
    y = apply(GATHER, (x, *indices), attrs)
    if is_element or not all(map(_is_position, filter(is_array, indices))):
        return y
    return views.link(y, x, GATHER, attrs, views.Sharing.UNKNOWN)


def rows(x: Tensor) -> Iterator[Tensor]:
    """``iter(x)``. One split serves until the loop writes to ``x``; then each row is taken anew."""
    data, waiting = x._data, unstack(x)[::-1]

    def row(position: int) -> Tensor:
        if x._data is data and waiting:
            return waiting.pop()
        waiting.clear()
        return x[position]

    return map(row, range(len(waiting)))
