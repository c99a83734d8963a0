"""A segment's launches and buffers, for one set of sizes and strides."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbops.compiler.execution import layouts
from nbops.compiler.execution.calls import KernelCall
from nbops.compiler.execution.layouts import Sizes, StridedView
from nbops.compiler.execution.memory import ASSEMBLIES, KernelSegment
from nbops.compiler.execution.products import product_calls
from nbops.compiler.execution.tiling import Tiler
from nbops.compiler.fusion import rules
from nbops.compiler.fusion.fusing import is_fused
from nbops.compiler.fusion.kernel import FusedKernel
from nbops.ir import Node, Value, dims
from nbops.ir.execution import resolve_attrs
from nbops.ir.values import describe
from nbops.runtime.devices import CPU

_TILE_LIMIT = 2**31  # kernels count their tiles in 32 bits


class Allocation(NamedTuple):
    """An output to allocate: a dense array of ``shape``, transposed by ``axes`` if any."""

    shape: Sizes
    dtype: np.dtype
    axes: Sizes | None = None


class SegmentPlan:
    """A segment's kernel calls. Buffers are numbered: inputs, outputs, then ``workspace``."""

    def __init__(
        self, segment: KernelSegment, sizes: dims.Sizes, inputs: Sequence[Any] | None
    ) -> None:
        """Without ``inputs``, they are taken to be dense."""
        self.calls: list[KernelCall] = []
        self.outputs: list[Allocation] = []
        self.workspace = [0] * (1 + max(segment.buffers.values(), default=-1))  # bytes
        self._segment, self._sizes = segment, sizes
        self._known: dict[dims.Dim, int] = {}
        self._first_buffer = len(segment.inputs) + len(segment.outputs)
        self._first_temporary = self._next_temporary = len(self.workspace)
        self._tiler = Tiler(segment.device is not CPU, self._temporary)
        self._read = {value for node in segment.nodes for value in node.inputs}
        self._layouts = {
            value: self._input(position, value, inputs[position] if inputs else None)
            for position, value in enumerate(segment.inputs)
        }
        for node in segment.nodes:
            self._next_temporary = self._first_temporary
            self._add(node, [self._layouts[value] for value in node.inputs])
        if any(call.tiles >= _TILE_LIMIT for call in self.calls):
            raise ValueError("a fused op must have fewer than 2**31 rows; split it")

    def _shape(self, shape: dims.Shape) -> Sizes:
        sizes = tuple([size if type(size) is int else self._evaluate(size) for size in shape])
        if min(sizes, default=0) < 0:
            raise ValueError(f"an array cannot have a negative size, but {shape} is {sizes}")
        return sizes

    def _evaluate(self, size: dims.Dim) -> int:
        if size not in self._known:
            self._known[size] = size.evaluate(self._sizes)
        return self._known[size]

    def _input(self, buffer: int, value: Value, array: Any) -> StridedView:
        dense = StridedView.dense(buffer, self._shape(value.shape), value.dtype)
        if array is None:
            return dense
        if (array.shape, array.dtype) != (dense.shape, dense.dtype):
            raise ValueError(
                f"an op returned {describe(array)}, but its rule gives {describe(dense)}"
            )
        return dense if array.flags.c_contiguous else dense._replace(strides=array.strides)

    def _reserve(self, number: int, shape: Sizes, dtype: np.dtype) -> StridedView:
        self.workspace += [0] * (number + 1 - len(self.workspace))
        self.workspace[number] = max(self.workspace[number], math.prod(shape) * dtype.itemsize)
        return StridedView.dense(self._first_buffer + number, shape, dtype)

    def _temporary(self, shape: Sizes, dtype: np.dtype) -> StridedView:
        self._next_temporary += 1
        return self._reserve(self._next_temporary - 1, shape, dtype)

    def _result(self, value: Value, order: Sizes | None = None) -> StridedView:
        """``order`` is that of its axes in memory, outermost first."""
        shape = self._shape(value.shape)
        if value in self._segment.buffers:
            layout = self._reserve(self._segment.buffers[value], shape, value.dtype)
        else:
            buffer = len(self._segment.inputs) + len(self.outputs)
            axes = None if order is None else tuple(np.argsort(order).tolist())
            shape = shape if order is None else tuple(shape[axis] for axis in order)
            self.outputs.append(Allocation(shape, value.dtype, axes))
            layout = StridedView.dense(buffer, shape, value.dtype).transposed(
                axes or range(len(shape))
            )
        self._layouts[value] = layout
        return layout

    def _add(self, node: Node, inputs: list[StridedView]) -> None:
        if is_fused(node):
            self._add_fused(node, inputs)
        elif node.name in rules.VIEWS:
            views = layouts.viewed(node, self._attrs(node), inputs[0])
            self._layouts.update(zip(node.outputs, views, strict=True))
        elif node.name in ASSEMBLIES:
            self._add_assembly(node, inputs)
        else:
            self.calls += product_calls(self._tiler, node, inputs, self._result(node.outputs[0]))

    def _attrs(self, node: Node) -> Any:
        if node.attrs.keys() == {"shape"}:
            return {"shape": self._shape(node.attrs["shape"])}
        return resolve_attrs(node.attrs, self._sizes)

    def _add_fused(self, node: Node, inputs: list[StridedView]) -> None:
        kernel = node.attrs["kernel"]
        order = _memory_order(kernel, inputs) if self._read.isdisjoint(node.outputs) else None
        outputs = [
            self._result(value, order and _own_order(write.axes, order))
            for value, write in zip(node.outputs, kernel.writes, strict=True)
        ]
        numbers = [dims.evaluate(number, self._sizes) for number in node.attrs["numbers"]]
        sizes = self._shape(node.attrs["over"])
        self.calls += self._tiler.calls(kernel, sizes, inputs, outputs, numbers, order)

    def _add_assembly(self, node: Node, inputs: list[StridedView]) -> None:
        attrs, result = self._attrs(node), self._result(node.outputs[0])
        if node.name == "concatenate":
            axis = attrs["axis"]
            targets = result.pieces(axis, tuple(part.shape[axis] for part in inputs))
        else:
            self.calls += self._tiler.fill(attrs.get("value", 0), result, _static(node.outputs[0]))
            interior = [(before, -after or None, 1) for before, after in attrs.get("widths", ())]
            targets = [result.sliced(attrs.get("index", interior))]
        for value, part, target in zip(node.inputs, inputs, targets, strict=True):
            self.calls += self._tiler.copy(part, target, _static(value))


def _static(value: Value) -> tuple[bool, ...]:
    return tuple(type(size) is int for size in value.shape)


def _memory_order(kernel: FusedKernel, inputs: Sequence[StridedView]) -> Sizes | None:
    """The order of the loop's axes in memory, if all full operands agree on an unusual one.

    Results then follow it, as NumPy's do, so channels-last weights stay channels-last.
    """
    rank, orders = len(kernel.static), set()
    if kernel.folded or any(len(set(write.axes) - {None}) < rank for write in kernel.writes):
        return None
    for read in kernel.reads:
        pairs = zip(read.axes, inputs[read.position].strides, strict=True)
        strides = {axis: abs(stride) for axis, stride in pairs if axis is not None and stride}
        if len(strides) == rank:
            orders.add(tuple(sorted(range(rank), key=lambda axis: -strides[axis])))
    return orders.pop() if len(orders) == 1 and tuple(range(rank)) not in orders else None


def _own_order(axes: Sequence[int | None], order: Sizes) -> Sizes:
    units = [position for position, axis in enumerate(axes) if axis is None]
    return (*units, *(axes.index(axis) for axis in order))
