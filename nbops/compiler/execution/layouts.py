"""Strided views of buffers: shape, strides and offset, and what each view op does to them."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nbops.compiler.fusion.rules import core_axes
from nbops.ir import Node
from nbops.ir.op import Attrs
from nbops.ops.shapes.slicing import Index

Sizes = tuple[int, ...]


class StridedView(NamedTuple):
    buffer: int
    offset: int  # in bytes, like the strides
    shape: Sizes
    strides: Sizes
    dtype: np.dtype

    @classmethod
    def dense(cls, buffer: int, shape: Sizes, dtype: np.dtype) -> "StridedView":
        return cls(buffer, 0, shape, dense_strides(shape, dtype.itemsize), dtype)

    def transposed(self, axes: Sequence[int]) -> "StridedView":
        shape, strides = (tuple([part[k] for k in axes]) for part in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def broadcast(self, shape: Sizes) -> "StridedView":
        new = len(shape) - len(self.shape)
        kept = zip(self.shape, self.strides, shape[new:], strict=True)
        strides = [0] * new + [stride if size == goal else 0 for size, stride, goal in kept]
        return self._replace(shape=shape, strides=tuple(strides))

    def sliced(self, index: Index) -> "StridedView":
        offset, shape, strides = self.offset, [], []
        for size, stride, entry in zip(self.shape, self.strides, index, strict=True):
            chosen = range(size)[slice(*entry) if type(entry) is tuple else entry]
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
            offset += stride * (chosen.start if isinstance(chosen, range) else chosen)
        return self._replace(offset=offset, shape=tuple(shape), strides=tuple(strides))

    def pieces(self, axis: int, sizes: Sizes) -> list["StridedView"]:
        starts = itertools.accumulate(sizes, initial=0)
        return [
            self._replace(
                offset=self.offset + start * self.strides[axis],
                shape=(*self.shape[:axis], size, *self.shape[axis + 1 :]),
            )
            for start, size in zip(starts, sizes, strict=False)
        ]


def dense_strides(shape: Sequence[int], itemsize: int) -> Sizes:
    """Return C-contiguous strides. An empty axis counts as 1, so that it merges like any other."""
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size or 1
    return tuple(strides[::-1])


def keeps_axes(reshape: Node) -> bool:
    """Whether a reshape only adds or drops axes of size 1. Any other needs a dense operand."""
    before, after = ([k for k in x.shape if k != 1] for x in (*reshape.inputs, *reshape.outputs))
    return before == after


def viewed(node: Node, attrs: Attrs, layout: StridedView) -> list[StridedView]:
    """Apply a view op, whose attributes have been resolved, to a layout."""
    if node.name == "transpose":
        return [layout.transposed(attrs["axes"])]
    if node.name == "broadcast_to":
        return [layout.broadcast(attrs["shape"])]
    if node.name == "slice":
        return [layout.sliced(attrs["index"])]
    if node.name == "split":
        return layout.pieces(attrs["axis"], attrs["sizes"])
    strides = list(dense_strides(attrs["shape"], layout.dtype.itemsize))
    if keeps_axes(node):
        before, after = core_axes(node.inputs[0].shape), core_axes(node.outputs[0].shape)
        for old, new in zip(before, after, strict=True):
            strides[new] = layout.strides[old]
    return [layout._replace(shape=attrs["shape"], strides=tuple(strides))]
