"""Defensive copies, so that a caller's in-place write never changes a Tensor or a gradient.

A Tensor's array is never written to. The caller's arrays may be, so they are copied on the way
into anything that lasts, and ours go out read-only or as copies.
"""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nbops.runtime.devices import Array, device_of, is_cupy
from nbops.runtime.devices.storage import aligned, may_overlap

#: The caller's arrays among an op's operands, by their ``id``.
Borrowed = Mapping[int, Array]
NOTHING_BORROWED: Borrowed = {}

_WORTH_SHARING = 1 << 14  # bytes
_snapshots: weakref.WeakValueDictionary[Any, np.ndarray] = weakref.WeakValueDictionary()


def copy(array: Array) -> Array:
    """A dense, writable copy that keeps the order of the axes in memory."""
    array = aligned(array) if is_cupy(array) else array
    with device_of(array).activate():
        return array.copy(order="C" if 0 in array.strides else "K")


def dense(array: Array, order: str) -> Array:
    """The array with the strides of NumPy's ``copy(order)``, copied only if it lacks them."""
    if array.flags.c_contiguous:
        return array
    if order == "K":
        outermost_first = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])
        return array if array.transpose(outermost_first).flags.c_contiguous else copy(array)
    with device_of(array).activate():
        return array.copy()


def laid_out_like(model: Array, array: Array) -> Array:
    """A dense copy of ``array``, whose axes lie in memory as those of ``model`` do."""
    device = device_of(model)
    with device.activate():
        result = device.xp.empty_like(model, order="C" if 0 in model.strides else "K")
        result[...] = array
    return result


def snapshot(array: Array) -> Array:
    """A copy to keep. A loop that saves one large, unchanged array many times pays for one."""
    if array.nbytes < _WORTH_SHARING or not isinstance(array, np.ndarray):
        return copy(array)
    if 0 in array.strides:
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        return np.broadcast_to(distinct.copy(), array.shape)
    key = array.ctypes.data, array.shape, array.strides, array.dtype
    earlier = _snapshots.get(key)
    if earlier is None or not same_bits(earlier, array):
        earlier = _snapshots[key] = copy(array)
    return earlier


def same_bits(a: Array, b: Array) -> bool:
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    bits = f"u{a.dtype.itemsize}"
    with device_of(a).activate():
        return bool((a.view(bits) == b.view(bits)).all())


def unshared(result: Array, borrowed: Borrowed) -> Array:
    """``result``, or its snapshot if it may be a view of one of the caller's arrays."""
    for array in borrowed.values():
        if may_overlap(result, array):
            return snapshot(result)
    return result


def all_unshared(results: Sequence[Array], borrowed: Borrowed) -> list[Array]:
    """``unshared`` for many results, without comparing each with every one of the arrays."""
    owners = {id(_owner(array)) for array in borrowed.values()}
    return [
        result if _owns_memory(owner) and id(owner) not in owners else unshared(result, borrowed)
        for result, owner in zip(results, map(_owner, results), strict=True)
    ]


def is_view_of(result: Array, array: Array) -> bool:
    return _owner(result) is _owner(array)


def _owner(array: Array) -> Any:
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _owns_memory(owner: Any) -> bool:
    if is_cupy(owner):  # its flag is set even on memory that it was lent
        return not isinstance(owner.data.mem, device_of(owner).xp.cuda.UnownedMemory)
    return hasattr(owner, "flags") and owner.flags.owndata
