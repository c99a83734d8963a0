"""Item assignment as a pure function, which can be differentiated, traced and batched."""

import math
from typing import Any

import numpy as np

from nbops.autodiff import ownership
from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, as_tensor
from nbops.autodiff.state import MODE
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import BOOL, INT64
from nbops.ir import dims
from nbops.ir.dims import Dim, Shape
from nbops.ops.common import narrow, replaced, spec
from nbops.ops.creation import arange, filled
from nbops.ops.elementwise.logic import where
from nbops.ops.shapes.gathering import gather, index_add
from nbops.ops.shapes.indexing import entry_of, is_array, one_for_each_axis, width
from nbops.ops.shapes.layout import broadcast_to, concatenate
from nbops.ops.shapes.slicing import SLICE, WHOLE, sliced_shape, with_slice
from nbops.runtime.devices import CPU, Array, Device


def _last_writes(device: Device, targets: Array, *, size: Dim) -> Array:
    """An assignment through the indices would let repeated ones race."""
    xp, (*batch, count) = device.xp, targets.shape
    rows = math.prod(batch)
    last = xp.zeros(rows * size, np.uint64)
    if targets.size:
        places = targets.reshape(rows, count) + xp.arange(rows)[:, None] * size
        turns = xp.tile(xp.arange(1, count + 1, dtype=np.uint64), rows)
        xp.maximum.at(last, places.ravel(), turns)
    return last.astype(INT64).reshape(*batch, size) - 1


#: For each of ``size`` elements, the last position along the operand's last axis that names it,
#: or -1.
LAST_WRITES = define(
    "last_writes",
    lambda targets, *, size: spec((*targets.shape[:-1], size), INT64),
    _last_writes,
    differentiable=False,
)


def _fitted(values: Tensor, shape: Shape) -> Tensor:
    """NumPy lets the values have further leading axes of size 1."""
    spare = max(values.ndim - len(shape), 0)
    if spare and all(size == 1 for size in values.shape[:spare]):
        values = values.reshape(values.shape[spare:])
    dims.require_broadcastable(values.shape, shape)
    return values


def _put_in_slice(x: Tensor, entries: list[Any], values: Tensor, accumulate: bool) -> Tensor:
    index = tuple(entry for entry in entries if entry is not None)
    region = sliced_shape(x.shape, index)
    sizes = iter(region)
    kept = [entry for entry in entries if entry is None or type(entry) is tuple]
    shape = tuple(1 if entry is None else next(sizes) for entry in kept)
    values = _fitted(values, shape)
    if shape != region:
        values = broadcast_to(values, shape).reshape(region)
    if accumulate:
        values = apply(SLICE, (x,), {"index": index}) + values
    return with_slice(x, index, values)


def _put_by_mask(x: Tensor, entries: list[Any], values: Tensor, accumulate: bool) -> Tensor | None:
    """If a mask's elements all get the same values, a trace need not know how many they are."""
    (place, mask), *others = [each for each in enumerate(entries) if is_array(each[1])]
    if others or mask.dtype != BOOL or any(entry is None for entry in entries):
        return None
    spare = x.ndim - sum(map(width, entries))
    first = sum(spare if entry is Ellipsis else width(entry) for entry in entries[:place])
    index = one_for_each_axis([*replaced(tuple(entries), place, *[WHOLE] * mask.ndim)], x.shape)
    if any(type(entry) is not tuple for entry in index) and values.ndim:
        return None  # beside a mask, a position is an index array too
    region = apply(SLICE, (x,), {"index": tuple(index)})
    axis = sum(type(entry) is tuple for entry in index[:first])
    after = region.ndim - axis - mask.ndim
    if values.ndim > after:
        own = values.ndim - after - 1
        if values.shape[own] != 1:
            return None
        values = values.reshape(replaced(values.shape, own, *[1] * mask.ndim))
    reason = "a mask should have the shape of the axes it indexes"
    dims.unify_shapes(region.shape[axis : axis + mask.ndim], mask.shape, reason)
    values = _fitted(values, region.shape)
    chosen = mask.reshape(mask.shape + (1,) * after)
    return with_slice(
        x, tuple(index), where(chosen, region + values if accumulate else values, region)
    )


def _put_at_positions(x: Tensor, index: Any, values: Tensor, accumulate: bool) -> Tensor:
    targets = arange(x.size, device=x._device).reshape(x.shape)[index]
    values = broadcast_to(_fitted(values, targets.shape), targets.shape).reshape(targets.size)
    flat, targets = x.reshape(x.size), targets.reshape(targets.size)
    if accumulate:
        return index_add(flat, targets, values).reshape(x.shape).copy()
    sources = apply(LAST_WRITES, (targets,), {"size": x.size})
    landed = gather(concatenate([values, filled(x, (1,), 0)]), sources)
    return where(sources >= 0, landed, flat).reshape(x.shape).copy()


def index_put(x: Any, index: Any, values: Any, accumulate: bool = False) -> Tensor:
    """What ``x`` would hold after ``x[index] = values``. For slices, write ``numpy.s_[1:, 0]``.

    Of repeated indices the last wins, or with ``accumulate`` all are added, as in ``numpy.add.at``.
    """
    x = as_tensor(x, values._device if type(values) is Tensor else None)
    values = narrow(as_tensor(values, x._device).to(x._device), x.dtype)
    parts = index if type(index) is tuple else (index,)
    entries, is_traced = list(map(entry_of, parts)), MODE.get().tracer is not None
    if x._device is CPU and not (is_traced or accumulate or x._levels() or values._levels()):
        array = ownership.copy(x._data)
        plain = [as_tensor(part).numpy() if is_array(part) else part for part in parts]
        array[tuple(plain)] = values._data
        return Tensor(array, CPU)
    if not any(map(is_array, entries)):
        return _put_in_slice(x, one_for_each_axis(entries, x.shape), values, accumulate)
    masked = _put_by_mask(x, entries, values, accumulate) if is_traced else None
    return _put_at_positions(x, index, values, accumulate) if masked is None else masked
