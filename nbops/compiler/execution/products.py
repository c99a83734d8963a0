"""Cutting a thin matrix product into tiles for the CPU."""

import math
from collections.abc import Sequence

from nbops.compiler.codegen.product import PANEL_DEPTH, product_source
from nbops.compiler.codegen.table import BufferRef, TiledAxis
from nbops.compiler.execution.calls import KernelCall, TiledOperand
from nbops.compiler.execution.layouts import StridedView
from nbops.compiler.execution.tile_shapes import cpu_lanes
from nbops.compiler.execution.tiling import Tiler
from nbops.compiler.fusion.epilogues import epilogue_kernel
from nbops.ir import Node, dims
from nbops.llvm.host import TILE_ROWS

_ROWS = 16 * TILE_ROWS  # in a tile, over which the packing of a panel is spread
_COLUMNS = 256
_SHALLOWEST_PART = 4  # panels
_DEEP = 8 * PANEL_DEPTH  # from here on, a small result is summed in parts by several threads
_SMALL_RESULT = 1 << 15
_MOST_PARTS = 64
_LANES_PER_WORK = 2  # a multiply-add costs less than an elementwise op


def product_calls(
    tiler: Tiler, node: Node, inputs: Sequence[StridedView], c: StridedView
) -> list[KernelCall]:
    a, b, *bias = inputs
    batch, (rows, columns), depth = c.shape[:-2], c.shape[-2:], a.shape[-1]
    if a.shape[-2] != rows or b.shape[-2:] != (depth, columns):
        raise ValueError(f"a product of shape {c.shape} was given {a.shape} and {b.shape}")
    a, b = a.broadcast((*batch, rows, depth)), b.broadcast((*batch, depth, columns))
    result, parts, after = c, TiledAxis.whole(depth), []
    if _is_summed_in_parts(node):
        panels = max(_SHALLOWEST_PART, -(-depth // (PANEL_DEPTH * _MOST_PARTS)))
        parts = TiledAxis.cut(depth, panels * PANEL_DEPTH)
        partials = tiler.temporary((parts.tiles, math.prod(c.shape)), c.dtype)
        result, after = c._replace(buffer=partials.buffer), tiler.finish("sum", partials, c, False)
    between_parts = math.prod(c.shape) * c.dtype.itemsize

    # Each loop is a size and the strides of a, b and c. Rows absorb a batch that shares b.
    loops: list[tuple[int, ...]]
    loops = [(size, a.strides[k], b.strides[k], c.strides[k]) for k, size in enumerate(batch)]
    loops = _merged([*loops, (rows, a.strides[-2], 0, c.strides[-2])])
    rows, a_row, _, c_row = loops.pop()
    loops = [*[(1, 0, 0, 0)] * (2 - len(loops)), *loops]  # so that most products share one kernel
    axes = [TiledAxis.cut(loop[0], 1) for loop in loops]
    axes += [parts, TiledAxis.cut(rows, _ROWS), TiledAxis.cut(columns, _COLUMNS)]

    def operand(
        layout: StridedView, which: int, within: Sequence[int], tile: Sequence[int]
    ) -> TiledOperand:
        strides = [loop[which] if which else 0 for loop in loops]
        return TiledOperand(BufferRef(layout.buffer, layout.offset, *within), [*strides, *tile])

    a_step, (b_row, b_step), c_step = a.strides[-1], b.strides[-2:], c.dtype.itemsize
    operands = [
        operand(a, 1, (a_row, a_step), (a_step * parts.per_tile, a_row * _ROWS, 0)),
        operand(b, 2, (b_row, b_step), (b_row * parts.per_tile, 0, b_step * _COLUMNS)),
        operand(result, 3, (c_row, c_step), (between_parts, c_row * _ROWS, c_step * _COLUMNS)),
        *(operand(x, 0, (0, x.strides[-1]), (0, 0, x.strides[-1] * _COLUMNS)) for x in bias),
    ]
    lanes = _lanes(node)
    epilogue = (
        epilogue_kernel(node.attrs["activation"], bool(bias), c.dtype) if node.attrs else None
    )
    code = product_source(c.dtype, lanes, len(axes), epilogue)
    work = math.prod(c.shape) * depth // _LANES_PER_WORK
    return [KernelCall(code, axes, operands, work, PANEL_DEPTH * lanes * c.dtype.itemsize), *after]


def _lanes(node: Node) -> int:
    result = node.outputs[0]
    lanes, columns = cpu_lanes(result.dtype.itemsize), result.shape[-1]
    if type(columns) is int and columns <= lanes:
        return max(lanes // 2, 2) if 2 * columns <= lanes else lanes
    return 2 * lanes


def _is_summed_in_parts(node: Node) -> bool:
    depth, shape = node.inputs[0].shape[-1], node.outputs[0].shape
    is_small = dims.is_concrete(shape) and math.prod(shape) <= _SMALL_RESULT
    return is_small and not node.attrs and (type(depth) is not int or depth >= _DEEP)


def _merged(loops: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    merged: list[tuple[int, ...]] = []
    for size, *strides in loops:
        if merged and list(merged[-1][1:]) == [stride * (size or 1) for stride in strides]:
            size *= merged.pop()[0]
        merged.append((size, *strides))
    return merged
