"""Tiling: from a fused kernel and its operands' strides to kernel calls.

Axes that every operand steps through evenly are merged. The last is then a tile's columns, another
its rows, and the rest are a batch. A reduction that spans several tiles leaves a partial result for
each, which a second kernel adds up in a fixed order.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nbops.compiler.codegen import source
from nbops.compiler.codegen.table import BufferRef, TiledAxis
from nbops.compiler.execution import tile_shapes
from nbops.compiler.execution.calls import KernelCall, Temporary, TiledOperand
from nbops.compiler.execution.layouts import Sizes, StridedView, dense_strides
from nbops.compiler.fusion import rules
from nbops.compiler.fusion.kernel import REDUCTIONS, ArrayAccess, FusedKernel, KernelOp
from nbops.dtypes import is_float, wide

_Fixed = tuple[bool, ...]  # for each axis, whether its size is a fixed number

_MEMORY_WORK = 4  # of an operand, in additions


@dataclass
class _Loop:
    size: int
    static: bool
    strides: list[int]  # of each read, then of each write
    loose: frozenset[int]  # the reads that may turn out not to vary along it
    folded: bool = False
    reduced: frozenset[int] = frozenset()  # the writes that lack it

    def absorbs(self, inner: "_Loop") -> bool:
        alike = (self.folded, self.reduced) == (inner.folded, inner.reduced)
        even = self.strides == [stride * (inner.size or 1) for stride in inner.strides]
        return alike and even and not (self.loose or inner.loose)


@dataclass
class Tiler:
    on_gpu: bool
    temporary: Temporary

    def calls(
        self,
        kernel: FusedKernel,
        sizes: Sizes,
        inputs: Sequence[StridedView],
        outputs: Sequence[StridedView],
        numbers: Sequence[float] = (),
        order: Sequence[int] | None = None,
    ) -> list[KernelCall]:
        """Tile a kernel. ``order`` is that of the loop's axes, outermost first."""
        before: list[KernelCall] = []
        reads = [self._prepared(kernel, sizes, x, inputs[x.position], before) for x in kernel.reads]
        accesses = [*reads, *zip(kernel.writes, outputs, strict=True)]
        loops = _loops(kernel, sizes, accesses)
        loops = _merged([loops[axis] for axis in order or range(len(loops))])
        layouts = [layout for _, layout in accesses]
        return before + _Tiling(self, kernel, _arranged(loops, layouts), layouts).calls(numbers)

    def copy(self, source: StridedView, target: StridedView, static: _Fixed) -> list[KernelCall]:
        axes, shape = _non_unit(static, target.shape)
        kernel = _copy_kernel(source.dtype, axes, tuple(static[k] for k in _present(axes)))
        return self.calls(kernel, shape, [source], [target])

    def fill(self, number: float, target: StridedView, static: _Fixed) -> list[KernelCall]:
        axes, shape = _non_unit(static, target.shape)
        instruction = KernelOp("number", wide(target.dtype), detail=0)
        known = tuple(static[k] for k in _present(axes))
        kernel = FusedKernel(known, (), (instruction,), (), (ArrayAccess(0, axes),))
        return self.calls(kernel, shape, [], [target], [np.full((), number, target.dtype).item()])

    def finish(
        self, op: str, partials: StridedView, target: StridedView, static: bool
    ) -> list[KernelCall]:
        """Reduce dense ``[parts, elements]`` to a target, whose shape may be ``static``."""
        flat = StridedView.dense(target.buffer, partials.shape[1:], target.dtype)
        if self.on_gpu:  # a team for each element
            kernel = _finish_kernel(op, partials.dtype, (False, False), 1)
            partials = partials.transposed((1, 0))
        else:
            kernel = _finish_kernel(op, partials.dtype, (False, static and flat.shape == (1,)), 0)
        return self.calls(kernel, partials.shape, [partials], [flat])

    def _prepared(
        self,
        kernel: FusedKernel,
        sizes: Sizes,
        read: ArrayAccess,
        layout: StridedView,
        calls: list[KernelCall],
    ) -> tuple[ArrayAccess, StridedView]:
        """A row of several axes must have one stride. If it has not, read a dense copy."""
        strides = _strides(read, layout, sizes)
        row = kernel.folded
        is_even = all(strides[k - 1] == strides[k] * (sizes[k] or 1) for k in row[1:])
        if len(row) < 2 or (is_even and set(row).isdisjoint(read.loose)):
            return read, layout
        axes = tuple(sorted({*row, *(axis for axis in read.axes if axis is not None)}))
        spread = layout._replace(
            shape=tuple(sizes[k] for k in axes), strides=tuple(strides[k] for k in axes)
        )
        dense = self.temporary(spread.shape, layout.dtype)
        calls += self.copy(spread, dense, tuple(kernel.static[k] for k in axes))
        return ArrayAccess(read.position, axes), dense


def _non_unit(static: Sequence[bool], shape: Sizes) -> tuple[tuple[int | None, ...], Sizes]:
    kept = [axis for axis, size in enumerate(shape) if size != 1 or not static[axis]]
    axes = tuple(kept.index(axis) if axis in kept else None for axis in range(len(shape)))
    return axes, tuple(shape[axis] for axis in kept)


def _present(axes: Sequence[int | None]) -> list[int]:
    return [position for position, axis in enumerate(axes) if axis is not None]


def _copy_kernel(dtype: np.dtype, axes: tuple[int | None, ...], static: _Fixed) -> FusedKernel:
    access = (ArrayAccess(0, axes),)
    return FusedKernel(static, (), (KernelOp("load", wide(dtype), detail=0),), access, access)


def _finish_kernel(op: str, dtype: np.dtype, static: _Fixed, axis: int) -> FusedKernel:
    instructions = KernelOp("load", dtype, detail=0), KernelOp(op, dtype, (0,), (axis,))
    read, write = ArrayAccess(0, (0, 1)), ArrayAccess(1, (1 - axis,))
    return FusedKernel(static, (axis,), instructions, (read,), (write,))


def _strides(access: ArrayAccess, layout: StridedView, sizes: Sizes) -> list[int]:
    strides = [0] * len(sizes)
    for axis, size, stride in zip(access.axes, layout.shape, layout.strides, strict=True):
        if axis is not None and size == sizes[axis]:
            strides[axis] = stride
        elif size != 1:  # native code must never be let past the end of an array
            raise ValueError(f"a fused op over {sizes} was given an array of shape {layout.shape}")
    return strides


def _loops(
    kernel: FusedKernel, sizes: Sizes, accesses: Sequence[tuple[ArrayAccess, StridedView]]
) -> list[_Loop]:
    strides = [_strides(access, layout, sizes) for access, layout in accesses]
    writes = list(enumerate(kernel.writes, len(kernel.reads)))
    return [
        _Loop(
            size,
            kernel.static[axis],
            [each[axis] for each in strides],
            frozenset([k for k, (access, _) in enumerate(accesses) if axis in access.loose]),
            axis in kernel.folded,
            frozenset([k for k, write in writes if axis not in write.axes]),
        )
        for axis, size in enumerate(sizes)
    ]


def _merged(loops: Sequence[_Loop]) -> list[_Loop]:
    merged: list[_Loop] = []
    for loop in loops:
        if merged and merged[-1].absorbs(loop):
            outer = merged.pop()
            loop.size, loop.static = loop.size * outer.size, loop.static and outer.static
        merged.append(loop)
    return merged


def _arranged(loops: list[_Loop], layouts: Sequence[StridedView]) -> list[_Loop]:
    """The batch, then the rows, then the columns."""
    if not loops:
        loops = [_Loop(1, True, [layout.dtype.itemsize for layout in layouts], frozenset())]
    *outer, columns = loops
    if not outer:
        outer = [_Loop(1, True, [0] * len(layouts), frozenset())]
    rows = max(
        reversed(outer), key=lambda x: (x.folded, len(x.reduced), not x.static or x.size > 4)
    )
    return [*(loop for loop in outer if loop is not rows), rows, columns]


@functools.lru_cache(4096)
def _traits(kernel: FusedKernel) -> tuple[frozenset[int], int, int]:
    """Its folds, its cost, and the size of the widest number that it computes with."""
    instructions = kernel.instructions
    folds = [
        k for k, x in enumerate(instructions) if x.op in REDUCTIONS and x.detail == kernel.folded
    ]
    floats = [each.dtype for each in instructions if is_float(each.dtype) and each.op != "constant"]
    itemsize = max(dtype.itemsize for dtype in floats or [each.dtype for each in instructions])
    return frozenset(folds), sum(rules.cost(each.op) for each in instructions), itemsize


class _Tiling:
    def __init__(
        self, tiler: Tiler, kernel: FusedKernel, loops: list[_Loop], layouts: list[StridedView]
    ) -> None:
        self.tiler, self.kernel, self.loops, self.layouts = tiler, kernel, loops, layouts
        self.rows, self.columns = loops[-2:]
        self.folds, self.cost, self.itemsize = _traits(kernel)
        #: The op of each reduction that may span tiles, by its position among the operands.
        self.partials = {
            position: kernel.instructions[write.position].op
            for position, write in enumerate(kernel.writes, len(kernel.reads))
            if kernel.instructions[write.position].op in REDUCTIONS
            and write.position not in self.folds
        }
        self.forms = [self._form(position) for position in range(len(layouts))]

    def calls(self, numbers: Sequence[float]) -> list[KernelCall]:
        on_gpu, needs = self.tiler.on_gpu, self._needs()
        vectors = (tile_shapes.gpu_vectors if on_gpu else tile_shapes.cpu_vectors)(needs)
        tile = tile_shapes.gpu_tile if on_gpu else tile_shapes.cpu_tile
        batch = [1] * (len(self.loops) - 2)
        shape = [*batch, *tile(needs, vectors, self.rows.size, self.columns.size)]
        axes = [
            TiledAxis.whole(loop.size) if loop.folded else TiledAxis.cut(loop.size, per_tile)
            for loop, per_tile in zip(self.loops, shape, strict=True)
        ]
        after: list[KernelCall] = []
        operands = [self._operand(position, axes, after) for position in range(len(self.layouts))]
        for op, dtype, _, detail in self.kernel.instructions:
            if op == "number":
                operands.append(TiledOperand.number(numbers[detail], dtype, len(axes)))
        code = source.fused_source(self._nest(vectors))
        elements = math.prod(loop.size for loop in self.loops)
        work = elements * (self.cost + _MEMORY_WORK * len(operands))
        scratch = code.stashes * 8 * (self.columns.size + vectors.lanes)
        return [KernelCall(code, axes, operands, work, scratch), *after]

    def _form(self, position: int) -> source.OperandForm:
        dtype, stride = self.layouts[position].dtype, self.columns.strides[position]
        if position in self.partials and stride:
            columns = "adjacent"
        elif position in self.columns.loose or stride not in (0, dtype.itemsize):
            columns = "strided"
        else:
            columns = "adjacent" if stride else "same"
        has_rows = bool(self.rows.strides[position]) or position in self.rows.loose
        return source.OperandForm(dtype, columns, has_rows)

    def _needs(self) -> tile_shapes.Needs:
        outer = self.loops[:-1]
        itemsize = self.itemsize
        if self.tiler.on_gpu:
            stored = (form.dtype for form in self.forms if form.columns == "adjacent")
            itemsize = min((each.itemsize for each in stored if is_float(each)), default=itemsize)
        return tile_shapes.Needs(
            width=self.columns.size if self.columns.static else None,
            rows=math.prod(x.size for x in outer) if all(x.static for x in outer) else None,
            itemsize=itemsize,
            cost=self.cost,
            folds_columns=self.columns.folded,
            folds_rows=self.rows.folded,
            sums_rows=not self.rows.reduced.isdisjoint(self.partials),
            sums_columns=not self.columns.reduced.isdisjoint(self.partials),
            strided=any(form.columns == "strided" for form in self.forms),
        )

    def _operand(
        self, position: int, axes: Sequence[TiledAxis], after: list[KernelCall]
    ) -> TiledOperand:
        layout = self.layouts[position]
        strides = [loop.strides[position] for loop in self.loops]
        between = [stride * axis.per_tile for stride, axis in zip(strides, axes, strict=True)]
        if position not in self.partials:
            return TiledOperand(BufferRef(layout.buffer, layout.offset, *strides[-2:]), between)
        summed = [k for k, loop in enumerate(self.loops) if position in loop.reduced]
        counts = [axes[k].tiles for k in summed]
        is_fixed = all(loop.static for loop in self.loops)
        in_memory = position not in self.columns.reduced and layout.dtype != wide(layout.dtype)
        if not is_fixed or math.prod(counts) != 1 or in_memory:
            target, count = layout, math.prod(layout.shape)
            layout = self.tiler.temporary((math.prod(counts), count), wide(target.dtype))
            self.forms[position] = self.forms[position]._replace(dtype=layout.dtype)
            scale = layout.dtype.itemsize // target.dtype.itemsize
            strides, between = ([scale * x for x in each] for each in (strides, between))
            for k, stride in zip(summed, dense_strides(counts, layout.strides[0]), strict=True):
                between[k] = stride
            static = all(loop.static for loop in self.loops if position not in loop.reduced)
            after += self.tiler.finish(self.partials[position], layout, target, static)
        return TiledOperand(BufferRef(layout.buffer, layout.offset, *strides[-2:]), between)

    def _nest(self, vectors: tile_shapes.VectorShape) -> source.Nest:
        count, instructions = len(self.kernel.reads), self.kernel.instructions
        by_columns = self.rows.folded
        swept = self.rows if by_columns else self.columns
        length = swept.size if swept.static else None
        is_long = tile_shapes.is_long_sum(length, 1 if by_columns else vectors.lanes)
        is_long |= not (self.rows.reduced & self.columns.reduced).isdisjoint(self.partials)
        results = zip(self.kernel.writes, self.forms[count:], strict=True)
        return source.Nest(
            tuple(x._replace(detail=None) if x.op in REDUCTIONS else x for x in instructions),
            self.folds,
            tuple(self.forms[:count]),
            tuple(source.StoredValue(write.position, form) for write, form in results),
            rank=len(self.loops),
            by_columns=by_columns,
            precise=swept.folded and is_long and not self.tiler.on_gpu,
            **vectors._asdict(),
        )
