"""Array memory, alike for NumPy and CuPy: addresses, alignment, overlap and read-only views."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Array = Any  # a NumPy or a CuPy array


def is_cupy(array: Any) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(array, cupy.ndarray)


def address_of(array: Array) -> int:
    """The address of the first element."""
    return array.data.ptr if is_cupy(array) else array.__array_interface__["data"][0]


def byte_bounds(array: Array) -> tuple[int, int]:
    """The lowest address of an array with elements, and the one past its highest."""
    low = high = address_of(array)
    for size, stride in zip(array.shape, array.strides, strict=True):
        low += min((size - 1) * stride, 0)
        high += max((size - 1) * stride, 0)
    return low, high + array.itemsize


def may_overlap(a: Array, b: Array) -> bool:
    """Whether their bounds overlap. CuPy's own test misses two imports of the same memory."""
    if not is_cupy(a):
        return not is_cupy(b) and np.may_share_memory(a, b)
    if not (is_cupy(b) and a.size and b.size):
        return False
    (a_low, a_high), (b_low, b_high) = byte_bounds(a), byte_bounds(b)
    return a_low < b_high and b_low < a_high


def is_aligned(array: Array) -> bool:
    """Whether every element lies on a multiple of its size. If not, a GPU faults on it."""
    return math.gcd(address_of(array), *array.strides) % array.itemsize == 0


def aligned(array: Array) -> Array:
    """The array, or a copy of it if it is not aligned."""
    if is_aligned(array):
        return array
    if not is_cupy(array):
        return array.copy()
    with array.device:
        copy = sys.modules["cupy"].empty(array.shape, array.dtype)
    assign(copy, array)
    return copy


def assign(target: Array, source: Array) -> None:
    """``target[...] = source`` for arrays of one shape, dtype and device, aligned or not."""
    if is_cupy(target) and not (is_aligned(target) and is_aligned(source)):
        target, source = _as_bytes(target), _as_bytes(source)
    with target.device if is_cupy(target) else contextlib.nullcontext():
        target[...] = source


def steps_of(array: Array) -> tuple[int, ...]:
    """Its strides, but for axes of one element, where they may be anything."""
    return tuple([step for size, step in zip(array.shape, array.strides, strict=True) if size > 1])


def memory_order(array: Array) -> list[int]:
    """Its axes, outermost first."""
    steps = [abs(stride) if 0 not in array.strides else 0 for stride in array.strides]
    return sorted(range(array.ndim), key=lambda axis: -steps[axis])


def in_same_order(copy: Callable[[Array], Array], array: Array) -> Array:
    """``copy(array)`` with its axes in the same order in memory. CuPy keeps only C and Fortran."""
    axes = memory_order(array)
    return copy(array.transpose(axes)).transpose(np.argsort(axes).tolist())


def read_only(array: Array) -> Array:
    """A view that ``is_writable`` denies, as it does that view's views.

    NumPy enforces it. CuPy cannot, so only our own kernels and launches do.
    """
    if is_cupy(array):
        cupy, (block, address) = sys.modules["cupy"], (array.data.mem, array.data.ptr)
        memory = _read_only_memory()(block.ptr, block.size, array, array.data.device_id)
        first = cupy.cuda.MemoryPointer(memory, address - block.ptr)
        return cupy.ndarray(array.shape, array.dtype, first, array.strides)
    view = array.view()
    view.flags.writeable = False
    return view


def is_writable(array: Array) -> bool:
    if is_cupy(array):
        return not isinstance(array.data.mem, _read_only_memory())
    return array.flags.writeable


@functools.cache
def _read_only_memory() -> Any:
    return type("ReadOnlyMemory", (sys.modules["cupy"].cuda.UnownedMemory,), {})


def _as_bytes(array: Array) -> Array:
    """A CuPy array with one more axis, over each element's bytes."""
    shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
    return sys.modules["cupy"].ndarray(shape, np.uint8, array.data, strides)
